// The staging plan of one group of calls, on any streams. It assigns their staging memory and
// enqueues all of their CUDA work.
//
// The order in which it is enqueued would also do if the device ran just one operation at a time,
// as it does with CUDA_DEVICE_MAX_CONNECTIONS=1, or if the caller blocked at any point. So no wait
// comes before a copy that its launch depends on, even through the launches of other ranks:
//
// - Collectives go one after another, as they do on the engines. Where the group has the same one
//   for several ranks, their segments go in the order of how far they reach.
// - Other calls may be answered at any time. They copy all that they send at the start, if the
//   staging memory can hold it, and are waited for last.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "cuda/cuda_stream.h"

namespace hccl::cuda {

class StagingPlan {
 public:
  StagingPlan() = default;
  StagingPlan(const StagingPlan&) = delete;
  ~StagingPlan();

  // Does everything that can fail for lack of memory or through the caller's mistake, and submits
  // nothing.
  Status Prepare(std::span<StreamRequest> requests);
  Status Commit(absl::FunctionRef<Status()> submit);
  Status Enqueue();

 private:
  static constexpr size_t kLastPhase = SIZE_MAX;

  // One stream's share of the group.
  struct StreamPart {
    CudaStream* stream;
    CudaStream::GroupTarget target;
    bool uses_side = false;
  };
  struct Call {
    StreamRequest* request;
    StreamPart* part;
    StreamOp* op;
    size_t phase;
    size_t queued_behind;  // Earlier messages of the group that its engine runs first.
    size_t offset = 0;     // Its offset in the staging buffer.
    uint64_t passed = 0;   // Segments whose wait has been enqueued.
  };

  StatusOr<StreamPart*> PartOf(const StreamRequest& request);
  size_t PhaseOf(const StreamRequest& request);
  void OrderPhases();
  size_t CountEarlierMessages(const StreamRequest& request);
  size_t LayOut(const StreamPart& part, StreamOp::Strategy strategy);
  Status AssignStaging(const StreamPart& part);

  Status EnqueueCalls();
  Status EnqueuePhase(std::span<Call> calls);
  Status SwitchTo(const StreamPart& part);
  Status EnqueueInputs(const Call& call, uint64_t first, uint64_t end);
  Status EnqueueWait(Call& call);
  static Status Close(const StreamPart& part);

  std::deque<StreamPart> parts_;
  std::vector<Call> calls_;  // Prepare sorts them by phase.
  // For each phase, its communicator's id and the ranks that have joined it.
  std::vector<std::pair<uint64_t, std::vector<const Communicator*>>> phases_;
  // By communicator, direction, peer and route.
  std::map<std::tuple<const Communicator*, OpDescriptor::Type, int, Route>, size_t> messages_;
  std::map<cuuint64_t, const CudaStream*> last_in_capture_;
  bool committed_ = false;
  bool enqueued_ = false;
  Status failure_;
};

}  // namespace hccl::cuda
