// Operations on a CUDA stream. As with PyTorch's NCCL backend, waiting holds back the current
// stream and not the host, and the future is complete at once: it makes the streams of its users
// wait.
#pragma once

#include <c10/core/Event.h>

#include "gpu_queue.h"

namespace hccl::pytorch {

class GpuWork : public c10d::Work {
 public:
  // It runs on `stream`, once it has been launched.
  GpuWork(int rank, uint64_t number, std::shared_ptr<GpuQueue> queue, c10::Stream stream,
          Operation operation);
  ~GpuWork() override;

  // Adds to a batch. Returns false, and leaves the operation, if the batch has been launched.
  bool Add(Operation& operation);
  // Later calls do nothing.
  void Launch();

  c10::Device device() const { return stream_.device(); }

  bool isCompleted() override;
  bool isSuccess() const override { return exception() == nullptr; }
  std::exception_ptr exception() const override;
  // With a timeout, it also blocks the host.
  bool wait(Timeout timeout) override;
  void synchronize() override;
  void blockCurrentStream() override { synchronize(); }
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  void abort() override;
  uint64_t getSequencenumber() const override { return number_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

 private:
  const uint64_t number_;
  const char* const title_;
  const int source_;
  const std::shared_ptr<GpuQueue> queue_;
  const c10::Stream stream_;
  // The current stream of the call, from whose pool the temporaries come.
  const c10::Stream origin_;
  const c10::intrusive_ptr<c10::ivalue::Future> future_;

  mutable std::mutex launch_mutex_;
  // The rest is guarded by launch_mutex_. The operations hold the memory until it is safe to free.
  std::vector<Operation> operations_;
  std::vector<at::Tensor> results_;
  std::shared_ptr<c10::Event> end_;  // Null until the launch has succeeded.
  bool launched_ = false;
  bool succeeded_ = false;
};

}  // namespace hccl::pytorch
