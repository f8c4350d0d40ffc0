#include "cuda/cuda_stream.h"

#include "cuda/staging_plan.h"

namespace hccl::cuda {
namespace {

// Once its launches have ended, a stream has only copies left, so a longer wait means that other
// work blocks it.
constexpr std::chrono::seconds kWaitForCopies{2};

// Returns whether the arena is still in use, and so is left for later.
bool FreeOnceIdle(ContextRef owner, const std::shared_ptr<StagingArena>& arena) {
  const bool busy = arena->Sweep();
  if (busy) FreeLater(owner, [owner, arena] { FreeOnceIdle(owner, arena); });
  return busy;
}

}  // namespace

StatusOr<std::unique_ptr<DeviceStream>> WrapStream(CUstream_st* stream, HostHeap heap, bool holds) {
  HCCL_RETURN_IF_ERROR(LoadDriver());
  device_presence.store(DevicePresence::kPresent);
  internal::in_use.store(true, std::memory_order_release);
  return CudaStream::Make(stream, heap, holds);
}

StatusOr<std::unique_ptr<CudaStream>> CudaStream::Make(CUstream stream, HostHeap heap, bool holds) {
  HCCL_ASSIGN_OR_RETURN(Settings settings, ReadSettings());
  CUcontext context = nullptr;
  // Not cuStreamGetDevice, which is known to end a capture.
  HCCL_RETURN_IF_ERROR(
      WithContext(HCCL_CUDA(cuStreamGetCtx, stream, &context),
                  "cannot find the stream's GPU (a default stream needs cudaSetDevice first)"));
  std::unique_ptr<CudaStream> made(
      new CudaStream(stream, context, heap, std::move(settings), holds));
  HCCL_RETURN_IF_ERROR(made->SetUp());
  return made;
}

Status CudaStream::SetUp() {
  const Scope scope(context());
  CUdevice device = 0;
  int can_wait = 0;
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuCtxGetDevice, &device));
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuDeviceGetAttribute, &can_wait,
                                 CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS, device));
  if (can_wait == 0) {
    return Error(hcclUnhandledCudaError, "the streams of GPU %d cannot wait for 64-bit words",
                 device);
  }
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuStreamCreate, &side_, CU_STREAM_NON_BLOCKING));
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuEventCreate, &event_, CU_EVENT_DISABLE_TIMING));
  HCCL_ASSIGN_OR_RETURN(arena_, StagingArena::Make(heap_, /*captured=*/false));
  // A capture has memory of its own, and its stream may never run a call.
  HCCL_ASSIGN_OR_RETURN(const std::optional<CaptureInfo> capture, FindCapture());
  may_be_captured_ = capture.has_value();
  if (capture) return OkStatus();
  // A block is pinned now so that the first call need not pin one, unless another stream has taken
  // it by then.
  return arena_->Staging(1, settings_.cuda_staging, /*group=*/0).status();
}

CudaStream::~CudaStream() {
  const auto deadline = RunningClock::now() + kWaitForCopies;
  while (arena_ != nullptr && arena_->Sweep() && RunningClock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  const bool busy = arena_ != nullptr && FreeOnceIdle(owner_, std::move(arena_));
  FreeLater(owner_, [event = event_, side = side_] {
    if (event != nullptr) driver().cuEventDestroy(event);
    if (side != nullptr) driver().cuStreamDestroy(side);
  });
  if (!busy && !may_be_captured_) RunDeferredFrees(context());
}

StatusOr<std::optional<CudaStream::CaptureInfo>> CudaStream::FindCapture() const {
  if (main_ == CU_STREAM_PER_THREAD && std::this_thread::get_id() != maker_) {
    return Error(hcclInvalidUsage, "the stream stands for cudaStreamPerThread of another thread");
  }
  CUstreamCaptureStatus status{};
  CaptureInfo info{};
  const CUresult result =
      driver().cuStreamCaptureInfo(main_, &status, &info.id, &info.graph, nullptr, nullptr);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
    return Error(hcclInvalidUsage,
                 "the default stream cannot be used while another is being captured");
  }
  HCCL_RETURN_IF_ERROR(Check("cuStreamGetCaptureInfo", result));
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) return std::nullopt;
  if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) return info;
  return Error(hcclInvalidUsage, "the CUDA stream's capture has failed, and must be ended");
}

// An error is ignored here, because the call that follows reports it.
bool CudaStream::IsCapturing() {
  const Scope scope(context());
  return FindCapture().value_or(std::nullopt).has_value();
}

// Waiting for a stream that is being captured would invalidate the capture.
Status CudaStream::RefuseCapture() const {
  HCCL_ASSIGN_OR_RETURN(const std::optional<CaptureInfo> capture, FindCapture());
  return capture
             ? Error(hcclInvalidUsage, "the CUDA stream is being captured, so its calls do not run")
             : OkStatus();
}

Status CudaStream::Synchronize() {
  const Scope scope(context());
  HCCL_RETURN_IF_ERROR(RefuseCapture());
  return HCCL_CUDA(cuStreamSynchronize, main_);
}

StatusOr<bool> CudaStream::IsIdle() {
  const Scope scope(context());
  HCCL_RETURN_IF_ERROR(RefuseCapture());
  const CUresult result = driver().cuStreamQuery(main_);
  if (result == CUDA_ERROR_NOT_READY) return false;
  HCCL_RETURN_IF_ERROR(Check("cuStreamQuery", result));
  return true;
}

bool CudaStream::Sweep() {
  if (!arena_->Sweep()) return true;
  if (ContextRef::Of(context()) != owner_) {
    arena_->Break(
        Error(hcclUnhandledCudaError, "the stream's CUDA context has failed or was reset"));
    return false;
  }
  // A kernel's fault shows on every stream of its context, and the program's own may be gone.
  const Scope scope(context());
  const CUresult result = driver().cuStreamQuery(side_);
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY)
    arena_->Break(Check("cuStreamQuery", result));
  return false;
}

StatusOr<CudaStream::GroupTarget> CudaStream::StartGroup(Mode mode) {
  HCCL_ASSIGN_OR_RETURN(const std::optional<CaptureInfo> capture, FindCapture());
  may_be_captured_ = capture.has_value();
  arena_->Sweep();
  if (!capture) return GroupTarget{arena_.get(), nullptr, 0, ++groups_};
  std::shared_ptr<CapturedCalls> captured_calls = captured_calls_.lock();
  if (captured_calls == nullptr || capture_id_ != capture->id) {
    HCCL_ASSIGN_OR_RETURN(captured_calls, CapturedCalls::AttachTo(capture->graph, heap_, mode));
    captured_calls_ = captured_calls;
    capture_id_ = capture->id;
  }
  return GroupTarget{&captured_calls->arena(), captured_calls, capture_id_, ++groups_};
}

Status CudaStream::Order(CUstream earlier, CUstream later) const {
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuEventRecord, event_, earlier));
  return HCCL_CUDA(cuStreamWaitEvent, later, event_, 0);
}

Status CudaStream::Enqueue(std::span<StreamRequest> requests, absl::FunctionRef<Status()> submit) {
  StagingPlan plan;
  HCCL_RETURN_IF_ERROR(plan.Prepare(requests));
  // The launches are submitted first, because CUDA blocks its caller once a stream's queue is full,
  // and only a running launch lets that queue drain.
  HCCL_RETURN_IF_ERROR(plan.Commit(submit));
  return plan.Enqueue();
}

}  // namespace hccl::cuda
