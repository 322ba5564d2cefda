#include "runtime/io/tensorboard.h"

#include <cstring>
#include <vector>

#include "tests/support/test_support.h"

namespace floe::test {

TEST_CASE("TensorBoard events are framed, checksummed and on the disk at once") {
  using namespace std::string_literals;
  CHECK(masked_crc32c("123456789") == 0xc78ab0e5);  // CRC-32C's check value, e3069283, masked

  const TempFolder folder;
  TensorBoardWriter writer(folder / "tensorboard", 300);
  writer.add_scalar("loss", 300, 1.5);
  CHECK(writer.path().filename().string().starts_with("events.out.tfevents."));

  const std::string content = file_content(writer.path());
  size_t at = 0;
  const auto read_checked = [&](size_t size) {
    REQUIRE(at + size + 4 <= content.size());
    std::string part = content.substr(at, size);
    uint32_t checksum = 0;
    std::memcpy(&checksum, &content[at + size], 4);
    CHECK(checksum == masked_crc32c(part));
    at += size + 4;
    return part;
  };
  std::vector<std::string> events;  // each without its 9 bytes of wall time
  while (at < content.size()) events.push_back(read_checked(static_cast<uint8_t>(read_checked(8)[0])).substr(9));
  // The version, a start at step 300, and the scalar.
  CHECK(events == std::vector{"\x10\x00\x1a\x0d"s + "brain.Event:2", "\x10\xac\x02\x3a\x02\x08\x01"s,
                              "\x10\xac\x02\x2a\x0d\x0a\x0b\x0a\x04loss\x15\x00\x00\xc0\x3f"s});
}

}  // namespace floe::test
