#include "transport/verbs/device.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/parse.h"
#include "transport/verbs/queue_pair.h"

namespace hccl::verbs {
namespace {

constexpr size_t kWindowBudget = 8 << 20;
constexpr size_t kLargestWindow = 1024;
constexpr size_t kMostUnhandledEvents = 64;

}  // namespace

StatusOr<std::unique_ptr<Device>> Device::Open(CommonState& common, int index, Port port,
                                               size_t sharers) {
  // Transfers come already split into frames, so no request is larger than this.
  if (sizeof(Header) + common.body_bytes > port.attributes.max_msg_sz) {
    return Error(hcclSystemError, "its largest message, %s, cannot hold a frame of %s",
                 FormatBytes(port.attributes.max_msg_sz), FormatBytes(common.shape.slot_bytes));
  }
  HCCL_ASSIGN_OR_RETURN(ibv_pd* const domain, common.domains.Add(port));
  std::unique_ptr<Device> device(new Device(common, index, std::move(port), domain));
  const Status made = device->CreateQueues(sharers);
  if (made.ok()) return device;
  device.reset();
  common.domains.RemoveLast();
  return made;
}

Device::Device(CommonState& common, int index, Port port, ibv_pd* domain)
    : common_(common),
      index_(index),
      port_(std::move(port)),
      domain_(domain),
      frames_per_link_(rails::SlotsOfLink(common.shape, common.bonding.plan)) {
  unhandled_events.reserve(kMostUnhandledEvents);
}

Status Device::CreateQueues(size_t sharers) {
  const Library& library = common_.library;
  const ibv_device_attr& limits = port_.limits;
  const size_t slots = common_.shape.slots;
  // An older provider may lack the call although the kernel has the feature.
  const bool has_srq = limits.max_srq > 0 && CreateSharedReceiveQueue(sharers);
  // Each peer then pins buffers of its own, so it gets only what one lane has in flight.
  if (!has_srq) window_ = std::min(slots, LongestQueue(limits.max_qp_wr));
  // There is room for every outgoing frame, a READ for every incoming one, and some acks.
  send_queue_depth_ =
      std::min<size_t>(2 * (frames_per_link_ + kSpareReceives), LongestQueue(limits.max_qp_wr));
  // A queue pair that fails completes all of its requests, signalled or not.
  return completions_.Open(library, port_,
                           {.shared = has_srq ? window_ : 0,
                            .per_queue_pair = send_queue_depth_ + (has_srq ? 0 : window_)});
}

bool Device::CreateSharedReceiveQueue(size_t sharers) {
  const size_t slots = common_.shape.slots;
  window_ =
      std::max(common_.shape.lanes * slots + kSpareReceives,
               std::min(kWindowBudget / (sizeof(Header) + common_.body_bytes), kLargestWindow));
  // A device gets twice its share, because small frames are not striped and other rails may fail.
  window_ = std::min({window_, std::max(2 * window_ / sharers, slots + kSpareReceives),
                      LongestQueue(port_.limits.max_srq_wr)});
  ibv_srq_init_attr wanted{.attr = {.max_wr = static_cast<uint32_t>(window_), .max_sge = 1}};
  receive_queue_ = {common_.library.create_srq(domain_, &wanted), {common_.library.destroy_srq}};
  return receive_queue_ != nullptr;
}

StatusOr<ibv_qp_init_attr> Device::MakeRoom() {
  HCCL_RETURN_IF_ERROR(failure_);
  HCCL_ASSIGN_OR_RETURN(ibv_cq* const queue, completions_.FindRoom());
  const size_t members = queue_pairs_.size() + 1;
  const auto own_receives = static_cast<uint32_t>(receive_queue_ == nullptr ? window_ : 0);
  unhandled_completions.reserve(
      std::bit_ceil(window_ + members * (send_queue_depth_ + own_receives)));
  unfilled_.reserve(std::bit_ceil(members));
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
  Member member = {&queue_pair, &handle};
  if (receive_queue_ == nullptr) member.receives.reserve(window_);
  queue_pairs_[handle.qp_num] = std::move(member);
  completions_.CountUser(handle.send_cq, 1);
  if (receive_queue_ == nullptr) unfilled_.push_back(handle.qp_num);
}

// Not every provider gives a completion for each receive that it flushes.
void Device::Remove(const ibv_qp& handle) {
  for (Buffer* buffer : queue_pairs_.at(handle.qp_num).receives) {
    --posted_;
    GiveBackReceived(buffer);
  }
  queue_pairs_.erase(handle.qp_num);
  std::erase(unfilled_, handle.qp_num);
  completions_.CountUser(handle.send_cq, -1);
}

Buffer* Device::TakeReceived(const ibv_wc& completion) {
  if (QueuePair::IsSendQueueId(completion.wr_id)) return nullptr;
  auto* buffer = reinterpret_cast<Buffer*>(completion.wr_id);  // NOLINT(performance-no-int-to-ptr)
  if (receive_queue_ == nullptr) {
    const auto found = queue_pairs_.find(completion.qp_num);
    if (found == queue_pairs_.end()) return nullptr;
    std::erase(found->second.receives, buffer);
    if (std::ranges::count(unfilled_, found->first) == 0) unfilled_.push_back(found->first);
  }
  --posted_;
  return buffer;
}

Status Device::RefillReceiveQueue() {
  while (wants_receives()) {
    Member* const member = receive_queue_ != nullptr ? nullptr : &queue_pairs_.at(unfilled_.back());
    if (member != nullptr && (member->receives.size() >= window_ || member->queue_pair->halted())) {
      unfilled_.pop_back();
      continue;
    }
    HCCL_ASSIGN_OR_RETURN(const size_t count, PostReceives(member));
    if (count > 0) continue;
    // Buffers are short, so the queue that has the fewest gets the next.
    std::ranges::sort(unfilled_, std::greater(),
                      [&](uint32_t number) { return queue_pairs_.at(number).receives.size(); });
    break;
  }
  return OkStatus();
}

StatusOr<size_t> Device::PostReceives(Member* member) {
  constexpr size_t kBatch = 16;
  const auto message_bytes = static_cast<uint32_t>(sizeof(Header) + common_.body_bytes);
  const auto has_room = [&] {
    return member != nullptr ? member->receives.size() < window_ : wants_receives();
  };
  std::array<ibv_sge, kBatch> pieces;
  std::array<ibv_recv_wr, kBatch> requests;
  ibv_recv_wr* first = nullptr;
  size_t count = 0;
  for (; count < kBatch && has_room(); ++count, ++posted_, ++held_) {
    Buffer* buffer = common_.receive_pool.Take();
    if (buffer == nullptr) break;
    buffer->device = index_;
    if (member != nullptr) member->receives.push_back(buffer);
    pieces[count] = {reinterpret_cast<uintptr_t>(buffer->message), message_bytes,
                     buffer->pinned->local_key(index_)};
    requests[count] = {reinterpret_cast<uintptr_t>(buffer), first, &pieces[count], 1};
    first = &requests[count];
  }
  if (first == nullptr) return count;
  ibv_recv_wr* refused = nullptr;
  const int error = member != nullptr ? ibv_post_recv(member->handle, first, &refused)
                                      : ibv_post_srq_recv(receive_queue_.get(), first, &refused);
  if (error != 0) return SystemError("cannot post receive buffers", error);
  return count;
}

Status Device::CanReceive() const {
  const auto is_starved = [&](uint32_t number) {
    const Member& member = queue_pairs_.at(number);
    return member.receives.empty() && !member.queue_pair->halted();
  };
  const bool starves = receive_queue_ != nullptr ? posted_ == 0 && in_use()
                                                 : std::ranges::any_of(unfilled_, is_starved);
  return starves ? common_.receive_pool.refusal() : OkStatus();
}

void Device::Fail(const Status& cause) {
  failure_.Update(cause);
  common_.domains.Retire(index_);
  window_ = 0;
}

}  // namespace hccl::verbs
