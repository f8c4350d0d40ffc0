#include "work.h"

#include "callbacks.h"
#include "error.h"

namespace hccl::pytorch {
namespace {

void Conclude(Operation& operation) {
  operation.buffers.CopyBack();
  if (operation.conclude) operation.conclude();
}

}  // namespace

Work::Work(int rank, uint64_t number, Operation operation)
    : c10d::Work(rank, operation.type, operation.title, std::move(operation.inputs)),
      number_(number),
      title_(operation.title),
      source_(operation.source),
      results_(std::move(operation.results)),
      has_later_rounds_(operation.rounds.size() > 1),
      operation_(std::move(operation)) {}

void Work::RunToEnd(Communicator& communicator) {
  for (const Round& round : operation_->rounds) {
    communicator.Check(round(communicator.handle(), nullptr));
  }
  Conclude(*operation_);
  operation_.reset();
  finish();
}

void Work::Bind(std::shared_ptr<Communicator> communicator, std::shared_ptr<Completer> completer,
                std::optional<Timeout> timeout) {
  abortable_ = communicator_ = std::move(communicator);
  group_ = communicator_.get();
  completer_ = std::move(completer);
  timeout_ = timeout;
}

void Work::OrderCallbacks(std::shared_ptr<Sequencer> sequencer, Position position) {
  sequencer_ = std::move(sequencer);
  position_ = position;
}

void Work::Start() {
  const std::lock_guard lock(advance_mutex_);
  completer_->Prepare();
  stream_ = communicator_->BorrowStream();
  const hcclResult_t result = operation_->rounds[next_round_++](communicator_->handle(), stream_);
  if (result != hcclSuccess) communicator_->ReturnStream(stream_);
  communicator_->Check(result);

  if (c10d::isP2POp(opType_)) {
    hcclStreamPauseTimeout(stream_, 1);
    message_stream_ = stream_;
  }
  if (timeout_) communicator_->AddTimeout(*timeout_);
  ticket_ = completer_->Add(c10::intrusive_ptr<Work>::reclaim_copy(this), timeout_);
  const bool needs_watching = has_later_rounds_ || timeout_ || operation_->conclude ||
                              operation_->buffers.has_temporary_outputs() ||
                              recordFunctionEndCallback_ || completer_->HasManyPending();
  const std::lock_guard guard(mutex_);
  started_ = true;
  if (needs_watching || wants_watching_) {
    completer_->Watch(ticket_, stream_);
  } else {
    unwatched_stream_ = stream_;
  }
}

void Work::Watch() {
  const std::lock_guard lock(mutex_);
  wants_watching_ = true;
  if (unwatched_stream_ != nullptr)
    completer_->Watch(ticket_, std::exchange(unwatched_stream_, {}));
}

bool Work::isCompleted() {
  Watch();
  return HasEnded();
}

void Work::StartOrFail() try { Start(); } catch (const std::exception&) {
  if (communicator_->state() == hcclTimeout) outcome_ = c10d::WorkResult::TIMEOUT;
  operation_.reset();
  communicator_.reset();
  finish(std::current_exception());
  DeliverWaiting();
}

void Work::PauseTimeout(bool paused) {
  const std::lock_guard lock(mutex_);
  if (message_stream_ != nullptr) hcclStreamPauseTimeout(message_stream_, paused ? 1 : 0);
}

bool Work::NeedsCompleter() {
  const std::lock_guard lock(mutex_);
  return has_later_rounds_ || (future_ && sequencer_ == nullptr);
}

bool Work::HasFuture() {
  const std::lock_guard lock(mutex_);
  return static_cast<bool>(future_);
}

void Work::Follow(const std::vector<c10::intrusive_ptr<Work>>& parts) {
  operation_.reset();
  for (const c10::intrusive_ptr<Work>& part : parts) {
    results_.insert(results_.end(), part->results_.begin(), part->results_.end());
  }
  // collectAll would report the first error while other parts still use their tensors.
  const auto left = std::make_shared<std::atomic<size_t>>(parts.size() + 1);
  const auto count = [self = c10::intrusive_ptr<Work>::reclaim_copy(this), parts, left] {
    if (--*left > 0) return;
    std::exception_ptr error;
    for (const auto& part : parts) error = error ? error : part->exception();
    self->finish(error);
    self->DeliverWaiting();
  };
  for (const auto& part : parts) part->getFuture()->addCallback([count](auto&) { count(); });
  count();
}

void Work::RoundEnded() { Advance(/*to_end=*/false); }

void Work::Expire() {
  if (const std::shared_ptr<Communicator> communicator = abortable_.lock()) {
    communicator->Abort(c10::str("the timeout of ", timeout_->count(), " ms that rank ", rank_,
                                 " gave ", title_, " has passed"),
                        hcclTimeout);
  }
}

void Work::Advance(bool to_end) {
  PauseTimeout(false);
  std::unique_lock lock(advance_mutex_);
  if (!operation_) return;
  if (const std::lock_guard guard(mutex_); unwatched_stream_ != nullptr)
    unwatched_stream_ = nullptr;
  std::exception_ptr error;
  try {
    communicator_->CheckUnderLock(hcclStreamSynchronize(stream_));
    while (next_round_ < operation_->rounds.size()) {
      communicator_->CheckUnderLock(
          operation_->rounds[next_round_++](communicator_->handle(), stream_));
      if (!to_end) return completer_->Watch(ticket_, stream_);
      communicator_->CheckUnderLock(hcclStreamSynchronize(stream_));
    }
    Conclude(*operation_);
  } catch (const std::exception&) {
    error = std::current_exception();
    if (communicator_->state() == hcclTimeout) outcome_ = c10d::WorkResult::TIMEOUT;
  }
  if (const std::lock_guard guard(mutex_); message_stream_ != nullptr) {
    hcclStreamPauseTimeout(std::exchange(message_stream_, nullptr), 0);
  }
  communicator_->ReturnStream(stream_);
  if (timeout_) communicator_->RemoveTimeout(*timeout_);
  operation_.reset();
  const std::shared_ptr<Communicator> may_be_last = std::move(communicator_);
  lock.unlock();
  // It finishes before it is removed, so that whoever sees nothing pending also sees it completed.
  finish(error);
  completer_->Remove(ticket_);
  DeliverWaiting();
}

void Work::DeliverWaiting() {
  std::unique_lock lock(mutex_);
  // A future that is made later finds the work completed, and its maker completes it.
  const Future future = std::exchange(undelivered_future_, {});
  const Future result_future = std::exchange(undelivered_result_future_, {});
  const std::optional<Position> delivery = std::exchange(delivery_, {});
  lock.unlock();
  std::optional<Sequencer::Turn> turn;
  if (delivery) turn.emplace(*sequencer_, *delivery);
  Deliver(future, result_future);
}

void Work::Deliver(const Future& future, const Future& result_future) {
  const std::exception_ptr error = exception();
  // The ordinary future comes first, since a callback of the result future may wait for the work,
  // and so for it.
  if (future) error ? future->setError(error) : future->markCompleted(results_);
  if (result_future) {
    result_future->markCompleted(
        static_cast<int64_t>(error ? outcome_ : c10d::WorkResult::SUCCESS));
  }
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  PauseTimeout(false);  // A wait for the future might not be seen.
  Watch();
  // A callback in C++ may wait for it, and runs on the thread that would otherwise complete it.
  if (completer_ != nullptr && CurrentCallback() == nullptr && !HasEnded()) {
    Completer::ReplaceThisThread();
  }
  std::unique_lock lock(mutex_);
  if (future_) return future_;
  future_ = sequencer_ != nullptr
                ? MakeOrderedFuture({sequencer_, position_})
                : c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  if (!completed_) {
    if (sequencer_ != nullptr) delivery_ = sequencer_->AddDelivery();
    return undelivered_future_ = future_;
  }
  lock.unlock();
  Deliver(future_, {});
  return future_;
}

// The flight recorder asks every work for this, so it does not start the time of a message.
c10::intrusive_ptr<c10::ivalue::Future> Work::getFutureResult() {
  Watch();
  std::unique_lock lock(mutex_);
  if (result_future_) return result_future_;
  result_future_ = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  if (!completed_) return undelivered_result_future_ = result_future_;
  lock.unlock();
  Deliver({}, result_future_);
  return result_future_;
}

void Work::AwaitEnd() {
  const Waiting waiting(group_);
  if (!HasEnded()) {
    if (started_) {
      completer_->Leave(ticket_);
      Advance(/*to_end=*/true);
    } else {
      PrepareToWait({sequencer_, position_});
    }
  }
  std::unique_lock lock(mutex_);
  cv_.wait(lock, [&] { return completed_; });
  const Future future = future_;
  lock.unlock();
  // Another thread may be about to complete it. That comes before its callbacks.
  if (future) future->wait();
}

bool Work::AwaitEnd(Clock::time_point deadline) {
  const Waiting waiting(group_);
  if (!isCompleted()) PrepareToWait({sequencer_, position_});
  std::unique_lock lock(mutex_);
  return Clock::WaitUntil(cv_, lock, deadline, [&] { return completed_; });
}

bool Work::wait(Timeout timeout) {
  if (timeout != kNoTimeout) {
    HCCL_REQUIRE(AwaitEnd(After(timeout)), "the wait for ", title_, " on rank ", rank_,
                 " timed out after ", timeout.count(), " ms; the operation is still pending");
  }
  AwaitEnd();
  if (exception()) {
    if (const auto communicator = abortable_.lock()) communicator->RunAbortHooksIfFailed();
  }
  // The base throws the error, and takes the work off the functional collectives' list.
  return c10d::Work::wait(kNoTimeout);
}

int Work::sourceRank() const {
  HCCL_REQUIRE(source_ != nullptr, title_, " has no source rank");
  const std::lock_guard lock(mutex_);
  HCCL_REQUIRE(completed_, "the source rank is known only once the receive has completed");
  return *source_;
}

std::vector<at::Tensor> Work::result() {
  HCCL_REQUIRE(isCompleted(), title_, " has no result yet; wait for it first");
  if (const std::exception_ptr error = exception()) std::rethrow_exception(error);
  return results_;
}

void Work::abort() {
  const std::shared_ptr<Communicator> communicator = abortable_.lock();
  if (communicator != nullptr && !HasEnded()) {
    communicator->Abort(c10::str(title_, " was aborted"));
  }
}

}  // namespace hccl::pytorch
