// Modules and launches. A kernel is a host function that stands in for it under the same name.
#include <cstring>
#include <string>
#include <utility>

#include "cuda/kernel/fold.h"
#include "cuda/mock/state.h"

namespace cuda_mock {
namespace {

struct StandIn {
  CudaMockKernel run = nullptr;
  std::vector<size_t> sizes;
};

struct StandIns {
  std::map<std::string, StandIn> by_name = {
      {hccl::cuda::kFoldKernelName, {RunFold, {sizeof(hccl::cuda::Fold)}}}};
};

struct Module {
  const Context* context = nullptr;
};

struct Function {
  const Context* context = nullptr;
  StandIn stand_in;
};

struct RunningKernel {
  const Context* context;
  std::vector<std::pair<char*, size_t>> peer_writes;
};

thread_local RunningKernel* running = nullptr;

void RunKernel(const Function& function, std::vector<std::vector<char>> values, unsigned blocks,
               unsigned threads, bool corrupts) {
  std::vector<void*> parameters;
  for (std::vector<char>& value : values) parameters.push_back(value.data());
  RunningKernel kernel = {function.context};
  running = &kernel;
  function.stand_in.run(parameters.data(), blocks, threads);
  running = nullptr;
  if (!corrupts) return;
  for (const auto& [written, bytes] : kernel.peer_writes) Corrupt(written, bytes);
}

}  // namespace
}  // namespace cuda_mock

using namespace cuda_mock;

void cudaMockAddKernel(const char* name, CudaMockKernel kernel, const size_t* sizes) {
  const std::lock_guard lock(Mutex());
  StandIn& stand_in = Global<StandIns>().by_name[name] = {kernel};
  while (*sizes != 0) stand_in.sizes.push_back(*sizes++);
}

void* cudaMockReach(const void* pointer, size_t bytes, bool writes) {
  if (running == nullptr) Fault("cudaMockReach was called outside a kernel");
  if (bytes == 0) return nullptr;
  const auto address = reinterpret_cast<CUdeviceptr>(pointer);
  const Region region = RegionInUse(address, bytes, "a kernel");
  const std::lock_guard lock(Mutex());
  if (!Reaches(*running->context, &region)) {
    Fault("illegal address: a kernel of device %d has no access to %p", running->context->device,
          pointer);
  }
  char* backing = Backing(region, address);
  if (writes && IsPeerMemory(*running->context, region))
    running->peer_writes.emplace_back(backing, bytes);
  return backing;
}

CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
  return Call(__func__, [&] {
    Require(image != nullptr);
    CheckUnsafeCall();
    Quiesce(Current());
    Handles<Module>::Add(handle).context = &Current();
  });
}

CUresult cuModuleGetFunction(CUfunction* handle, CUmodule module, const char* name) {
  return Call(__func__, [&] {
    const Context* context = Handles<Module>::Get(module)->context;
    Require(context == &Current(), CUDA_ERROR_INVALID_HANDLE);
    const auto found = Global<StandIns>().by_name.find(name);
    Require(found != Global<StandIns>().by_name.end(), CUDA_ERROR_NOT_FOUND);
    Handles<Function>::Add(handle) = {context, found->second};
  });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z,
                        unsigned /*shared_bytes*/, CUstream stream_handle, void** parameters,
                        void** extra) {
  return Call(__func__, [&] {
    const auto function = Handles<Function>::Get(handle);
    const StreamPtr stream = StreamOf(stream_handle);
    Require(function->context == &Current() && function->context == stream->context,
            CUDA_ERROR_INVALID_HANDLE);
    Require(blocks > 0 && blocks <= INT32_MAX && threads > 0 && threads <= 1024);
    if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 || extra != nullptr) {
      Fault("only grids of one dimension, with a list of parameters, are modelled");
    }
    std::vector<std::vector<char>> values;
    for (const size_t size : function->stand_in.sizes) {
      std::memcpy(values.emplace_back(size).data(), *parameters++, size);
    }
    const bool corrupts = IsSet("CUDA_MOCK_CORRUPT_PEER");
    Launch(stream, [=] { RunKernel(*function, values, blocks, threads, corrupts); });
  });
}
