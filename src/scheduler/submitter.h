// Submits launches to a worker or a scheduler. It knows from HCCL_MODE which threads run them, and
// how callers wait.
#pragma once

#include <memory>

#include "base/settings.h"
#include "offload/engine.h"
#include "offload/wait.h"
#include "offload/worker.h"

namespace hccl {

class CaptureLedger;

// A thread may spin only if it can count on a CPU of its own.
struct MaySpin {
  bool caller;
  bool engine;
};

class Submitter {
 public:
  // Launches go to the first runner. They may pass work on to the others. The submitters of one
  // communicator share its ledger, and a scheduler's has none.
  Submitter(Runners runners, Mode mode, MaySpin may_spin,
            std::shared_ptr<CaptureLedger> ledger = nullptr);
  Submitter(const Submitter&) = delete;
  ~Submitter();

  // Gives the runner to an engine, or in host mode to all threads that wait, for as long as this
  // object lives.
  Status AttachEngine(const Engine::Options& options);

  const std::shared_ptr<Runner>& runner() const { return runners_.front(); }
  // The worker on which blocking calls start in line. It is null for a scheduler, and where callers
  // run nothing.
  Worker* in_line_worker() const { return in_line_; }
  // Null in host mode.
  const Engine* engine() const { return engine_.get(); }
  Mode mode() const { return mode_; }
  MaySpin may_spin() const { return may_spin_; }
  const std::shared_ptr<CaptureLedger>& ledger() const { return ledger_; }

  bool IsForEngine(bool blocking) const {
    return mode_ == Mode::kOffload || (mode_ == Mode::kAuto && !blocking);
  }

  // `blocking` says that the caller will wait for the launch, as WaitStyle tells it to.
  void Submit(Launch& launch, bool blocking) const {
    const bool for_engine = IsForEngine(blocking);
    launch.for_engine = for_engine;
    runner()->Submit(launch);
    if (!blocking || for_engine) runner()->Wake(for_engine);
  }
  // A caller that runs the launches itself has no reason to yield its core to an engine.
  Wait WaitStyle() const {
    return {.helped = {runners_.data(), mode_ == Mode::kOffload ? 0 : runners_.size()},
            .spins = mode_ == Mode::kOffload ? may_spin_.engine : may_spin_.caller};
  }

 private:
  const Runners runners_;
  Worker* const in_line_;
  const Mode mode_;
  const MaySpin may_spin_;
  const std::shared_ptr<CaptureLedger> ledger_;
  std::shared_ptr<Engine> engine_;
  bool attached_ = false;
};

}  // namespace hccl
