#include "comm/plan_cache.h"

#include <sched.h>

#include "base/device_presence.h"
#include "base/log.h"

namespace hccl {

[[gnu::noinline]] Status PlanCache::FindAmongAll(Collective call,
                                                 std::shared_ptr<const PreparedPlan>& plan) {
  const Key key = KeyOf(call);
  const MutexLock lock(mutex_);
  if (const auto found = index_.find(key); found != index_.end()) {
    plans_.splice(plans_.begin(), plans_, found->second);
  } else {
    // The list changes last, in a way that cannot fail.
    Plans made;
    HCCL_ASSIGN_OR_RETURN(made.emplace_back(), Make(call));
    index_[key] = made.begin();
    if (plans_.size() == capacity_) EvictOne();
    plans_.splice(plans_.begin(), made);
  }
  plan = plans_.front();
  WithTable([&] { SlotFor(key) = {key, plan}; });
  return OkStatus();
}

StatusOr<std::shared_ptr<const PreparedPlan>> PlanCache::Make(const Collective& call) const {
  LookForDeviceDriverAgain();
  HCCL_ASSIGN_OR_RETURN(Plan plan, Compile(Select(call, profile_), call, group_, profile_.target));
  if (Logs(LogLevel::kTrace)) {
    Log(LogLevel::kTrace, "rank %d compiled %s with %s, into %d entries", group_.rank(),
        Describe(call), plan.algorithm, plan.entries.size());
  }
  // In place, the lines are in the cache already, from being read.
  const BlockCounts blocks = BlocksOf(call, group_.rank(), group_.size());
  const uint64_t touched = call.in_place ? blocks.output : blocks.input + blocks.output;
  const bool streams_output = !(call.in_place && blocks.input >= blocks.output) &&
                              call.count * SizeOf(call.type) * touched >= streaming_bytes_;
  return std::make_shared<const PreparedPlan>(std::move(plan), streams_output);
}

int64_t PlanCache::PredictNanoseconds(const Launch& launch) const {
  Collective call = launch.call();
  if (const BlockLayout* blocks = launch.blocks()) {
    call.count = blocks->dynamic ? blocks->dynamic->send_capacity / group_.size() : blocks->longest;
  }
  return hccl::PredictNanoseconds(Select(call, profile_), call, profile_);
}

void PlanCache::WithTable(absl::FunctionRef<void()> use) {
  for (;; sched_yield()) {
    if (const TryLock lock(table_busy_); lock.held) return use();
  }
}

// A hit in the table leaves the list alone, so its plan gets a second chance here.
void PlanCache::EvictOne() {
  WithTable([&] {
    mutex_.AssumeHeld();
    for (;;) {
      const Key oldest = KeyOf(plans_.back()->call);
      Slot& slot = SlotFor(oldest);
      if (slot.key == oldest && std::exchange(slot.was_hit, false)) {
        plans_.splice(plans_.begin(), plans_, std::prev(plans_.end()));
        continue;
      }
      if (slot.key == oldest) slot = {};
      index_.erase(oldest);
      return plans_.pop_back();
    }
  });
}

}  // namespace hccl
