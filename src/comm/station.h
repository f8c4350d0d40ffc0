// A worker as its callers see it: which threads run the launches that they submit, and how they
// wait.
#pragma once

#include <memory>

#include "offload/backoff.h"
#include "offload/engine.h"
#include "offload/wait.h"

namespace hccl {

class CaptureLedger;

// Whether threads can count on a CPU each, and so may spin.
struct Room {
  bool for_caller;
  bool for_engine;
};

class Station {
 public:
  // Launches go to the first worker. They may pass work on to the others.
  Station(Workers workers, Mode mode, Room room);
  Station(const Station&) = delete;
  ~Station();

  // Gives the worker to an engine, or in host mode to all threads that wait, for as long as this
  // object lives.
  Status Staff(const Engine::Options& options);

  const std::shared_ptr<Worker>& worker() const { return workers_.front(); }
  Mode mode() const { return mode_; }
  Room room() const { return room_; }
  const std::shared_ptr<CaptureLedger>& ledger() const { return ledger_; }

  bool IsForEngine(bool blocking) const {
    return mode_ == Mode::kOffload || (mode_ == Mode::kAuto && !blocking);
  }

  // `blocking` says that the caller will wait for the launch, as WaitStyle tells it to.
  void Submit(Launch& launch, bool blocking) {
    const bool for_engine = IsForEngine(blocking);
    launch.for_engine = for_engine;
    worker_.Submit(launch);
    if (!blocking || for_engine) worker_.Wake(for_engine);
  }
  // For a blocking caller. It is not held where callers run nothing, or the work is a graph.
  Worker::InLine TryHold() const { return {worker_, starts_in_line_}; }
  Wait WaitStyle(bool blocking) const {
    return {.helped = {workers_.data(), mode_ == Mode::kOffload ? 0 : workers_.size()},
            .spins = IsForEngine(blocking) ? room_.for_engine : room_.for_caller};
  }

 private:
  const Workers workers_;
  Worker& worker_;
  const Mode mode_;
  const Room room_;
  const bool starts_in_line_ = mode_ != Mode::kOffload && workers_.size() == 1;
  const std::shared_ptr<CaptureLedger> ledger_;
  bool staffed_ = false;
  std::shared_ptr<Engine> engine_;
};

// The process's sequencer for a mode. It lives as long as a stream or a graph uses it.
StatusOr<std::shared_ptr<Station>> SequencerFor(Mode mode);
// Those that exist, for the exit of the process.
std::vector<std::shared_ptr<Worker>> AllSequencers();

}  // namespace hccl
