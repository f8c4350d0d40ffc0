// Message engines: threads that run workers' launches with no help from the application. A
// process has one pool of them, and each lives as long as a communicator uses it.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "offload/runner_list.h"

namespace hccl {

class Engine {
 public:
  struct Options {
    int pool_size = 1;
    bool spins = false;
    // Runs first on a new engine's thread, with the engine's index, to give it its CPUs.
    std::function<void(int)> place;
    // Workers that share calls need engines of their own, so each takes the one after the last's.
    const Engine* after = nullptr;
  };

  // Gives the runner to one of the pool's first `pool_size` engines, by default the least busy.
  static StatusOr<std::shared_ptr<Engine>> Attach(const std::shared_ptr<Runner>& runner,
                                                  const Options& options);
  ~Engine();

  void Detach(const std::shared_ptr<Runner>& runner) { runners_.Remove(runner); }

 private:
  void Run();

  int index_ = 0;  // In the pool.
  RunnerList runners_;
  // These are the first options that said where to place it. A scheduler gives none that do.
  Options options_;
  std::atomic<bool> has_options_{false};
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace hccl
