// A group's pending work, and the thread that completes what nobody waits for. The library's own
// threads must not: a future's callbacks take the GIL, and may run for long.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <thread>

#include "work.h"

namespace hccl::pytorch {

class Completer : public std::enable_shared_from_this<Completer> {
 public:
  // Starts the thread, unless it has been started.
  void Prepare();
  // Has the thread run `task`.
  void Post(std::function<void()> task);
  // Keeps the work alive until Remove, and returns its ticket.
  uint64_t Add(c10::intrusive_ptr<Work> work, std::optional<Timeout> timeout);
  void Remove(uint64_t ticket);
  // Has the thread call RoundEnded once the stream's work has ended.
  void Watch(uint64_t ticket, hcclStream_t stream);
  // Leaves the work to the caller, which spares waking the thread.
  void Leave(uint64_t ticket);

  // Returns the pending work, oldest first.
  std::vector<c10::intrusive_ptr<Work>> Pending();
  // Work that is not watched keeps its memory, so only a little may be left so.
  bool HasManyPending();
  bool IsThisThread() const { return running_ == this; }
  // A callback calls this before it waits. If it is on a completer's thread, a new thread takes
  // over the other work, and this one ends with the callback.
  static void ReplaceThisThread();

  // The thread ends once nothing is pending. Nobody joins it, since the last owner of a group may
  // hold the GIL, which the thread may need.
  void Retire();
  // Ends the thread for good, and waits for the callbacks that are running. What is pending stays
  // so, with its memory, unless somebody waits for it. Returns false at the deadline.
  bool Stop(Clock::time_point deadline);

 private:
  struct Entry {
    c10::intrusive_ptr<Work> work;
    std::optional<Clock::time_point> deadline;
    bool left_to_caller = false;
  };

  void Announce(uint64_t ticket);
  void StartThread();
  void Run();

  static inline thread_local Completer* running_ = nullptr;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable thread_ended_;
  // The rest is guarded by mutex_.
  std::map<uint64_t, Entry> pending_;
  std::set<std::pair<Clock::time_point, uint64_t>> deadlines_;
  std::deque<uint64_t> ended_;
  uint64_t next_ticket_ = 0;
  std::deque<std::function<void()>> tasks_;
  // The thread that takes new work. The others of `threads_` have been replaced.
  std::thread::id thread_;
  int threads_ = 0;
  bool retiring_ = false;
  bool stopped_ = false;
};

}  // namespace hccl::pytorch
