// An ncclComm_t stands for a Communicator. Unlike hccl's own handle, it exists before start-up has
// ended, and after ncclCommFinalize. It is thread-safe.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "nccl/entry.h"
#include "nccl/gpu.h"

namespace hccl::nccl {

class Communicator {
 public:
  struct Place {
    int rank = 0;
    int ranks = 0;
  };

  Communicator(const Gpu& gpu, bool blocking, std::string name)
      : gpu_(gpu), blocking_(blocking), name_(std::move(name)) {}

  const Gpu& gpu() const { return gpu_; }
  bool blocking() const { return blocking_; }
  const std::string& name() const { return name_; }
  // Returns the config for hccl's start-up. It points into this object, so that Abort can end the
  // start-up.
  hcclConfig_t ConfigForHccl() const;

  // These fail until start-up has succeeded, and while a call goes on in the background.
  StatusOr<hcclComm_t> Use();
  StatusOr<Place> place();
  // Calls that only free something use this. It returns null if hccl's communicator is gone, with
  // all that it held.
  hcclComm_t IfAlive();
  bool InStartUp();
  // Returns the state for ncclCommGetAsyncError. Once it has returned a failure, that failure holds
  // no stream.
  Status State();

  // Takes hccl's new communicator, or aborts it if this one has been aborted meanwhile.
  Status Adopt(hcclComm_t inner);
  void EndStartUp(const Status& outcome);
  // These surround a call that goes on in the background.
  void BeginBackground();
  void EndBackground();
  void AwaitBackground();
  // After this, State no longer reports the failure, since a shrink has dealt with it.
  void Supersede();

  // Waits for pending work, and frees hccl's communicator.
  Status Finalize();
  void Abort();
  // Aborts a start-up, and bounds the wait for pending work.
  void PrepareForExit();

 private:
  Status Readiness() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Gpu gpu_;
  const bool blocking_;
  const std::string name_;
  // It is written atomically and with mutex_ held, since hccl's start-up polls it.
  int aborted_ = 0;
  std::atomic<int> in_background_ = 0;
  Mutex mutex_;
  hcclComm_t inner_ ABSL_GUARDED_BY(mutex_) = nullptr;
  Place place_ ABSL_GUARDED_BY(mutex_);
  Status error_ ABSL_GUARDED_BY(mutex_);
  bool started_ ABSL_GUARDED_BY(mutex_) = false;
  bool superseded_ ABSL_GUARDED_BY(mutex_) = false;
  bool finalized_ ABSL_GUARDED_BY(mutex_) = false;
};

// The process's communicators. No handle is given twice, so a stale one is recognised.
class Registry {
 public:
  ncclComm_t Add(std::shared_ptr<Communicator> communicator);
  StatusOr<std::shared_ptr<Communicator>> Find(ncclComm_t handle);
  // Returns whether it was the last.
  bool Remove(ncclComm_t handle);
  std::vector<std::shared_ptr<Communicator>> All();

 private:
  Mutex mutex_;
  std::map<ncclComm_t, std::shared_ptr<Communicator>> open_ ABSL_GUARDED_BY(mutex_);
};

StatusOr<std::shared_ptr<Communicator>> Find(ncclComm_t handle);

// Returns `outcome`. If that tells the program of the failure of `inner`, the streams that the
// failure holds are released.
Status ReleaseIfItReports(Status outcome, hcclComm_t inner);

}  // namespace hccl::nccl
