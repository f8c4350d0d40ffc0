#include <array>
#include <stdexcept>
#include <vector>

#include "base/parse.h"
#include "cuda/driver/driver.h"
#include "errors.h"
#include "gpu.h"
#include "hccl/cuda.h"
#include "hccl/hccl.hpp"

namespace hccl::perf {
namespace {

template <typename Handle, auto kFree>
struct DriverFrees {
  void operator()(Handle* handle) const { (cuda::driver().*kFree)(handle); }
};
template <typename Handle, auto kFree>
using OwnedOfDriver = std::unique_ptr<Handle, DriverFrees<Handle, kFree>>;

class CudaGpu final : public Gpu {
 public:
  // Its context stays current on this thread.
  explicit CudaGpu(int index) : index_(index) {
    CUcontext context = nullptr;
    CUstream stream = nullptr;
    ThrowIfFailed(HCCL_CUDA(cuDeviceGet, &device_, index));
    ThrowIfFailed(HCCL_CUDA(cuDevicePrimaryCtxRetain, &context, device_));
    ThrowIfFailed(HCCL_CUDA(cuCtxSetCurrent, context));
    ThrowIfFailed(HCCL_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING));
    cuda_stream_.reset(stream);
    Check(hcclStreamFromCuda(&stream_, stream));
  }
  ~CudaGpu() override {
    hcclStreamDestroy(stream_);
    for (const CUdeviceptr buffer : buffers_) cuda::driver().cuMemFree(buffer);
  }

  std::string Name() const override {
    std::array<char, 128> name{};
    ThrowIfFailed(HCCL_CUDA(cuDeviceGetName, name.data(), name.size() - 1, device_));
    return absl::StrFormat("%d (%s)", index_, name.data());
  }

  hcclStream_t stream() const override { return stream_; }

  std::byte* Allocate(size_t bytes) override {
    CUdeviceptr buffer = 0;
    const Status made = HCCL_CUDA(cuMemAlloc, &buffer, bytes);
    if (!made.ok()) {
      throw std::runtime_error(absl::StrFormat("GPU %d refused a buffer of %s: %s; lower -e",
                                               index_, FormatBytes(bytes), made.message()));
    }
    buffers_.push_back(buffer);
    return reinterpret_cast<std::byte*>(buffer);  // NOLINT(performance-no-int-to-ptr)
  }

  void Copy(std::byte* to, const std::byte* from, size_t bytes) override {
    if (bytes == 0) return;
    ThrowIfFailed(HCCL_CUDA(cuMemcpyAsync, cuda::AddressOf(to), cuda::AddressOf(from), bytes,
                            cuda_stream_.get()));
    Check(hcclStreamSynchronize(stream_));
  }

  std::function<void()> Capture(const std::function<void()>& record) override {
    using OwnedGraph = OwnedOfDriver<CUgraph_st, &cuda::Driver::cuGraphDestroy>;
    CUstream stream = cuda_stream_.get();
    CUgraph made = nullptr;
    ThrowIfFailed(HCCL_CUDA(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    try {
      record();
    } catch (...) {
      cuda::driver().cuStreamEndCapture(stream, &made);
      const OwnedGraph unused(made);
      throw;
    }
    ThrowIfFailed(HCCL_CUDA(cuStreamEndCapture, stream, &made));
    const OwnedGraph graph(made);
    CUgraphExec executable = nullptr;
    ThrowIfFailed(HCCL_CUDA(cuGraphInstantiateWithFlags, &executable, made, 0));
    const std::shared_ptr<CUgraphExec_st> owned(executable, cuda::driver().cuGraphExecDestroy);
    return [owned, stream] { ThrowIfFailed(HCCL_CUDA(cuGraphLaunch, owned.get(), stream)); };
  }

 private:
  const int index_;
  CUdevice device_ = 0;
  OwnedOfDriver<CUstream_st, &cuda::Driver::cuStreamDestroy> cuda_stream_;
  hcclStream_t stream_ = nullptr;
  std::vector<CUdeviceptr> buffers_;
};

}  // namespace

std::unique_ptr<Gpu> OpenGpu(std::optional<int> index, int local_rank) {
  ThrowIfFailed(cuda::LoadDriver());
  int count = 0;
  ThrowIfFailed(HCCL_CUDA(cuDeviceGetCount, &count));
  if (index.value_or(0) >= count) {
    throw std::runtime_error(absl::StrFormat(
        "--device: there is no GPU %d, as this process sees %d", index.value_or(0), count));
  }
  return std::make_unique<CudaGpu>(index.value_or(local_rank % count));
}

}  // namespace hccl::perf
