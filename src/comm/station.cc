#include "comm/station.h"

#include <array>

#include "base/process.h"
#include "comm/capture_ledger.h"

namespace hccl {
namespace {

struct Sequencers {
  std::mutex mutex;
  std::array<std::weak_ptr<Station>, 3> by_mode;
};

}  // namespace

Station::Station(Workers workers, Mode mode, Room room)
    : workers_(std::move(workers)),
      worker_(*workers_.front()),
      mode_(mode),
      room_(room),
      ledger_(std::make_shared<CaptureLedger>()) {}

Station::~Station() {
  if (engine_ != nullptr) {
    engine_->Dismiss(worker());
  } else if (staffed_) {
    WorkersWithoutEngine().Remove(worker());
  }
}

Status Station::Staff(const Engine::Options& options) {
  if (mode_ == Mode::kHost) {
    WorkersWithoutEngine().Add(worker());
  } else {
    HCCL_ASSIGN_OR_RETURN(engine_, Engine::Adopt(worker(), options));
  }
  staffed_ = true;
  return OkStatus();
}

StatusOr<std::shared_ptr<Station>> SequencerFor(Mode mode) {
  Sequencers& sequencers = PerProcess<Sequencers>();
  const std::lock_guard lock(sequencers.mutex);
  std::weak_ptr<Station>& slot = sequencers.by_mode[static_cast<size_t>(mode)];
  if (std::shared_ptr<Station> sequencer = slot.lock()) return sequencer;
  auto no_links = std::make_unique<LinkSet>(0, 1, LinkShape{kLanesPerLink}, nullptr);
  // It leaves it to the communicators on a stream to say whether waiting for that stream may spin.
  auto sequencer = std::make_shared<Station>(
      Workers{std::make_shared<Worker>(0, std::move(no_links), nullptr)}, mode, Room{true, true});
  HCCL_RETURN_IF_ERROR(sequencer->Staff({}));
  slot = sequencer;
  return sequencer;
}

std::vector<std::shared_ptr<Worker>> AllSequencers() {
  Sequencers& sequencers = PerProcess<Sequencers>();
  const std::lock_guard lock(sequencers.mutex);
  std::vector<std::shared_ptr<Worker>> all;
  for (const std::weak_ptr<Station>& each : sequencers.by_mode) {
    if (const std::shared_ptr<Station> sequencer = each.lock()) all.push_back(sequencer->worker());
  }
  return all;
}

}  // namespace hccl
