#include "offload/wait.h"

#include "absl/cleanup/cleanup.h"
#include "base/process.h"
#include "offload/backoff.h"

namespace hccl {
namespace {

using WorkerSpan = std::span<const std::shared_ptr<Worker>>;

constexpr std::chrono::milliseconds kPollPeriod{10};

struct Unattended {
  WorkerList workers;
};

// Returns this thread's list, filled with both sets of workers. The caller clears it.
Workers& WithThoseWithoutEngine(WorkerSpan workers) {
  Workers& all = PerThread<Workers>();
  WorkersWithoutEngine().CopyTo(all);
  for (const std::shared_ptr<Worker>& worker : workers) {
    if (std::find(all.begin(), all.end(), worker) == all.end()) all.push_back(worker);
  }
  return all;
}

// Returns false if a worker turned out to have more to do.
bool Sleep(absl::FunctionRef<bool()> done, WorkerSpan workers, Event* event) {
  Sleeper& sleeper = Sleeper::ForThisThread();
  if (event != nullptr) sleeper.Watch(*event);
  bool quiet = true;
  for (const std::shared_ptr<Worker>& worker : workers) {
    sleeper.Watch(worker->wakes_callers());
    if (worker->HasWork()) quiet &= worker->TryPrepareToSleep(sleeper);
  }
  if (event == nullptr) sleeper.WakeWithin(kPollPeriod);
  if (quiet && !done()) sleeper.Sleep();
  sleeper.Reset();
  return quiet;
}

thread_local int waits_in_progress = 0;

}  // namespace

WorkerList& WorkersWithoutEngine() { return PerProcess<Unattended>().workers; }

void PrepareToWait() {
  PerThread<Sleeper>();
  PerThread<Workers>().reserve(64);
}

void WaitUntil(absl::FunctionRef<bool()> done, const Wait& wait) {
  WorkerSpan workers = wait.helped;
  Workers* widened = nullptr;
  Backoff backoff(wait.spins);
  ++waits_in_progress;
  const absl::Cleanup ended = [] { --waits_in_progress; };
  while (!done()) try {
      bool moved = false;
      bool contended = false;
      for (const std::shared_ptr<Worker>& worker : workers) {
        if (!worker->HasWork()) continue;
        const Worker::Attempt attempt =
            worker->TryAdvance(workers.size() == 1 ? backoff.passes() : 1);
        moved |= attempt == Worker::Attempt::kMoved;
        contended |= attempt == Worker::Attempt::kContended;
      }
      if (!moved && widened == nullptr && WorkersWithoutEngine().size() > 0) {
        widened = &WithThoseWithoutEngine(wait.helped);
        workers = *widened;
      } else if (moved || (backoff.Pause(contended) && !Sleep(done, workers, wait.event))) {
        backoff.Reset();
      }
    } catch (const std::bad_alloc&) {
      // The caller must not get its buffers back while they are in use, so it polls instead.
      PerThread<Sleeper>().Reset();
    }
  for (const std::shared_ptr<Worker>& worker : workers) worker->HandOver();
  if (widened != nullptr) widened->clear();
}

bool IsThisThreadWaiting() { return waits_in_progress > 0; }

void AdvanceWorkersWithoutEngine() {
  if (WorkersWithoutEngine().size() == 0) return;
  Workers& workers = WithThoseWithoutEngine({});
  for (const std::shared_ptr<Worker>& worker : workers) {
    while (worker->HasWork() && worker->TryAdvance(1) == Worker::Attempt::kMoved) {
    }
    worker->HandOver();
  }
  workers.clear();
}

}  // namespace hccl
