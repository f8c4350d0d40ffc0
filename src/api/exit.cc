#include "api/exit.h"

#include <list>
#include <set>

#include "api/submit.h"
#include "base/log.h"
#include "base/released_memory.h"
#include "scheduler/capture_ledger.h"
#include "scheduler/scheduler.h"

namespace hccl {
namespace {

// How long an exit waits for what may never come: a receive's message, or the store to a word.
constexpr std::chrono::seconds kGracePeriod{2};
// Looking at the pending launches stops their worker, so it must not happen on every pass.
constexpr std::chrono::milliseconds kLookPeriod{1};

// No peer's result depends on these, unless they have begun to take its data.
bool OnlyWaitsForPeer(const Launch& launch) {
  return launch.op.type == OpDescriptor::Type::kSignalWait || launch.op.IsReceive();
}

// The work that a communicator had when the exit began. Other threads may go on submitting, and
// their later launches must not hold the exit up.
class Backlog {
 public:
  // Several communicators add to one of these, since a stream may have work on each.
  struct State {
    bool pending = false;
    bool has_graph_runs = false;
    // The streams with work that a peer would miss, and those with a launch under way.
    std::set<const CompletionCounter*> needed;
    std::set<const CompletionCounter*> running;
    // An ordinary call is under way on a CUDA stream, so a busy GPU is no sign of a replay.
    bool blocks_gpu = false;

    bool IsNeeded() const { return has_graph_runs || !needed.empty(); }
    // Whether needed work waits for a launch that is under way, which the timeout bounds.
    bool IsOnItsWay() const {
      return (has_graph_runs && !running.empty()) ||
             std::ranges::any_of(needed, [&](const auto* each) { return running.contains(each); });
    }
  };

  explicit Backlog(Communicator& communicator) : communicator_(communicator) {
    communicator.workers().ForEachPending([&](const Launch& launch, Runner::Stage /*stage*/) {
      uint64_t& last = last_after_[launch.completions];
      last = std::max<uint64_t>(last, launch.after);
    });
  }

  void AddTo(State& state) {
    if (!communicator_.error().ok()) return;
    has_graph_runs_ = has_graph_runs_ && communicator_.submitter().ledger()->HasPendingLaunch();
    state.has_graph_runs |= has_graph_runs_;
    state.pending |= has_graph_runs_;
    communicator_.workers().ForEachPending([&](const Launch& launch, Runner::Stage stage) {
      const bool running = stage != Runner::Stage::kQueued;
      if (running) state.running.insert(launch.completions);
      state.blocks_gpu |= running && launch.gate != nullptr && !launch.gate->captured;
      const auto last = last_after_.find(launch.completions);
      if (last == last_after_.end() || launch.after > last->second) return;
      state.pending = true;
      if (stage != Runner::Stage::kMovingData && OnlyWaitsForPeer(launch)) return;
      state.needed.insert(launch.completions);
      launch.completions->set_timeout_paused(false);  // The timeout must bound the wait.
    });
  }

  const Communicator& communicator() const { return communicator_; }

 private:
  Communicator& communicator_;
  HashMap<const CompletionCounter*, uint64_t> last_after_;
  bool has_graph_runs_ = true;
};

// Of the communicators that can still deliver something.
std::chrono::milliseconds LongestTimeout(const std::vector<Communicators::Pin>& communicators) {
  std::chrono::milliseconds longest{0};
  for (const Communicators::Pin& each : communicators) {
    if (each->error().ok()) longest = std::max(longest, each->timeout());
  }
  return longest;
}

// All communicators are waited for at once, since a stream may order one's work behind another's.
void FinishPendingWork(const std::vector<Communicators::Pin>& communicators,
                       const std::function<bool()>& may_replay) {
  std::list<Backlog> backlogs;
  const auto note_pending = [&] {
    backlogs.clear();
    for (const Communicators::Pin& each : communicators) backlogs.emplace_back(*each);
  };
  note_pending();
  const RunningClock::time_point gpu_deadline = RunningClock::now() + LongestTimeout(communicators);
  RunningClock::time_point next_look;
  RunningClock::time_point deadline = RunningClock::now() + kGracePeriod;
  const auto done = [&] {
    const RunningClock::time_point now = RunningClock::now();
    if (now < next_look) return false;
    next_look = now + kLookPeriod;
    // A replay's calls become launches only as the GPU reaches them.
    const bool gpu_is_busy = now < gpu_deadline && may_replay();
    if (gpu_is_busy) note_pending();
    Backlog::State all = {.pending = gpu_is_busy};
    for (Backlog& backlog : backlogs) backlog.AddTo(all);
    // A replay's receive is waited for too, since the sends that follow it cannot be seen yet.
    if (all.IsOnItsWay() || (gpu_is_busy && !all.blocks_gpu)) deadline = now + kGracePeriod;
    return !all.pending || now >= deadline;
  };
  WaitUntil(done, {.spins = false});
  for (Backlog& backlog : backlogs) {
    Backlog::State left;
    backlog.AddTo(left);
    if (!left.IsNeeded()) continue;
    Log(LogLevel::kWarn,
        "rank %d exits without finishing its operations, since their stream or graph waits for a "
        "word that has not been written",
        backlog.communicator().rank());
  }
}

void Stop(Scheduler& scheduler) { scheduler.Fail(Error(hcclAborted, "the process is exiting")); }

// Locals of main are gone by now. To go on would send whatever has taken their place.
void AbortUsersOfReleasedMemory(const std::vector<Communicators::Pin>& communicators,
                                const ReleasedMemory& released) {
  const auto is_released = [&](const void* address) { return released.Has(address); };
  for (const std::shared_ptr<Scheduler>& scheduler : Scheduler::All()) {
    bool uses = false;
    scheduler->ForEachPending([&](const Launch& launch, Runner::Stage /*stage*/) {
      uses = uses || UsesMemory(launch, is_released);
    });
    if (uses) Stop(*scheduler);
  }
  for (const Communicators::Pin& each : communicators) {
    each->AbortIfUsing(is_released,
                       "exited with an operation pending whose buffer no longer exists; wait for "
                       "it before the buffer is freed or main returns");
  }
}

// A signal handler or a stream's callback may call exit in the middle of one of our calls. That
// call can never go on, so whatever waited for its worker or its launch would wait in vain.
bool HasInterruptedACall(const std::vector<Communicators::Pin>& communicators) {
  const auto is_held = [](const auto& each) { return each->IsHeldByThisThread(); };
  return IsThisThreadWaiting() || std::ranges::any_of(Scheduler::All(), is_held) ||
         std::ranges::any_of(communicators, [&](const Communicators::Pin& each) {
           return std::ranges::any_of(each->workers(), is_held);
         });
}

}  // namespace

void LeaveAtExit(int status) try {
  static constinit std::atomic<bool> begun = false;
  if (begun.exchange(true)) return;
  status &= 0xff;  // The parent is told no more of it.
  if (PerProcess<Communicators>().IsEmpty() && !Scheduler::AnyExists()) {
    return cuda::ReleaseStreamsAtExit();
  }
  // This comes first, before an allocation of ours reuses a freed buffer.
  std::optional<ReleasedMemory> released;
  if (status == 0) released.emplace();
  const std::vector<Communicators::Pin> communicators = PerProcess<Communicators>().UseAll();
  cuda::ReleaseStreamsAtExit();
  if (HasInterruptedACall(communicators)) return;  // Peers see a death.
  std::function<bool()> may_replay = [] { return false; };
  if (released) {
    SweepAllStreams();  // Calls on a GPU that has failed would never end.
    AbortUsersOfReleasedMemory(communicators, *released);
    released.reset();
    if (LongestTimeout(communicators).count() > 0) may_replay = cuda::WatchForReplays();
    FinishPendingWork(communicators, may_replay);
  } else {
    for (const Communicators::Pin& each : communicators) {
      if (each->HasPendingWork()) each->Abort("exited with operations pending");
    }
  }
  // The words that schedulers watch, and the code of their callbacks, are about to go.
  for (const std::shared_ptr<Scheduler>& scheduler : Scheduler::All()) Stop(*scheduler);
  const RunningClock::time_point now = RunningClock::now();
  for (const Communicators::Pin& each : communicators) {
    each->AnnounceLeave(now + (status == 0 ? each->timeout() : kGracePeriod));
  }
  // No call blocks a GPU any more. The threads that wait for one should leave the driver before
  // CUDA's own teardown begins.
  const RunningClock::time_point deadline = RunningClock::now() + kGracePeriod;
  WaitUntil([&] { return !may_replay() || RunningClock::now() >= deadline; }, {.spins = false});
} catch (const std::bad_alloc&) {
  // The program keeps its exit status, and peers see a death.
  return;
}

}  // namespace hccl
