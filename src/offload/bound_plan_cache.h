// The plans that one executor has bound, found by their calls. It is a list, with a direct-mapped
// table of hints in front.
#pragma once

#include <algorithm>
#include <bit>
#include <list>
#include <vector>

#include "offload/bound_plan.h"

namespace hccl {

class BoundPlanCache {
 public:
  explicit BoundPlanCache(size_t capacity)
      : capacity_(capacity),
        plans_(1),
        hints_(std::bit_ceil(4 * capacity), &plans_.front()),
        hint_shift_(std::countl_zero(hints_.size()) + 1) {}
  BoundPlanCache(const BoundPlanCache&) = delete;

  // Returns null if no plan for the call's size class is bound.
  BoundPlan* Find(const OpDescriptor& op) {
    const uint64_t key = op.PlanKey();
    BoundPlan*& hint = hints_[(op.count + (key << 20)) * kGoldenRatio >> hint_shift_];
    if (hint->key == key && hint->count == op.count) [[likely]]
      return hint;
    BoundPlan* const found = Search(key, SizeClassOf(op.count));
    if (found != nullptr) hint = found;
    return found;
  }

  // Returns the launch's plan, which it binds if need be.
  BoundPlan& Obtain(const Launch& launch, Recorder& recorder) {
    BoundPlan* bound = Find(launch.op);
    if (bound == nullptr) bound = &MakeRoom();
    // Calls share a plan if their options resolve alike, but label their frames as they were given.
    if (bound->plan != launch.plan || bound->route != launch.op.route ||
        bound->options != launch.op.options()) {
      bound->Bind(launch, recorder);
    }
    bound->key = launch.op.PlanKey();
    bound->size_class = SizeClassOf(launch.op.count);
    return *bound;
  }

 private:
  static constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;  // For Fibonacci hashing.

  [[gnu::noinline]] BoundPlan* Search(uint64_t key, uint64_t size_class) {
    const auto found = std::ranges::find_if(plans_, [&](const BoundPlan& each) {
      return each.key == key && each.size_class == size_class;
    });
    if (found == plans_.end()) return nullptr;
    plans_.splice(plans_.begin(), plans_, found);
    return &*found;
  }

  BoundPlan& MakeRoom() {
    if (plans_.size() < capacity_ && plans_.back().plan != nullptr) plans_.emplace_back();
    plans_.splice(plans_.begin(), plans_, std::prev(plans_.end()));
    return plans_.front();
  }

  const size_t capacity_;
  std::list<BoundPlan> plans_;     // The one that was searched for or added last comes first.
  std::vector<BoundPlan*> hints_;  // Where a call with this hash was last found.
  const int hint_shift_;
};

}  // namespace hccl
