#include "runtime/io/tensorboard.h"

#include <bit>
#include <chrono>
#include <cstring>

#include "kernels/error.h"

namespace floe {
namespace {

// Field numbers in TensorBoard's event.proto and summary.proto.
constexpr int kEventWallTime = 1, kEventStep = 2, kEventFileVersion = 3, kEventSummary = 5, kEventSessionLog = 7;
constexpr int kSummaryValue = 1, kValueTag = 1, kValueSimple = 2, kSessionStatus = 1, kStatusStart = 1;

template <class T>
std::string little_endian_bytes(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// A protocol buffer field is a varint of its number and wire type, then its value.
std::string proto_varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}
std::string proto_integer(int field, uint64_t value) { return proto_varint(field << 3) + proto_varint(value); }
std::string proto_double(int field, double value) { return proto_varint(field << 3 | 1) + little_endian_bytes(value); }
std::string proto_float(int field, float value) { return proto_varint(field << 3 | 5) + little_endian_bytes(value); }
std::string proto_bytes(int field, std::string_view bytes) {
  return proto_varint(field << 3 | 2) + proto_varint(bytes.size()).append(bytes);
}

double unix_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

uint32_t masked_crc32c(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82f63b78U);
  }
  return std::rotr(~crc, 15) + 0xa282ead8U;
}

TensorBoardWriter::TensorBoardWriter(const std::filesystem::path& folder, int64_t first_step)
    : path_(folder / fmt::format("events.out.tfevents.{:.6f}.floe", unix_seconds())) {  // files are read in name order
  std::filesystem::create_directories(folder);
  file_.open(path_, std::ios::binary);
  write_event(0, proto_bytes(kEventFileVersion, "brain.Event:2"));
  write_event(first_step, proto_bytes(kEventSessionLog, proto_integer(kSessionStatus, kStatusStart)));
}

void TensorBoardWriter::add_scalar(std::string_view tag, int64_t step, double value) {
  const std::string scalar = proto_bytes(kValueTag, tag) + proto_float(kValueSimple, static_cast<float>(value));
  write_event(step, proto_bytes(kEventSummary, proto_bytes(kSummaryValue, scalar)));
}

void TensorBoardWriter::write_event(int64_t step, std::string_view payload) {
  const std::string event =
      proto_double(kEventWallTime, unix_seconds()) + proto_integer(kEventStep, step).append(payload);
  for (const std::string& part : {little_endian_bytes<uint64_t>(event.size()), event}) {
    file_ << part << little_endian_bytes(masked_crc32c(part));
  }
  if (!file_.flush()) fail("cannot write {}: {}", path_.string(), std::strerror(errno));
}

}  // namespace floe
