// A CUDA stream of the application's, and what hccl keeps for it.
#pragma once

#include <optional>
#include <thread>

#include "cuda/captured_calls.h"

namespace hccl::cuda {

class CudaStream final : public DeviceStream {
 public:
  // The arena, and the capture if there is one, that take a group's operations on this stream.
  struct GroupTarget {
    StagingArena* arena;
    std::shared_ptr<CapturedCalls> captured_calls;  // Null unless the stream is being captured.
    cuuint64_t capture;                             // Streams that are forked from one share it.
    uint64_t group;
  };

  static StatusOr<std::unique_ptr<CudaStream>> Make(CUstream stream, HostHeap heap, bool holds);
  ~CudaStream() override;

  Status Enqueue(std::span<StreamRequest> requests, absl::FunctionRef<Status()> submit) override;
  bool IsCapturing() override;
  Status Synchronize() override;
  StatusOr<bool> IsIdle() override;
  bool Sweep() override;
  bool HasUnreadError() override { return failures_->HasUnread(); }
  Status MarkErrorsRead() override { return failures_->MarkRead(); }
  void OnError(const Status& error) override {
    if (ResultOf(error) == hcclUnhandledCudaError) arena_->Break(error);
  }

  ContextRef owner() const { return owner_; }
  CUcontext context() const { return owner_.context; }
  CUstream main() const { return main_; }
  // Device-to-host copies use this stream, so that they overlap the host-to-device copies on the
  // main stream.
  CUstream side() const { return side_; }
  const Settings& settings() const { return settings_; }
  const std::shared_ptr<StreamFailures>& failures() const { return failures_; }

  // These need the context to be current.

  StatusOr<GroupTarget> StartGroup(Mode mode);
  // Makes the later work of one of the two streams wait for the work so far of the other.
  Status Order(CUstream earlier, CUstream later) const;

 private:
  struct CaptureInfo {
    cuuint64_t id;
    CUgraph graph;
  };

  CudaStream(CUstream stream, CUcontext context, HostHeap heap, Settings settings, bool holds)
      : main_(stream),
        owner_(ContextRef::Of(context)),
        heap_(heap),
        settings_(std::move(settings)),
        failures_(std::make_shared<StreamFailures>(owner_.id, holds)) {}
  Status SetUp();
  StatusOr<std::optional<CaptureInfo>> FindCapture() const;
  Status RefuseCapture() const;

  CUstream_st* const main_;
  const ContextRef owner_;
  const HostHeap heap_;
  const Settings settings_;
  const std::shared_ptr<StreamFailures> failures_;
  const std::thread::id maker_ = std::this_thread::get_id();
  CUstream side_ = nullptr;
  CUevent event_ = nullptr;
  std::unique_ptr<StagingArena> arena_;
  uint64_t groups_ = 0;
  // The stream was being captured at its last use. Freeing memory would invalidate that capture.
  bool may_be_captured_ = false;
  cuuint64_t capture_id_ = 0;
  std::weak_ptr<CapturedCalls> captured_calls_;  // These belong to capture_id_.
};

}  // namespace hccl::cuda
