#include "transport/ofi/shm_files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "absl/strings/match.h"
#include "base/process.h"
#include "transport/ofi/folder.h"

namespace hccl::ofi {
namespace {

constexpr const char* kShmFolder = "/dev/shm/";
constexpr absl::string_view kShmScheme = "fi_shm://";
constexpr absl::string_view kShmPrefix = "hccl-ofi-";
// The provider makes a file before hccl can lock it. This bit says that it has been locked.
constexpr mode_t kWasLocked = S_ISVTX;
constexpr int kShmOpenFlags = O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;

}  // namespace

std::string NewShmAddress() {
  return FormatText("%s%s%016x", kShmScheme, kShmPrefix, RandomNumber());
}

Fd LockShmFile(const std::string& address) {
  const std::string path = kShmFolder + address.substr(kShmScheme.size());
  Fd file = Fd::Receive([&] { return open(path.c_str(), kShmOpenFlags); });
  if (flock(file.get(), LOCK_SH | LOCK_NB) == 0) fchmod(file.get(), S_IRUSR | S_IWUSR | kWasLocked);
  return file;
}

void RemoveAbandonedShmFiles() {
  ForEachEntry(kShmFolder, [](int folder, const char* name) {
    const int file = absl::StartsWith(name, kShmPrefix) ? openat(folder, name, kShmOpenFlags) : -1;
    if (file < 0) return;
    struct stat status {};
    if (fstat(file, &status) == 0 && status.st_uid == geteuid() &&
        (status.st_mode & kWasLocked) != 0 && flock(file, LOCK_EX | LOCK_NB) == 0) {
      unlinkat(folder, name, 0);
    }
    close(file);
  });
}

}  // namespace hccl::ofi
