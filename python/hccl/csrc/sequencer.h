// Gives a group's collectives the same order on all ranks, although callbacks may start some.
//
// The futures of PyTorch's NCCL backend are complete at once, so a callback runs as it is attached,
// and what it starts comes before the application's next call. A future on the CPU completes later.
// To get the same order, the group's later calls are queued here until the callback has run. They
// still return at once, so the application goes on computing. While no future of a collective is
// pending, the queue is empty, and calls go straight to the library.
#pragma once

#include <ATen/core/ivalue.h>

#include <condition_variable>
#include <map>
#include <variant>

#include "completer.h"

namespace hccl::pytorch {

class Sequencer : public std::enable_shared_from_this<Sequencer> {
 public:
  // While it exists, this thread runs the callbacks of the entry at `position`, and its calls go
  // ahead of the queue. Then the entry is removed.
  class Turn {
   public:
    Turn(Sequencer& sequencer, Position position);
    Turn(const Turn&) = delete;
    ~Turn();

   private:
    friend Sequencer;
    Sequencer& sequencer_;
    const Position position_;
    bool given_up_ = false;
    Turn* const outer_;
  };

  explicit Sequencer(std::shared_ptr<Completer> completer) : completer_(std::move(completer)) {}

  // The id is above 0, and unique in the process.
  Position id() const { return id_; }

  // Positions start at 1, and all groups share the counter.
  static Position NextPosition();
  // Whether any group has a callback that is queued or running.
  static bool AnyCallbackIsPending() { return pending_callbacks_ > 0; }

  // Starts the work, or queues it if anything comes before it.
  void Submit(Position position, c10::intrusive_ptr<Work> work);
  // Later calls wait until a Turn at the returned position has ended. This orders the callbacks of
  // C++, whose attachment cannot be seen, by the time at which their future was asked for.
  Position AddDelivery();
  // Completes `gate`, whose callback is the application's, once `parent` is complete and the
  // earlier calls and callbacks are out of the queue.
  void AddCallback(Position position, Future parent, Future gate);

  // Whether this thread runs one of the group's entries.
  bool HasTurn() const;
  // Whether this thread's calls go straight to the library.
  bool MayPass() const { return size_ == 0 || open_ || HasTurn(); }
  // Blocks until this thread may make the call at `position`.
  void AwaitTurn(Position position);
  // A callback that waits for a later entry must let it run. Returns whether a turn was given up.
  bool GiveUpTurnsBefore(Position position);
  // Waits for all entries so far.
  void Drain();

  // Whether calls or threads wait in the queue.
  bool HoldsCalls();
  // Returns false once the queue is open, since nothing waits for its entries then.
  bool HasCallsOrCallbacks();
  // Starts the queued calls, and queues no more. It is for a group that has failed or is ending.
  void Open();

 private:
  struct Delivery {};
  struct Callback {
    Future parent;
    Future gate;
  };
  using Call = c10::intrusive_ptr<Work>;
  struct Entry {
    std::variant<Delivery, Call, Callback> what;
    bool running = false;
  };

  void Add(Position position, Entry entry);
  void Remove(Position position);
  void PostStep();
  void Step();

  static inline thread_local Turn* turns_ = nullptr;
  static inline std::atomic<int> pending_callbacks_ = 0;

  const Position id_ = NextPosition();
  const std::shared_ptr<Completer> completer_;
  // These two change under mutex_. A call reads them without it.
  std::atomic<size_t> size_ = 0;
  std::atomic<bool> open_ = false;
  std::mutex mutex_;
  std::condition_variable removed_;
  // The rest is guarded by mutex_.
  std::map<Position, Entry> entries_;
  int waiting_threads_ = 0;
};

}  // namespace hccl::pytorch
