#include "cuda/peer_path.h"

#include <cstring>

#include "cuda/kernel/fold.h"
#include "cuda/memory_type.h"

namespace hccl::cuda {
namespace {

constexpr size_t kPlansKept = 1024;
// This many blocks saturate the links between GPUs, and occupy only a small part of a GPU.
constexpr uint64_t kMostBlocks = 32;
constexpr uint64_t kBytesPerThread = 16;
// The first barrier keeps the next call, which may be on another stream, out of the buffers. A peer
// that fails while it waits there lets its stream run on into them, so the second barrier confirms
// that none has failed.
constexpr uint64_t kClosingBarriers = 2;
// An estimate of where the peer path's bandwidth makes up for its further barriers.
constexpr uint64_t kLeastFloatBytes = 256 << 10;

static_assert(Fold::kMostOperands == kMaxOperands && PeerPath::kMostRanks <= kMaxOperands);

void* PointerTo(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr): the GPU's alone.
}

class PeerPathOp final : public StreamOp {
 public:
  PeerPathOp(const Launch& launch, std::shared_ptr<const PeerPath> path,
             std::shared_ptr<const PeerPlan> plan)
      : path_(std::move(path)),
        plan_(std::move(plan)),
        buffers_{AddressOf(launch.input), AddressOf(launch.output)},
        scalar_(launch.scalar() != nullptr ? *launch.scalar() : Scalar()) {
    gate.segments.count =
        plan_->prepared.slicing.iterations * plan_->steps.size() + kClosingBarriers;
  }

  void Place(std::byte* /*staging*/, Launch& launch) override {
    launch.plan = {plan_, &plan_->pacer};
    launch.input = launch.output = nullptr;
    launch.extra = {};
    launch.op.signature |= kBetweenDevices;
    launch.gate = &gate;
  }

  Status After(uint64_t segment, CUstream stream) override {
    if (segment + kClosingBarriers >= gate.segments.count) return OkStatus();
    const size_t steps = plan_->steps.size();
    for (const PeerPlan::Move& move : plan_->steps[segment % steps]) {
      HCCL_RETURN_IF_ERROR(Issue(move, segment / steps, stream));
    }
    return OkStatus();
  }

 private:
  void* PlaceOf(const PeerPlan::Move& move, size_t operand, uint64_t offset) const {
    const Plan& plan = plan_->prepared;
    const Operand& port = plan.operands[move.entry->first_operand + operand];
    const CUdeviceptr own = path_->buffers.Of(plan.rank);
    if (port.space == Space::kScratch) {
      return PointerTo(own + plan_->scratch_offset + port.index * plan.slicing.slice);
    }
    if (port.space != Space::kLane) {
      return PointerTo(buffers_[static_cast<size_t>(port.space)] +
                       (port.index * plan.call.count + offset) * SizeOf(plan.call.type));
    }
    const bool receives = operand < move.entry->sources;
    return PointerTo((receives ? own : path_->buffers.Of(static_cast<int>(port.index))) +
                     move.frames[operand]);
  }

  Status Issue(const PeerPlan::Move& move, uint64_t iteration, CUstream stream) const {
    const Plan& plan = plan_->prepared;
    const Wqe& entry = *move.entry;
    const Extent extent = plan.slicing.ExtentOf(entry, iteration, plan.call.count);
    if (extent.length == 0) return OkStatus();
    if (entry.computes) return Reduce(move, extent, stream);
    const size_t bytes = extent.length * ElementBytes(plan.call, plan.Sources(entry)[0]);
    for (size_t to = 1; to <= entry.destinations; ++to) {
      HCCL_RETURN_IF_ERROR(
          Copy(PlaceOf(move, to, extent.offset), PlaceOf(move, 0, extent.offset), bytes, stream));
    }
    return OkStatus();
  }

  Status Reduce(const PeerPlan::Move& move, const Extent& extent, CUstream stream) const {
    const Collective& call = plan_->prepared.call;
    const Wqe& entry = *move.entry;
    const Reduction reduction = plan_->prepared.ReductionOf(entry);
    Fold fold = {.count = extent.length,
                 .scalar_address = scalar_.address,
                 .partial_inputs = reduction.partial_inputs,
                 .scaled_inputs = reduction.scaled_inputs,
                 .divisor = reduction.divisor,
                 .headroom_bits = static_cast<uint8_t>(HeadroomBits(reduction.ranks)),
                 .partial_outputs = reduction.partial_outputs,
                 .num_inputs = entry.sources,
                 .num_outputs = entry.destinations,
                 .type = call.type,
                 .op = call.op};
    std::memcpy(&fold.scalar, scalar_.value.data(), sizeof fold.scalar);
    for (size_t i = 0; i < entry.sources; ++i) fold.inputs[i] = PlaceOf(move, i, extent.offset);
    for (size_t i = 0; i < entry.destinations; ++i) {
      fold.outputs[i] = PlaceOf(move, entry.sources + i, extent.offset);
    }
    const uint64_t blocks = std::min(
        extent.length * SizeOf(call.type) / (kBytesPerThread * kFoldThreads) + 1, kMostBlocks);
    void* parameter = &fold;
    return HCCL_CUDA(cuLaunchKernel, path_->kernel, blocks, 1, 1, kFoldThreads, 1, 1, 0, stream,
                     &parameter, nullptr);
  }

  const std::shared_ptr<const PeerPath> path_;
  const std::shared_ptr<const PeerPlan> plan_;
  const std::array<CUdeviceptr, 2> buffers_;  // By Space.
  const Scalar scalar_;
};

}  // namespace

int64_t PathCosts::Predict(bool reduces, bool peer, uint64_t bytes) const {
  const auto [small, large] = nanoseconds[reduces ? 1 : 0][peer ? 1 : 0];
  // The cap is far above the size at which the choice last changes, and low enough that nothing
  // overflows.
  const auto size = static_cast<int64_t>(std::min<uint64_t>(bytes, uint64_t{1} << 34));
  return small + std::max<int64_t>(large - small, 0) * ((size - kSizes[0]) >> 10) /
                     ((kSizes[1] - kSizes[0]) >> 10);
}

// No rank of an alltoallv or a message knows how many steps the others would need.
bool PeerPath::Takes(const Collective& call) const {
  if (call.kind == Kind::kAllToAllV || call.kind == Kind::kSendRecv) return false;
  // This path has one algorithm, and no codec.
  if (call.options != CollectiveOptions{}) return false;
  const bool reduces = Reduces(call.kind);
  if (reduces && kernel == nullptr) return false;
  if (choice != CudaPath::kAuto) return choice == CudaPath::kPeer;
  const BlockCounts blocks = BlocksOf(call, call.root, barrier_.ranks);
  const uint64_t bytes = call.count * SizeOf(call.type) * std::max(blocks.input, blocks.output);
  // The paths combine floats in different orders, and timings differ from run to run.
  if (reduces && IsFloat(call.type)) return bytes >= kLeastFloatBytes;
  return costs.Predict(reduces, true, bytes) < costs.Predict(reduces, false, bytes);
}

StatusOr<std::unique_ptr<StreamOp>> PeerPath::OpFor(const Launch& launch) {
  CUcontext context = nullptr;
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuCtxGetCurrent, &context));
  if (context != buffers.context()) {
    return Error(hcclInvalidUsage,
                 "the stream is not of the GPU that hcclCommConnectGpus connected");
  }
  const void* scalar = launch.scalar() != nullptr ? launch.scalar()->address : nullptr;
  if (scalar != nullptr && MemoryTypeOf(scalar) == MemoryType::kPageable) {
    return Error(hcclInvalidArgument,
                 "the scalar is in pageable host memory, which a GPU cannot read; use "
                 "hcclScalarHostImmediate");
  }
  HCCL_ASSIGN_OR_RETURN(std::shared_ptr<const PeerPlan> plan, PlanFor(launch.call()));
  return std::make_unique<PeerPathOp>(launch, shared_from_this(), std::move(plan));
}

StatusOr<std::shared_ptr<const PeerPlan>> PeerPath::PlanFor(const Collective& call) {
  const MutexLock lock(mutex_);
  if (plans_.size() == kPlansKept) plans_.clear();
  std::shared_ptr<const PeerPlan>& plan =
      plans_[{call.count, LabelOf(call, 0).signature, call.in_place}];
  if (plan == nullptr) {
    HCCL_ASSIGN_OR_RETURN(plan, PeerPlan::For(call, barrier_, PeerBuffers::kBytes));
  }
  return plan;
}

}  // namespace hccl::cuda
