#include "transport/verbs/device.h"

#include <algorithm>
#include <array>

#include "base/parse.h"
#include "transport/verbs/queue_pair.h"

namespace hccl::verbs {
namespace {

constexpr size_t kWindowBudget = 8 << 20;
constexpr size_t kLargestWindow = 1024;
constexpr int kFirstCompletions = 4095;
// The size of a completion queue that cannot be resized. It serves a thousand peers.
constexpr int kFixedCompletions = (1 << 17) - 1;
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
  HCCL_RETURN_IF_ERROR(device->CreateQueues(sharers));
  return device;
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
  const size_t slots = common_.shape.slots;
  window_ =
      std::max(common_.shape.lanes * slots + kSpareReceives,
               std::min(kWindowBudget / (sizeof(Header) + common_.body_bytes), kLargestWindow));
  // A device gets twice its share, because small frames are not striped and other rails may fail.
  window_ = std::min(window_, std::max(2 * window_ / sharers, slots + kSpareReceives));
  window_ = std::min<size_t>({window_, static_cast<size_t>(port_.limits.max_srq_wr),
                              static_cast<size_t>(port_.limits.max_cqe / 2)});
  // There is room for every outgoing frame, a READ for every incoming one, and some acks.
  send_queue_depth_ = std::min<size_t>({2 * (frames_per_link_ + kSpareReceives),
                                        static_cast<size_t>(port_.limits.max_qp_wr),
                                        static_cast<size_t>(port_.limits.max_cqe / 2)});

  ibv_context* context = port_.context.get();
  HCCL_ASSIGN_OR_RETURN(channel_,
                        Own(library.create_comp_channel(context), library.destroy_comp_channel,
                            "cannot create a completion channel"));
  const auto create_completions = [&](int entries) {
    entries = std::min(entries, port_.limits.max_cqe);
    return Own(library.create_cq(context, entries, nullptr, channel_.get(), 0), library.destroy_cq,
               "cannot create a completion queue");
  };
  HCCL_ASSIGN_OR_RETURN(completions_, create_completions(kFirstCompletions));
  most_completions_ = port_.limits.max_cqe;
  // Resizing is optional, and only trying tells whether a driver has it.
  if (library.resize_cq(completions(), std::min(completions_->cqe, port_.limits.max_cqe)) != 0) {
    HCCL_ASSIGN_OR_RETURN(completions_, create_completions(kFixedCompletions));
    most_completions_ = completions_->cqe;
  }
  ibv_srq_init_attr wanted{.attr = {.max_wr = static_cast<uint32_t>(window_), .max_sge = 1}};
  HCCL_ASSIGN_OR_RETURN(receive_queue_,
                        Own(library.create_srq(domain_, &wanted), library.destroy_srq,
                            "cannot create a shared receive queue"));
  return OkStatus();
}

Status Device::MakeRoom() {
  HCCL_RETURN_IF_ERROR(failure_);
  // A queue pair that fails completes all of its requests, signalled or not.
  const size_t entries = window_ + (queue_pairs_.size() + 1) * send_queue_depth_;
  if (entries > most_completions_) {
    return Error(hcclSystemError, "its completion queue has room for only %d queue pairs",
                 (most_completions_ - window_) / send_queue_depth_);
  }
  if (entries > unhandled_completions.capacity()) unhandled_completions.reserve(2 * entries);
  if (entries > static_cast<size_t>(completions_->cqe)) {
    const auto roomy = static_cast<int>(std::min(2 * entries, most_completions_));
    if (const int error = common_.library.resize_cq(completions(), roomy)) {
      return PinningError("cannot enlarge the completion queue", error);
    }
  }
  return OkStatus();
}

Buffer* Device::TakeReceived(const ibv_wc& completion) {
  if (QueuePair::IsSendQueueId(completion.wr_id)) return nullptr;
  --posted_;
  return reinterpret_cast<Buffer*>(completion.wr_id);  // NOLINT(performance-no-int-to-ptr)
}

Status Device::RefillReceiveQueue() {
  constexpr size_t kBatch = 16;
  const auto message_bytes = static_cast<uint32_t>(sizeof(Header) + common_.body_bytes);
  while (wants_receives()) {
    std::array<ibv_sge, kBatch> pieces;
    std::array<ibv_recv_wr, kBatch> requests;
    ibv_recv_wr* first = nullptr;
    for (size_t i = 0; i < kBatch && wants_receives(); ++i, ++posted_, ++held_) {
      Buffer* buffer = common_.receive_pool.Take();
      if (buffer == nullptr) break;
      buffer->device = index_;
      pieces[i] = {reinterpret_cast<uintptr_t>(buffer->message), message_bytes,
                   buffer->pinned->local_key(index_)};
      requests[i] = {reinterpret_cast<uintptr_t>(buffer), first, &pieces[i], 1};
      first = &requests[i];
    }
    if (first == nullptr) break;
    ibv_recv_wr* refused = nullptr;
    if (const int error = ibv_post_srq_recv(receive_queue(), first, &refused)) {
      return SystemError("cannot post receive buffers", error);
    }
  }
  return OkStatus();
}

void Device::Fail(const Status& cause) {
  failure_.Update(cause);
  common_.domains.Retire(index_);
  window_ = 0;
}

}  // namespace hccl::verbs
