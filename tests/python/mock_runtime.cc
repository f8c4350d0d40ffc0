// Gives a PyTorch without CUDA a "cuda" device on the mock of the driver, with real streams and
// events, and an allocator that reuses memory as early as PyTorch's. Copies are asynchronous. Other
// operators wait for the current stream and compute on the CPU.
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <cuda.h>
#include <torch/library.h>

#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "cuda/mock/mock.h"

namespace {

#define CU(call) TORCH_CHECK((Bind(), call) == CUDA_SUCCESS, #call " failed")

int ordinal = 0;
CUcontext context = nullptr;
CUfunction run_task = nullptr;
thread_local CUstream current = nullptr;

void Bind() { cuCtxSetCurrent(context); }
c10::Device Gpu() { return {at::kCUDA, static_cast<c10::DeviceIndex>(ordinal)}; }
CUstream Native(const c10::Stream& stream) { return reinterpret_cast<CUstream>(stream.id()); }
c10::Stream Wrap(CUstream stream) {
  return c10::Stream(c10::Stream::UNSAFE, Gpu(), reinterpret_cast<intptr_t>(stream));
}

// Tasks are never freed, since a graph may run them again.
void Enqueue(std::function<void()> body) {
  auto* task = new std::function<void()>(std::move(body));
  void* parameters[] = {&task};
  CU(cuLaunchKernel(run_task, 1, 1, 1, 1, 1, 1, 0, current, parameters, nullptr));
}

class Pool final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, Gpu()};
    const std::lock_guard lock(mutex_);
    auto found = std::find_if(blocks_.begin(), blocks_.end(), [&](const auto& each) {
      const Block& block = each.second;
      return block.free && block.bytes == bytes && block.stream == current &&
             std::all_of(block.uses.begin(), block.uses.end(),
                         [](CUevent use) { return cuEventQuery(use) == CUDA_SUCCESS; });
    });
    if (found == blocks_.end()) {
      CUdeviceptr address = 0;
      CU(cuMemAlloc(&address, bytes));
      found = blocks_.emplace(reinterpret_cast<void*>(address), Block()).first;
    }
    found->second = {bytes, current};
    return {found->first, found->first, [](void* address) { Get().Free(address); }, Gpu()};
  }

  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not supported"); }

  void Record(void* address, CUstream stream) {
    const std::lock_guard lock(mutex_);
    if (address != nullptr && blocks_.at(address).stream != stream)
      blocks_.at(address).others.insert(stream);
  }

  static Pool& Get() {
    static auto* const pool = new Pool;
    return *pool;
  }

 private:
  struct Block {
    size_t bytes;
    CUstream stream;
    bool free = false;
    std::set<CUstream> others;
    std::vector<CUevent> uses;
  };

  void Free(void* address) {
    const std::lock_guard lock(mutex_);
    Block& block = blocks_.at(address);
    for (CUstream stream : block.others) {
      CU(cuEventCreate(&block.uses.emplace_back(), CU_EVENT_DISABLE_TIMING));
      CU(cuEventRecord(block.uses.back(), stream));
    }
    block.free = true;
  }

  std::mutex mutex_;
  std::map<void*, Block> blocks_;
};

struct Runtime final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return at::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  c10::Device getDevice() const override { return Gpu(); }
  c10::Device exchangeDevice(c10::Device) const override { return Gpu(); }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream getStream(c10::Device) const override { return Wrap(current); }
  c10::Stream getDefaultStream(c10::Device) const override { return Wrap(nullptr); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return Wrap(std::exchange(current, Native(next)));
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    return getStreamFromGlobalPool(device, false);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool urgent) const override {
    static std::mutex mutex;
    static CUstream pools[2][32];
    static size_t drawn[2];
    const std::lock_guard lock(mutex);
    CUstream& stream = pools[urgent][drawn[urgent]++ % 32];
    if (stream == nullptr) CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return Wrap(stream);
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override { return Native(stream); }
  bool queryStream(const c10::Stream& stream) const override {
    return Bind(), cuStreamQuery(Native(stream)) == CUDA_SUCCESS;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    CU(cuStreamSynchronize(Native(stream)));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (*event == nullptr)
      CU(cuEventCreate(reinterpret_cast<CUevent*>(event), CU_EVENT_DISABLE_TIMING));
    CU(cuEventRecord(CUevent(*event), Native(stream)));
  }
  void block(void* event, const c10::Stream& stream) const override {
    CU(cuStreamWaitEvent(Native(stream), CUevent(event), 0));
  }
  bool queryEvent(void* event) const override {
    return cuEventQuery(CUevent(event)) == CUDA_SUCCESS;
  }
  void synchronizeEvent(void* event) const override { CU(cuEventSynchronize(CUevent(event))); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    cuEventDestroy(CUevent(event));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    Pool::Get().Record(data.get(), Native(stream));
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, Runtime);

// Autograd asks these whether there is an accelerator.
struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex device) const override { return device == ordinal; }
};

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::CUDA);
template <typename T>
using Maybe = std::optional<T>;

at::Tensor Empty(at::IntArrayRef sizes, Maybe<at::ScalarType> type, Maybe<at::Layout>,
                 Maybe<at::Device>, Maybe<bool>, Maybe<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &Pool::Get(), kKeys, c10::dtype_or_default(type), format);
}

at::Tensor EmptyStrided(at::IntArrayRef sizes, at::IntArrayRef strides, Maybe<at::ScalarType> type,
                        Maybe<at::Layout>, Maybe<at::Device>, Maybe<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &Pool::Get(), kKeys,
                                           c10::dtype_or_default(type));
}

// What a task knows of a tensor. Like a kernel, it does not keep device memory alive.
std::function<at::Tensor()> SeenByTask(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return [tensor] { return tensor; };
  const size_t span =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  return [=, data = tensor.data_ptr(), sizes = tensor.sizes().vec(),
          strides = tensor.strides().vec(), type = tensor.scalar_type()] {
    return at::from_blob(cudaMockReach(data, span, true), sizes, strides, type);
  };
}

at::Tensor& Copy(at::Tensor& into, const at::Tensor& from, bool) {
  if (into.numel() == 0) return into;
  Enqueue([target = SeenByTask(into), source = SeenByTask(from.is_cpu() ? from.clone() : from)] {
    const at::AutoDispatchBelowADInplaceOrView guard;
    target().copy_(source());
  });
  if (into.is_cpu()) CU(cuStreamSynchronize(current));
  return into;
}

at::Tensor CopyAndResize(const at::Tensor& from, const at::Tensor& into) {
  at::Tensor target = into;
  if (target.sizes() != from.sizes()) {
    at::Tensor room = from.to(Gpu());
    target.unsafeGetTensorImpl()->set_storage_keep_dtype(room.storage());
    target.unsafeGetTensorImpl()->set_sizes_and_strides(room.sizes(), room.strides(), 0);
  }
  return Copy(target, from, false);
}

void RecordStream(at::Tensor& tensor, c10::Stream stream) {
  Runtime().recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

void OnCpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::native::cpu_fallback(op, stack);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", Empty);
  library.impl("empty_strided", EmptyStrided);
  library.impl("copy_", Copy);
  library.impl("_copy_from_and_resize", CopyAndResize);
  library.impl("record_stream", RecordStream);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&OnCpu>());
}

void Start(int64_t device) {
  ordinal = device;
  // PyTorch has chosen its hooks by now, so these take their place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  TORCH_CHECK(cuInit(0) == CUDA_SUCCESS &&
              cuDevicePrimaryCtxRetain(&context, ordinal) == CUDA_SUCCESS);
  static constexpr size_t kSizes[] = {sizeof(void*), 0};
  const auto run = [](void** parameters, unsigned, unsigned) {
    (**static_cast<std::function<void()>**>(parameters[0]))();
  };
  cudaMockAddKernel("run_task", run, kSizes);
  CUmodule module = nullptr;
  CU(cuModuleLoadData(&module, ".version 8.0"));
  CU(cuModuleGetFunction(&run_task, module, "run_task"));
}

// FSDP2 only ever frees a storage, or gives an empty one room.
void Replace(int64_t storage, int64_t bytes) {
  auto* const impl = reinterpret_cast<c10::StorageImpl*>(storage);
  impl->set_data_ptr_noswap(Pool::Get().allocate(bytes));
  impl->set_nbytes(bytes);
}

TORCH_LIBRARY(mock_runtime, library) {
  library.def("replace", Replace);
  library.def("start", Start);
  library.def("current", [] { return reinterpret_cast<int64_t>(current); });
  library.def("select", [](int64_t stream) { current = reinterpret_cast<CUstream>(stream); });
  library.def("sleep", [](int64_t cycles) {
    Enqueue([=] { std::this_thread::sleep_for(std::chrono::nanoseconds(cycles)); });
  });
}

}  // namespace
