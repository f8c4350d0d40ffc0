#include "scheduler/captured_graph.h"

#include "absl/cleanup/cleanup.h"
#include "scheduler/scheduler.h"

namespace hccl {
namespace {

Runners SchedulerFirst(const Submitter& scheduler, const Graph& graph) {
  Runners runners = graph.runners();
  std::erase(runners, scheduler.runner());
  runners.insert(runners.begin(), scheduler.runner());
  return runners;
}

}  // namespace

StatusOr<std::unique_ptr<CapturedGraph>> CapturedGraph::Make(Capture& capture) {
  std::optional<Mode> mode = capture.mode();
  if (!mode) {
    HCCL_ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
    mode = settings.mode;
  }
  HCCL_ASSIGN_OR_RETURN(const std::shared_ptr<Submitter> scheduler, Scheduler::For(*mode));
  return std::make_unique<CapturedGraph>(scheduler, capture.Finish(*scheduler), capture.may_spin());
}

CapturedGraph::CapturedGraph(std::shared_ptr<Submitter> scheduler,
                             std::shared_ptr<GraphCommands> commands, MaySpin may_spin)
    : scheduler_(std::move(scheduler)),
      commands_(std::move(commands)),
      submitter_(SchedulerFirst(*scheduler_, graph()), scheduler_->mode(), may_spin) {}

Status CapturedGraph::Start(Stream& stream, bool blocking) {
  if (was_armed_.load()) {
    return Error(hcclInvalidUsage, "the graph is armed, so only its trigger starts it");
  }
  HCCL_RETURN_IF_ERROR(graph().FindBrokenCommunicator());
  StreamRequest request = {commands_->MakeLaunch(blocking), &submitter_};
  // Submitting a launch moves its command away.
  const absl::Cleanup unless_submitted = [&] {
    if (request.launch.command() != nullptr) commands_->CancelLaunch();
  };
  if (blocking) return stream.RunBlocking(request);
  stream.Keep(scheduler_);
  return stream.Submit(request);
}

Status CapturedGraph::Arm(const uint64_t* trigger, uint64_t* done) {
  if (submitter_.mode() == Mode::kHost) {
    return Error(hcclInvalidUsage,
                 "arming needs an engine to watch the trigger, and HCCL_MODE=host has none");
  }
  HCCL_RETURN_IF_ERROR(graph().FindBrokenCommunicator());
  const MutexLock lock(mutex_);
  if (was_armed_.load()) return Error(hcclInvalidUsage, "the graph is armed already");
  armed_ = std::make_unique<Stream>();
  was_armed_.store(true);
  StreamRequest request = {commands_->Arm(trigger, done), &submitter_};
  return armed_->Submit(request);
}

Status CapturedGraph::Disarm() {
  const MutexLock lock(mutex_);
  if (armed_ == nullptr) return OkStatus();
  commands_->Disarm();
  scheduler_->runner()->HandOver();
  return std::exchange(armed_, nullptr)->Synchronize();
}

}  // namespace hccl
