#include "transport/rails/side_channel.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <limits>

namespace hccl::rails {

void SideChannel::Start(Fd socket) {
  socket_ = std::move(socket);
  // Its interface may be cut for good while other rails work, so the kernel must never give up.
  // A Unix socket refuses these, and has no need of them.
  const int for_ever = std::numeric_limits<int>::max();
  setsockopt(socket_.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, &for_ever, sizeof for_ever);
  const int on = 1;
  setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  const int off = 0;
  setsockopt(socket_.get(), SOL_SOCKET, SO_KEEPALIVE, &off, sizeof off);
}

void SideChannel::Send(const PathMessage& message) {
  unsent_.append(reinterpret_cast<const char*>(&message), sizeof message);
  Push();
}

bool SideChannel::Push() {
  if (unsent_.empty() || !socket_.valid()) return false;
  // An error is left for the reader to find.
  const ssize_t sent = send(socket_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (sent > 0) unsent_.erase(0, sent);
  return !unsent_.empty();
}

Status SideChannel::Receive(absl::FunctionRef<void(const PathMessage&)> take) {
  while (socket_.valid()) {
    const ssize_t count = recv(socket_.get(), reinterpret_cast<char*>(&incoming_) + received_,
                               sizeof incoming_ - received_, 0);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) break;
    if (count <= 0) return Error(hcclRemoteError, "the peer closed the connection");
    received_ += count;
    if (received_ < sizeof incoming_) continue;
    received_ = 0;
    take(incoming_);
  }
  return OkStatus();
}

}  // namespace hccl::rails
