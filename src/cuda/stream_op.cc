#include "cuda/stream_op.h"

#include "comm/communicator.h"
#include "cuda/direct_path.h"
#include "cuda/host_path.h"
#include "cuda/memory_type.h"
#include "cuda/peer_path.h"

namespace hccl::cuda {
namespace {

bool HasElements(const std::vector<Extent>& blocks) {
  return std::ranges::any_of(blocks, [](const Extent& block) { return block.length > 0; });
}

// Whether a plan's buffers need the copy engines.
StatusOr<bool> HasBufferOnGpu(const Launch& launch) {
  const Plan& plan = *launch.plan;
  const BlockCounts blocks = BlocksOf(plan.call, plan.rank, plan.ranks);
  const BlockLayout* layout = launch.blocks();
  const bool reads =
      layout != nullptr ? HasElements(layout->input) : launch.op.count * blocks.input > 0;
  const bool writes =
      layout != nullptr ? HasElements(layout->output) : launch.op.count * blocks.output > 0;
  const MemoryType input = reads ? MemoryTypeOf(launch.input) : MemoryType::kPinned;
  const MemoryType output = writes ? MemoryTypeOf(launch.output) : MemoryType::kPinned;
  if (std::max(input, output) <= MemoryType::kPinned) return false;
  if (std::min(input, output) != MemoryType::kPageable) return true;
  return Error(hcclInvalidArgument,
               "one buffer is on a GPU, but the %s buffer is pageable host memory; put both "
               "on the GPU, or both in host memory",
               input == MemoryType::kPageable ? "send" : "receive");
}

}  // namespace

StatusOr<std::unique_ptr<StreamOp>> StreamOp::For(const StreamRequest& request, bool captured) {
  const Launch& launch = request.launch;
  if (launch.plan == nullptr || launch.dynamic() != nullptr)
    return std::make_unique<StreamOp>(launch);
  HCCL_ASSIGN_OR_RETURN(const bool on_gpu, HasBufferOnGpu(launch));
  if (!on_gpu) return std::make_unique<StreamOp>(launch);
  // Replays may run beside other calls, so they cannot share the peers' buffers with them.
  const std::shared_ptr<PeerPath> peers = PeerPathOf(*request.communicator);
  if (!captured && peers != nullptr && peers->Takes(launch.call())) {
    return peers->OpFor(launch);
  }
  // A captured call avoids GPUDirect, because its graph may outlive the registration.
  if (!captured) {
    if (auto direct = DirectOpFor(*request.communicator, launch)) return direct;
  }
  return std::make_unique<HostPathOp>(launch);
}

StreamOp::StreamOp(const Launch& launch) {
  if (launch.op.IsAccess()) {
    const bool gets = launch.op.type == OpDescriptor::Type::kGet;
    StageIfOnGpu(launch.input, launch.op.count, !gets, gets);
  }
  if (!launch.op.IsCollective()) return;
  const Plan& plan = *launch.plan;
  const size_t size = SizeOf(plan.call.type);
  if (launch.scalar() != nullptr) StageIfOnGpu(launch.scalar()->address, size, true, false);
  if (launch.dynamic() == nullptr) return;
  // The copies are enqueued before the counts are known, so they cover all that might be used.
  const BlockLayout::Dynamic& dynamic = *launch.dynamic();
  const size_t counts = plan.ranks * sizeof(size_t);
  StageIfOnGpu(dynamic.send_counts, counts, true, false);
  StageIfOnGpu(dynamic.send_offsets, counts, true, false);
  StageIfOnGpu(dynamic.receive_counts, counts, true, true);
  StageIfOnGpu(launch.input, dynamic.send_capacity * size, true, false);
  StageIfOnGpu(launch.output, dynamic.receive_capacity * size, true, true);
}

void StreamOp::StageIfOnGpu(const void* pointer, size_t bytes, bool read, bool written) {
  if (bytes == 0 || !IsOnGpu(pointer)) return;
  auto* start = static_cast<std::byte*>(const_cast<void*>(pointer));
  const auto same = std::ranges::find(arguments_, start, &StagedArgument::on_gpu);
  if (same == arguments_.end()) return arguments_.push_back({start, bytes, read, written});
  *same = {start, std::max(bytes, same->bytes), read || same->read, written || same->written};
}

size_t StreamOp::PlanSegments(Strategy /*strategy*/, bool /*whole*/) {
  size_t bytes = 0;
  for (const StagedArgument& argument : arguments_) bytes += Aligned(argument.bytes);
  return bytes;
}

template <typename T>
void StreamOp::Redirect(T*& pointer) const {
  for (const StagedArgument& argument : arguments_) {
    if (static_cast<const void*>(pointer) == argument.on_gpu)
      pointer = reinterpret_cast<T*>(argument.staged);
  }
}

void StreamOp::Place(std::byte* staging, Launch& launch) {
  launch.gate = &gate;
  for (StagedArgument& argument : arguments_)
    argument.staged = std::exchange(staging, staging + Aligned(argument.bytes));
  Redirect(launch.input);
  Redirect(launch.output);
  if (auto* scalar = std::get_if<Scalar>(&launch.extra)) Redirect(scalar->address);
  if (launch.dynamic() == nullptr) return;
  Redirect(launch.dynamic()->send_counts);
  Redirect(launch.dynamic()->send_offsets);
  Redirect(launch.dynamic()->receive_counts);
}

Status StreamOp::Before(uint64_t segment, CUstream stream) {
  for (const StagedArgument& argument : arguments_) {
    if (segment > 0 || !argument.read) continue;
    HCCL_RETURN_IF_ERROR(Copy(argument.staged, argument.on_gpu, argument.bytes, stream));
  }
  return OkStatus();
}

Status StreamOp::After(uint64_t segment, CUstream stream) {
  for (const StagedArgument& argument : arguments_) {
    if (segment + 1 < gate.segments.count || !argument.written) continue;
    HCCL_RETURN_IF_ERROR(Copy(argument.on_gpu, argument.staged, argument.bytes, stream));
  }
  return OkStatus();
}

Status StreamOp::Copy(void* to, const void* from, size_t bytes, CUstream stream) {
  return HCCL_CUDA(cuMemcpyAsync, AddressOf(to), AddressOf(from), bytes, stream);
}

}  // namespace hccl::cuda
