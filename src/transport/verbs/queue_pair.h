// One RC queue pair: its connection, its teardown, and a send queue that batches work requests,
// signals them selectively and never overflows.
#pragma once

#include <atomic>
#include <optional>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "transport/verbs/device.h"
#include "transport/verbs/endpoint.h"

namespace hccl::verbs {

class VerbsLink;

class QueuePair {
 public:
  // The context of a work request, which says what to do when it completes or fails.
  struct WrContext {
    // The link is told of a kRequest, and its loopback of a kLoopback.
    enum class Kind : uint8_t { kNothing, kRequest, kLoopback };
    Kind kind = Kind::kNothing;
    network::Request request;
    // For a READ into a GPU, these are its region and its last byte.
    network::Region* on_device = nullptr;
    std::byte* last_byte = nullptr;
    network::Buffer message;  // It holds a message that is not inline.
  };

  // Larger inline messages would bloat every WQE.
  static constexpr uint32_t kMostInlineBytes = 256;
  // The path() of a queue pair that is connected to itself.
  static constexpr int kLoopback = -1;

  // A failed completion has no valid opcode, so wr_id tells the queues apart. A send's is odd, and
  // a receive's is the address of its buffer.
  static bool IsSendQueueId(uint64_t id) { return (id & 1) != 0; }

  static StatusOr<std::unique_ptr<QueuePair>> Create(Device& device, VerbsLink& link, int path);
  QueuePair(const QueuePair&) = delete;
  ~QueuePair();

  Device& device() const { return device_; }
  VerbsLink& link() const { return link_; }
  int path() const { return path_; }
  ibv_qp* handle() const { return queue_pair_.get(); }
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
  // It returns false if the message needs a buffer, and there is none. With `write`, a WRITE goes
  // first, so it needs room for two. If it is `needed`, delivered() waits for it.
  bool Send(const network::Header& header, std::span<const std::byte> body, bool needed,
            const network::Transfer* write = nullptr, const network::Request& request = {});
  void Read(const network::Transfer& transfer, WrContext context);
  void Write(const network::Transfer& transfer);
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
  struct WorkRequest;
  WorkRequest& Add(ibv_wr_opcode opcode, const ibv_sge& piece, WrContext context);
  void AddTransfer(ibv_wr_opcode opcode, const network::Transfer& transfer, WrContext context);
  // Returns where the message belongs: in the context's buffer, or else in the request.
  std::byte* AddSend(size_t bytes, WrContext context);
  void CountTransfer();
  void SignalLast();
  ibv_ah_attr RouteTo(const Endpoint& peer) const;
  Status Modify(ibv_qp_attr attributes, int mask);
  void JoinConnector();

  Device& device_;
  VerbsLink& link_;
  const int path_;
  std::vector<network::Buffer> receives_;  // Those of its own queue, which must outlast it.
  // There is one for each send-queue entry. One entry is kept free for Drain's marker.
  std::vector<WrContext> contexts_;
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

  struct WorkRequest {
    ibv_send_wr work;
    ibv_sge piece;
    std::array<std::byte, kMostInlineBytes> inline_bytes;
  };
  // It never outgrows its capacity, since requests point at each other.
  std::vector<WorkRequest> batch_;
  bool batch_is_awaited_ = false;
  int unsignalled_transfers_ = 0;
  // Counts of requests.
  uint64_t added_ = 0;
  uint64_t completed_ = 0;
  uint64_t last_signalled_ = 0;
  uint64_t last_needed_ = 0;
};

}  // namespace hccl::verbs
