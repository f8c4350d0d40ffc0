#include "comm/plan_cache.h"

#include "base/cuda_presence.h"
#include "base/log.h"

namespace hccl {

size_t PlanCache::Hash::operator()(const Collective& call) const {
  return absl::HashOf(call.count, LabelOf(call, 0).signature, call.to, call.from, call.in_place);
}

Status PlanCache::FindAmongAll(const Collective& call, std::shared_ptr<const Program>& program) {
  const std::lock_guard lock(mutex_);
  HCCL_RETURN_IF_ERROR(MoveToFront(call));
  program = programs_.front();
  if (const Try at_hand(at_hand_busy_); at_hand.held) {
    at_hand_[1] = std::exchange(at_hand_[0], {call, program});
  }
  return OkStatus();
}

Status PlanCache::MoveToFront(const Collective& call) {
  if (const auto found = index_.find(call); found != index_.end()) {
    programs_.splice(programs_.begin(), programs_, found->second);
    return OkStatus();
  }
  LookForCudaDriverAgain();
  HCCL_ASSIGN_OR_RETURN(Plan plan, Compile(Select(call, profile_), call, group_, profile_.target));
  // In place, the lines are in the cache already, from being read.
  const BlockCounts blocks = BlocksOf(call, group_.rank(), group_.size());
  const bool streams_output = !(call.in_place && blocks.input >= blocks.output) &&
                              call.count * SizeOf(call.type) * blocks.output >= streaming_bytes_;
  const auto program = std::make_shared<const Program>(std::move(plan), streams_output);
  Log(LogLevel::kTrace, "rank %d compiled %s with %s, into %d entries", group_.rank(),
      Describe(call), program->plan.algorithm, program->plan.entries.size());

  if (programs_.size() == capacity_) {
    index_.erase(programs_.back()->plan.call);
    programs_.pop_back();
  }
  programs_.push_front(program);
  index_[call] = programs_.begin();
  return OkStatus();
}

}  // namespace hccl
