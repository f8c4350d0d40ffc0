#include "offload/engine.h"

#include <algorithm>
#include <tuple>

#include "base/mutex.h"
#include "base/process.h"
#include "offload/wait.h"

namespace hccl {
namespace {

struct Pool {
  // Equally busy engines take turns. Otherwise, where each communicator has a worker on every
  // engine, all first workers would be on one.
  int LeastBusy(int size, absl::FunctionRef<size_t(const Engine&)> load)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    std::tuple<size_t, int, int> least = {SIZE_MAX, 0, 0};
    for (int step = 0; step < size; ++step) {
      const int index = (next + step) % size;
      const std::shared_ptr<Engine> engine = engines[index].lock();
      least = std::min(least, {engine ? load(*engine) : 0, step, index});
    }
    if (size > 1) next = std::get<2>(least) + 1;
    return std::get<2>(least);
  }

  Mutex mutex;
  std::vector<std::weak_ptr<Engine>> engines ABSL_GUARDED_BY(mutex);
  int next ABSL_GUARDED_BY(mutex) = 0;
};

}  // namespace

StatusOr<std::shared_ptr<Engine>> Engine::Attach(const std::shared_ptr<Runner>& runner,
                                                 const Options& options) {
  Pool& pool = PerProcess<Pool>();
  const MutexLock lock(pool.mutex);
  if (std::ssize(pool.engines) < options.pool_size) pool.engines.resize(options.pool_size);
  const auto load = [](const Engine& engine) { return engine.runners_.size(); };
  const int index = options.after != nullptr ? (options.after->index_ + 1) % options.pool_size
                                             : pool.LeastBusy(options.pool_size, load);
  std::shared_ptr<Engine> engine = pool.engines[index].lock();
  if (!engine) {
    engine = std::make_shared<Engine>();
    engine->index_ = index;
    const auto body = [self = engine.get()] { self->Run(); };
    HCCL_ASSIGN_OR_RETURN(engine->thread_, StartThread("hccl-engine", body));
    pool.engines[index] = engine;
  }
  if (options.place && !engine->has_options_.load()) {
    engine->options_ = options;
    engine->has_options_.store(true);
  }
  engine->runners_.Add(runner);
  return engine;
}

Engine::~Engine() {
  stopping_.store(true);
  runners_.changed().Notify();
  if (thread_.joinable()) thread_.join();
}

void Engine::Run() {
  bool placed = false;
  while (!stopping_.load()) try {
      PrepareToWait();
      const uint64_t version = runners_.version();
      Runners runners;
      runners_.CopyTo(runners);
      if (has_options_.load() && !std::exchange(placed, true)) options_.place(index_);
      WaitUntil([&] { return stopping_.load() || runners_.version() != version; },
                {runners, placed && options_.spins, &runners_.changed(), /*as_engine=*/true});
    } catch (const std::bad_alloc&) {
      // It tries again, since without its engine work that has been submitted would never end.
    }
}

}  // namespace hccl
