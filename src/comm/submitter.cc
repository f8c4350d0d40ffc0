#include "comm/submitter.h"

#include <array>

#include "base/mutex.h"
#include "base/process.h"
#include "comm/capture_ledger.h"

namespace hccl {
namespace {

struct Sequencers {
  Mutex mutex;
  std::array<std::weak_ptr<Submitter>, 3> by_mode ABSL_GUARDED_BY(mutex);
};

}  // namespace

Submitter::Submitter(Workers workers, Mode mode, MaySpin may_spin)
    : workers_(std::move(workers)),
      worker_(*workers_.front()),
      mode_(mode),
      may_spin_(may_spin),
      ledger_(std::make_shared<CaptureLedger>()) {}

Submitter::~Submitter() {
  if (engine_ != nullptr) {
    engine_->Detach(worker());
  } else if (attached_) {
    WorkersWithoutEngine().Remove(worker());
  }
}

Status Submitter::AttachEngine(const Engine::Options& options) {
  if (mode_ == Mode::kHost) {
    WorkersWithoutEngine().Add(worker());
  } else {
    HCCL_ASSIGN_OR_RETURN(engine_, Engine::Attach(worker(), options));
  }
  attached_ = true;
  return OkStatus();
}

StatusOr<std::shared_ptr<Submitter>> SequencerFor(Mode mode) {
  Sequencers& sequencers = PerProcess<Sequencers>();
  const MutexLock lock(sequencers.mutex);
  std::weak_ptr<Submitter>& slot = sequencers.by_mode[static_cast<size_t>(mode)];
  if (std::shared_ptr<Submitter> sequencer = slot.lock()) return sequencer;
  auto no_links = std::make_unique<LinkSet>(0, 1, LinkShape{kLanesPerLink}, nullptr);
  // It leaves it to the communicators on a stream to say whether waiting for that stream may spin.
  auto sequencer = std::make_shared<Submitter>(
      Workers{std::make_shared<Worker>(0, std::move(no_links), nullptr)}, mode,
      MaySpin{true, true});
  HCCL_RETURN_IF_ERROR(sequencer->AttachEngine({}));
  slot = sequencer;
  return sequencer;
}

std::vector<std::shared_ptr<Worker>> AllSequencers() {
  Sequencers& sequencers = PerProcess<Sequencers>();
  const MutexLock lock(sequencers.mutex);
  std::vector<std::shared_ptr<Worker>> all;
  for (const std::weak_ptr<Submitter>& each : sequencers.by_mode) {
    if (const std::shared_ptr<Submitter> sequencer = each.lock())
      all.push_back(sequencer->worker());
  }
  return all;
}

}  // namespace hccl
