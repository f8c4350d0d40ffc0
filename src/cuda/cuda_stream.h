// A CUDA stream of the application's, and what hccl keeps for it.
#pragma once

#include <optional>
#include <thread>

#include "cuda/recording.h"

namespace hccl::cuda {

class CudaStream final : public DeviceStream {
 public:
  // Where a group's passages go.
  struct Turn {
    Stage* stage;
    std::shared_ptr<Recording> recording;  // Null unless the stream is being captured.
    cuuint64_t capture;                    // Streams that are forked from one share it.
    uint64_t group;
  };

  static StatusOr<std::unique_ptr<CudaStream>> Make(CUstream stream, HostHeap heap, bool holds);
  ~CudaStream() override;

  Status Escort(std::span<StreamRequest> requests, absl::FunctionRef<Status()> ring) override;
  bool IsCapturing() override;
  Status Synchronize() override;
  StatusOr<bool> IsIdle() override;
  bool Sweep() override;
  bool HasUnreadError() override { return failures_->HasUnread(); }
  Status MarkErrorsRead() override { return failures_->MarkRead(); }
  void Break(const Status& why) override { stage_->Break(why); }

  Owner owner() const { return owner_; }
  CUcontext context() const { return owner_.context; }
  CUstream main() const { return main_; }
  // For copies to the host, so that they overlap those from it.
  CUstream side() const { return side_; }
  const Settings& settings() const { return settings_; }
  const std::shared_ptr<StreamFailures>& failures() const { return failures_; }

  // These need the context to be current.

  StatusOr<Turn> StartGroup(Mode mode);
  // Makes the later work of one of the two streams wait for the work so far of the other.
  Status Order(CUstream earlier, CUstream later) const;

 private:
  struct CaptureInfo {
    cuuint64_t id;
    CUgraph graph;
  };

  CudaStream(CUstream stream, CUcontext context, HostHeap heap, Settings settings, bool holds)
      : main_(stream),
        owner_(Owner::Of(context)),
        heap_(heap),
        settings_(std::move(settings)),
        failures_(std::make_shared<StreamFailures>(owner_.id, holds)) {}
  Status SetUp();
  StatusOr<std::optional<CaptureInfo>> FindCapture() const;
  Status RefuseCapture() const;

  CUstream_st* const main_;
  const Owner owner_;
  const HostHeap heap_;
  const Settings settings_;
  const std::shared_ptr<StreamFailures> failures_;
  const std::thread::id maker_ = std::this_thread::get_id();
  CUstream side_ = nullptr;
  CUevent event_ = nullptr;
  std::unique_ptr<Stage> stage_;
  uint64_t groups_ = 0;
  bool may_be_captured_ = false;  // As it was when it was last used. To free would spoil that.
  cuuint64_t capture_id_ = 0;
  std::weak_ptr<Recording> recording_;  // Of that capture.
};

}  // namespace hccl::cuda
