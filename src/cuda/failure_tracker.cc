#include "cuda/failure_tracker.h"

#include <cstdlib>
#include <map>

#include "base/log.h"
#include "base/mutex.h"
#include "base/process.h"
#include "comm/communicator.h"
#include "cuda/entry.h"
#include "scheduler/stream.h"

namespace hccl::cuda {

// One mutex guards all of these. Times are ticks of a logical clock, and 0 means not yet.

struct CommunicatorFailures {
  int rank = 0;
  std::atomic<std::chrono::milliseconds> timeout{};  // Needs no lock.
  uint64_t read_at = 0;
  uint64_t released_at = 0;
  bool logged_hold = false;
  bool logged_replay = false;
};

struct Failure {
  std::shared_ptr<CommunicatorFailures> communicator;
  std::shared_ptr<const StreamFailures> stream;
  bool captured = false;
  bool holds = false;
  bool held = false;           // Its stream is still blocked, so nothing has used its output.
  StreamGate* gate = nullptr;  // Null once the gate is gone.
  uint64_t at = 0;
  Status cause;
};

struct ContextFailures {
  std::atomic<size_t> pending_calls{0};
  std::list<Failure> unread;
  // A call that was made before a replay's error was read may still be queued behind that replay.
  uint64_t replay_read_at = 0;
  Status replay_cause;
};

namespace {

struct AllFailures {
  Mutex mutex;
  std::atomic<bool> any{false};  // Set before a failed call's stream goes on, and never cleared.
  uint64_t clock ABSL_GUARDED_BY(mutex) = 1;
  bool exiting ABSL_GUARDED_BY(mutex) = false;
  std::map<uint64_t, ContextFailures> by_context ABSL_GUARDED_BY(mutex);
  std::map<std::weak_ptr<Runner>, std::shared_ptr<CommunicatorFailures>, std::owner_less<>>
      by_worker ABSL_GUARDED_BY(mutex);

  const std::shared_ptr<CommunicatorFailures>& Of(Communicator& communicator)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    const std::shared_ptr<Runner>& worker = communicator.submitter().runner();
    if (const auto found = by_worker.find(worker); found != by_worker.end()) return found->second;
    std::erase_if(by_worker, [](const auto& each) { return each.first.expired(); });
    auto made = std::make_shared<CommunicatorFailures>();
    made->rank = communicator.rank();
    made->timeout.store(communicator.timeout());
    return by_worker.emplace(worker, std::move(made)).first->second;
  }
};

ContextFailures& FailuresOfContext(uint64_t id) {
  AllFailures& all = PerProcess<AllFailures>();
  const MutexLock lock(all.mutex);
  return all.by_context[id];
}

// When the program dealt with the failure: it has read the error and, if the stream holds on
// failure, has also released the stream.
uint64_t HandledAt(const Failure& failure) {
  const CommunicatorFailures* communicator = failure.communicator.get();
  if (communicator == nullptr || communicator->read_at == 0) return 0;
  if (!failure.holds) return communicator->read_at;
  return communicator->released_at != 0 ? std::max(communicator->read_at, communicator->released_at)
                                        : 0;
}

void DropHandled(ContextFailures& context) {
  context.unread.remove_if([&](const Failure& failure) {
    const uint64_t handled_at = HandledAt(failure);
    if (failure.captured && handled_at > context.replay_read_at) {
      context.replay_read_at = handled_at;
      context.replay_cause = failure.cause;
    }
    return handled_at != 0;
  });
}

void Release(Failure& failure) {
  if (std::exchange(failure.held, false) && failure.gate != nullptr) failure.gate->Open();
}

// The error of a replay that has failed since `read_at`.
Status FailedReplay(AllFailures& all, ContextFailures& context, uint64_t read_at)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(all.mutex) {
  Status first;
  for (Failure& failure : context.unread) {
    if (!failure.captured || failure.held) continue;
    // No launch runs for the later replays of a call that has failed, so only its gate shows them.
    if (failure.gate != nullptr && failure.gate->TakeArrival()) failure.at = ++all.clock;
    if (failure.at > read_at) first.Update(failure.cause);
  }
  return WithContext(first, "a replay of a CUDA graph on this GPU failed");
}

// Notes that the program has read the communicator's error, if it has one. With `releases` that
// error holds no stream any more, and with `ends` nor does a later one. Returns the error of a
// stream that it releases, unless that had been read.
Status Acknowledge(Communicator& communicator, bool releases, bool ends) {
  if (!InUse()) return OkStatus();
  const bool failed = !communicator.error().ok();
  // The error shows just before the pending launches fail. This waits until they all have.
  communicator.workers().FailIfBroken();
  AllFailures& all = PerProcess<AllFailures>();
  const MutexLock lock(all.mutex);
  CommunicatorFailures& state = *all.Of(communicator);
  const bool was_read = state.read_at != 0;
  Status unread;
  if (failed && !was_read) state.read_at = ++all.clock;
  if (releases && (failed || ends) && state.released_at == 0) state.released_at = ++all.clock;
  for (auto& [id, context] : all.by_context) {
    for (Failure& failure : context.unread) {
      if (!releases || failure.communicator.get() != &state) continue;
      if (failure.held && !was_read) unread.Update(failure.cause);
      Release(failure);
    }
    DropHandled(context);
  }
  return unread;
}

}  // namespace

void MarkErrorRead(Communicator& communicator) {
  if (!communicator.error().ok())
    Acknowledge(communicator, /*releases=*/false, /*ends=*/false).IgnoreError();
}

void UpdateTimeout(Communicator& communicator) {
  AllFailures& all = PerProcess<AllFailures>();
  const MutexLock lock(all.mutex);
  const auto found = all.by_worker.find(communicator.submitter().runner());
  if (found != all.by_worker.end()) found->second->timeout.store(communicator.timeout());
}

void ReleaseStreams(Communicator& communicator) {
  Acknowledge(communicator, /*releases=*/true, /*ends=*/false).IgnoreError();
}

Status ReleaseStreamsForGood(Communicator& communicator) {
  return Acknowledge(communicator, /*releases=*/true, /*ends=*/true);
}

// The errors stay unread, so the calls behind them fail and send nothing.
void ReleaseStreamsAtExit() {
  AllFailures& all = PerProcess<AllFailures>();
  const MutexLock lock(all.mutex);
  all.exiting = true;
  for (auto& [id, context] : all.by_context) {
    for (Failure& failure : context.unread) Release(failure);
  }
}

bool HasBlockedStream(uint64_t context_id) {
  const ContextFailures& context = FailuresOfContext(context_id);
  const MutexLock lock(PerProcess<AllFailures>().mutex);
  return context.pending_calls.load() > 0 || std::ranges::any_of(context.unread, &Failure::held);
}

StreamFailures::StreamFailures(uint64_t context_id, bool holds)
    : context_(FailuresOfContext(context_id)), holds_(holds) {}

bool StreamFailures::HasUnread() const {
  const MutexLock lock(PerProcess<AllFailures>().mutex);
  return std::ranges::any_of(context_.unread, [&](const Failure& failure) {
    return failure.stream.get() == this && !failure.captured;
  });
}

Status StreamFailures::MarkRead() {
  AllFailures& all = PerProcess<AllFailures>();
  if (!all.any.load()) return OkStatus();
  const MutexLock lock(all.mutex);
  context_.unread.remove_if([&](const Failure& failure) {
    return failure.stream.get() == this && !failure.captured && !failure.held;
  });
  Status error = FailedReplay(all, context_, read_at_);
  read_at_ = ++all.clock;
  return error;
}

FailureTracker::FailureTracker(StreamGate& gate, const StreamRequest& request,
                               std::shared_ptr<StreamFailures> stream, bool captured,
                               std::chrono::milliseconds stream_timeout)
    : gate_(gate),
      runner_(*request.submitter->runner()),
      completions_(request.stream->completions()),
      stream_(std::move(stream)),
      stream_timeout_(stream_timeout) {
  AllFailures& all = PerProcess<AllFailures>();
  const MutexLock lock(all.mutex);
  if (request.communicator != nullptr) communicator_ = all.Of(*request.communicator);
  made_at_ = all.clock;
  // Only a communicator can release a stream, so a word or a callback never holds it.
  const bool holds = stream_->holds_ && communicator_ != nullptr;
  record_.push_back({communicator_, stream_, captured, holds, /*held=*/false, &gate});
  pending_ = !captured;
  if (pending_) ++stream_->context_.pending_calls;
  gate.tracker = this;
  gate.captured = captured;
  gate.has_peers = communicator_ != nullptr;
}

void FailureTracker::NoLongerPending() {
  if (!pending_) return;
  pending_ = false;
  --stream_->context_.pending_calls;
}

FailureTracker::~FailureTracker() {
  NoLongerPending();
  if (!gate_.failed()) return;
  const MutexLock lock(PerProcess<AllFailures>().mutex);
  for (Failure& failure : stream_->context_.unread) {
    if (failure.gate == &gate_) failure.gate = nullptr;
  }
}

void FailureTracker::OnFailure() {
  AllFailures& all = PerProcess<AllFailures>();
  const MutexLock lock(all.mutex);
  ContextFailures& context = stream_->context_;
  Failure& failure = record_.front();
  NoLongerPending();
  // A word or a callback that an earlier failure has cancelled has no error of its own to read.
  if (communicator_ == nullptr && completions_.has_error()) return gate_.Open();

  failure.at = ++all.clock;
  failure.cause = runner_.error();
  if (failure.cause.ok()) failure.cause = Error(hcclAborted, "its launch was cancelled");
  const bool held = failure.holds && communicator_->released_at == 0 && !all.exiting;
  failure.held = held;
  // An abort is about to release the stream. Any other hold would be a hang with no explanation.
  if (held && ResultOf(failure.cause) != hcclAborted &&
      !std::exchange(communicator_->logged_hold, true)) {
    WriteLog(LogLevel::kWarn,
             FormatText("rank %d holds its CUDA stream until the program handles %s",
                        communicator_->rank,
                        Logs(LogLevel::kWarn)  // The communicator has then logged the cause.
                            ? "that error or aborts the communicator"
                            : FormatText("this error: %s", failure.cause.message())));
  }
  if (held) {
    // Destructors that run at exit may wait for the device, and the last handler runs first.
    [[maybe_unused]] static const int registered = std::atexit(ReleaseStreamsAtExit);
  }
  context.unread.splice(context.unread.end(), record_);
  DropHandled(context);
  all.any.store(true);
  if (!held) gate_.Open();
}

// Calls that are not captured also wait for their stream's completion counter, which has its own
// error.
Status FailureTracker::EarlierFailure() const {
  AllFailures& all = PerProcess<AllFailures>();
  if (!all.any.load()) return OkStatus();
  const MutexLock lock(all.mutex);
  ContextFailures& context = stream_->context_;
  HCCL_RETURN_IF_ERROR(FailedReplay(all, context, stream_->read_at_));
  if (!gate_.captured) {
    return made_at_ < context.replay_read_at
               ? WithContext(context.replay_cause, "a replay of a CUDA graph on this GPU failed")
               : OkStatus();
  }
  for (const Failure& failure : context.unread) {
    if (failure.captured || failure.held) continue;
    return WithContext(failure.cause, "an earlier call on a CUDA stream of this GPU failed");
  }
  return OkStatus();
}

// This timeout is longer than the peers', so that they time out first and give a fuller diagnosis.
std::chrono::milliseconds FailureTracker::timeout() const {
  return 2 * (communicator_ != nullptr ? communicator_->timeout.load() : stream_timeout_);
}

void FailureTracker::WarnOfReplay(const Status& cause) {
  const MutexLock lock(PerProcess<AllFailures>().mutex);
  const bool held = stream_->holds_ && communicator_->released_at == 0;
  if (held || std::exchange(communicator_->logged_replay, true)) return;
  if (!stream_->holds_ && !Logs(LogLevel::kWarn)) return;
  WriteLog(LogLevel::kWarn,
           FormatText("rank %d replays a CUDA graph whose results are undefined: %s; capture "
                      "it again on a working communicator",
                      communicator_->rank, cause.message()));
}

}  // namespace hccl::cuda
