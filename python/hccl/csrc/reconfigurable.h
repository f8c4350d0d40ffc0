// The backend of `enable_reconfigure=True`, whose members can change. Each reconfiguration makes a
// new Backend through the store, and all calls are passed on to the latest.
#pragma once

#include "backend.h"

#ifdef C10D_BACKEND_HAS_RECONFIGURE

namespace hccl::pytorch {

class Reconfigurable final : public c10d::Backend {
 public:
  using Tensors = pytorch::Backend::Tensors;
  using Lists = pytorch::Backend::Lists;
  using Handle = pytorch::Backend::Handle;
  using Splits = std::vector<int64_t>;

  Reconfigurable(c10::intrusive_ptr<c10d::Store> store, int rank, int ranks, Timeout timeout,
                 bool like_gloo);

  // Throws before the first reconfiguration.
  c10::intrusive_ptr<pytorch::Backend> Current() const;

  bool supportsReconfigure() const override { return true; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override { return handle_; }
  Handle reconfigure(const c10d::ReconfigureOptions& options) override;

  // These also work before it. Those without `override` are not in every version of PyTorch.
  const std::string getBackendName() const override { return "hccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override;
  void setTimeout(Timeout timeout) override;
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;
  bool supportsAbortHooks() const { return true; }
  void registerAbortHook(int64_t id, c10d::AbortHook hook) override;
  void unregisterAbortHook(int64_t id) override;
  bool supportsCoalescing() const override;
  bool supportsWindow() const override { return true; }
  bool supportsTimeEstimation() const override { return true; }
  bool supportsTensorAlloc(c10::DeviceIndex device) override { return IsCpuIndex(device); }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    return AllocateTensor(size, options);
  }

  void startTimeEstimate() { Current()->startTimeEstimate(); }
  float endTimeEstimate() { return Current()->endTimeEstimate(); }
  void startCoalescing() override { Current()->startCoalescing(); }
  Handle endCoalescing() override { return Current()->endCoalescing(); }
  void waitForPendingWorks() override { Current()->waitForPendingWorks(); }
  c10::intrusive_ptr<c10d::Window> new_window(const std::optional<at::Tensor>& tensor) override {
    return Current()->new_window(tensor);
  }
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_for_all) override {
    Current()->monitoredBarrier(options, wait_for_all);
  }
  Handle barrier(const c10d::BarrierOptions& options) override {
    return Current()->barrier(options);
  }
  Handle alltoall_base(at::Tensor& output, at::Tensor& input, Splits& output_splits,
                       Splits& input_splits, const c10d::AllToAllOptions& options) override {
    return Current()->alltoall_base(output, input, output_splits, input_splits, options);
  }
  Handle send(Tensors& tensors, int peer, int tag) override {
    return Current()->send(tensors, peer, tag);
  }
  Handle recv(Tensors& tensors, int peer, int tag) override {
    return Current()->recv(tensors, peer, tag);
  }
  Handle recvAnysource(Tensors& tensors, int tag) override {
    return Current()->recvAnysource(tensors, tag);
  }

#define HCCL_PASS_ON_IN_PLACE(method, CallOptions)                             \
  Handle method(Tensors& tensors, const c10d::CallOptions& options) override { \
    return Current()->method(tensors, options);                                \
  }
#define HCCL_PASS_ON(method, Output, Input, CallOptions)                                   \
  Handle method(Output& output, Input& input, const c10d::CallOptions& options) override { \
    return Current()->method(output, input, options);                                      \
  }
  HCCL_PASS_ON_IN_PLACE(broadcast, BroadcastOptions)
  HCCL_PASS_ON_IN_PLACE(reduce, ReduceOptions)
  HCCL_PASS_ON_IN_PLACE(allreduce, AllreduceOptions)
  HCCL_PASS_ON_IN_PLACE(allreduce_sparse, AllreduceOptions)
  HCCL_PASS_ON_IN_PLACE(allreduce_coalesced, AllreduceCoalescedOptions)
  HCCL_PASS_ON(allgather, Lists, Tensors, AllgatherOptions)
  HCCL_PASS_ON(allgather_coalesced, Lists, Tensors, AllgatherOptions)
  HCCL_PASS_ON(_allgather_base, at::Tensor, at::Tensor, AllgatherOptions)
  HCCL_PASS_ON(allgather_into_tensor_coalesced, Tensors, Tensors, AllgatherOptions)
  HCCL_PASS_ON(reduce_scatter, Tensors, Lists, ReduceScatterOptions)
  HCCL_PASS_ON(_reduce_scatter_base, at::Tensor, at::Tensor, ReduceScatterOptions)
  HCCL_PASS_ON(reduce_scatter_tensor_coalesced, Tensors, Tensors, ReduceScatterOptions)
  HCCL_PASS_ON(gather, Lists, Tensors, GatherOptions)
  HCCL_PASS_ON(gather_into_tensor, at::Tensor, at::Tensor, GatherOptions)
  HCCL_PASS_ON(scatter, Tensors, Lists, ScatterOptions)
  HCCL_PASS_ON(alltoall, Tensors, Tensors, AllToAllOptions)
#undef HCCL_PASS_ON
#undef HCCL_PASS_ON_IN_PLACE

 private:
  c10::intrusive_ptr<pytorch::Backend> CurrentIfAny() const;

  const c10::intrusive_ptr<c10d::Store> store_;
  const c10::intrusive_ptr<Options> options_;
  const bool like_gloo_;
  const std::string handle_;
  std::set<int64_t> used_uuids_;

  mutable std::mutex mutex_;
  // The rest is guarded by mutex_.
  c10::intrusive_ptr<pytorch::Backend> current_;
  std::map<int64_t, std::shared_ptr<c10d::AbortHook>> abort_hooks_;
};

}  // namespace hccl::pytorch

#endif
