// One socket of a TCP link: the records that wait to be written, and the one that is coming in.
#pragma once

#include <optional>
#include <span>

#include "transport/network/receiver.h"
#include "transport/tcp/common_state.h"
#include "transport/tcp/send_queue.h"

namespace hccl::tcp {

class TcpLink;

// Closes the socket with an RST, so that the kernel sends no more of what it holds.
void ResetSocket(Fd& socket);

class TcpConnection final : public network::EventHandler {
 public:
  TcpConnection(CommonState& common, TcpLink& link, int path);
  TcpConnection(const TcpConnection&) = delete;

  // The socket may still be connecting. Unless it is `authenticated`, a kHello must come first.
  Status Open(Fd socket, bool authenticated);
  // These two close it with a FIN and with an RST. Records that wait are dropped.
  void Shutdown();
  void Reset();

  bool authenticated() const { return authenticated_; }
  bool receives_large_frames() const { return large_frames_; }
  bool blocked() const { return blocked_; }

  // Returns false if the queue is full, or the socket can no longer be written.
  bool Queue(const SendQueue::Record& record);
  // Returns whether anything happened.
  bool Write();
  // These two return whether the peer's kernel has acknowledged every frame and every ack that the
  // peer waits for, or every record.
  bool AwaitedRecordsAreDelivered() const;
  bool AllIsDelivered() const { return send_queue_.empty() && Unacknowledged() == 0; }
  // Returns how long the kernel has been retransmitting with no answer, as seen by calls of this.
  std::optional<rails::Clock::duration> Silence(rails::Clock::time_point now);

  enum class ReadResult : uint8_t { kNothing, kAll, kMaybeMore };
  ReadResult Read();
  void ReadAll();

  bool OnEvents(uint32_t events) override;

 private:
  bool open() const { return socket_.valid(); }
  void Detach();
  void End(int error_number);
  size_t Unacknowledged() const;
  void SetBlocked(bool blocked);
  void EndWrites();
  void FailWrites(int error_number);

  void Parse(std::span<const std::byte> bytes);
  void OnHeader();

  CommonState& common_;
  TcpLink& link_;
  const int path_;
  Fd socket_;
  bool authenticated_ = false;
  std::optional<rails::Clock::time_point> silent_since_;

  SendQueue send_queue_;
  bool writable_ = false;
  bool blocked_ = false;        // The socket is full, and epoll watches for room.
  int write_error_ = 0;         // Reported once all that had arrived has been read.
  size_t unawaited_bytes_ = 0;  // Written since the last record that the peer waits for.

  Header header_;  // The header of the incoming record, or of the last one.
  size_t header_bytes_ = 0;
  network::PartialFrame body_;
  bool large_frames_ = false;  // The last frame was too large for staging.
};

}  // namespace hccl::tcp
