// The pinned memory of calls that run one group after another: those on one stream, or those that
// one capture takes from it. Since groups never overlap, each has all of the staging memory.
#pragma once

#include <deque>
#include <vector>

#include "cuda/staging_pool.h"
#include "cuda/stream_op.h"

namespace hccl::cuda {

class StagingArena {
 public:
  // These need the stream's context to be current.

  static StatusOr<std::unique_ptr<StagingArena>> Make(HostHeap heap, bool captured);
  // The arena of a stream must be idle by now, unless its context is gone.
  ~StagingArena() { ReleaseStaging(progress_); }

  // Returns a staging buffer for `group` of at least min(`bytes`, `limit`) bytes.
  StatusOr<std::byte*> Staging(size_t bytes, size_t limit, uint64_t group);
  // Gives the operation its gate's flags, and keeps it for as long as `group` may run.
  StatusOr<StreamOp*> AddOp(std::unique_ptr<StreamOp> op, uint64_t group);

  // A word for the stream to write groups' numbers to.
  uint64_t* progress() const { return progress_; }
  CUdeviceptr progress_on_device() const { return progress_on_device_; }

  // Drops the ops of a group that was not submitted after all.
  void DropGroup(uint64_t group);
  // Drops the operations that neither the stream nor a worker needs any more. It relies on the
  // stream writing each group's number after its work. Returns whether any operation is left.
  bool Sweep();
  void Break(const Status& why);

 private:
  struct WordsAddress {
    StreamGate::Words* words;
    CUdeviceptr on_device;
  };
  struct Entry {
    std::unique_ptr<StreamOp> op;
    uint64_t group;
  };

  StagingArena(HostHeap heap, bool captured) : heap_(heap), captured_(captured) {}
  StatusOr<WordsAddress> TakeWords();
  void ReturnWords(const StreamOp& op);

  const HostHeap heap_;
  const bool captured_;
  // A capture owns its staging buffers, because a replay may come at any time. The last is the
  // largest.
  std::vector<Pinned> staging_;
  std::vector<Pinned> pages_;
  std::vector<WordsAddress> free_words_;
  uint64_t* progress_ = nullptr;
  CUdeviceptr progress_on_device_ = 0;
  std::deque<Entry> entries_;
};

}  // namespace hccl::cuda
