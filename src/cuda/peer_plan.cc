#include "cuda/peer_plan.h"

#include <numeric>
#include <string_view>

#include "compiler/compile.h"

namespace hccl::cuda {
namespace {

// The GPUs of a host reach each other at once, and steps are dear. So the algorithm is the one in
// which a lane carries at most two frames an iteration, and the nth is sent in step n.
constexpr std::string_view kAlgorithm = "direct";
constexpr size_t kFramesPerLane = 2;

StatusOr<Plan> CompileDirect(const Collective& call, int rank, int ranks, size_t slot_bytes) {
  const auto algorithm = std::ranges::find_if(Algorithms(), [&](const Algorithm& each) {
    return each.kind == call.kind && each.name == kAlgorithm;
  });
  HCCL_CHECK(algorithm != Algorithms().end());
  std::vector<int> order(ranks);
  std::iota(order.begin(), order.end(), 0);
  return Compile(*algorithm, call, {order, rank}, {.slot_bytes = slot_bytes, .slots = 2});
}

Status SortIntoSteps(PeerPlan& peer, size_t slot_bytes) {
  const Plan& plan = peer.prepared;
  std::vector<size_t> received(plan.ranks);
  std::vector<size_t> sent(plan.ranks);
  size_t step = 0;
  bool fits = plan.subgraphs.size() <= 1 && !plan.SpansBlocks() &&
              plan.ScratchBytes() <= plan.ranks * slot_bytes;
  for (const Wqe& entry : plan.entries) {
    // The kernel has no type for partial results.
    fits &= entry.sources == 1 || entry.completes;
    PeerPlan::Move move = {&entry, std::vector<size_t>(entry.sources + entry.destinations)};
    for (size_t i = 0; i < move.frames.size(); ++i) {
      const Operand& operand = plan.operands[entry.first_operand + i];
      if (!IsLane(operand)) continue;
      const auto other = static_cast<int>(operand.index);
      const bool receives = i < entry.sources;
      const size_t frame = (receives ? received : sent)[other]++;
      if (receives) step = std::max(step, frame + 1);
      fits &= frame < kFramesPerLane && (receives || step <= frame);
      move.frames[i] = (frame * plan.ranks + (receives ? other : plan.rank)) * slot_bytes;
    }
    peer.steps.resize(std::max(peer.steps.size(), step + 1));
    peer.steps[step].push_back(std::move(move));
  }
  peer.steps.resize(1 + std::max(std::ranges::max(received), std::ranges::max(sent)));
  return fits ? OkStatus()
              : Error(hcclInternalError, "the plan of %s does not suit a CUDA stream",
                      Describe(plan.call));
}

}  // namespace

StatusOr<std::shared_ptr<const PeerPlan>> PeerPlan::For(const Collective& call, const Plan& barrier,
                                                        size_t buffer_bytes) {
  const size_t slot_bytes = buffer_bytes / ((kFramesPerLane + 1) * barrier.ranks) / 256 * 256;
  HCCL_ASSIGN_OR_RETURN(Plan plan, CompileDirect(call, barrier.rank, barrier.ranks, slot_bytes));
  Plan pace = barrier;
  pace.call = call;
  pace.slicing.largest = 0;
  auto peer = std::make_shared<PeerPlan>(std::move(plan), std::move(pace));
  peer->scratch_offset = kFramesPerLane * barrier.ranks * slot_bytes;
  HCCL_RETURN_IF_ERROR(SortIntoSteps(*peer, slot_bytes));
  return peer;
}

}  // namespace hccl::cuda
