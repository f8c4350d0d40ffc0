#include "comm/captured_graph.h"

#include "comm/blocking_call.h"

namespace hccl {
namespace {

Workers SequencerFirst(const Submitter& sequencer, const Graph& graph) {
  Workers workers = graph.workers();
  std::erase(workers, sequencer.worker());
  workers.insert(workers.begin(), sequencer.worker());
  return workers;
}

}  // namespace

StatusOr<std::unique_ptr<CapturedGraph>> CapturedGraph::Make(Capture& capture) {
  std::optional<Mode> mode = capture.mode();
  if (!mode) {
    HCCL_ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
    mode = settings.mode;
  }
  HCCL_ASSIGN_OR_RETURN(const std::shared_ptr<Submitter> sequencer, SequencerFor(*mode));
  return std::make_unique<CapturedGraph>(sequencer, capture.Finish(*sequencer), capture.may_spin());
}

CapturedGraph::CapturedGraph(std::shared_ptr<Submitter> sequencer, std::shared_ptr<Graph> graph,
                             MaySpin may_spin)
    : sequencer_(std::move(sequencer)),
      graph_(std::move(graph)),
      submitter_(SequencerFirst(*sequencer_, *graph_), sequencer_->mode(), may_spin) {}

Status CapturedGraph::Start(Stream* stream) {
  if (trigger_.load() != nullptr) {
    return Error(hcclInvalidUsage, "the graph is armed, so only its trigger starts it");
  }
  HCCL_RETURN_IF_ERROR(graph_->FindBrokenCommunicator());
  Launch launch = graph_->MakeLaunch(GraphRun{graph_.get(), /*blocking=*/stream == nullptr});
  graph_->CountLaunches(1);
  if (stream == nullptr) return RunBlocking(submitter_, launch);
  Status status = stream->Submit(submitter_, launch, sequencer_);
  if (!status.ok()) graph_->CountLaunches(-1);
  return status;
}

Status CapturedGraph::Arm(const uint64_t* trigger, uint64_t* done) {
  if (submitter_.mode() == Mode::kHost) {
    return Error(hcclInvalidUsage,
                 "arming needs an engine to watch the trigger, and HCCL_MODE=host has none");
  }
  HCCL_RETURN_IF_ERROR(graph_->FindBrokenCommunicator());
  const MutexLock lock(mutex_);
  if (trigger_.load() != nullptr) return Error(hcclInvalidUsage, "the graph is armed already");
  armed_ = std::make_unique<Stream>();
  trigger_.store(trigger);
  Launch launch = graph_->MakeLaunch(graph_->Arm(trigger, done));
  return armed_->Submit(submitter_, launch);
}

Status CapturedGraph::Disarm() {
  const MutexLock lock(mutex_);
  if (armed_ == nullptr) return OkStatus();
  graph_->Disarm(__atomic_load_n(trigger_.load(), __ATOMIC_ACQUIRE));
  sequencer_->worker()->HandOver();
  return std::exchange(armed_, nullptr)->Synchronize();
}

}  // namespace hccl
