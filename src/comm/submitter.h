// Submits launches to a worker. It knows from HCCL_MODE which threads run them, and how callers
// wait.
#pragma once

#include <memory>

#include "offload/backoff.h"
#include "offload/engine.h"
#include "offload/wait.h"

namespace hccl {

class CaptureLedger;

// A thread may spin only if it can count on a CPU of its own.
struct MaySpin {
  bool caller;
  bool engine;
};

class Submitter {
 public:
  // Launches go to the first worker. They may pass work on to the others.
  Submitter(Workers workers, Mode mode, MaySpin may_spin);
  Submitter(const Submitter&) = delete;
  ~Submitter();

  // Gives the worker to an engine, or in host mode to all threads that wait, for as long as this
  // object lives.
  Status AttachEngine(const Engine::Options& options);

  const std::shared_ptr<Worker>& worker() const { return workers_.front(); }
  Mode mode() const { return mode_; }
  MaySpin may_spin() const { return may_spin_; }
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
  // Takes the worker for a blocking caller. That fails where callers run nothing, or for a graph.
  Worker::InLine TryHold() const { return {worker_, starts_in_line_}; }
  Wait WaitStyle(bool blocking) const {
    return {.helped = {workers_.data(), mode_ == Mode::kOffload ? 0 : workers_.size()},
            .spins = IsForEngine(blocking) ? may_spin_.engine : may_spin_.caller};
  }

 private:
  const Workers workers_;
  Worker& worker_;
  const Mode mode_;
  const MaySpin may_spin_;
  const bool starts_in_line_ = mode_ != Mode::kOffload && workers_.size() == 1;
  const std::shared_ptr<CaptureLedger> ledger_;
  bool attached_ = false;
  std::shared_ptr<Engine> engine_;
};

// The process's sequencer for a mode. It lives as long as a stream or a graph uses it.
StatusOr<std::shared_ptr<Submitter>> SequencerFor(Mode mode);
// Lists the sequencers that exist, for the exit of the process.
std::vector<std::shared_ptr<Worker>> AllSequencers();

}  // namespace hccl
