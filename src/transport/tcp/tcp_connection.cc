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
constexpr size_t kShortStaging = 8 * sizeof(RecordHeader);

Status ConnectionLost(int error_number) {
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

// The send queue has room for every lane's frames and ack, and for a hello or a probe.
TcpConnection::TcpConnection(CommonState& common, TcpLink& link, int path)
    : common_(common),
      link_(link),
      path_(path),
      send_queue_(WindowFor(rails::SlotsOfLink(common.shape, common.bonding.plan)) +
                  2 * common.shape.lanes + 1) {}

Status TcpConnection::Open(Fd socket, bool authenticated) {
  const int on = 1;
  if (setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) != 0) {
    return SystemError("setting TCP_NODELAY");
  }
  HCCL_RETURN_IF_ERROR(common_.Watch(socket, this));
  socket_ = std::move(socket);
  authenticated_ = authenticated;
  writable_ = true;
  return OkStatus();
}

void TcpConnection::Close() {
  EndWrites();
  if (filling_ != nullptr) std::exchange(filling_, nullptr)->AbandonFrame(filling_number_);
  header_bytes_ = to_skip_ = bytes_after_frames_ = 0;
  write_error_ = 0;
  authenticated_ = false;
  silent_since_.reset();
  common_.epoll.Unwatch(socket_.get());
  socket_.Close();
}

void TcpConnection::Reset() {
  const linger at_once{.l_onoff = 1};
  if (open()) setsockopt(socket_.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
  Close();
}

void TcpConnection::Queue(const SendQueue::Record& record) {
  if (!writable_) return;
  send_queue_.Push(record);
  if (record.header.is_frame()) ++unwritten_frames_;
}

bool TcpConnection::Write() {
  bool moved = false;
  while (writable_) {
    link_.QueueAcks(*this);
    if (send_queue_.empty()) {
      SetBlocked(false);
      break;
    }
    std::array<iovec, kPiecesPerWrite> storage;
    const ssize_t written = SendPieces(socket_.get(), send_queue_.Gather(storage));
    if (written < 0) {
      if (errno != EAGAIN && errno != EINTR) {
        FailWrites(errno);
        return true;
      }
      SetBlocked(true);
      break;
    }
    moved = true;
    send_queue_.Consume(written, [this](const RecordHeader& header) {
      if (header.is_frame()) --unwritten_frames_;
      bytes_after_frames_ = header.is_frame() ? 0 : bytes_after_frames_ + sizeof header;
      link_.OnWritten(header);
    });
  }
  return moved;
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
  unwritten_frames_ = 0;
  send_queue_.Clear();
}

// The connection ends only when the reader sees end-of-file, which the shutdown puts after the
// bytes that have already arrived.
void TcpConnection::FailWrites(int error_number) {
  write_error_ = error_number;
  EndWrites();
  link_.OnWritesEnded();
  shutdown(socket_.get(), SHUT_RDWR);
}

bool TcpConnection::OnEvents(uint32_t events) {
  const bool wrote = (events & EPOLLOUT) != 0 && Write();
  const bool read = (events & ~EPOLLOUT) != 0 && Read() != ReadResult::kNothing;
  if (read) link_.AfterRead();
  return wrote || read;
}

// One system call reads the rest of the current frame in place, and what follows into staging.
TcpConnection::ReadResult TcpConnection::Read() {
  if (!open()) return ReadResult::kNothing;
  const std::span<std::byte> direct =
      filling_ ? filling_->Unfilled(filling_number_) : std::span<std::byte>();
  const std::span<std::byte> staging(common_.staging.data(), large_frames_ && to_skip_ == 0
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
    const Status why = ConnectionLost(write_error_ != 0 || result == 0 ? write_error_ : errno);
    Close();
    link_.OnEnded(*this, why);
    return ReadResult::kAll;
  }

  const auto received = static_cast<size_t>(result);
  const size_t in_place = std::min(received, direct.size());
  if (in_place > 0) Fill(in_place);
  Parse(staging.first(received - in_place));
  return received == direct.size() + staging.size() ? ReadResult::kMaybeMore : ReadResult::kAll;
}

void TcpConnection::ReadAll() {
  while (Read() != ReadResult::kNothing) continue;
}

void TcpConnection::SkipFrame(size_t remaining) {
  filling_ = nullptr;
  to_skip_ = remaining;
}

void TcpConnection::Parse(std::span<const std::byte> bytes) {
  const auto move_into = [&bytes](std::span<std::byte> room) {
    const size_t size = std::min(room.size(), bytes.size());
    std::memcpy(room.data(), bytes.data(), size);
    bytes = bytes.subspan(size);
    return size;
  };
  while (!bytes.empty()) {
    if (filling_ != nullptr) {
      Fill(move_into(filling_->Unfilled(filling_number_)));
      continue;
    }
    const size_t skipped = std::min(to_skip_, bytes.size());
    to_skip_ -= skipped;
    bytes = bytes.subspan(skipped);
    header_bytes_ +=
        move_into(std::as_writable_bytes(std::span(&header_, 1)).subspan(header_bytes_));
    if (header_bytes_ < sizeof header_) return;
    header_bytes_ = 0;
    if (!authenticated_) {
      authenticated_ = true;
      if (link_.OnHello(*this, header_)) continue;
      Close();
      return link_.OnEnded(*this, Error(hcclRemoteError, "something else answered"));
    }
    if (const Status status = OnHeader(); !status.ok()) {
      return link_.Break(WithContext(status, "the peer broke the TCP link's protocol"));
    }
  }
}

Status TcpConnection::OnHeader() {
  if (header_.kind == RecordKind::kProbe) return OkStatus();
  if (!header_.is_frame() && header_.kind != RecordKind::kAck) {
    return Error(hcclRemoteError, "a record of unknown kind %#x", static_cast<int>(header_.kind));
  }
  if (header_.lane >= common_.shape.lanes) {
    return Error(hcclRemoteError, "a record for lane %d, with only %d lanes", header_.lane,
                 common_.shape.lanes);
  }
  TcpLane& lane = link_.lane(header_.lane);
  if (!header_.is_frame()) return lane.OnAck({header_.amount, header_.number});
  if (header_.amount > common_.shape.slot_bytes) {
    return Error(hcclRemoteError, "a frame of %d bytes, over the limit of %d", header_.amount,
                 common_.shape.slot_bytes);
  }
  const auto [disposition, number] = lane.BeginFrame(header_, *this);
  if (disposition == TcpLane::Disposition::kWithoutCredit) {
    return Error(hcclRemoteError, "a frame on lane %d without a credit", header_.lane);
  }
  large_frames_ = header_.amount > common_.staging.size();
  if (disposition == TcpLane::Disposition::kDuplicate) {
    to_skip_ = header_.amount;
    return OkStatus();
  }
  filling_ = &lane;
  filling_number_ = number;
  Fill(0);  // An empty frame is complete already.
  return OkStatus();
}

void TcpConnection::Fill(size_t bytes) {
  if (filling_->Fill(filling_number_, bytes)) filling_ = nullptr;
}

}  // namespace hccl::tcp
