#include "nccl/communicator.h"

#include <atomic>

#include "base/process.h"
#include "hccl/cuda.h"
#include "nccl/variables.h"

namespace hccl::nccl {

hcclConfig_t Communicator::ConfigForHccl() const {
  hcclConfig_t config = HCCL_CONFIG_INITIALIZER;
  config.commName = name_.c_str();
  config.timeoutMs = TimeoutMs();
  config.abortFlag = &aborted_;
  return config;
}

Status Communicator::Readiness() const {
  HCCL_RETURN_IF_ERROR(error_);
  if (started_ && in_background_ == 0) return OkStatus();
  return Error(hcclInvalidArgument,
               "the communicator is not ready; end the group that makes it, and wait until "
               "ncclCommGetAsyncError no longer gives ncclInProgress");
}

StatusOr<hcclComm_t> Communicator::Use() {
  const MutexLock lock(mutex_);
  HCCL_RETURN_IF_ERROR(Readiness());
  if (finalized_) return Error(hcclInvalidArgument, "the communicator has been finalized");
  return inner_;
}

StatusOr<Communicator::Place> Communicator::place() {
  const MutexLock lock(mutex_);
  HCCL_RETURN_IF_ERROR(Readiness());
  return place_;
}

hcclComm_t Communicator::IfAlive() {
  const MutexLock lock(mutex_);
  return finalized_ || !error_.ok() ? nullptr : inner_;
}

bool Communicator::InStartUp() {
  const MutexLock lock(mutex_);
  return !started_;
}

Status Communicator::State() {
  const MutexLock lock(mutex_);
  if (!started_ || in_background_ > 0) return InProgress();
  if (!error_.ok() || finalized_ || superseded_) return error_;
  hcclResult_t state = hcclSuccess;
  HCCL_RETURN_IF_ERROR(Outcome(hcclCommGetAsyncError(inner_, &state)));
  if (state == hcclSuccess) return OkStatus();
  return ReleaseIfItReports(MakeError(state, hcclGetLastError(inner_)), inner_);
}

Status Communicator::Adopt(hcclComm_t inner) {
  const MutexLock lock(mutex_);
  inner_ = inner;
  if (aborted_ != 0) hcclCommAbort(inner);
  HCCL_RETURN_IF_ERROR(Outcome(hcclCommCount(inner, &place_.ranks)));
  return Outcome(hcclCommUserRank(inner, &place_.rank));
}

void Communicator::EndStartUp(const Status& outcome) {
  const MutexLock lock(mutex_);
  // Peers that have got further must not wait for this rank.
  if (!outcome.ok()) hcclCommAbort(inner_);
  error_ = outcome;
  started_ = true;
}

void Communicator::BeginBackground() { ++in_background_; }

void Communicator::EndBackground() {
  --in_background_;
  in_background_.notify_all();
}

void Communicator::AwaitBackground() {
  while (const int calls = in_background_.load()) in_background_.wait(calls);
}

void Communicator::Supersede() {
  const MutexLock lock(mutex_);
  superseded_ = true;
}

Status Communicator::Finalize() {
  MutexLock lock(mutex_);
  finalized_ = true;
  hcclComm* const inner = inner_;
  lock.Unlock();
  Status drained = Outcome(hcclCommDestroy(inner));
  lock.Lock();
  // hccl refuses while the thread's open group has calls on it.
  finalized_ = hcclCommCount(inner, &place_.ranks) != hcclSuccess;
  if (finalized_) error_.Update(drained);
  return drained;
}

void Communicator::Abort() {
  MutexLock lock(mutex_);
  __atomic_store_n(&aborted_, 1, __ATOMIC_RELAXED);
  hcclComm* const inner = inner_;
  lock.Unlock();
  hcclCommAbort(inner);
}

void Communicator::PrepareForExit() {
  if (InStartUp()) return Abort();
  const MutexLock lock(mutex_);
  hcclCommSetTimeout(inner_, TimeoutMsAtExit());
}

ncclComm_t Registry::Add(std::shared_ptr<Communicator> communicator) {
  // The counter is not a member, so that a forked child does not repeat its parent's handles.
  static std::atomic<uintptr_t> next = uintptr_t{0xcc1} << 48;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): never dereferenced.
  auto* const handle = reinterpret_cast<ncclComm_t>(next += alignof(std::max_align_t));
  const MutexLock lock(mutex_);
  open_[handle] = std::move(communicator);
  return handle;
}

StatusOr<std::shared_ptr<Communicator>> Registry::Find(ncclComm_t handle) {
  HCCL_RETURN_IF_ERROR(Required(handle, "the communicator"));
  const MutexLock lock(mutex_);
  if (const auto found = open_.find(handle); found != open_.end()) return found->second;
  return Error(hcclInvalidArgument,
               "the communicator has been destroyed or aborted, or is not this process's");
}

bool Registry::Remove(ncclComm_t handle) {
  const MutexLock lock(mutex_);
  return open_.erase(handle) > 0 && open_.empty();
}

std::vector<std::shared_ptr<Communicator>> Registry::All() {
  const MutexLock lock(mutex_);
  std::vector<std::shared_ptr<Communicator>> all;
  all.reserve(open_.size());
  for (const auto& [handle, communicator] : open_) all.push_back(communicator);
  return all;
}

Status ReleaseIfItReports(Status outcome, hcclComm_t inner) {
  hcclResult_t state = hcclSuccess;
  if (!outcome.ok() && hcclCommGetAsyncError(inner, &state) == hcclSuccess &&
      state == ResultOf(outcome)) {
    hcclCommReleaseStreams(inner);
  }
  return outcome;
}

StatusOr<std::shared_ptr<Communicator>> Find(ncclComm_t handle) {
  return PerProcess<Registry>().Find(handle);
}

}  // namespace hccl::nccl
