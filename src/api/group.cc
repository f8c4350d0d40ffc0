#include "api/group.h"

#include <algorithm>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "api/submit.h"

namespace hccl {

Status CallGroup::End() {
  CallGroup& group = PerThread<CallGroup>();
  if (!group.is_open()) return Error(hcclInvalidUsage, "there is no hcclGroupStart to end");
  return --group.depth_ > 0 ? OkStatus() : group.Submit();
}

[[gnu::noinline]] Status CallGroup::Add(StreamRequest& request, Communicators::Pin& communicator,
                                        Streams::Pin& stream) {
  HCCL_RETURN_IF_ERROR(TurnCallsIntoRequests());
  if (communicators_.empty() || communicators_.back().get() != request.communicator) {
    communicators_.push_back(std::move(communicator));
  }
  if (stream) streams_.push_back(std::move(stream));
  requests_.push_back(std::move(request));
  return OkStatus();
}

Status CallGroup::TurnCallsIntoRequests() {
  const absl::Cleanup clear = [&] { calls_.clear(); };
  for (const InLineCall& call : calls_) {
    Communicator& communicator = *communicators_.back();
    StreamRequest request = {{call}, &communicator.submitter(), nullptr, &communicator};
    HCCL_RETURN_IF_ERROR(AttachPlanAndCheck(request));
    requests_.push_back(std::move(request));
  }
  return OkStatus();
}

bool CallGroup::Uses(const Communicator& communicator) const {
  return std::any_of(communicators_.begin(), communicators_.end(),
                     [&](const Communicators::Pin& pin) { return pin.get() == &communicator; });
}

Status CallGroup::Submit() {
  // The lists keep their room, so that the next group allocates nothing.
  const absl::Cleanup clear = [&] {
    calls_.clear();
    communicators_.clear();
  };
  if (!calls_.empty() && error_.ok() && start_ups_.empty()) [[likely]] {
    const Submitter& submitter = communicators_.back()->submitter();
    if (std::optional<Status> ended = own_stream_.TryRunInLine(submitter, std::span(calls_))) {
      return *std::move(ended);
    }
  }
  return SubmitRequests();
}

void CallGroup::DropRequests() {
  requests_.clear();
  streams_.clear();
  start_ups_.clear();
  error_ = OkStatus();
}

// Collectives run one after another, and messages beside them and each other.
StatusOr<int64_t> CallGroup::SimulateEnd() {
  CallGroup& group = PerThread<CallGroup>();
  if (!group.is_open()) return Error(hcclInvalidUsage, "there is no hcclGroupStart to end");
  if (--group.depth_ > 0) {
    group.Poison(Error(hcclInvalidUsage, "only the outermost group can be simulated"));
    return group.error_;
  }
  const absl::Cleanup clear = [&] {
    group.DropRequests();
    group.calls_.clear();
    group.communicators_.clear();
  };
  HCCL_RETURN_IF_ERROR(group.error_);
  HCCL_RETURN_IF_ERROR(group.TurnCallsIntoRequests());
  const auto has_plan = [](const StreamRequest& each) { return each.launch.plan != nullptr; };
  if (!group.start_ups_.empty() || !std::ranges::all_of(group.requests_, has_plan)) {
    return Error(hcclInvalidUsage, "only collectives, sends and receives can be simulated");
  }
  int64_t collectives = 0;
  int64_t longest_message = 0;
  for (const StreamRequest& request : group.requests_) {
    const int64_t time = request.communicator->plans().PredictNanoseconds(request.launch);
    if (request.launch.op.IsMessage()) {
      longest_message = std::max(longest_message, time);
    } else {
      collectives += time;
    }
  }
  return std::max(collectives, longest_message);
}

[[gnu::noinline]] Status CallGroup::SubmitRequests() {
  const absl::Cleanup clear = [&] { DropRequests(); };
  HCCL_RETURN_IF_ERROR(error_);
  HCCL_RETURN_IF_ERROR(TurnCallsIntoRequests());
  HCCL_RETURN_IF_ERROR(RunStartUps());
  return own_stream_.SubmitTogether(requests_);
}

Status CallGroup::RunStartUps() {
  std::vector<std::future<Status>> started;
  started.reserve(start_ups_.size());
  for (const auto& sequence : start_ups_) {
    const SignalsBlocked inherited;
    started.push_back(std::async(std::launch::async, [&sequence] {
      pthread_setname_np(pthread_self(), "hccl-start");
      for (const auto& start_up : sequence.second) HCCL_RETURN_IF_ERROR(start_up());
      return OkStatus();
    }));
  }
  Status status;
  for (std::future<Status>& outcome : started) status.Update(outcome.get());
  return status;
}

hcclResult_t ReportInGroup(const char* function, const Status& error) {
  if (CallGroup* group = CallGroup::Open()) group->Poison(WithContext(error, function));
  return Report(function, error);
}

hcclResult_t ReportInGroup(const char* function, const std::exception& exception) noexcept {
  try {
    if (CallGroup* group = CallGroup::Open()) group->PoisonWithoutAllocating();
  } catch (const std::bad_alloc&) {
    // The thread's group is yet to be made, so it is not open.
  }
  return Report(function, exception);
}

}  // namespace hccl

using namespace hccl;

hcclResult_t hcclGroupStart(void) {
  return Enter(__func__, [] {
    CallGroup::Start();
    return OkStatus();
  });
}

[[gnu::flatten]] hcclResult_t hcclGroupEnd(void) { return Enter(__func__, CallGroup::End); }

hcclResult_t hcclGroupSimulateEnd(hcclSimInfo_t* simInfo) {
  return Enter(__func__, [&] {
    HCCL_ASSIGN_OR_RETURN(const int64_t nanoseconds, CallGroup::SimulateEnd());
    HCCL_RETURN_IF_ERROR(NotNull(simInfo, "simInfo"));
    if (simInfo->size < sizeof(hcclSimInfo_t)) {
      return Error(hcclInvalidArgument, "simInfo was not made with HCCL_SIM_INFO_INITIALIZER");
    }
    simInfo->estimatedTime = static_cast<float>(nanoseconds) / 1000;
    return OkStatus();
  });
}
