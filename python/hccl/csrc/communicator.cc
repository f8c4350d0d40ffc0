#include "communicator.h"

#include "error.h"
#include "groups.h"
#include "rendezvous.h"

namespace hccl::pytorch {
namespace {

// The library begins with the C function, which the user never called, and names its own setting
// for the timeout, which the group's has replaced.
std::string InPyTorchsTerms(std::string message) {
  const size_t end_of_name = message.find(": ");
  if (message.starts_with("hccl") && end_of_name < message.find(' ')) {
    message.erase(0, end_of_name + 2);
  }
  for (const std::string_view setting :
       {"HCCL_TIMEOUT, or the group's own timeout if it has one,", "HCCL_TIMEOUT"}) {
    for (size_t at = 0; (at = message.find(setting, at)) != std::string::npos;) {
      message.replace(at, setting.size(), "the process group's timeout");
    }
  }
  return message;
}

}  // namespace

Communicator::Communicator(c10d::Store& store, int rank, int ranks, Timeout timeout)
    : timeout_(timeout) {
  hcclConfig_t config = HCCL_CONFIG_INITIALIZER;
  config.timeoutMs = Bounded(timeout).count();
  const KeepWatchdog watchdog;
  const Waiting waiting(this);
  config.abortFlag = waiting.abort_flag();
  const hcclUniqueId id = AgreeOnId(store, rank, ranks, Bounded(timeout), config.abortFlag);
  Check(hcclCommInitRankConfig(&handle_, ranks, id, rank, &config));
}

Communicator::Communicator(Communicator& parent, std::vector<int> excluded, int flags,
                           Timeout timeout)
    : timeout_(timeout) {
  hcclConfig_t config = HCCL_CONFIG_INITIALIZER;
  config.timeoutMs = Bounded(timeout).count();
  const Waiting waiting(&parent);
  config.abortFlag = waiting.abort_flag();
  parent.Check(hcclCommShrink(parent.handle_, excluded.data(), static_cast<int>(excluded.size()),
                              &handle_, &config, flags));
}

Communicator::~Communicator() {
  if (inherited()) return;
  hcclCommDestroy(handle_);
  for (hcclStream_t stream : idle_streams_) hcclStreamDestroy(stream);
}

void Communicator::Throw(hcclResult_t result, const std::string& said) {
  const std::string message = Explain(result, said);
  RunAbortHooksIfFailed();
  HCCL_FAIL(message);
}

void Communicator::CheckUnderLock(hcclResult_t result) {
  if (result != hcclSuccess) HCCL_FAIL(Explain(result, hcclGetLastError(nullptr)));
}

std::string Communicator::Explain(hcclResult_t result, const std::string& said) {
  const std::string message = InPyTorchsTerms(said);
  // That call is PrependOrderCheck's.
  if (result == hcclMismatch && message.find("allreduce(13 uint64, bor)") != std::string::npos) {
    return "hccl: a future's callback started a collective on one rank where another rank made a "
           "different call. Unless the future is that of a collective of the same group, start the "
           "collective in a callback on all ranks, and wait for the callback before the group's "
           "next call. The library said: " +
           message;
  }
  const std::lock_guard lock(mutex_);
  const bool has_reason = result == hcclAborted && !abort_reason_.empty();
  return c10::str("hccl: ", has_reason ? abort_reason_ : message);
}

void Communicator::RunAbortHooksIfFailed() {
  if (handle_ == nullptr || inherited()) return;
  if (const hcclResult_t now = state(); now != hcclSuccess && now != hcclAborted) {
    abort_hooks_.Run();
  }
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
    HCCL_FAIL(
        Explain(error, error == hcclAborted ? "the group was aborted" : hcclGetLastError(handle_)));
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
  if (cause != hcclAborted) abort_hooks_.Run();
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
