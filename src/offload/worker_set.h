// A communicator's workers. They share one error latch, and so fail together.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <span>

#include "offload/worker.h"

namespace hccl {

class WorkerSet {
 public:
  // Each engine has one for collectives and messages. The last runs one-sided operations.
  static constexpr size_t kMostWorkers = kMostEngines + 1;

  // Any thread may call any of these. Workers are only ever added, and ranks add them alike.

  const std::shared_ptr<ErrorLatch>& latch() const { return latch_; }
  int size() const { return size_.load(); }
  const std::shared_ptr<Worker>* begin() const { return workers_.data(); }
  const std::shared_ptr<Worker>* end() const { return begin() + size(); }
  Worker& operator[](int index) const { return *workers_[index]; }

  // The worker must have this set's latch.
  void Add(const std::shared_ptr<Worker>& worker) {
    const MutexLock lock(mutex_);
    if (latch_->failed()) worker->Stop();
    workers_.at(size()) = worker;
    ++size_;
  }

  // Fails every launch, later ones too, with the first error given. All links close before that
  // shows, because whoever sees it may reuse the memory that any worker was using.
  void Fail(const Status& error) {
    {
      const MutexLock lock(mutex_);
      for (const auto& worker : *this) worker->Stop();
      latch_->Set(error);
    }
    FailIfBroken();
  }
  void FailIfBroken() const {
    for (const auto& worker : *this) worker->FailIfBroken();
  }

  // It leaves out shares, since their call is pending for as long as they are.
  void ForEachPending(absl::FunctionRef<void(const Launch&, Runner::Stage)> visit) const {
    for (const auto& worker : *this) {
      worker->ForEachPending([&](const Launch& launch, Runner::Stage stage) {
        if (!launch.IsShare()) visit(launch, stage);
      });
    }
  }

 private:
  const std::shared_ptr<ErrorLatch> latch_ = std::make_shared<ErrorLatch>();
  Mutex mutex_;  // It keeps Add and Fail apart.
  std::array<std::shared_ptr<Worker>, kMostWorkers> workers_;
  std::atomic<int> size_{0};
};

}  // namespace hccl
