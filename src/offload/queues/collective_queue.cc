#include "offload/queues/collective_queue.h"

#include <algorithm>

#include "base/disputed_call.h"

namespace hccl {

Status MismatchError(int rank, const Label& call, int other_rank, const Label& other_call) {
  const Status error =
      Error(hcclMismatch,
            "ranks disagree on %s: rank %d called %s but rank %d called %s; all ranks must make "
            "the same calls in the same order",
            call.number == 0 ? "a captured collective" : FormatText("collective #%d", call.number),
            rank, Describe(call), other_rank, Describe(other_call));
  return WithDisputedCall(error, call);
}

Progress CollectiveQueue::Start(Task& task) {
  return task.dynamic() != nullptr ? StartExchangeOfCounts(task) : StartPlan(task);
}

Progress CollectiveQueue::Advance(Task& task) {
  const Progress progress = Run();
  return progress == Progress::kDone && exchanging_counts_ ? StartExchangeOfBlocks(task) : progress;
}

// The counts are copied, so that the blocks that are sent are those that were announced.
Progress CollectiveQueue::StartExchangeOfCounts(Task& task) {
  BlockLayout& table = *task.blocks();
  const BlockLayout::Dynamic& dynamic = *task.dynamic();
  const int ranks = dynamic.exchange->ranks;
  counts_.resize(size_t{2} * ranks);
  table.input.clear();
  uint64_t packed = 0;
  for (int peer = 0; peer < ranks; ++peer) {
    const uint64_t count = dynamic.send_counts[peer];
    const bool placed = dynamic.send_offsets != nullptr && count > 0;
    const uint64_t offset = placed ? dynamic.send_offsets[peer] : packed;
    if (count > 0 && (offset > dynamic.send_capacity || count > dynamic.send_capacity - offset)) {
      return Fail(Error(hcclInvalidArgument,
                        "rank %d has %d elements at offset %d for rank %d, but its send buffer "
                        "holds %d",
                        rank_, count, offset, peer, dynamic.send_capacity));
    }
    table.input.push_back({count > 0 ? offset : 0, count});
    counts_[peer] = count;
    packed += count;
  }
  Remember(task.op);
  Launch exchange = {{task.op, reinterpret_cast<std::byte*>(counts_.data()),
                      reinterpret_cast<std::byte*>(counts_.data() + ranks)},
                     dynamic.exchange};
  exchange.op.count = 1;
  executor_.Load(exchange);
  exchanging_counts_ = true;
  return Advance(task);
}

Progress CollectiveQueue::StartExchangeOfBlocks(Task& task) {
  exchanging_counts_ = false;
  BlockLayout& table = *task.blocks();
  const BlockLayout::Dynamic& dynamic = *task.dynamic();
  const std::span received = std::span(counts_).subspan(table.input.size());
  table.output.clear();
  uint64_t total = 0;
  for (const uint64_t count : received) {
    table.output.push_back({total, count});
    total += std::min(count, UINT64_MAX - total);
  }
  if (total > dynamic.receive_capacity) {
    return Fail(Error(hcclInvalidUsage, "rank %d is sent %d elements, but has room for %d", rank_,
                      total, dynamic.receive_capacity));
  }
  std::copy(received.begin(), received.end(), dynamic.receive_counts);
  table.longest = *std::max_element(counts_.begin(), counts_.end());
  if (task.began == 0) task.began = recorder_.Begin(task.op, &table);
  return Continue(task);
}

Status CollectiveQueue::ErrorFor(const Executor::UnexpectedFrame& unexpected) const {
  // A frame of a later call shows only that the peer's call differed. The watchdog learns how.
  const auto lead = static_cast<int32_t>(unexpected.found.number - unexpected.expected.number);
  if (lead > 0) return OkStatus();
  if (lead == 0 && unexpected.found.signature == unexpected.expected.signature &&
      OptionsOf(unexpected.found) == OptionsOf(unexpected.expected) &&
      KindOf(unexpected.expected) == Kind::kAllToAllV) {
    return PlanQueue::ErrorFor(unexpected);
  }
  return MismatchError(unexpected.peer, unexpected.found, rank_,
                       FindCall(unexpected.found.number).value_or(unexpected.expected));
}

std::optional<Label> CollectiveQueue::FindCall(uint32_t number) const {
  for (const Task* task = head; task != nullptr; task = task->next) {
    if (task->op.number == number) return task->op.label();
  }
  const Label& label = started_[number & history_mask_];
  return number != 0 && label.number == number ? std::optional(label) : std::nullopt;
}

}  // namespace hccl
