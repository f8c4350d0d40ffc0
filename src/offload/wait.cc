#include "offload/wait.h"

#include "absl/cleanup/cleanup.h"
#include "base/process.h"
#include "offload/backoff.h"

namespace hccl {
namespace {

constexpr std::chrono::milliseconds kPollPeriod{10};

thread_local int waits_in_progress = 0;

// Returns this thread's list, filled with both sets of runners. The caller clears it.
Runners& WithThoseWithoutEngine(std::span<const std::shared_ptr<Runner>> runners) {
  Runners& all = PerThread<Runners>();
  RunnersWithoutEngine().CopyTo(all);
  for (const std::shared_ptr<Runner>& runner : runners) {
    if (std::ranges::count(all, runner) == 0) all.push_back(runner);
  }
  return all;
}

template <typename Use>
void ForEachWithWork(const Wait& wait, const Use& use) {
  for (const std::shared_ptr<Runner>& runner : wait.helped) {
    if (!(wait.as_engine ? runner->HasWorkForEngine() : runner->HasWork())) continue;
    use(*runner);
    // What remains may be a blocking call, whose thread found the runner taken and sleeps. HandOver
    // would also read the doorbell's tail, and so take its cache line from the next submitter.
    if (wait.as_engine && !runner->HasWorkForEngine() && runner->HasQueuedLaunches()) {
      runner->Wake(/*engine=*/false);
    }
  }
}

// It is 0 except for an engine that may share its core with callers.
uint64_t TakeoversFrom(const Wait& wait) {
  if (!wait.as_engine || wait.spins) return 0;
  uint64_t total = 0;
  for (const std::shared_ptr<Runner>& runner : wait.helped) total += runner->takeovers();
  return total;
}

// Returns false if a runner turned out to have more to do.
bool Sleep(absl::FunctionRef<bool()> done, const Wait& wait) {
  Sleeper& sleeper = Sleeper::ForThisThread();
  const absl::Cleanup reset = [&] { sleeper.Reset(); };
  wait.event != nullptr ? sleeper.Watch(*wait.event) : sleeper.WakeWithin(kPollPeriod);
  for (const std::shared_ptr<Runner>& runner : wait.helped) {
    sleeper.Watch(wait.as_engine ? runner->wakes_engine() : runner->wakes_callers());
  }
  bool quiet = true;
  ForEachWithWork(wait, [&](Runner& runner) { quiet &= runner.TryPrepareToSleep(sleeper); });
  if (quiet && !done()) sleeper.Sleep();
  return quiet;
}

}  // namespace

RunnerList& RunnersWithoutEngine() { return PerProcess<RunnerList>(); }

void PrepareToWait() {
  PerThread<Sleeper>();
  PerThread<Runners>().reserve(64);
}

void WaitUntil(absl::FunctionRef<bool()> done, Wait wait) {
  Runners* widened = nullptr;
  Backoff backoff(wait.spins);
  ++waits_in_progress;
  const absl::Cleanup ended = [] { --waits_in_progress; };
  const auto takeovers = [&] { return TakeoversFrom(wait); };
  // Where callers yield, an engine that stayed awake would only lengthen their turns.
  for (const std::shared_ptr<Runner>& runner : wait.helped) {
    if (wait.spins && !wait.as_engine && runner->HasWorkForEngine()) runner->CountTakeover();
  }
  while (!done()) try {
      bool moved = false;
      bool contended = false;
      ForEachWithWork(wait, [&](Runner& runner) {
        const auto attempt = runner.TryAdvance(wait.helped.size() == 1 ? backoff.passes() : 1);
        moved |= attempt == Runner::Attempt::kMoved;
        contended |= attempt == Runner::Attempt::kContended;
      });
      if (!moved && !wait.as_engine && widened == nullptr && RunnersWithoutEngine().size() > 0) {
        widened = &WithThoseWithoutEngine(wait.helped);
        wait.helped = *widened;
      } else if (moved || (backoff.Pause(contended, takeovers) && !Sleep(done, wait))) {
        backoff.Reset();
      }
    } catch (const std::bad_alloc&) {
      // The caller must not get its buffers back while they are in use, so it polls instead.
    }
  for (const std::shared_ptr<Runner>& runner : wait.helped) runner->HandOver();
  if (widened != nullptr) widened->clear();
}

bool IsThisThreadWaiting() { return waits_in_progress > 0; }

void AdvanceRunnersWithoutEngine() {
  if (RunnersWithoutEngine().size() == 0) return;
  Runners& runners = WithThoseWithoutEngine({});
  for (const std::shared_ptr<Runner>& runner : runners) {
    while (runner->HasWork() && runner->TryAdvance(1) == Runner::Attempt::kMoved) {
    }
    runner->HandOver();
  }
  runners.clear();
}

}  // namespace hccl
