// A set of workers that changes while other threads go through it.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "base/mutex.h"
#include "offload/worker.h"

namespace hccl {

using Workers = std::vector<std::shared_ptr<Worker>>;

class WorkerList {
 public:
  void Add(const std::shared_ptr<Worker>& worker) {
    Change([&](Workers& workers) { workers.push_back(worker); });
  }
  void Remove(const std::shared_ptr<Worker>& worker) {
    Change([&](Workers& workers) { std::erase(workers, worker); });
  }

  void CopyTo(Workers& copy) {
    const MutexLock lock(mutex_);
    copy.insert(copy.end(), workers_.begin(), workers_.end());
  }

  size_t size() const { return size_.load(); }
  uint64_t version() const { return version_.load(); }
  Event& changed() { return changed_; }

 private:
  void Change(absl::FunctionRef<void(Workers&)> change) {
    const MutexLock lock(mutex_);
    change(workers_);
    size_.store(workers_.size());
    version_.fetch_add(1);
    changed_.Notify();
  }

  Mutex mutex_;
  Workers workers_ ABSL_GUARDED_BY(mutex_);
  std::atomic<size_t> size_{0};
  std::atomic<uint64_t> version_{0};
  Event changed_;
};

}  // namespace hccl
