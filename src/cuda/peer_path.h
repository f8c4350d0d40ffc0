// The peer path. The stream runs the plan itself, with copies into the peers' buffers and a short
// kernel. The engine only keeps the ranks in step, and so also notices failures and mismatches.
#pragma once

#include <array>
#include <map>

#include "base/mutex.h"
#include "comm/communicator.h"
#include "cuda/peer_buffers.h"
#include "cuda/peer_plan.h"
#include "cuda/stream_op.h"

namespace hccl::cuda {

// How long the paths take. All ranks have the same integers, and so choose alike.
struct PathCosts {
  static constexpr std::array<int64_t, 2> kSizes = {4 << 10, 4 << 20};

  // By whether the call reduces, whether it takes the peer path, and the size of its larger buffer.
  std::array<std::array<std::array<int64_t, kSizes.size()>, 2>, 2> nanoseconds{};

  // Interpolates linearly between the two measured sizes.
  int64_t Predict(bool reduces, bool peer, uint64_t bytes) const;
};

class PeerPath : public std::enable_shared_from_this<PeerPath> {
 public:
  static constexpr int kMostRanks = 16;

  // `barrier` is this rank's plan for a barrier.
  PeerPath(CUcontext context, Plan barrier)
      : buffers(context, barrier.rank), barrier_(std::move(barrier)) {}

  bool Takes(const Collective& call) const;
  // The stream's context is current.
  StatusOr<std::unique_ptr<StreamOp>> OpFor(const Launch& launch);

  // These are set while the GPUs are being connected.
  PeerBuffers buffers;
  CUfunction kernel = nullptr;  // Null on all ranks, or on none.
  CudaPath choice = CudaPath::kAuto;
  PathCosts costs;

 private:
  StatusOr<std::shared_ptr<const PeerPlan>> PlanFor(const Collective& call);

  const Plan barrier_;
  Mutex mutex_;
  // By count, signature and whether in place.
  std::map<std::tuple<uint64_t, uint32_t, bool>, std::shared_ptr<const PeerPlan>> plans_
      ABSL_GUARDED_BY(mutex_);
};

// It is null unless the communicator's GPUs are connected. Only a call that all ranks make together
// sets it.
inline std::shared_ptr<PeerPath> PeerPathOf(Communicator& communicator) {
  return std::static_pointer_cast<PeerPath>(communicator.device_state());
}

}  // namespace hccl::cuda
