// Makes a Call with hccl, blocking or on a stream, and directly or from a graph.
#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "call.h"
#include "gpu.h"
#include "hccl/hccl.hpp"
#include "job.h"

namespace hccl::perf {

class HcclBackend final : public Backend {
 public:
  // If the job has GPUs, all ranks must construct the backend together.
  HcclBackend(const Job& job, bool blocking, Launch launch, Via via);
  ~HcclBackend() override { DestroyOp(); }

  void Prepare(const Call& call) override;
  void Run() override {
    Submit();
    Wait();
  }
  const std::byte* Result() const override { return call_->recv; }
  void Submit() override {
    if (launch_ == Launch::kCall) {
      Check(Dispatch(stream()));
    } else if (launch_ == Launch::kGraph) {
      launch_graph_();
    } else {
      std::atomic_ref(trigger_).store(++submitted_, std::memory_order_release);
    }
  }
  void Wait() override;
  // Returns whether all calls have ended. Unlike Wait, it never does an engine's work.
  bool Done();

  // Submits `calls` of them, as one group if they are several.
  void SubmitGroup(int calls);
  // Captures `groups` such groups as one graph, which is a CUDA graph on a GPU. Returns a function
  // that launches it.
  std::function<void()> Capture(int groups, int calls);
  // A CUDA stream has no blocking calls, so there a wait stands in for them.
  void WaitIfBlocking() {
    if (blocking_ && gpu_) Wait();
  }

  // Submits the call, and makes `counted` rise when it completes.
  void SubmitAndCount();
  uint64_t counted() { return std::atomic_ref(done_).load(std::memory_order_acquire); }

 private:
  hcclStream_t stream() const {
    return gpu_ ? gpu_->stream() : stream_ ? hcclStream_t{*stream_} : nullptr;
  }
  void Record(hcclStream_t stream, int groups, int calls);
  Graph CaptureOnHost(int groups, int calls);
  hcclResult_t Dispatch(hcclStream_t stream);
  void PassAroundRing(hcclStream_t stream);
  void MakeOp();
  void DestroyOp();

  const Job& job_;
  const Comm& comm_;
  Gpu* const gpu_;
  const bool blocking_;
  const Launch launch_;
  const Via via_;
  uint64_t submitted_ = 0;
  // These are on separate cache lines, since this thread writes one and an engine the other.
  alignas(128) uint64_t trigger_ = 0;
  alignas(128) uint64_t done_ = 0;
  alignas(128) Graph armed_;
  std::function<void()> launch_graph_;
  std::optional<Stream> stream_;
  const Call* call_ = nullptr;
  hcclCollConfig_t config_ = HCCL_COLLCONFIG_INITIALIZER;
  hcclRedOp_t op_ = hcclSum;
  bool owns_op_ = false;
};

}  // namespace hccl::perf
