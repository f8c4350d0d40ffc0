// A rank's GPU: its buffers, the stream that calls go on, and CUDA graphs. Failures are thrown.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "hccl/hccl.h"

namespace hccl::perf {

class Gpu {
 public:
  virtual ~Gpu() = default;

  // "0 (NVIDIA H200)".
  virtual std::string Name() const = 0;
  virtual hcclStream_t stream() const = 0;
  // It lasts as long as this object.
  virtual std::byte* Allocate(size_t bytes) = 0;
  // Copies between host and device, in either direction, and waits for the stream.
  virtual void Copy(std::byte* to, const std::byte* from, size_t bytes) = 0;
  // Makes a CUDA graph of the calls that `record` puts on the stream, and returns a function that
  // launches it.
  virtual std::function<void()> Capture(const std::function<void()>& record) = 0;
};

// Without an index, the ranks of a host take its GPUs in turn.
std::unique_ptr<Gpu> OpenGpu(std::optional<int> index, int local_rank);

}  // namespace hccl::perf
