#include "transport/tcp/tcp_connection.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <system_error>
#include <utility>

#include "transport/tcp/tcp_link.h"

namespace hccl::tcp {
namespace {

constexpr size_t kPiecesPerWrite = 64;
// Between large frames, a read stages only a few headers, because staged bytes are copied again.
constexpr size_t kShortStaging = 6 * sizeof(Header);

Status ConnectionLost(int error_number, bool authenticated) {
  if (error_number == ECONNREFUSED || (error_number == 0 && !authenticated)) {
    return Error(hcclRemoteError, "the peer refused a new TCP connection");
  }
  if (error_number == 0) return Error(hcclRemoteError, "the peer closed its TCP connection");
  return Error(hcclRemoteError, "the TCP connection to the peer failed: %s",
               std::generic_category().message(error_number));
}

// Joining small pieces here costs less than having the kernel fetch each one.
ssize_t SendPieces(int socket, std::span<iovec> pieces) {
  std::array<std::byte, 2048> joined;
  size_t size = 0;
  for (const iovec& piece : pieces) {
    if (piece.iov_len > joined.size() - size) {
      const msghdr message{.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
      return sendmsg(socket, &message, MSG_NOSIGNAL);
    }
    std::memcpy(&joined[size], piece.iov_base, piece.iov_len);
    size += piece.iov_len;
  }
  return send(socket, joined.data(), size, MSG_NOSIGNAL);
}

}  // namespace

void ResetSocket(Fd& socket) {
  const linger at_once{.l_onoff = 1};
  if (socket.valid()) setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
  socket.Close();
}

// The send queue has room for every lane's frames, and for some acks.
TcpConnection::TcpConnection(CommonState& common, TcpLink& link, int path)
    : common_(common),
      link_(link),
      path_(path),
      send_queue_(network::WindowFor(
                      rails::SlotsOfLink(common.context.shape, common.context.bonding.plan)) +
                  2 * common.context.shape.lanes + 1) {}

Status TcpConnection::Open(Fd socket, bool authenticated) {
  const int on = 1;
  if (setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) != 0) {
    return SystemError("setting TCP_NODELAY");
  }
  HCCL_RETURN_IF_ERROR(common_.context.Watch(socket.get(), this));
  socket_ = std::move(socket);
  authenticated_ = authenticated;
  writable_ = true;
  return OkStatus();
}

void TcpConnection::Detach() {
  EndWrites();
  body_.Abandon();
  header_bytes_ = unawaited_bytes_ = 0;
  write_error_ = 0;
  authenticated_ = false;
  silent_since_.reset();
  common_.context.epoll.Unwatch(socket_.get());
}

// With bytes unread, close alone would send only an RST.
void TcpConnection::Shutdown() {
  Detach();
  if (open()) shutdown(socket_.get(), SHUT_WR);
  socket_.Close();
}

void TcpConnection::Reset() {
  Detach();
  ResetSocket(socket_);
}

// Linux reports an RST that follows a FIN as EPIPE.
void TcpConnection::End(int error_number) {
  if (error_number == EPIPE) error_number = 0;
  const Status why = ConnectionLost(error_number, authenticated_);
  Detach();
  socket_.Close();
  link_.OnEnded(path_, why, /*by_peer=*/error_number == 0 || error_number == ECONNREFUSED);
}

bool TcpConnection::Queue(const SendQueue::Record& record) {
  if (!writable_ || send_queue_.full()) return false;
  send_queue_.Push(record);
  return true;
}

bool TcpConnection::Write() {
  bool moved = false;
  while (!send_queue_.empty()) {
    std::array<iovec, kPiecesPerWrite> storage;
    const ssize_t written = SendPieces(socket_.get(), send_queue_.Gather(storage));
    if (written < 0) {
      if (errno != EAGAIN && errno != EINTR) {
        FailWrites(errno);
        return true;
      }
      SetBlocked(true);
      return moved;
    }
    moved = true;
    send_queue_.Consume(written, [this](const SendQueue::Record& record) {
      const bool is_awaited = record.header.is_frame() || record.request.has_awaited_ack;
      unawaited_bytes_ =
          is_awaited ? 0 : unawaited_bytes_ + sizeof record.header + record.payload.size();
      link_.OnCompleted(record.request, /*succeeded=*/true);
    });
    link_.OnWritten();
  }
  SetBlocked(false);
  return moved;
}

// A socket that has failed holds records that the link has yet to take back.
bool TcpConnection::AwaitedRecordsAreDelivered() const {
  return !authenticated_ ||
         (writable_ && send_queue_.empty() && Unacknowledged() <= unawaited_bytes_);
}

size_t TcpConnection::Unacknowledged() const {
  int bytes = 0;
  return open() && ioctl(socket_.get(), SIOCOUTQ, &bytes) == 0 ? bytes : 0;
}

// The kernel's retransmission counts allow for the round trip. They stay low while the host of a
// peer that has stopped reading still answers, so that case is left to HCCL_TIMEOUT.
std::optional<rails::Clock::duration> TcpConnection::Silence(rails::Clock::time_point now) {
  tcp_info info{};
  socklen_t size = sizeof info;
  if (!open() || getsockopt(socket_.get(), IPPROTO_TCP, TCP_INFO, &info, &size) != 0 ||
      std::max(info.tcpi_retransmits, info.tcpi_probes) < 2) {
    silent_since_.reset();
    return std::nullopt;
  }
  const auto last_answer = now - std::chrono::milliseconds(info.tcpi_last_ack_recv);
  silent_since_ = std::max(silent_since_.value_or(now), last_answer);
  return now - *silent_since_;
}

void TcpConnection::SetBlocked(bool blocked) {
  if (std::exchange(blocked_, blocked) == blocked) return;
  if (!common_.SetEvents(socket_, this, blocked ? EPOLLIN | EPOLLOUT : EPOLLIN).ok()) {
    FailWrites(ENOMEM);  // Nothing else fails for a socket that is in the set.
  }
}

void TcpConnection::EndWrites() {
  writable_ = false;
  blocked_ = false;
  send_queue_.Clear([this](const SendQueue::Record& record) {
    link_.OnCompleted(record.request, /*succeeded=*/false);
  });
}

// The connection ends only when the reader has had the bytes that had already arrived. Shutting
// down the reading side makes sure of an end-of-file after them, and sends no FIN.
void TcpConnection::FailWrites(int error_number) {
  write_error_ = error_number;
  EndWrites();
  shutdown(socket_.get(), SHUT_RD);
}

bool TcpConnection::OnEvents(uint32_t events) {
  const bool wrote = (events & EPOLLOUT) != 0 && Write();
  const bool read = (events & ~EPOLLOUT) != 0 && Read() != ReadResult::kNothing;
  return wrote || read;
}

// One system call reads the rest of the current frame in place, and what follows into staging.
TcpConnection::ReadResult TcpConnection::Read() {
  if (!open()) return ReadResult::kNothing;
  const std::span<std::byte> direct = body_.unfilled;
  const std::span<std::byte> staging(common_.staging.data(), large_frames_ && body_.to_skip == 0
                                                                 ? kShortStaging
                                                                 : common_.staging.size());
  ssize_t result = 0;
  if (direct.empty()) {
    result = recv(socket_.get(), staging.data(), staging.size(), 0);
  } else {
    iovec pieces[] = {{direct.data(), direct.size()}, {staging.data(), staging.size()}};
    msghdr message{.msg_iov = pieces, .msg_iovlen = 2};
    result = recvmsg(socket_.get(), &message, 0);
  }
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return ReadResult::kNothing;
  if (result <= 0) {
    End(write_error_ != 0 || result == 0 ? write_error_ : errno);
    return ReadResult::kAll;
  }

  const auto received = static_cast<size_t>(result);
  const size_t in_place = std::min(received, direct.size());
  if (in_place > 0) body_.Fill(in_place);
  Parse(staging.first(received - in_place));
  return received == direct.size() + staging.size() ? ReadResult::kMaybeMore : ReadResult::kAll;
}

void TcpConnection::ReadAll() {
  while (Read() != ReadResult::kNothing) continue;
}

void TcpConnection::Parse(std::span<const std::byte> bytes) {
  const auto move_into = [&bytes](std::span<std::byte> room) {
    const size_t size = std::min(room.size(), bytes.size());
    std::memcpy(room.data(), bytes.data(), size);
    bytes = bytes.subspan(size);
    return size;
  };
  while (!bytes.empty() && open()) {
    if (!body_.unfilled.empty()) {
      body_.Fill(move_into(body_.unfilled));
      continue;
    }
    const size_t skipped = std::min(body_.to_skip, bytes.size());
    body_.to_skip -= skipped;
    bytes = bytes.subspan(skipped);
    header_bytes_ +=
        move_into(std::as_writable_bytes(std::span(&header_, 1)).subspan(header_bytes_));
    if (header_bytes_ < sizeof header_) return;
    header_bytes_ = 0;
    OnHeader();
  }
}

void TcpConnection::OnHeader() {
  if (!authenticated_) [[unlikely]] {
    authenticated_ = true;
    if (link_.OnHello(path_, header_)) return;
    Reset();
    return link_.OnEnded(path_, Error(hcclRemoteError, "something else answered"),
                         /*by_peer=*/true);
  }
  if (header_.kind == kProbe) return;
  if (header_.is_frame()) large_frames_ = header_.size > common_.staging.size();
  // No frame is written on a stream. Closing a path from here would read over the staged bytes.
  header_.written_on = {};
  link_.OnHeader(header_, body_);
}

}  // namespace hccl::tcp
