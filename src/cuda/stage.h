// The pinned memory of calls that run one group after another: those on one stream, or those that
// one capture takes from it. Since groups never overlap, each has all of the staging memory.
#pragma once

#include <deque>
#include <vector>

#include "cuda/passage.h"
#include "cuda/staging_pool.h"

namespace hccl::cuda {

class Stage {
 public:
  // These need the stream's context to be current.

  static StatusOr<std::unique_ptr<Stage>> Make(HostHeap heap, bool captured);
  // A stream's stage must be idle, or its context gone.
  ~Stage() { ReturnStaging(progress_); }

  // At least the lesser of `bytes` and `limit`, for that group.
  StatusOr<std::byte*> Staging(size_t bytes, size_t limit, uint64_t group);
  // Gives the passage its words, and keeps it for as long as that group may run.
  StatusOr<Passage*> Admit(std::unique_ptr<Passage> passage, uint64_t group);

  // A word for the stream to write groups' numbers to.
  uint64_t* progress() const { return progress_; }
  CUdeviceptr progress_on_device() const { return progress_on_device_; }

  // Drops the passages of a group that was not submitted after all.
  void Withdraw(uint64_t group);
  // Drops those that neither the stream nor a worker needs, if the stream writes each group's
  // number after its work. Returns whether any is left.
  bool Sweep();
  void Break(const Status& why);

 private:
  struct Place {
    Gate::Words* words;
    CUdeviceptr on_device;
  };
  struct Entry {
    std::unique_ptr<Passage> passage;
    uint64_t group;
  };

  Stage(HostHeap heap, bool captured) : heap_(heap), captured_(captured) {}
  StatusOr<Place> TakeWords();
  void Vacate(const Passage& passage);

  const HostHeap heap_;
  const bool captured_;
  // A capture's own, since a replay may come at any time. The last is the largest.
  std::vector<Pinned> staging_;
  std::vector<Pinned> pages_;
  std::vector<Place> vacant_;
  uint64_t* progress_ = nullptr;
  CUdeviceptr progress_on_device_ = 0;
  std::deque<Entry> entries_;
};

}  // namespace hccl::cuda
