#include "transport/ofi/sockets.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "absl/strings/numbers.h"
#include "transport/ofi/folder.h"

namespace hccl::ofi {
namespace {

bool AddressMatches(int fd, decltype(getsockname) ask, AddressFilter matches) {
  sockaddr_storage address{};
  socklen_t length = sizeof address;
  return ask(fd, reinterpret_cast<sockaddr*>(&address), &length) == 0 &&
         matches({reinterpret_cast<const char*>(&address), length});
}

bool IsBoundTo(int fd, std::string_view address) {
  return AddressMatches(fd, getsockname, [&](std::string_view own) { return own == address; });
}

bool Listens(int fd) {
  int listens = 0;
  socklen_t length = sizeof listens;
  return getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length) == 0 && listens != 0;
}

void ForEachDescriptor(absl::FunctionRef<void(int fd)> visit) {
  ForEachEntry("/proc/self/fd", [&](int /*folder*/, const char* name) {
    int fd = -1;
    if (absl::SimpleAtoi(name, &fd)) visit(fd);
  });
}

// Returns how many there were.
int ShutDown(absl::FunctionRef<bool(int fd)> is_wanted) {
  int count = 0;
  ForEachDescriptor([&](int fd) {
    if (!is_wanted(fd)) return;
    // Another thread may close it meanwhile, and reuse the number.
    const int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) return;
    if (is_wanted(copy)) {
      shutdown(copy, SHUT_RDWR);
      ++count;
    }
    close(copy);
  });
  return count;
}

}  // namespace

void ShutDownListener(std::string_view address) {
  ShutDown([&](int fd) { return IsBoundTo(fd, address) && Listens(fd); });
}

bool ShutDownAccepted(std::string_view address) {
  // The former listener itself counts as one.
  return ShutDown([&](int fd) { return IsBoundTo(fd, address) && !Listens(fd); }) > 1;
}

void ShutDownConnectionsTo(AddressFilter is_peer) {
  ShutDown([&](int fd) { return AddressMatches(fd, getpeername, is_peer); });
}

void SetCloseOnExec(std::string_view address, AddressFilter is_peer) {
  ForEachDescriptor([&](int fd) {
    if (fcntl(fd, F_GETFD) == 0 &&
        (IsBoundTo(fd, address) || AddressMatches(fd, getpeername, is_peer))) {
      fcntl(fd, F_SETFD, FD_CLOEXEC);
    }
  });
}

}  // namespace hccl::ofi
