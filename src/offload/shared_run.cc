#include "offload/shared_run.h"

#include <algorithm>
#include <bit>

namespace hccl {

SharedRun::SharedRun(std::span<const std::shared_ptr<Runner>> others) : others_(others) {
  while (gates_.size() <= others.size()) gates_.emplace_back(*this);
}

void SharedRun::Start(const Call& call, const std::shared_ptr<const PreparedPlan>& plan,
                      const Arguments& arguments, uint32_t workers) {
  arguments_ = arguments;
  workers_ = workers;
  PauseTimeout(false);
  reached_.store(1);  // A launch starts only once its first segment has been reached.
  ended_ = 0;
  for (uint32_t worker = 0; arguments.gate != nullptr && worker < workers; ++worker) {
    gates_[worker].segments = arguments.gate->segments;
    gates_[worker].on_device = arguments.gate->on_device;
    gates_[worker].ended.store(0);
  }
  for (uint32_t worker = 1; worker < workers; ++worker) {
    Launch share = {call, plan, this};
    share.completions = completions_.get();
    share.gate = arguments.gate != nullptr ? &gates_[worker] : nullptr;
    share.for_engine = true;
    // This may wait for the other worker, whose holder never waits for the first.
    others_[worker - 1]->Submit(share);
    others_[worker - 1]->Wake(/*engine=*/true);
    ++submitted_;
  }
}

bool SharedRun::AdvanceGate() {
  Gate* const gate = arguments_.gate;
  if (gate == nullptr) return false;
  bool moved = false;
  const auto has_ended = [this](const ShareGate& each) { return each.ended.load() > ended_; };
  for (; std::all_of(gates_.begin(), gates_.begin() + workers_, has_ended); moved = true) {
    gate->EndSegment();
    ++ended_;
  }
  for (; reached_.load() < gate->segments.count && gate->Reached(reached_.load()); moved = true) {
    ++reached_;
    for (const auto& other : others_.first(workers_ - 1)) other->Wake(/*engine=*/true);
  }
  return moved;
}

SharedRun& Sharers::TakeRun() {
  if (spare_runs.empty()) {
    spare_runs.reserve(std::bit_ceil(runs.size() + 1));  // GiveBack must not throw.
    return runs.emplace_back(others);
  }
  SharedRun& run = *spare_runs.back();
  spare_runs.pop_back();
  return run;
}

}  // namespace hccl
