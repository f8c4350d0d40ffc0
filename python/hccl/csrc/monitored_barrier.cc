// A barrier at which rank 0 names the ranks that do not come. Its messages begin with the words
// that PyTorch documents and tests for.
#include <c10/util/ScopeExit.h>

#include "backend.h"
#include "error.h"

namespace hccl::pytorch {

void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool wait_for_all) {
  const Waiting waiting(communicator_.get());
  AwaitQueuedCalls();
  const Timeout timeout =
      options.timeout != c10d::kUnsetTimeout ? options.timeout : options_->timeout;
  const at::Tensor nothing = at::empty({0}, at::kByte);
  const auto send = [&](int peer) {
    return Start(collectives_.Send(nothing, peer, kMonitoredBarrierTag));
  };
  const auto receive = [&](int peer) {
    return Start(collectives_.Receive(nothing, peer, kMonitoredBarrierTag));
  };
  // Rank 0 must give up before the library does.
  const Timeout library_timeout = Bounded(timeout) + std::chrono::seconds(1);
  communicator_->AddTimeout(library_timeout);
  const auto restore = c10::make_scope_exit([&] { communicator_->RemoveTimeout(library_timeout); });

  if (rank_ != 0) {
    try {
      send(0)->wait(kNoTimeout);
      receive(0)->wait(kNoTimeout);
      return;
    } catch (const c10::Error& error) {
      HCCL_FAIL("Rank ", rank_, " successfully reached monitoredBarrier, but received errors ",
                "while waiting for send/recv from rank 0: ", error.msg());
    }
  }

  const auto fail = [&](const std::string& message) {
    communicator_->Abort(message, hcclTimeout);
    HCCL_FAIL(message);
  };
  if (timeout.count() <= 0) fail("Rank 0 timed out in monitoredBarrier after 0 ms");
  const Clock::time_point deadline = After(timeout);
  std::vector<c10::intrusive_ptr<Work>> arrivals;
  for (int peer = 1; peer < size_; ++peer) arrivals.push_back(receive(peer));
  std::vector<int> absent;
  for (int peer = 1; peer < size_ && (wait_for_all || absent.empty()); ++peer) {
    if (arrivals[peer - 1]->AwaitEnd(deadline)) {
      arrivals[peer - 1]->wait(kNoTimeout);
    } else {
      absent.push_back(peer);
    }
  }
  if (!absent.empty()) {
    fail(c10::str(wait_for_all ? "Ranks " : "Rank ", c10::Join(", ", absent),
                  " failed to pass monitoredBarrier in ", timeout.count(), " ms"));
  }
  std::vector<c10::intrusive_ptr<Work>> releases;
  for (int peer = 1; peer < size_; ++peer) releases.push_back(send(peer));
  for (const c10::intrusive_ptr<Work>& release : releases) release->wait(kNoTimeout);
}

}  // namespace hccl::pytorch
