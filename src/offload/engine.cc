#include "offload/engine.h"

#include <algorithm>

#include "base/mutex.h"
#include "base/process.h"
#include "offload/wait.h"

namespace hccl {
namespace {

struct Pool {
  Mutex mutex;
  std::vector<std::weak_ptr<Engine>> engines ABSL_GUARDED_BY(mutex);
};

}  // namespace

StatusOr<std::shared_ptr<Engine>> Engine::Attach(const std::shared_ptr<Runner>& runner,
                                                 const Options& options) {
  Pool& pool = PerProcess<Pool>();
  const MutexLock lock(pool.mutex);
  if (std::ssize(pool.engines) < options.pool_size) pool.engines.resize(options.pool_size);
  const auto load = [](const std::weak_ptr<Engine>& slot) {
    const std::shared_ptr<Engine> engine = slot.lock();
    return engine ? engine->runners_.size() : 0;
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
  engine->runners_.Add(runner);
  return engine;
}

Engine::~Engine() {
  stopping_.store(true);
  runners_.changed().Notify();
  if (thread_.joinable()) thread_.join();
}

void Engine::Run(int index) {
  bool placed = false;
  while (!stopping_.load()) try {
      PrepareToWait();
      const uint64_t version = runners_.version();
      Runners runners;
      runners_.CopyTo(runners);
      if (has_options_.load() && !std::exchange(placed, true)) options_.place(index);
      WaitUntil([&] { return stopping_.load() || runners_.version() != version; },
                {runners, placed && options_.spins, &runners_.changed(), /*as_engine=*/true});
    } catch (const std::bad_alloc&) {
      // It tries again, since without its engine work that has been submitted would never end.
    }
}

}  // namespace hccl
