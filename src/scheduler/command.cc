#include "scheduler/command.h"

namespace hccl {
namespace {

// From the first block to the end of the last.
Extent HullOf(const std::vector<Extent>& blocks) {
  uint64_t begin = UINT64_MAX;
  uint64_t end = 0;
  for (const Extent& block : blocks) {
    if (block.length == 0) continue;
    begin = std::min(begin, block.offset);
    end = std::max(end, block.offset + block.length);
  }
  return end > 0 ? Extent{begin, end - begin} : Extent{0, 0};
}

}  // namespace

void ForEachRegion(const Launch& launch, RegionVisitor visit) {
  if (launch.command() != nullptr) return launch.command()->ForEachRegion(visit);
  // A buffer that the call does not use may be any pointer.
  const auto touch = [&](const void* start, uint64_t offset, uint64_t bytes, bool written) {
    if (start == nullptr || bytes == 0) return;
    visit({static_cast<const std::byte*>(start) + offset, bytes, written});
  };
  if (launch.plan == nullptr) {
    return touch(launch.input, 0, launch.op.count, launch.op.type == OpDescriptor::Type::kGet);
  }
  const Plan& plan = *launch.plan;
  const uint64_t size = SizeOf(plan.call.type);
  const BlockCounts blocks = BlocksOf(plan.call, plan.rank, plan.ranks);
  Extent input = {0, launch.op.count * blocks.input};
  Extent output = {0, launch.op.count * blocks.output};
  if (const BlockLayout::Dynamic* dynamic = launch.dynamic()) {
    input = {0, dynamic->send_capacity};
    output = {0, dynamic->receive_capacity};
    touch(dynamic->send_counts, 0, plan.ranks * sizeof(size_t), false);
    touch(dynamic->send_offsets, 0, plan.ranks * sizeof(size_t), false);
    touch(dynamic->receive_counts, 0, plan.ranks * sizeof(size_t), true);
  } else if (launch.blocks() != nullptr) {
    input = HullOf(launch.blocks()->input);
    output = HullOf(launch.blocks()->output);
  }
  touch(launch.input, input.offset * size, input.length * size, false);
  touch(launch.output, output.offset * size, output.length * size, true);
  if (launch.scalar() != nullptr) touch(launch.scalar()->address, 0, size, false);
  if (const auto* source = std::get_if<SourceRank>(&launch.extra)) {
    touch(source->address, 0, sizeof(int), true);
  }
}

bool UsesMemory(const Launch& launch, absl::FunctionRef<bool(const void*)> matches) {
  if (launch.gate != nullptr && launch.gate->on_device) return false;
  bool uses = false;
  ForEachRegion(launch, [&](const Region& region) { uses = uses || matches(region.start); });
  return uses;
}

}  // namespace hccl
