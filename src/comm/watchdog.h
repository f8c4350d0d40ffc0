// Looks at a communicator's stalled launches from the control thread, which keeps clocks off the
// data path. It makes sure that each stall ends: in progress, or in an error.
#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <set>

#include "control/member.h"
#include "offload/worker.h"

namespace hccl {

class Watchdog {
 public:
  Watchdog(Worker& worker, int rank, const Settings& settings)
      : worker_(worker),
        rank_(rank),
        timeout_(settings.timeout),
        link_timeout_(settings.link_timeout) {}

  void Tick(Member& member);

  // Any thread may call these two.
  std::chrono::milliseconds timeout() const { return timeout_.load(); }
  void set_timeout(std::chrono::milliseconds timeout) { timeout_.store(timeout); }

 private:
  void ServeLinks();
  std::set<int> WatchPaths(Prober& prober, std::span<const Worker::Stall> stalls,
                           Worker::Clock::time_point now);
  bool IsStillStalled(const Worker::Stall& stall, Worker::Clock::time_point now);
  Symptom SymptomOf(const Worker::Stall& stall) const;
  std::optional<Symptom> BrokenLink(const Worker::Stall& stall, bool cut_off, const Prober& prober);

  Worker& worker_;
  const int rank_;
  std::atomic<std::chrono::milliseconds> timeout_;
  const std::chrono::milliseconds link_timeout_;
  Worker::Clock::time_point next_probe_;
  std::map<int, Worker::Clock::time_point> outages_;  // By peer, with when each was first seen.
  int broken_ticks_ = 0;
  bool warned_ = false;
};

}  // namespace hccl
