#include "cuda/importers.h"

#include <sys/socket.h>

#include <cerrno>

#include "base/listening.h"

namespace hccl::cuda {

// Connections wait in the listener's queue, so no thread has to serve it.
StatusOr<Address> Importers::Listen() {
  HCCL_ASSIGN_OR_RETURN(listener_, Address::Unix("").Listen());
  return Address::OfSocket(listener_.get());
}

bool Importers::AllHaveClosed() {
  if (listener_.valid()) shutdown(listener_.get(), SHUT_RD);
  while (listener_.valid()) {
    StatusOr<Fd> connection = AcceptCaller(listener_.get());
    if (connection.ok()) {
      connections_.push_back(*std::move(connection));
    } else if (errno == EAGAIN || errno == EINVAL) {
      listener_.Close();
    } else {
      return false;  // For example, descriptors have run out while an importer is still queued.
    }
  }
  std::erase_if(connections_, [](const Fd& connection) {
    char byte = 0;
    return recv(connection.get(), &byte, 1, MSG_DONTWAIT) == 0;
  });
  return connections_.empty();
}

StatusOr<Fd> ConnectToExporter(const Address& address) {
  HCCL_ASSIGN_OR_RETURN(Fd connection, Fd::Open("cannot open a socket", [] {
                          return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
                        }));
  if (connect(connection.get(), address.get(), address.length()) == 0) return connection;
  return SystemError("cannot reach the process that has a peer's buffer");
}

}  // namespace hccl::cuda
