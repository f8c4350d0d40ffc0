// Looks at a communicator's stalled launches from the control thread, which keeps clocks off the
// data path. It makes sure that each stall ends: in progress, or in an error.
#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <set>

#include "control/member.h"
#include "offload/worker_set.h"

namespace hccl {

class Watchdog {
 public:
  Watchdog(const WorkerSet& workers, int rank, const Settings& settings)
      : workers_(workers),
        rank_(rank),
        timeout_(settings.timeout),
        link_timeout_(settings.link_timeout) {}

  void Tick(Member& member);

  // Any thread may call these two.
  std::chrono::milliseconds timeout() const { return timeout_.load(); }
  void set_timeout(std::chrono::milliseconds timeout) { timeout_.store(timeout); }

 private:
  struct Stall : Worker::Pending {
    Worker* worker;
  };

  std::vector<Stall> FindStalls(Worker::Clock::time_point now);
  std::set<int> WatchPaths(Prober& prober, std::span<const Stall> stalls,
                           Worker::Clock::time_point now);
  static bool IsStillStalled(const Stall& stall, Worker::Clock::time_point now);
  Symptom SymptomOf(const Stall& stall) const;
  std::optional<Symptom> BrokenLink(const Stall& stall, bool cut_off, const Prober& prober);

  const WorkerSet& workers_;
  const int rank_;
  std::atomic<std::chrono::milliseconds> timeout_;
  const std::chrono::milliseconds link_timeout_;
  Worker::Clock::time_point next_probe_;
  // When each link that has no path was first seen so, by peer and worker.
  std::map<std::pair<int, const Worker*>, Worker::Clock::time_point> outages_;
  int broken_ticks_ = 0;
  bool warned_ = false;
};

}  // namespace hccl
