#include "cuda/stream_gate.h"

#include "cuda/failure_tracker.h"

namespace hccl::cuda {

bool StreamGate::Reached(uint64_t segment) const {
  // In this order, since an earlier failure is recorded before the stream gets here.
  return __atomic_load_n(&words->reached, __ATOMIC_ACQUIRE) > segment &&
         (segment > 0 || !has_peers || EarlierFailure().ok());
}

Status StreamGate::EarlierFailure() const { return tracker->EarlierFailure(); }

Status StreamGate::Check(bool started) {
  if (broken_.load()) return breakage_;
  if (started) return OkStatus();
  if (has_peers) HCCL_RETURN_IF_ERROR(EarlierFailure());
  const std::chrono::milliseconds timeout = tracker->timeout();
  if (poll_.Waited() < timeout) return OkStatus();
  return Error(hcclTimeout, "the CUDA stream has not reached it in %.1f s: earlier work is stuck",
               std::chrono::duration<double>(timeout).count());
}

void StreamGate::EndSegment() {
  poll_.Reset();
  __atomic_fetch_add(&words->passed, 1, __ATOMIC_RELEASE);
}

void StreamGate::End() {
  if (on_device) leases = {};
  tracker->NoLongerPending();
  __atomic_store_n(&words->reached, 0, __ATOMIC_RELAXED);
  EndSegment();
}

void StreamGate::Fail() {
  if (failed_.exchange(true)) return;
  if (on_device) leases = {};
  tracker->OnFailure();
}

void StreamGate::Break(const Status& why) {
  if (broken_.load()) return;
  breakage_ = why;
  broken_.store(true);
}

}  // namespace hccl::cuda
