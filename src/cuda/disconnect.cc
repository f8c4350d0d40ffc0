// Frees the peer path's buffers at the end of their communicator.
#include <thread>

#include "base/running_clock.h"
#include "comm/communicator.h"
#include "cuda/captured_calls.h"
#include "cuda/peer_path.h"

namespace hccl::cuda {
namespace {

// Ranks usually end a communicator at about the same time. If a peer is later than this, the
// buffer that it has open is left to the next call that frees memory.
constexpr std::chrono::seconds kWaitForImporters{2};

struct Remains {
  std::weak_ptr<PeerPath> path;
  std::vector<std::weak_ptr<const PeerBuffers::Export>> exports;
  std::vector<ContextRef> owners;
  bool failed = false;  // The peers of a failed communicator may never destroy theirs.

  bool AwaitsImporters() const {
    return std::ranges::any_of(exports, [](const auto& each) {
      const auto buffer = each.lock();
      return buffer != nullptr && buffer->unused.load();
    });
  }

  void Free(SweepStreams sweep) const {
    const auto deadline = RunningClock::now() + kWaitForImporters;
    const auto pause = [&] {
      if (failed || RunningClock::now() >= deadline) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      return true;
    };
    // A stream uses the path for a moment longer than its last launch does.
    while (!sweep() && !path.expired() && pause()) continue;
    do {
      const std::vector<ContextRef> with_graphs = CapturedCalls::Contexts();
      for (const ContextRef& owner : owners) {
        if (ContextRef::Of(owner.context) != owner || std::ranges::count(with_graphs, owner) > 0 ||
            !RunDeferredFrees(owner.context)) {
          return;
        }
      }
    } while (AwaitsImporters() && pause());
  }
};

}  // namespace

std::function<void(SweepStreams)> PrepareToFree(Communicator& communicator) {
  const std::shared_ptr<PeerPath> path = PeerPathOf(communicator);
  if (path == nullptr) return nullptr;
  Remains remains = {path, path->buffers.Exports(), {}, !communicator.error().ok()};
  for (const auto& each : remains.exports) remains.owners.push_back(each.lock()->owner);
  return [remains = std::move(remains)](SweepStreams sweep) { remains.Free(sweep); };
}

}  // namespace hccl::cuda
