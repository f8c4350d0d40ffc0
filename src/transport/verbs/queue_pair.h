// One RC queue pair: its connection, its teardown, and a send queue that batches work requests,
// signals them selectively and never overflows.
#pragma once

#include <atomic>
#include <optional>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "transport/verbs/device.h"

namespace hccl::verbs {

class VerbsLink;

class QueuePair {
 public:
  // The context of a work request, which says what to do when it completes or fails.
  struct WrContext {
    enum class Kind : uint8_t { kNothing, kFrame, kRead, kLoopback };
    Kind kind = Kind::kNothing;
    uint16_t lane = 0;
    uint64_t number = 0;
    Buffer* buffer = nullptr;   // The frame's buffer, unless the frame is small.
    Buffer* staging = nullptr;  // A bounce buffer, for a small message that is not inline.
  };

  // The path() of a queue pair that is connected to itself.
  static constexpr int kLoopback = -1;

  // A failed completion has no valid opcode, so wr_id tells the queues apart. A send's is odd, and
  // a receive's is the address of its Buffer.
  static bool IsSendQueueId(uint64_t id) { return (id & 1) != 0; }

  static StatusOr<std::unique_ptr<QueuePair>> Create(Device& device, VerbsLink& link, int path);
  QueuePair(const QueuePair&) = delete;
  ~QueuePair();

  Device& device() const { return device_; }
  VerbsLink& link() const { return link_; }
  int path() const { return path_; }
  const Endpoint& endpoint() const { return own_; }

  Status Connect(const Endpoint& peer);
  // On RoCE the kernel first asks the network for the peer's MAC address, and waits a second if the
  // rail is dead. So this connects on a thread of its own, while other rails carry on.
  void ConnectSoon(const Endpoint& peer) { peer_ = peer; }
  bool connecting() const { return peer_.has_value(); }
  // Advances the connection that ConnectSoon asked for, and returns its result exactly once.
  std::optional<Status> PollConnection();

  // These add a request to the batch, and need room.
  bool has_room(size_t requests = 1) const {
    return added_ - completed_ + requests < contexts_.size();
  }
  // `message` must last until Post. False if it needs a buffer, and there is none.
  bool SendSmall(Tag tag, std::span<const std::byte> message, WrContext context, bool needed);
  void SendBuffer(Tag tag, size_t message_bytes, const WrContext& context);
  void Read(uint64_t address, uint32_t remote_key, std::span<std::byte> destination,
            const Pinned& pinned, const WrContext& context);
  void Write(std::span<const std::byte> source, const Pinned& pinned, uint64_t address,
             uint32_t remote_key);
  // Its completion tells that the path works, and that all requests so far are done.
  void Probe();
  // Probes with a full packet, because a switch with too small an MTU passes an empty one.
  void ProbeAtFullSize();
  bool has_batch() const { return !batch_.empty(); }
  int Post();  // Returns an error number, or 0.

  // Retires the requests up to the one that this id names.
  void Complete(uint64_t id, absl::FunctionRef<void(const WrContext&)> run);
  void CompleteAll(absl::FunctionRef<void(const WrContext&)> run) { Complete(added_ << 1, run); }
  // Returns whether the peer's NIC has acknowledged every frame, and every ack that the peer waits
  // for.
  bool delivered() const { return completed_ >= last_needed_; }
  bool will_confirm() const { return last_signalled_ >= last_needed_; }
  bool has_sent() const { return has_sent_; }  // Probes do not count.
  // Every request that will give a completion has given it.
  bool quiet() const { return completed_ >= last_signalled_; }

  // Ends all access to memory, by either end. Outstanding requests then complete as failures.
  void Halt();
  bool halted() const { return halted_; }
  void OnLastReceive() { last_receive_taken_ = true; }
  // Returns whether a halted queue pair may be destroyed. Poll completions and events before each
  // call.
  bool Drain(rails::Clock::time_point now);

 private:
  QueuePair(Device& device, VerbsLink& link, int path, Owned<ibv_qp> queue_pair,
            uint32_t inline_bytes);
  ibv_send_wr& Add(ibv_wr_opcode opcode, const ibv_sge& piece, const WrContext& context);
  ibv_send_wr& AddSend(Tag tag, const ibv_sge& piece, const WrContext& context);
  void SignalLast();
  ibv_ah_attr RouteTo(const Endpoint& peer) const;
  Status Modify(ibv_qp_attr attributes, int mask);
  void JoinConnector();

  Device& device_;
  VerbsLink& link_;
  const int path_;
  Owned<ibv_qp> queue_pair_;
  const uint32_t inline_bytes_;
  // These are copies, because the port's values may change while the connector thread runs.
  const Endpoint own_;
  const uint8_t gid_index_;

  std::optional<Endpoint> peer_;
  std::thread connector_;
  std::atomic<bool> connector_done_ = false;
  // Only the connector thread uses these two until it is joined.
  Status connection_;
  bool connected_ = false;

  bool halted_ = false;
  bool last_receive_taken_;
  bool marker_posted_ = false;
  rails::Clock::time_point drain_deadline_;

  struct Request {
    ibv_send_wr work;
    ibv_sge piece;
  };
  std::vector<Request> batch_;  // Never outgrows its capacity, since requests point at each other.
  bool has_sent_ = false;
  bool batch_is_awaited_ = false;
  int unsignalled_reads_ = 0;
  // One for each send-queue entry. One entry is kept free for Drain's marker.
  std::vector<WrContext> contexts_;
  // Counts of requests.
  uint64_t added_ = 0;
  uint64_t completed_ = 0;
  uint64_t last_signalled_ = 0;
  uint64_t last_needed_ = 0;
};

}  // namespace hccl::verbs
