// A communicator's windows.
//
// One-sided operations have a worker of their own, which is made with the first window. An engine
// has to listen on its links at all times, and would otherwise be woken by every collective.
#pragma once

#include <atomic>
#include <map>
#include <span>
#include <vector>

#include "base/mutex.h"
#include "scheduler/submitter.h"

namespace hccl {

class Communicator;

class Windows {
 public:
  static constexpr int kSignals = 1 << 16;

  // What an origin knows of a window.
  struct Target {
    int index;                    // The same on all ranks.
    std::vector<uint64_t> sizes;  // By rank.

    // Checks that the access lies within its peer's window, and names that window in it.
    Status Resolve(OpDescriptor& access) const;
  };

  explicit Windows(Communicator& communicator) : communicator_(communicator) {}
  ~Windows();

  // All ranks call it. The id is never 0, and never given out again.
  StatusOr<uint64_t> Add(std::span<std::byte> memory);
  // These two wait for the accesses that have begun, and refuse later ones.
  Status Remove(uint64_t id);
  void Release(std::span<std::byte> memory);
  // For the exit of the process. It closes the links of one-sided operations, and refuses later
  // ones.
  void Stop();
  bool HasLaunches() const {
    return submitter_.load() != nullptr && !stopped_.load() && worker().HasLaunches();
  }

  // Where one-sided operations are submitted.
  StatusOr<Submitter*> submitter();
  StatusOr<Target> Find(uint64_t id);
  // Does what Find and Target::Resolve do, without copying the target.
  Status Resolve(uint64_t id, OpDescriptor& access);
  // Notes a put or signal to the peer. A flush of all peers goes to those.
  void NoteWrite(int peer) { written_[peer].store(true); }
  bool WasWritten(int peer) const { return written_[peer].load(); }

 private:
  struct Window : Target {
    std::span<std::byte> memory;
    uint64_t registration;  // 0 if there is none.
  };

  Status StartWorker() ABSL_EXCLUSIVE_LOCKS_REQUIRED(adding_);
  Worker& worker() const { return static_cast<Worker&>(*submitter_.load()->runner()); }
  void Close(int index);
  void Deregister(uint64_t registration);

  Communicator& communicator_;
  Mutex adding_;
  int next_index_ ABSL_GUARDED_BY(adding_) = 0;
  std::vector<std::atomic<bool>> written_;  // Sized before submitter_ is set.
  std::unique_ptr<Submitter> owned_submitter_ ABSL_GUARDED_BY(adding_);
  std::atomic<Submitter*> submitter_{nullptr};  // It is set once the worker has started.
  std::atomic<bool> stopped_{false};
  Mutex mutex_;
  std::map<uint64_t, Window> windows_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace hccl
