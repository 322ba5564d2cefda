#include "runtime/io/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstring>

#include "kernels/error.h"

namespace floe {

FileLock::FileLock(std::filesystem::path path)
    : path_(std::move(path)), file_(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
  if (file_ < 0) fail("cannot write {}: {}", path_.string(), std::strerror(errno));
}

FileLock::~FileLock() { close(file_); }

bool FileLock::try_lock() {
  if (flock(file_, LOCK_EX | LOCK_NB) == 0) return true;
  if (errno != EWOULDBLOCK) fail("cannot lock {}: {}", path_.string(), std::strerror(errno));
  return false;
}

}  // namespace floe
