#include "cuda/direct_path.h"

#include <algorithm>
#include <vector>

#include "comm/communicator.h"

namespace hccl::cuda {
namespace {

bool HasOnlyVerbsLinks(const Communicator& communicator, const Launch& launch) {
  return std::ranges::all_of(launch.plan->lanes, [&](const PreparedPlan::LaneUse& lane) {
    const int peer = launch.op.IsMessage() ? launch.op.peer : lane.peer;
    return peer != OpDescriptor::kAnyPeer && peer != communicator.rank() &&
           communicator.TransportTo(peer, launch) == TransportKind::kVerbs;
  });
}

// Each frame is one range of a buffer, and no range is overwritten once it has its data. So it can
// be sent zero-copy until the run ends, and a local copy can be made before the run begins.
bool OnlyMovesOnce(const PreparedPlan& plan) {
  const BlockCounts blocks = BlocksOf(plan.call, plan.rank, plan.ranks);
  const bool overwrites_input = plan.call.in_place && blocks.input > 1 && blocks.output > 1;
  if (plan.scratch_units > 0 || !plan.local_lanes.empty() || overwrites_input) return false;
  std::vector<bool> written(size_t{plan.slicing.parts} * blocks.output);
  for (const Wqe& entry : plan.entries) {
    if (entry.computes || entry.blocks > 1) return false;
    if (entry.destinations == 0 || IsLane(plan.Destinations(entry)[0])) continue;
    const Operand& from = plan.Sources(entry)[0];
    const Operand& to = plan.Destinations(entry)[0];
    if (to.space != Space::kOutput) return false;
    if (!IsLane(from) && (from.space != Space::kInput || plan.call.in_place)) return false;
    for (uint32_t part = entry.part; part < entry.part + entry.parts; ++part) {
      const size_t chunk = size_t{to.index} * plan.slicing.parts + part;
      if (written[chunk]) return false;
      written[chunk] = true;
    }
  }
  return true;
}

// Blocks [first, end) of the input or the output, and what lies between them.
std::span<std::byte> BytesOfBlocks(const Launch& launch, Space space, size_t first, size_t end) {
  const Collective call = launch.call();
  uint64_t from = first * call.count;
  uint64_t to = end * call.count;
  if (launch.blocks() != nullptr) {
    const auto& extents = space == Space::kInput ? launch.blocks()->input : launch.blocks()->output;
    from = UINT64_MAX;
    to = 0;
    for (const Extent& block : std::span(extents).subspan(first, end - first)) {
      if (block.length == 0) continue;
      from = std::min(from, block.offset);
      to = std::max(to, block.offset + block.length);
    }
  }
  if (from >= to) return {};
  std::byte* buffer = space == Space::kInput ? const_cast<std::byte*>(launch.input) : launch.output;
  return {buffer + from * SizeOf(call.type), (to - from) * SizeOf(call.type)};
}

class DirectPathOp final : public StreamOp {
 public:
  DirectPathOp(const Launch& launch, StreamGate::Leases leases) {
    gate.on_device = true;
    gate.leases = std::move(leases);
    const Plan& plan = *launch.plan;
    for (const Wqe& entry : plan.entries) {
      if (entry.destinations == 0 || entry.part > 0) continue;
      const Operand& from = plan.Sources(entry)[0];
      const Operand& to = plan.Destinations(entry)[0];
      if (IsLane(from) || IsLane(to)) continue;
      const std::span source = BytesOfBlocks(launch, from.space, from.index, from.index + 1);
      if (source.empty()) continue;
      copies_.push_back({source, BytesOfBlocks(launch, to.space, to.index, to.index + 1).data()});
    }
  }

  Status Before(uint64_t /*segment*/, CUstream stream) override {
    for (const auto& [from, to] : copies_) {
      HCCL_RETURN_IF_ERROR(Copy(to, from.data(), from.size(), stream));
    }
    return OkStatus();
  }
  // Its one segment ends only after all of a peer's.
  uint64_t ProgressAfter(uint64_t /*segment*/) const override { return UINT64_MAX; }

 private:
  struct OwnBlock {
    std::span<const std::byte> from;
    std::byte* to;
  };

  absl::InlinedVector<OwnBlock, 1> copies_;
};

}  // namespace

std::unique_ptr<StreamOp> DirectOpFor(Communicator& communicator, const Launch& launch) {
  const PreparedPlan& plan = *launch.plan;
  if (!communicator.settings().gpudirect || !HasOnlyVerbsLinks(communicator, launch) ||
      !OnlyMovesOnce(plan)) {
    return nullptr;
  }
  const BlockCounts blocks = BlocksOf(plan.call, plan.rank, plan.ranks);
  const std::array buffers = {BytesOfBlocks(launch, Space::kInput, 0, blocks.input),
                              BytesOfBlocks(launch, Space::kOutput, 0, blocks.output)};
  StreamGate::Leases leases;
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i].empty()) continue;
    leases[i] = communicator.registrations().LeaseOnDevice(buffers[i]);
    if (leases[i] == nullptr) return nullptr;
  }
  return std::make_unique<DirectPathOp>(launch, std::move(leases));
}

}  // namespace hccl::cuda
