#include "cuda/passage.h"

#include "comm/communicator.h"
#include "cuda/direct_path.h"
#include "cuda/host_path.h"
#include "cuda/peer_path.h"
#include "cuda/residence.h"

namespace hccl::cuda {
namespace {

bool RunsFixedPlan(const Launch& launch) {
  return (std::holds_alternative<Scalar>(launch.operation) ||
          std::holds_alternative<PointToPoint>(launch.operation)) &&
         (launch.blocks == nullptr || !launch.blocks->dynamic);
}

bool HasElements(const std::vector<Extent>& blocks) {
  return std::ranges::any_of(blocks, [](const Extent& block) { return block.length > 0; });
}

// Whether a plan's buffers need the copy engines.
StatusOr<bool> HasBufferOnGpu(const Launch& launch) {
  const Plan& plan = *launch.plan;
  const BlockCounts blocks = BlocksOf(plan.call, plan.rank, plan.ranks);
  const BlockLayout* layout = launch.blocks.get();
  const bool reads =
      layout != nullptr ? HasElements(layout->input) : launch.count * blocks.input > 0;
  const bool writes =
      layout != nullptr ? HasElements(layout->output) : launch.count * blocks.output > 0;
  const Residence input = reads ? ResidenceOf(launch.input) : Residence::kPinned;
  const Residence output = writes ? ResidenceOf(launch.output) : Residence::kPinned;
  if (std::max(input, output) <= Residence::kPinned) return false;
  if (std::min(input, output) != Residence::kPageable) return true;
  return Error(hcclInvalidArgument,
               "one buffer is on a GPU, but the %s buffer is pageable host memory; put both "
               "on the GPU, or both in host memory",
               input == Residence::kPageable ? "send" : "receive");
}

}  // namespace

StatusOr<std::unique_ptr<Passage>> Passage::For(const StreamRequest& request, bool captured) {
  const Launch& launch = request.launch;
  if (!RunsFixedPlan(launch)) return std::make_unique<Passage>(launch);
  HCCL_ASSIGN_OR_RETURN(const bool on_gpu, HasBufferOnGpu(launch));
  if (!on_gpu) return std::make_unique<Passage>(launch);
  // Replays may run beside other calls, so they cannot share the peers' buffers with them.
  const std::shared_ptr<PeerPath>& peers = request.communicator->peer_path();
  if (!captured && peers != nullptr && peers->Takes(launch.call())) {
    return peers->PassageFor(launch);
  }
  // A graph may outlive the registration.
  if (!captured) {
    if (auto direct = DirectPassageFor(*request.communicator, launch)) return direct;
  }
  return std::make_unique<HostPassage>(launch);
}

Passage::Passage(const Launch& launch) {
  if (const auto* access = std::get_if<Access>(&launch.operation)) {
    const bool gets = access->type == Access::Type::kGet;
    Reflect(launch.input, access->bytes, !gets, gets);
  }
  const auto* scalar = std::get_if<Scalar>(&launch.operation);
  if (scalar == nullptr) return;
  const Plan& plan = *launch.plan;
  const size_t size = SizeOf(plan.call.type);
  Reflect(scalar->address, size, true, false);
  if (launch.blocks == nullptr || !launch.blocks->dynamic) return;
  // The copies are enqueued before the counts are known, so they cover all that might be used.
  const BlockLayout::Dynamic& dynamic = *launch.blocks->dynamic;
  const size_t counts = plan.ranks * sizeof(size_t);
  Reflect(dynamic.send_counts, counts, true, false);
  Reflect(dynamic.send_offsets, counts, true, false);
  Reflect(dynamic.receive_counts, counts, true, true);
  Reflect(launch.input, dynamic.send_capacity * size, true, false);
  Reflect(launch.output, dynamic.receive_capacity * size, true, true);
}

void Passage::Reflect(const void* pointer, size_t bytes, bool read, bool written) {
  if (bytes == 0 || !IsOnGpu(pointer)) return;
  auto* start = static_cast<std::byte*>(const_cast<void*>(pointer));
  const auto same = std::ranges::find(mirrors_, start, &Mirror::on_gpu);
  if (same == mirrors_.end()) return mirrors_.push_back({start, bytes, read, written});
  *same = {start, std::max(bytes, same->bytes), read || same->read, written || same->written};
}

size_t Passage::Fit(Thrift /*thrift*/, bool /*whole*/) {
  size_t bytes = 0;
  for (const Mirror& mirror : mirrors_) bytes += Aligned(mirror.bytes);
  return bytes;
}

template <typename T>
void Passage::Redirect(T*& pointer) const {
  for (const Mirror& mirror : mirrors_) {
    if (static_cast<const void*>(pointer) == mirror.on_gpu)
      pointer = reinterpret_cast<T*>(mirror.staged);
  }
}

void Passage::Place(std::byte* staging, Launch& launch) {
  launch.gate = &gate;
  for (Mirror& mirror : mirrors_)
    mirror.staged = std::exchange(staging, staging + Aligned(mirror.bytes));
  Redirect(launch.input);
  Redirect(launch.output);
  if (auto* scalar = std::get_if<Scalar>(&launch.operation)) Redirect(scalar->address);
  if (launch.blocks == nullptr || !launch.blocks->dynamic) return;
  Redirect(launch.blocks->dynamic->send_counts);
  Redirect(launch.blocks->dynamic->send_offsets);
  Redirect(launch.blocks->dynamic->receive_counts);
}

Status Passage::Before(uint64_t segment, CUstream stream) {
  for (const Mirror& mirror : mirrors_) {
    if (segment > 0 || !mirror.read) continue;
    HCCL_RETURN_IF_ERROR(Copy(mirror.staged, mirror.on_gpu, mirror.bytes, stream));
  }
  return OkStatus();
}

Status Passage::After(uint64_t segment, CUstream stream) {
  for (const Mirror& mirror : mirrors_) {
    if (segment + 1 < gate.segments.count || !mirror.written) continue;
    HCCL_RETURN_IF_ERROR(Copy(mirror.on_gpu, mirror.staged, mirror.bytes, stream));
  }
  return OkStatus();
}

Status Passage::Copy(void* to, const void* from, size_t bytes, CUstream stream) {
  return HCCL_CUDA(cuMemcpyAsync, AddressOf(to), AddressOf(from), bytes, stream);
}

}  // namespace hccl::cuda
