#include "scheduler/submitter.h"

namespace hccl {

Submitter::Submitter(Runners runners, Mode mode, MaySpin may_spin,
                     std::shared_ptr<CaptureLedger> ledger)
    : runners_(std::move(runners)),
      in_line_(mode != Mode::kOffload ? dynamic_cast<Worker*>(runner().get()) : nullptr),
      mode_(mode),
      may_spin_(may_spin),
      ledger_(std::move(ledger)) {}

Submitter::~Submitter() {
  if (engine_ != nullptr) {
    engine_->Detach(runner());
  } else if (attached_) {
    RunnersWithoutEngine().Remove(runner());
  }
}

Status Submitter::AttachEngine(const Engine::Options& options) {
  if (mode_ == Mode::kHost) {
    RunnersWithoutEngine().Add(runner());
  } else {
    HCCL_ASSIGN_OR_RETURN(engine_, Engine::Attach(runner(), options));
  }
  attached_ = true;
  return OkStatus();
}

}  // namespace hccl
