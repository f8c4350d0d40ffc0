// A set of runners that changes while other threads go through it.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "base/mutex.h"
#include "offload/runner.h"

namespace hccl {

using Runners = std::vector<std::shared_ptr<Runner>>;

class RunnerList {
 public:
  void Add(const std::shared_ptr<Runner>& runner) {
    Change([&](Runners& runners) { runners.push_back(runner); });
  }
  void Remove(const std::shared_ptr<Runner>& runner) {
    Change([&](Runners& runners) { std::erase(runners, runner); });
  }

  void CopyTo(Runners& copy) {
    const MutexLock lock(mutex_);
    copy.insert(copy.end(), runners_.begin(), runners_.end());
  }

  size_t size() const { return size_.load(); }
  uint64_t version() const { return version_.load(); }
  Event& changed() { return changed_; }

 private:
  void Change(absl::FunctionRef<void(Runners&)> change) {
    const MutexLock lock(mutex_);
    change(runners_);
    size_.store(runners_.size());
    version_.fetch_add(1);
    changed_.Notify();
  }

  Mutex mutex_;
  Runners runners_ ABSL_GUARDED_BY(mutex_);
  std::atomic<size_t> size_{0};
  std::atomic<uint64_t> version_{0};
  Event changed_;
};

}  // namespace hccl
