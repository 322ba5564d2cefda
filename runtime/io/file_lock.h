#pragma once

#include <filesystem>

namespace floe {

// An exclusive lock between processes (flock), on a file that is made if missing. It ends with the object or the
// process, so a killed run leaves no stale lock.
class FileLock {
 public:
  explicit FileLock(std::filesystem::path path);
  ~FileLock();
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;

  // False while another holds the lock.
  [[nodiscard]] bool try_lock();

 private:
  std::filesystem::path path_;
  int file_ = -1;
};

}  // namespace floe
