#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string_view>

namespace floe {

// Writes scalars to a new TensorBoard event file in `folder`, each flushed at once.
class TensorBoardWriter {
 public:
  // TensorBoard drops what earlier files in the folder hold from `first_step` on, so a resumed run repeats no step.
  TensorBoardWriter(const std::filesystem::path& folder, int64_t first_step);

  void add_scalar(std::string_view tag, int64_t step, double value);

  const std::filesystem::path& path() const { return path_; }

 private:
  void write_event(int64_t step, std::string_view payload);

  std::filesystem::path path_;
  std::ofstream file_;
};

// The checksum of TensorBoard's records: CRC-32C, rotated and offset.
uint32_t masked_crc32c(std::string_view bytes);

}  // namespace floe
