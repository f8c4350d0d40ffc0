#include "transport/ofi/shm_files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <memory>

#include "absl/strings/match.h"
#include "transport/ofi/endpoint.h"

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
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(kShmFolder), closedir);
  if (folder == nullptr) return;
  while (const dirent* entry = readdir(folder.get())) {
    if (!absl::StartsWith(entry->d_name, kShmPrefix)) continue;
    const Fd file =
        Fd::Receive([&] { return openat(dirfd(folder.get()), entry->d_name, kShmOpenFlags); });
    struct stat status {};
    if (fstat(file.get(), &status) == 0 && status.st_uid == geteuid() &&
        (status.st_mode & kWasLocked) != 0 && flock(file.get(), LOCK_EX | LOCK_NB) == 0) {
      unlinkat(dirfd(folder.get()), entry->d_name, 0);
    }
  }
}

}  // namespace hccl::ofi
