// One socket of a TCP link: the records that wait to be written, and the one that is coming in.
#pragma once

#include <optional>
#include <span>

#include "absl/functional/function_ref.h"
#include "transport/tcp/common_state.h"
#include "transport/tcp/send_queue.h"

namespace hccl::tcp {

class TcpLane;

class TcpConnection final : public EventHandler {
 public:
  TcpConnection(CommonState& common, TcpLink& link, int path);
  TcpConnection(const TcpConnection&) = delete;
  ~TcpConnection() { Close(); }

  // The socket may still be connecting. Unless it is `authenticated`, a kHello must come first.
  Status Open(Fd socket, bool authenticated);
  void Close();
  // Closes the socket with an RST, so that the kernel sends no more of what it holds.
  void Reset();

  int path() const { return path_; }
  bool open() const { return socket_.valid(); }
  bool authenticated() const { return authenticated_; }
  bool writable() const { return writable_; }
  bool blocked() const { return blocked_; }
  bool has_records() const { return !send_queue_.empty(); }
  bool has_frames() const { return unwritten_frames_ > 0; }

  void Queue(const SendQueue::Record& record);
  // Returns whether anything happened.
  bool Write();
  // These two return whether the peer's kernel has acknowledged every frame, or every record.
  bool FramesAreDelivered() const {
    return !has_frames() && Unacknowledged() <= bytes_after_frames_;
  }
  bool AllIsDelivered() const { return !has_records() && Unacknowledged() == 0; }
  // Returns how long the kernel has been retransmitting with no answer, as seen by calls of this.
  std::optional<rails::Clock::duration> Silence(rails::Clock::time_point now);

  enum class ReadResult : uint8_t { kNothing, kAll, kMaybeMore };
  ReadResult Read();
  void ReadAll();
  // Discards the rest of the incoming frame, because a retransmitted copy has replaced it.
  void SkipFrame(size_t remaining);

  bool OnEvents(uint32_t events) override;

 private:
  size_t Unacknowledged() const;
  void SetBlocked(bool blocked);
  void EndWrites();
  void FailWrites(int error_number);

  void Parse(std::span<const std::byte> bytes);
  Status OnHeader();
  void Fill(size_t bytes);

  CommonState& common_;
  TcpLink& link_;
  const int path_;
  Fd socket_;
  bool authenticated_ = false;
  std::optional<rails::Clock::time_point> silent_since_;

  SendQueue send_queue_;
  bool writable_ = false;
  bool blocked_ = false;           // The socket is full, and epoll watches for room.
  int write_error_ = 0;            // Reported once all that had arrived has been read.
  size_t unwritten_frames_ = 0;    // Counts the frames in the send queue.
  size_t bytes_after_frames_ = 0;  // Bytes of other records written since the last frame.

  RecordHeader header_;  // The header of the incoming record, or of the last one.
  size_t header_bytes_ = 0;
  TcpLane* filling_ = nullptr;  // The lane whose frame the next bytes belong to, if any.
  uint64_t filling_number_ = 0;
  size_t to_skip_ = 0;         // Bytes of a duplicate that are yet to be discarded.
  bool large_frames_ = false;  // The last frame was too large for staging.
};

}  // namespace hccl::tcp
