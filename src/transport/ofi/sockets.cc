#include "transport/ofi/sockets.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>
#include <memory>
#include <span>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/strings/numbers.h"
#include "base/fd.h"

namespace hccl::ofi {
namespace {

// It allocates nothing, since it serves a destructor.
bool IsAmong(int fd, decltype(getsockname) ask, std::span<const std::string> addresses) {
  sockaddr_storage address{};
  socklen_t length = sizeof address;
  return ask(fd, reinterpret_cast<sockaddr*>(&address), &length) == 0 &&
         std::count(addresses.begin(), addresses.end(),
                    std::string_view(reinterpret_cast<const char*>(&address), length)) > 0;
}

bool Listens(int fd) {
  int listens = 0;
  socklen_t length = sizeof listens;
  return getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length) == 0 && listens != 0;
}

void ForEachDescriptor(absl::FunctionRef<void(int fd)> visit) {
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir("/proc/self/fd"), closedir);
  if (folder == nullptr) return;
  while (const dirent* entry = readdir(folder.get())) {
    int fd = -1;
    if (absl::SimpleAtoi(entry->d_name, &fd)) visit(fd);
  }
}

// Returns how many there were.
int ShutDown(absl::FunctionRef<bool(int fd)> is_wanted) {
  int count = 0;
  ForEachDescriptor([&](int fd) {
    if (!is_wanted(fd)) return;
    // Another thread may close it meanwhile, and reuse the number.
    const Fd copy = Fd::Receive([fd] { return fcntl(fd, F_DUPFD_CLOEXEC, 0); });
    if (!is_wanted(copy.get())) return;
    shutdown(copy.get(), SHUT_RDWR);
    ++count;
  });
  return count;
}

}  // namespace

void ShutDownListener(const std::string& address) {
  ShutDown([&](int fd) { return IsAmong(fd, getsockname, {&address, 1}) && Listens(fd); });
}

bool ShutDownAccepted(const std::string& address) {
  // The former listener itself counts as one.
  return ShutDown([&](int fd) {
           return IsAmong(fd, getsockname, {&address, 1}) && !Listens(fd);
         }) > 1;
}

void ShutDownConnectionsTo(const std::vector<std::string>& addresses) {
  ShutDown([&](int fd) { return IsAmong(fd, getpeername, addresses); });
}

void SetCloseOnExec(const std::string& address, const std::vector<std::string>& peers) {
  ForEachDescriptor([&](int fd) {
    if (fcntl(fd, F_GETFD) == 0 &&
        (IsAmong(fd, getsockname, {&address, 1}) || IsAmong(fd, getpeername, peers))) {
      fcntl(fd, F_SETFD, FD_CLOEXEC);
    }
  });
}

}  // namespace hccl::ofi
