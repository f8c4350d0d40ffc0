// The wire format that `with hccl.wire(...)` has set for the calls of a thread.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/SafePyObject.h>
#include <hccl/hccl.h>

#include <atomic>
#include <memory>
#include <string>

namespace hccl::pytorch {

// A lossy format. Autograd runs the backward pass of CUDA tensors on its own threads, and gives
// them PyTorch's thread-local state. That state has named slots only for Python objects, so this
// class derives from their holder, and holds none.
class Wire : public c10::SafePyObject {
 public:
  Wire(hcclWire_t format, std::string tier);
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  ~Wire() { --instances_; }

  // It is null if the thread's calls are exact.
  static std::shared_ptr<Wire> Current() { return AnyExists() ? Find() : nullptr; }
  static bool AnyExists() { return instances_.load(std::memory_order_relaxed) > 0; }

  const hcclCollConfig_t* config() const { return &config_; }

 private:
  static std::shared_ptr<Wire> Find();

  static inline std::atomic<int> instances_ = 0;
  const std::string tier_;
  hcclCollConfig_t config_ = HCCL_COLLCONFIG_INITIALIZER;
};

// These nest. The format is an hcclWire_t, and an empty tier names none.
void EnterWire(int64_t format, std::string tier);
void LeaveWire();

// Which thread runs a future's callback differs between ranks, so a callback takes the format that
// was set when it was attached. It is known by its position, or by 0 if it runs while it is being
// attached. LeaveWire follows it.
void KeepWireForCallback(int64_t position);
void EnterWireOfCallback(int64_t position);

// Gives the elements the values that they would have after a hop in that format.
void Quantize(const at::Tensor& tensor, int64_t format);

}  // namespace hccl::pytorch
