#include "offload/engine.h"

#include <algorithm>

#include "base/mutex.h"
#include "base/process.h"
#include "offload/backoff.h"
#include "offload/wait.h"

namespace hccl {
namespace {

struct Pool {
  Mutex mutex;
  std::vector<std::weak_ptr<Engine>> engines ABSL_GUARDED_BY(mutex);
};

Workers& PreparedWorkers() {
  for (;; std::this_thread::yield()) try {
      PrepareToWait();
      return PerThread<Workers>();
    } catch (const std::bad_alloc&) {
      // Without its engine, work that has been submitted would never end.
    }
}

}  // namespace

StatusOr<std::shared_ptr<Engine>> Engine::Attach(const std::shared_ptr<Worker>& worker,
                                                 const Options& options) {
  Pool& pool = PerProcess<Pool>();
  const MutexLock lock(pool.mutex);
  if (std::ssize(pool.engines) < options.pool_size) pool.engines.resize(options.pool_size);
  const auto load = [](const std::weak_ptr<Engine>& slot) {
    const std::shared_ptr<Engine> engine = slot.lock();
    return engine ? engine->workers_.size() : 0;
  };
  const auto slot =
      std::min_element(pool.engines.begin(), pool.engines.begin() + options.pool_size,
                       [&](const auto& a, const auto& b) { return load(a) < load(b); });

  std::shared_ptr<Engine> engine = slot->lock();
  if (!engine) {
    engine = std::make_shared<Engine>();
    const auto index = static_cast<int>(slot - pool.engines.begin());
    const auto body = [self = engine.get(), index] { self->Run(index); };
    HCCL_ASSIGN_OR_RETURN(engine->thread_, StartThread("hccl-engine", body));
    *slot = engine;
  }
  if (options.place && !engine->has_options_.load()) {
    engine->options_ = options;
    engine->has_options_.store(true);
  }
  engine->workers_.Add(worker);
  return engine;
}

Engine::~Engine() {
  stopping_.store(true);
  workers_.changed().Notify();
  if (thread_.joinable()) thread_.join();
}

void Engine::Run(int index) {
  Workers& workers = PreparedWorkers();
  uint64_t version = 0;
  bool placed = false;
  Backoff backoff(/*spins=*/false);
  while (!stopping_.load()) try {
      if (const uint64_t latest = workers_.version(); std::exchange(version, latest) != latest) {
        workers.clear();
        workers_.CopyTo(workers);
        if (has_options_.load() && !std::exchange(placed, true)) {
          options_.place(index);
          backoff = Backoff(options_.spins);
        }
      }
      bool moved = false;
      bool contended = false;
      for (const std::shared_ptr<Worker>& worker : workers) {
        if (!worker->HasWorkForEngine()) continue;
        const Worker::Attempt attempt =
            worker->TryAdvance(workers.size() == 1 ? backoff.passes() : 1);
        moved |= attempt == Worker::Attempt::kMoved;
        contended |= attempt == Worker::Attempt::kContended;
        // What remains may be a blocking call, whose thread found the worker taken and sleeps.
        if (!worker->HasWorkForEngine()) worker->HandOver();
      }
      if (moved) {
        backoff.Reset();
      } else if (backoff.Pause(contended)) {
        if (!Sleep(workers, version)) backoff.Reset();
      }
    } catch (const std::bad_alloc&) {
      // Only its lists of what to watch need memory, so it polls until they can grow.
      PerThread<Sleeper>().Reset();
      version = 0;
    }
}

// Returns false if a worker turned out to have more to do.
bool Engine::Sleep(const Workers& workers, uint64_t version) {
  Sleeper& sleeper = Sleeper::ForThisThread();
  sleeper.Watch(workers_.changed());
  bool quiet = true;
  for (const std::shared_ptr<Worker>& worker : workers) {
    sleeper.Watch(worker->wakes_engine());
    if (!worker->HasWorkForEngine()) continue;
    quiet &= worker->TryPrepareToSleep(sleeper);
    if (!worker->HasWorkForEngine()) worker->HandOver();
  }
  if (quiet && !stopping_.load() && workers_.version() == version) sleeper.Sleep();
  sleeper.Reset();
  return quiet;
}

}  // namespace hccl
