// The c10d backend: one group of ranks, on one communicator.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "callbacks.h"
#include "collectives.h"
#include "gpu_work.h"

namespace hccl::pytorch {

// These serve PyTorch's allocator hooks, which name a device only by its index.
inline bool IsCpuIndex(c10::DeviceIndex device) { return device < 0; }
at::Tensor AllocateTensor(int64_t elements, const at::TensorOptions& options);

class Backend : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Lists = std::vector<Tensors>;
  using Handle = c10::intrusive_ptr<c10d::Work>;

  // A backend that stands in for Gloo's is as lenient about types, and always gives a handle.
  Backend(std::shared_ptr<Communicator> communicator, int rank, int ranks, Timeout timeout,
          bool like_gloo);
  Backend(c10d::Store& store, int rank, int ranks, Timeout timeout, bool like_gloo);
  ~Backend() override;

  const std::string getBackendName() const override { return "hccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_made_; }
  void setTimeout(Timeout timeout) override;
  c10d::ErrorType getError() override;
  void waitForPendingWorks() override;
  void eagerConnectSingleDevice(at::Device device) override;
  void abort() override;
  void shutdown() override;

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;
  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<Options>& options,
                                          const int& rank, const int& size) override;

  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<Options>& options) override;

  bool supportsTensorAlloc(c10::DeviceIndex device) override { return IsCpuIndex(device); }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    return AllocateTensor(size, options);
  }
  std::shared_ptr<c10::Allocator> getMemAllocator() override;

  // Between these two, this thread's calls are priced by the cost model, and do not run. Older
  // versions of PyTorch do not have these methods, or those for abort hooks.
  bool supportsTimeEstimation() const override { return true; }
  void startTimeEstimate();
  float endTimeEstimate();

  bool supportsAbortHooks() const { return true; }
  void registerAbortHook(int64_t id, std::function<void()> hook) {
    communicator().abort_hooks().Add(id, std::move(hook));
  }
  void unregisterAbortHook(int64_t id) {
    if (!inherited()) communicator_->abort_hooks().Remove(id);
  }

#ifdef C10D_BACKEND_HAS_WINDOW
  bool supportsWindow() const override { return true; }
  c10::intrusive_ptr<c10d::Window> new_window(const std::optional<at::Tensor>& tensor) override;
#endif
  c10::intrusive_ptr<Work> RunOneSided(Operation operation, bool async, Timeout timeout);
  // Waits until the collectives that were queued behind a callback have reached the library.
  void AwaitQueuedCalls();
  bool IsIdleAndWhole();

  bool inherited() const { return communicator_->inherited(); }
  Communicator& communicator() const {
    CheckUsable();
    return *communicator_;
  }

  // On the CPU, sends and receives never hold each other up, and batch_isend_irecv gives a handle
  // for each, as with Gloo. On a stream they do, unless they are submitted together. PyTorch does
  // not say which device it asks about.
  bool supportsCoalescing() const override;
  void startCoalescing() override;
  Handle endCoalescing() override;

  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Handle allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Handle allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override;
  Handle allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  Handle allgather_coalesced(Lists& outputs, Tensors& inputs,
                             const c10d::AllgatherOptions& options) override;
  Handle _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override;
  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override;
  Handle reduce_scatter(Tensors& outputs, Lists& inputs,
                        const c10d::ReduceScatterOptions& options) override;
  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override;
  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) override;
  Handle gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
  // Overrides a method that only newer versions have.
  Handle gather_into_tensor(at::Tensor& output, at::Tensor& input,
                            const c10d::GatherOptions& options);
  Handle scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override;
  Handle alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
  Handle alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                       std::vector<int64_t>& input_splits,
                       const c10d::AllToAllOptions& options) override;
  Handle barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_for_all) override;
  Handle send(Tensors& tensors, int peer, int tag) override;
  Handle recv(Tensors& tensors, int peer, int tag) override;
  Handle recvAnysource(Tensors& tensors, int tag) override;

 private:
  template <typename CallOptions>
  Handle RunCollective(Operation operation, const CallOptions& options);
  void AwaitTurn(Position position);
  Position PlaceCollective(Operation& operation);
  // Only a collective has a position.
  c10::intrusive_ptr<Work> Start(Operation operation, std::optional<Position> position = {},
                                 std::optional<Timeout> timeout = {});
  Handle RunOnGpu(Operation operation, bool on_side_stream);
  Handle RunPointToPoint(Operation operation);
  Handle Estimate(Operation operation);
  void CheckUsable() const;

  const bool like_gloo_;
  // Whether a blocking call gets a handle. Making one is much of a small call's cost.
  const bool always_gives_handles_;
  const c10::intrusive_ptr<Options> options_;
  const Collectives collectives_;
  const std::shared_ptr<Communicator> communicator_;
  const std::shared_ptr<Completer> completer_ = std::make_shared<Completer>();
  const std::shared_ptr<Sequencer> sequencer_ = std::make_shared<Sequencer>(completer_);
  const std::shared_ptr<GpuQueue> gpu_ = std::make_shared<GpuQueue>(communicator_);
  OrderChecker order_checker_;
  const std::shared_ptr<std::atomic<uint64_t>> sparse_sums_ =
      std::make_shared<std::atomic<uint64_t>>(0);
  std::atomic<uint64_t> collectives_made_ = 0;
  std::atomic<int> windows_made_ = 0;

  // The work since startCoalescing. Like the coalescing manager, it belongs to one thread.
  struct Batch {
    std::vector<c10::intrusive_ptr<Work>> on_cpu;
    // The side stream runs work in order, so only the last needs to be kept.
    c10::intrusive_ptr<GpuWork> last_on_gpu;
  };
  static inline thread_local std::map<const Backend*, Batch> batches_;
  // The calls since startTimeEstimate, which belong to one thread too.
  static inline thread_local std::map<const Backend*, std::vector<Operation>> estimates_;
};

}  // namespace hccl::pytorch
