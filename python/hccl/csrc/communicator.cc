#include "communicator.h"

#include "error.h"
#include "rendezvous.h"

namespace hccl::pytorch {

Communicator::Communicator(c10d::Store& store, int rank, int ranks, Timeout timeout)
    : timeout_(timeout) {
  hcclConfig_t config = HCCL_CONFIG_INITIALIZER;
  config.timeoutMs = Bounded(timeout).count();
  const hcclUniqueId id = AgreeOnId(store, rank, ranks, Bounded(timeout));
  Check(hcclCommInitRankConfig(&handle_, ranks, id, rank, &config));
}

Communicator::Communicator(Communicator& parent, std::vector<int> excluded, int flags,
                           Timeout timeout)
    : timeout_(timeout) {
  hcclConfig_t config = HCCL_CONFIG_INITIALIZER;
  config.timeoutMs = Bounded(timeout).count();
  parent.Check(hcclCommShrink(parent.handle_, excluded.data(), static_cast<int>(excluded.size()),
                              &handle_, &config, flags));
}

Communicator::~Communicator() {
  if (inherited()) return;
  hcclCommDestroy(handle_);
  for (hcclStream_t stream : idle_streams_) hcclStreamDestroy(stream);
}

void Communicator::Throw(hcclResult_t result, const std::string& message) {
  // That call is PrependOrderCheck's.
  if (result == hcclMismatch && message.find("allreduce(13 uint64, bor)") != std::string::npos) {
    HCCL_FAIL(
        "hccl: a future's callback started a collective on one rank where another rank made a "
        "different call. Unless the future is that of a collective of the same group, start the "
        "collective in a callback on all ranks, and wait for the callback before the group's next "
        "call. The library said: ",
        message);
  }
  if (result == hcclTimeout) {
    HCCL_FAIL(message, ". In PyTorch, the process group's timeout takes HCCL_TIMEOUT's place");
  }
  if (result != hcclAborted) HCCL_FAIL(message);
  const std::lock_guard lock(mutex_);
  HCCL_FAIL(abort_reason_.empty() ? message : c10::str("hccl: ", abort_reason_, "; ", message));
}

hcclResult_t Communicator::state() {
  hcclResult_t error = hcclSuccess;
  const bool destroyed = hcclCommGetAsyncError(handle_, &error) == hcclInvalidArgument;
  if (!destroyed && error != hcclAborted) return error;
  const std::lock_guard lock(mutex_);
  return destroyed ? final_state_ : abort_cause_;
}

std::exception_ptr Communicator::Failure() {
  hcclResult_t error = hcclSuccess;
  if (hcclCommGetAsyncError(handle_, &error) == hcclInvalidArgument) {
    const std::lock_guard lock(mutex_);
    return final_failure_;
  }
  if (error == hcclSuccess) return nullptr;
  try {
    Throw(error, error == hcclAborted ? "its operations have failed" : hcclGetLastError(handle_));
  } catch (const c10::Error&) {
    return std::current_exception();
  }
}

std::vector<int> Communicator::FailedRanks() {
  int count = 0;
  Check(hcclCommCount(handle_, &count));
  std::vector<int> ranks(count);
  Check(hcclCommGetFailedRanks(handle_, ranks.data(), &count));
  ranks.resize(count);
  return ranks;
}

hcclStream_t Communicator::BorrowStream() {
  hcclStream_t stream = nullptr;
  if (const std::lock_guard lock(mutex_); !idle_streams_.empty()) {
    stream = idle_streams_.back();
    idle_streams_.pop_back();
    return stream;
  }
  Check(hcclStreamCreate(&stream));
  return stream;
}

void Communicator::ReturnStream(hcclStream_t stream) {
  const std::lock_guard lock(mutex_);
  idle_streams_.push_back(stream);
}

void Communicator::SetTimeout(Timeout timeout) {
  const std::lock_guard lock(mutex_);
  timeout_ = timeout;
  ApplyTimeout();
}

void Communicator::AddTimeout(Timeout timeout) {
  const std::lock_guard lock(mutex_);
  added_timeouts_.insert(timeout);
  ApplyTimeout();
}

void Communicator::RemoveTimeout(Timeout timeout) {
  const std::lock_guard lock(mutex_);
  added_timeouts_.erase(added_timeouts_.find(timeout));
  ApplyTimeout();
}

Timeout Communicator::timeout() {
  const std::lock_guard lock(mutex_);
  return LongestTimeout();
}

Timeout Communicator::LongestTimeout() const {
  if (added_timeouts_.empty()) return Bounded(timeout_);
  return std::max(Bounded(timeout_), Bounded(*added_timeouts_.rbegin()));
}

void Communicator::ApplyTimeout() {
  // It fails only on a communicator that is gone, which the next operation reports.
  hcclCommSetTimeout(handle_, LongestTimeout().count());
}

void Communicator::Abort(const std::string& reason, hcclResult_t cause) {
  std::function<void(const std::string&)> handler;
  if (const std::lock_guard lock(mutex_); abort_reason_.empty()) {
    abort_reason_ = reason;
    abort_cause_ = cause;
    if (cause != hcclAborted) handler = before_failing_;
  }
  if (handler) handler(reason);
  hcclCommAbort(handle_);
}

void Communicator::BeforeFailing(std::function<void(const std::string&)> handler) {
  const std::lock_guard lock(mutex_);
  before_failing_ = std::move(handler);
}

void Communicator::Destroy() {
  int ranks = 0;
  const bool exists = hcclCommCount(handle_, &ranks) == hcclSuccess;
  if (!exists) return;
  const auto keep = [&](hcclResult_t last_state, std::exception_ptr failure) {
    const std::lock_guard lock(mutex_);
    final_state_ = last_state;
    final_failure_ = std::move(failure);
  };
  keep(state(), Failure());
  const hcclResult_t result = hcclCommDestroy(handle_);
  try {
    Check(result);
  } catch (const c10::Error&) {
    keep(result, std::current_exception());  // A call that was still pending has failed.
    throw;
  }
}

}  // namespace hccl::pytorch
