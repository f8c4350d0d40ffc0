// The plans that one executor has bound, found by their calls. When it is full, the plan that was
// added first makes room.
#pragma once

#include <bit>
#include <vector>

#include "offload/bound_plan.h"

namespace hccl {

class BoundPlanCache {
 public:
  explicit BoundPlanCache(size_t capacity)
      : plans_(capacity),
        hints_(std::bit_ceil(4 * capacity), plans_.data()),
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
    if (bound == nullptr) bound = &plans_[added_++ % plans_.size()];
    if (bound->plan != launch.plan || bound->route != launch.op.route)
      bound->Bind(launch, recorder);
    bound->key = launch.op.PlanKey();
    bound->size_class = SizeClassOf(launch.op.count);
    return *bound;
  }

 private:
  static constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;  // For Fibonacci hashing.

  // It starts with the last one found, since counts that vary mostly stay in their size class.
  [[gnu::noinline]] BoundPlan* Search(uint64_t key, uint64_t size_class) {
    for (size_t tried = 0; tried < plans_.size(); ++tried) {
      BoundPlan& bound = plans_[searched_];
      if (bound.key == key && bound.size_class == size_class) return &bound;
      if (++searched_ == plans_.size()) searched_ = 0;
    }
    return nullptr;
  }

  std::vector<BoundPlan> plans_;
  std::vector<BoundPlan*> hints_;  // Where a call with this hash was last found.
  const int hint_shift_;
  size_t added_ = 0;
  size_t searched_ = 0;
};

}  // namespace hccl
