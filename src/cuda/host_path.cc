#include "cuda/host_path.h"

namespace hccl::cuda {
namespace {

// These limits balance two costs: each segment takes six stream operations, and the first and the
// last segment overlap with nothing.
constexpr uint64_t kLeastSegmentBytes = 512 << 10;
constexpr uint64_t kMostSegmentBytes = 4 << 20;
constexpr uint64_t kSegmentsWanted = 8;
// One slot is being copied to the host, one is with the engine, one is being copied to the GPU, and
// one absorbs their jitter.
constexpr uint64_t kSlots = 4;
constexpr size_t kMostPitch = INT32_MAX;  // CU_DEVICE_ATTRIBUTE_MAX_PITCH.

bool Stores(const Plan& plan) {
  return std::ranges::any_of(plan.entries, [&](const Wqe& entry) {
    return entry.destinations > 0 && plan.Destinations(entry)[0].space <= Space::kOutput;
  });
}

}  // namespace

HostPathOp::HostPathOp(const Launch& launch)
    : StreamOp(launch),
      slicing_(launch.plan->SlicingFor(launch.op.count)),
      element_bytes_(SizeOf(launch.plan->call.type)),
      longest_(launch.blocks() != nullptr ? launch.blocks()->longest : launch.op.count) {
  const Plan& plan = *launch.plan;
  const BlockCounts blocks = BlocksOf(plan.call, plan.rank, plan.ranks);
  input_ = {const_cast<std::byte*>(launch.input), static_cast<uint64_t>(blocks.input)};
  output_ = {launch.output, static_cast<uint64_t>(blocks.output)};
  input_.moves = blocks.input > 0 && !plan.entries.empty();
  output_.moves = blocks.output > 0 && Stores(plan);
  if (launch.blocks() != nullptr) {
    input_.extents = launch.blocks()->input;
    output_.extents = launch.blocks()->output;
  }
  if (plan.call.in_place && blocks.input > 0 && blocks.output > 0)
    aliasing_ = AliasingOf(blocks, plan.rank);
}

size_t HostPathOp::PlanSegments(Strategy strategy, bool whole) {
  const uint64_t row_bytes = element_bytes_ * std::max(input_.blocks, output_.blocks);
  const uint64_t batch = slicing_.slice * slicing_.parts * slicing_.window;
  const uint64_t wanted = strategy >= Strategy::kSmallSlots
                              ? 0
                              : std::clamp(longest_ * row_bytes / kSegmentsWanted,
                                           kLeastSegmentBytes, kMostSegmentBytes);
  const uint64_t batches = std::max<uint64_t>(wanted / (batch * row_bytes), 1);

  Gate::Segments& segments = gate.segments;
  segments.iterations = batches * slicing_.window;
  segments.count = (slicing_.IterationsFor(longest_) - 1) / segments.iterations + 1;
  segments.pitch = std::min(batches * batch, longest_);
  segments.slots = strategy == Strategy::kOneSlot ? 1 : std::min(segments.count, kSlots);
  if (whole && strategy == Strategy::kFastest) segments.slots = segments.count;

  const size_t block_bytes = segments.pitch * element_bytes_;
  input_.offset = aliasing_ ? aliasing_->input_block * block_bytes : 0;
  output_.offset =
      aliasing_ ? aliasing_->output_block * block_bytes : Aligned(input_.blocks * block_bytes);
  segments.slot_bytes = Aligned(std::max(input_.offset + input_.blocks * block_bytes,
                                         output_.offset + output_.blocks * block_bytes));
  argument_bytes_ = StreamOp::PlanSegments(strategy, whole);
  return argument_bytes_ + segments.slots * segments.slot_bytes;
}

void HostPathOp::Place(std::byte* staging, Launch& launch) {
  StreamOp::Place(staging, launch);
  slots_ = staging + argument_bytes_;
  launch.input = slots_ + input_.offset;
  launch.output = slots_ + output_.offset;
}

Status HostPathOp::Before(uint64_t segment, CUstream stream) {
  HCCL_RETURN_IF_ERROR(StreamOp::Before(segment, stream));
  return Move(input_, /*to_host=*/true, segment, stream);
}

Status HostPathOp::After(uint64_t segment, CUstream stream) {
  return Move(output_, /*to_host=*/false, segment, stream);
}

Status HostPathOp::Move(const Side& side, bool to_host, uint64_t segment, CUstream stream) const {
  if (!side.moves) return OkStatus();
  const Gate::Segments& segments = gate.segments;
  std::byte* const slot = slots_ + segment % segments.slots * segments.slot_bytes + side.offset;
  const uint64_t first = segment * segments.pitch;
  const size_t slot_pitch = segments.pitch * element_bytes_;
  const size_t gpu_pitch = longest_ * element_bytes_;

  if (side.extents.empty() && side.blocks > 1 && gpu_pitch <= kMostPitch) {
    std::byte* const on_gpu = side.on_gpu + first * element_bytes_;
    if (segments.count == 1) {
      return Copy(to_host ? slot : on_gpu, to_host ? on_gpu : slot, side.blocks * gpu_pitch,
                  stream);
    }
    const CUDA_MEMCPY2D rows = {
        .srcMemoryType = CU_MEMORYTYPE_UNIFIED,
        .srcDevice = AddressOf(to_host ? on_gpu : slot),
        .srcPitch = to_host ? gpu_pitch : slot_pitch,
        .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
        .dstDevice = AddressOf(to_host ? slot : on_gpu),
        .dstPitch = to_host ? slot_pitch : gpu_pitch,
        .WidthInBytes = std::min(segments.pitch, longest_ - first) * element_bytes_,
        .Height = side.blocks};
    return HCCL_CUDA(cuMemcpy2DAsync, &rows, stream);
  }
  for (uint64_t index = 0; index < side.blocks; ++index) {
    const Extent block =
        side.extents.empty() ? Extent{index * longest_, longest_} : side.extents[index];
    if (block.length <= first) continue;
    std::byte* const on_gpu = side.on_gpu + (block.offset + first) * element_bytes_;
    std::byte* const staged = slot + index * slot_pitch;
    HCCL_RETURN_IF_ERROR(Copy(to_host ? staged : on_gpu, to_host ? on_gpu : staged,
                              std::min(segments.pitch, block.length - first) * element_bytes_,
                              stream));
  }
  return OkStatus();
}

}  // namespace hccl::cuda
