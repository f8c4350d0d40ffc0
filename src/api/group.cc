#include "api/group.h"

#include <algorithm>
#include <future>

#include "absl/cleanup/cleanup.h"

namespace hccl {

void CallGroup::Start() {
  open_ = &PerThread<CallGroup>();
  ++open_->depth_;
}

Status CallGroup::End() {
  if (open_ == nullptr) return Error(hcclInvalidUsage, "there is no hcclGroupStart to end");
  if (--open_->depth_ > 0) return OkStatus();
  return std::exchange(open_, nullptr)->Submit();
}

bool CallGroup::Uses(const Communicator& communicator) const {
  return std::any_of(communicators_.begin(), communicators_.end(),
                     [&](const Communicators::Pin& pin) { return pin.get() == &communicator; });
}

Status CallGroup::Submit() {
  // The lists keep their room, so that the next group allocates nothing.
  const absl::Cleanup clear = [&] {
    requests_.clear();
    streams_.clear();
    communicators_.clear();
    if (!start_ups_.empty()) start_ups_.clear();
    error_ = OkStatus();
  };
  HCCL_RETURN_IF_ERROR(error_);
  if (!start_ups_.empty()) HCCL_RETURN_IF_ERROR(RunStartUps());
  return Stream::SubmitTogether(requests_);
}

[[gnu::noinline]] Status CallGroup::RunStartUps() {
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

}  // namespace hccl

using namespace hccl;

hcclResult_t hcclGroupStart(void) {
  return Enter(__func__, [] {
    CallGroup::Start();
    return OkStatus();
  });
}

[[gnu::flatten]] hcclResult_t hcclGroupEnd(void) { return Enter(__func__, CallGroup::End); }
