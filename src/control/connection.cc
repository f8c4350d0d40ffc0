#include "control/connection.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

namespace hccl {
namespace {

constexpr uint32_t kLongestMessage = 1U << 30;
// A body's buffer grows as its bytes arrive, so that a false length costs no memory.
constexpr size_t kFirstRoom = 64 << 10;
constexpr std::chrono::milliseconds kBacklogDelay{5};

// Anyone on the host can bind or dial an abstract name, so its other end must be our own user.
Status CheckUser(int socket) {
  int family = 0;
  socklen_t length = sizeof(family);
  getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &family, &length);
  if (family != AF_UNIX) return OkStatus();
  ucred peer{};
  length = sizeof(peer);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid()) {
    return OkStatus();
  }
  return Error(hcclSystemError, "the other end belongs to another user");
}

// The comparison takes constant time, so that timing reveals nothing of the token.
bool SameToken(const Token& a, const Token& b) {
  uint64_t difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference |= a[i] ^ b[i];
  return difference == 0;
}

}  // namespace

Connection::Ptr Connection::Dial(EventLoop& loop, const Address& address, const Token& token) {
  auto connection = std::make_shared<Connection>(loop);
  connection->outgoing_ = BytesOf(token);
  connection->EndLater(connection->Connect(address));
  return connection;
}

Connection::Ptr Connection::Answer(EventLoop& loop, Fd socket, const Token& token) {
  auto connection = std::make_shared<Connection>(loop);
  connection->token_ = token;
  connection->stage_ = Stage::kToken;
  connection->incoming_.resize(sizeof(Token));
  Status status = CheckUser(socket.get());
  if (status.ok()) status = connection->Watch(std::move(socket));
  connection->EndLater(status);
  return connection;
}

Status Connection::Broken(int error_number) {
  if (error_number == ECONNREFUSED) {
    end_reason_ = EndReason::kRefused;
  } else if (error_number == ECONNRESET || error_number == EPIPE) {
    end_reason_ = EndReason::kClosed;
  } else if (error_number == ETIMEDOUT || error_number == EHOSTUNREACH ||
             error_number == ENETUNREACH || error_number == EHOSTDOWN || error_number == ENETDOWN) {
    end_reason_ = EndReason::kUnreachable;
  }
  return MakeError(hcclRemoteError, std::generic_category().message(error_number));
}

void Connection::KeepAlive(std::chrono::milliseconds longest_silence) {
  constexpr int kProbes = 3;
  constexpr int64_t kMostSeconds = 32767;
  const auto set = [&](int level, int option, int64_t value) {
    const auto number = static_cast<int>(std::clamp<int64_t>(value, 1, kMostSeconds));
    setsockopt(socket_.get(), level, option, &number, sizeof(number));
  };
  const int64_t seconds = longest_silence.count() / 1000;
  set(IPPROTO_TCP, TCP_KEEPIDLE, seconds / 2);
  set(IPPROTO_TCP, TCP_KEEPINTVL, seconds / 2 / kProbes);
  set(IPPROTO_TCP, TCP_KEEPCNT, kProbes);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  // No probes are sent while anything else is unacknowledged.
  const auto limit = static_cast<unsigned>(std::clamp<int64_t>(seconds, 1, kMostSeconds) * 1000);
  setsockopt(socket_.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, &limit, sizeof(limit));
}

bool Connection::acknowledged() const {
  int bytes = 0;
  return flushed() && ioctl(socket_.get(), SIOCOUTQ, &bytes) == 0 && bytes == 0;
}

Status Connection::Connect(const Address& address) {
  HCCL_ASSIGN_OR_RETURN(Fd socket, OpenSocket(address.family()));
  if (connect(socket.get(), address.get(), address.length()) != 0 && errno != EINPROGRESS) {
    if (errno != EAGAIN) return Broken(errno);
    // A Unix socket's backlog is full. TCP tries again by itself.
    loop_.After(kBacklogDelay, IfAlive(this, [address](Connection& self) {
                  self.EndLater(self.Connect(address));
                }));
    return OkStatus();
  }
  HCCL_RETURN_IF_ERROR(CheckUser(socket.get()));
  return Watch(std::move(socket));
}

Status Connection::Watch(Fd socket) {
  const int on = 1;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  HCCL_ASSIGN_OR_RETURN(watch_,
                        loop_.WatchEdges(socket.get(), IfAlive(this, &Connection::OnReady)));
  socket_ = std::move(socket);
  return OkStatus();
}

void Connection::SetHandlers(MessageHandler on_message, EndHandler on_end) {
  on_message_ = std::move(on_message);
  on_end_ = std::move(on_end);
}

void Connection::Send(MessageType type, absl::string_view body, int fd) {
  outgoing_ += BytesOf(Header{type, static_cast<uint32_t>(body.size())});
  outgoing_.append(body.data(), body.size());
  if (fd >= 0) outgoing_fd_ = fd;
  Write();
}

Fd Connection::Detach() {
  watch_.reset();
  on_end_ = nullptr;
  return std::move(socket_);
}

void Connection::OnReady() {
  Write();
  const Status status = Read();
  if (!status.ok()) End(status);
}

// Read reports a write error, after it has delivered the messages that the other end had sent.
void Connection::Write() {
  while (socket_.valid() && write_error_ == 0 && written_ < outgoing_.size()) {
    const ssize_t sent =
        SendWithFd(socket_.get(), std::span(outgoing_).subspan(written_), outgoing_fd_);
    if (sent < 0) {
      if (errno == EAGAIN) return;
      write_error_ = errno;
      shutdown(socket_.get(), SHUT_RD);
      return;
    }
    connected_ = true;
    outgoing_fd_ = -1;
    written_ += sent;
  }
  if (written_ == outgoing_.size()) {
    outgoing_ = std::string();
    written_ = 0;
  }
}

Status Connection::Read() {
  // Reading stops if the owner has dropped the connection, so that only this callback holds it.
  while (socket_.valid() && weak_from_this().use_count() > 1) {
    if (stage_ == Stage::kBody && received_ == incoming_.size() && received_ < body_length_) {
      incoming_.resize(std::min(body_length_, std::max(2 * received_, kFirstRoom)));
    }
    if (received_ == incoming_.size()) {
      HCCL_RETURN_IF_ERROR(Digest());
      continue;
    }
    const ssize_t got =
        ReceiveWithFd(socket_.get(), std::span(incoming_).subspan(received_), incoming_fd_);
    if (got > 0) {
      received_ += got;
    } else if (write_error_ != 0) {
      return Broken(write_error_);
    } else if (got == 0) {
      end_reason_ = EndReason::kClosed;
      closed_in_order_ = true;
      return Error(hcclRemoteError, "the connection was closed");
    } else {
      return errno == EAGAIN ? OkStatus() : Broken(errno);
    }
  }
  return OkStatus();
}

// Handles the token, header or body that has just been read, and prepares to read what follows.
Status Connection::Digest() {
  const std::string complete = std::exchange(incoming_, std::string(sizeof(Header), '\0'));
  absl::string_view bytes = complete;
  received_ = 0;
  switch (std::exchange(stage_, Stage::kHeader)) {
    case Stage::kToken:
      if (!SameToken(*Take<Token>(bytes), token_)) return Error(hcclRemoteError, "wrong token");
      break;
    case Stage::kHeader: {
      const Header header = *Take<Header>(bytes);
      if (header.length > kLongestMessage) return Error(hcclRemoteError, "a message is too long");
      incoming_type_ = header.type;
      body_length_ = header.length;
      incoming_.clear();
      stage_ = Stage::kBody;
      break;
    }
    case Stage::kBody: {
      Message message = {incoming_type_, bytes, std::move(incoming_fd_)};
      // The handler is copied, since it may replace itself.
      if (const MessageHandler handler = on_message_) handler(shared_from_this(), message);
    }
  }
  return OkStatus();
}

void Connection::EndLater(const Status& why) {
  if (!why.ok()) loop_.Post(IfAlive(this, [why](Connection& self) { self.End(why); }));
}

void Connection::End(const Status& why) {
  const EndHandler handler = on_end_;
  Detach();
  if (handler) handler(shared_from_this(), why);
}

}  // namespace hccl
