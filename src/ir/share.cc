#include "ir/share.h"

#include <algorithm>
#include <bit>

namespace hccl {
namespace {

uint64_t DivideRoundingUp(uint64_t dividend, uint64_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

}  // namespace

Share::Share(const Plan& plan, const Slicing& slicing, const Sharing& sharing, uint32_t worker)
    : workers_(sharing.workers) {
  const Collective& call = plan.call;
  // Each pair of ranks in an alltoallv knows only the count of its own block.
  const bool has_one_count = call.kind != Kind::kAllToAllV;
  const BlockCounts blocks = BlocksOf(call, call.root, plan.ranks);
  const uint64_t iteration_bytes = slicing.slice * slicing.parts * SizeOf(call.type) *
                                   (has_one_count ? std::max(blocks.input, blocks.output) : 1);
  // A whole batch keeps a lane full, but is cut up if some workers would otherwise get nothing.
  const uint64_t batch =
      has_one_count
          ? std::min<uint64_t>(slicing.window, DivideRoundingUp(slicing.iterations, workers_))
          : slicing.window;
  run_ = std::bit_ceil(std::max(batch, DivideRoundingUp(sharing.least_bytes, iteration_bytes)));
  first_ = worker * run_;
}

uint64_t Share::CountAmong(uint64_t iterations) const {
  const uint64_t round = run_ * workers_;
  return iterations / round * run_ + std::clamp(iterations % round, first_, first_ + run_) - first_;
}

uint32_t Share::WorkersAmong(uint64_t iterations) const {
  return static_cast<uint32_t>(std::min<uint64_t>(workers_, DivideRoundingUp(iterations, run_)));
}

}  // namespace hccl
