#include "transport/verbs/device.h"

#include <algorithm>
#include <bit>

#include "base/parse.h"

namespace hccl::verbs {
namespace {

constexpr size_t kSharedQueueBudget = 12 << 20;
// Between two of a rank's polls, a peer may send this many messages for each slot: a frame and an
// advertisement on each of two channels.
constexpr size_t kMessagesPerSlot = 4;
// Registering is slow, so the pool grows by multiples of this.
constexpr size_t kBuffersPerStep = 128;
constexpr size_t kMostUnhandledEvents = 64;

}  // namespace

StatusOr<std::unique_ptr<Device>> Device::Open(CommonState& common, int index, Port port,
                                               size_t sharers) {
  // Transfers come already split into frames, so no request is larger than this.
  const size_t slot_bytes = common.network.shape.slot_bytes;
  if (std::max(kMessageBytes, slot_bytes) > port.attributes.max_msg_sz) {
    return Error(hcclSystemError, "its largest message, %s, cannot hold a frame of %s",
                 FormatBytes(port.attributes.max_msg_sz), FormatBytes(slot_bytes));
  }
  HCCL_ASSIGN_OR_RETURN(ibv_pd* const domain, common.domains.Add(port));
  std::unique_ptr<Device> device(new Device(common, index, std::move(port), domain, sharers));
  const Status made = device->CreateQueues();
  if (made.ok()) return device;
  device.reset();
  common.domains.RemoveLast();
  return made;
}

Device::Device(CommonState& common, int index, Port port, ibv_pd* domain, size_t sharers)
    : common_(common),
      index_(index),
      port_(std::move(port)),
      domain_(domain),
      sharers_(sharers),
      frames_per_link_(network::WindowFor(
          rails::SlotsOfLink(common.network.shape, common.network.bonding.plan))) {
  unhandled_events.reserve(kMostUnhandledEvents);
}

Status Device::CreateQueues() {
  const Library& library = common_.library;
  const ibv_device_attr& limits = port_.limits;
  const RailPlan& plan = common_.network.bonding.plan;
  const size_t budget = std::min(kSharedQueueBudget, plan.pinnable_bytes / 8) / plan.workers;
  receive_queue_depth_ = std::min(std::max(ShareOf(budget / kMessageBytes), frames_per_link_),
                                  LongestQueue(limits.max_srq_wr));
  ibv_srq_init_attr wanted{
      .attr = {.max_wr = static_cast<uint32_t>(receive_queue_depth_), .max_sge = 1}};
  // An older provider may lack the call although the kernel has the feature.
  if (limits.max_srq > 0)
    receive_queue_ = {library.create_srq(domain_, &wanted), {library.destroy_srq}};
  if (!has_shared_queue()) {
    receive_queue_depth_ =
        std::min(kMessagesPerSlot * common_.network.shape.slots, LongestQueue(limits.max_qp_wr));
  }
  // There is room for a write and a send for every outgoing frame. Whatever does not fit waits.
  send_queue_depth_ = std::min(2 * frames_per_link_ + 16, LongestQueue(limits.max_qp_wr));
  // A queue pair that fails completes all of its requests, signalled or not.
  const size_t shared = has_shared_queue() ? receive_queue_depth_ : 0;
  return completions_.Open(
      library, port_,
      {.shared = shared, .per_queue_pair = send_queue_depth_ + receive_queue_depth_ - shared});
}

StatusOr<ibv_qp_init_attr> Device::MakeRoom() {
  HCCL_RETURN_IF_ERROR(failure_);
  HCCL_ASSIGN_OR_RETURN(ibv_cq* const queue, completions_.FindRoom());
  const auto own_receives = static_cast<uint32_t>(has_shared_queue() ? 0 : receive_queue_depth_);
  unhandled_completions.reserve(std::bit_ceil(
      receive_queue_depth_ + (queue_pairs_.size() + 1) * (send_queue_depth_ + own_receives)));
  return ibv_qp_init_attr{.send_cq = queue,
                          .recv_cq = queue,
                          .srq = receive_queue_.get(),
                          .cap = {.max_send_wr = send_queue_depth_,
                                  .max_recv_wr = own_receives,
                                  .max_send_sge = 1,
                                  .max_recv_sge = own_receives > 0 ? 1U : 0U},
                          .qp_type = IBV_QPT_RC};
}

void Device::Add(ibv_qp& handle, QueuePair& queue_pair) {
  queue_pairs_[handle.qp_num] = &queue_pair;
  completions_.CountUser(handle.send_cq, 1);
}

void Device::Remove(const ibv_qp& handle) {
  queue_pairs_.erase(handle.qp_num);
  completions_.CountUser(handle.send_cq, -1);
}

Status Device::PostReceivesFor(ibv_qp& handle, std::vector<network::Buffer>& own) {
  if (!has_shared_queue()) return PostUpTo(receive_queue_depth_, own, &handle);
  const size_t each = kMessagesPerSlot * common_.network.shape.slots;
  const size_t wanted = frames_per_link_ + ShareOf(queue_pairs_.size() * each);
  const Status posted = PostUpTo(std::min(wanted, receive_queue_depth_), shared_receives_, nullptr);
  // A queue that is shallower than wanted only makes senders retry.
  return shared_receives_.empty() ? posted : OkStatus();
}

Status Device::PostUpTo(size_t count, std::vector<network::Buffer>& posted, ibv_qp* handle) {
  network::BufferPool& pool = common_.receive_buffers;
  if (const size_t have = posted.size() + pool.available(); have < count) {
    const size_t steps = (count - have + kBuffersPerStep - 1) / kBuffersPerStep;
    HCCL_RETURN_IF_ERROR(pool.GrowTo(pool.size() + steps * kBuffersPerStep));
  }
  while (posted.size() < count) {
    HCCL_RETURN_IF_ERROR(PostReceive(*posted.emplace_back(pool.Take()), handle));
  }
  return OkStatus();
}

Status Device::PostReceive(const network::BufferPool::Slot& buffer, ibv_qp* handle) {
  ibv_sge piece = {reinterpret_cast<uintptr_t>(buffer.data), kMessageBytes, LocalKeyOf(buffer)};
  ibv_recv_wr request = {reinterpret_cast<uintptr_t>(&buffer), nullptr, &piece, 1};
  ibv_recv_wr* refused = nullptr;
  const int error = has_shared_queue() ? ibv_post_srq_recv(receive_queue_.get(), &request, &refused)
                                       : ibv_post_recv(handle, &request, &refused);
  return error == 0 ? OkStatus() : SystemError("cannot post a receive buffer", error);
}

void Device::Fail(const Status& cause) {
  failure_.Update(cause);
  common_.domains.Retire(index_);
}

}  // namespace hccl::verbs
