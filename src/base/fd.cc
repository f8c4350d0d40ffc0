#include "base/fd.h"

#include <pthread.h>
#include <unistd.h>

#include <vector>

#include "base/mutex.h"
#include "base/process.h"

namespace hccl {
namespace {

// Records which descriptors are the library's.
struct Registry {
  Mutex mutex;
  std::vector<bool> owned ABSL_GUARDED_BY(mutex) = std::vector<bool>(4096);
};

Registry& TheRegistry();

// The mutex is held from the first of these until one of the others, which Clang cannot follow.
void LockBeforeFork() ABSL_NO_THREAD_SAFETY_ANALYSIS { TheRegistry().mutex.Lock(); }
void UnlockInParent() ABSL_NO_THREAD_SAFETY_ANALYSIS { TheRegistry().mutex.Unlock(); }
void CloseAllInChild() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  std::vector<bool>& owned = TheRegistry().owned;
  for (size_t fd = 0; fd < owned.size(); ++fd) {
    if (owned[fd]) close(static_cast<int>(fd));
  }
  owned.assign(owned.size(), false);
  TheRegistry().mutex.Unlock();
}

Registry& TheRegistry() {
  static Registry* const registry = [] {
    internal::WatchForks();
    pthread_atfork(LockBeforeFork, UnlockInParent, CloseAllInChild);
    return new Registry();
  }();
  return *registry;
}

}  // namespace

Fd& Fd::operator=(Fd&& other) noexcept {
  if (this != &other) {
    Close();
    fd_ = std::exchange(other.fd_, -1);
    epoch_ = other.epoch_;
  }
  return *this;
}

StatusOr<Fd> Fd::Open(absl::string_view what, absl::FunctionRef<int()> open) {
  if (Fd result = Receive(open); result.valid()) return result;
  const int error_number = errno;
  Status failure = SystemError(what, error_number);
  errno = error_number;
  return failure;
}

Fd Fd::Receive(absl::FunctionRef<int()> receive) {
  Registry& registry = TheRegistry();
  Fd result;
  const MutexLock lock(registry.mutex);
  const int fd = receive();
  if (fd < 0) return result;
  if (registry.owned.size() <= static_cast<size_t>(fd)) registry.owned.resize(fd + 1);
  registry.owned[fd] = true;
  result.fd_ = fd;
  result.epoch_ = ForkEpoch();
  return result;
}

void Fd::Close() {
  const int fd = std::exchange(fd_, -1);
  if (fd < 0 || epoch_ != ForkEpoch()) return;
  Registry& registry = TheRegistry();
  const MutexLock lock(registry.mutex);
  registry.owned[fd] = false;
  close(fd);
}

}  // namespace hccl
