#include "control/private_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

namespace hccl {
namespace {

// Some file systems have no owners or permissions.
bool IsPrivate(int file) {
  struct stat status {};
  return fstat(file, &status) == 0 && S_ISREG(status.st_mode) && status.st_uid == geteuid() &&
         (status.st_mode & (S_IRWXG | S_IRWXO)) == 0;
}

}  // namespace

// These calls may block, so they do not hold off forks as Fd would.
bool WritePrivateFile(const std::string& path, const std::string& content) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (file < 0) return false;
  const bool written =
      IsPrivate(file) && write(file, content.data(), content.size()) == std::ssize(content);
  if (close(file) == 0 && written) return true;
  unlink(path.c_str());
  return false;
}

std::string ReadPrivateFile(const std::string& path, size_t size) {
  const int file = open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  if (file < 0) return "";
  std::string content(size, '\0');
  const bool whole =
      IsPrivate(file) && read(file, content.data(), content.size()) == std::ssize(content);
  close(file);
  return whole ? content : "";
}

}  // namespace hccl
