#include "base/fd.h"

#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstring>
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

// A message with room for exactly one descriptor, so that the kernel discards any others.
struct FdMessage {
  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header = {.msg_iov = &data,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = CMSG_LEN(sizeof(int))};
};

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

ssize_t SendWithFd(int socket, std::span<const char> bytes, int fd) {
  constexpr int kFlags = MSG_NOSIGNAL | MSG_DONTWAIT;
  if (fd < 0) return send(socket, bytes.data(), bytes.size(), kFlags);
  FdMessage message = {{const_cast<char*>(bytes.data()), bytes.size()}};
  cmsghdr* control = CMSG_FIRSTHDR(&message.header);
  control->cmsg_len = CMSG_LEN(sizeof fd);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(control), &fd, sizeof fd);
  return sendmsg(socket, &message.header, kFlags);
}

ssize_t ReceiveWithFd(int socket, std::span<char> bytes, Fd& fd) {
  FdMessage message = {{bytes.data(), bytes.size()}};
  ssize_t got = 0;
  Fd passed = Fd::Receive([&] {
    got = recvmsg(socket, &message.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    const cmsghdr* control = got > 0 ? CMSG_FIRSTHDR(&message.header) : nullptr;
    int number = -1;
    if (control != nullptr && control->cmsg_type == SCM_RIGHTS) {
      std::memcpy(&number, CMSG_DATA(control), sizeof number);
    }
    return number;
  });
  if (passed.valid()) fd = std::move(passed);
  return got;
}

}  // namespace hccl
