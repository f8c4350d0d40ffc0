// Work is an operation in flight. The library's engines move the data. What follows, such as
// copying back and completing futures, is done by a thread that waits for it, or else by the
// group's Completer.
#pragma once

#include <optional>

#include "operation.h"

namespace hccl::pytorch {

class Completer;
class Sequencer;

using Future = c10::intrusive_ptr<c10::ivalue::Future>;
// The place of a call or a callback in the order of the program.
using Position = int64_t;

class Work : public c10d::Work {
 public:
  Work(int rank, uint64_t number, Operation operation);

  // Says where Start runs the work. `timeout` is the operation's own, if it has one.
  void Bind(std::shared_ptr<Communicator> communicator, std::shared_ptr<Completer> completer,
            std::optional<Timeout> timeout);
  // Has `sequencer` order the callbacks of the work's future.
  void OrderCallbacks(std::shared_ptr<Sequencer> sequencer, Position position);

  // One of these four is called, once. The first two throw if the library refuses the operation.
  void RunToEnd(Communicator& communicator);
  void Start();
  // This form is for work whose call has already returned. A refusal becomes the work's error.
  void StartOrFail();
  // Ends the work when all `parts` have ended.
  void Follow(const std::vector<c10::intrusive_ptr<Work>>& parts);

  // Has the Completer end the work if nobody waits for it. That costs a callback and the waking of
  // two threads, so work that is likely to be awaited is left until something depends on its end,
  // or until the watchdog's next tick.
  void Watch();

  // The Completer calls these when a round has ended, and when the work's own timeout has passed.
  void RoundEnded();
  void Expire();

  // As in Gloo, the time of a send or a receive runs only once somebody waits for it.
  void PauseTimeout(bool paused);
  // Whether more remains than the library does by itself: further rounds, or a message's future.
  bool NeedsCompleter();
  bool HasFuture();

  // These two throw no error of the operation's. The second returns whether it has ended.
  void AwaitEnd();
  bool AwaitEnd(Clock::time_point deadline);

  bool isCompleted() override;
  bool wait(Timeout timeout) override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  void abort() override;
  uint64_t getSequencenumber() const override { return number_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override;
  // Overrides a method that only newer versions have.
  bool hasFutureResult() const { return true; }

 private:
  bool HasEnded() { return c10d::Work::isCompleted(); }
  void Advance(bool to_end);
  void DeliverWaiting();
  void Deliver(const Future& future, const Future& result_future);

  const uint64_t number_;
  const char* const title_;
  const std::shared_ptr<int> source_;
  std::vector<at::Tensor> results_;
  const bool has_later_rounds_;
  // Set by Bind and OrderCallbacks.
  std::weak_ptr<Communicator> abortable_;
  const Communicator* group_ = nullptr;  // It only names the group, which may have gone.
  std::shared_ptr<Completer> completer_;
  std::optional<Timeout> timeout_;
  std::shared_ptr<Sequencer> sequencer_;
  Position position_ = 0;
  // Start sets the ticket, and then the flag.
  uint64_t ticket_ = 0;
  std::atomic<bool> started_ = false;

  // Held while the work is advanced, since a stream reports its error only once.
  std::mutex advance_mutex_;
  // Guarded by advance_mutex_, and let go of when the operation ends.
  std::optional<Operation> operation_;
  std::shared_ptr<Communicator> communicator_;
  hcclStream_t stream_ = nullptr;
  size_t next_round_ = 0;

  // Guarded by mutex_. It is stream_, while a send or a receive is on it.
  hcclStream_t message_stream_ = nullptr;
  // Guarded by mutex_. The first is stream_, until the work is watched or a thread advances it.
  hcclStream_t unwatched_stream_ = nullptr;
  bool wants_watching_ = false;
  // Guarded by mutex_, and made on demand.
  Future future_;
  Future result_future_;
  Future undelivered_future_;
  Future undelivered_result_future_;
  std::optional<Position> delivery_;  // The sequencer's entry for undelivered_future_.
  // getFutureResult reports this for a failure. It is set before the work ends.
  c10d::WorkResult outcome_ = c10d::WorkResult::COMM_ERROR;
};

}  // namespace hccl::pytorch
