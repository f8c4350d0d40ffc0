// Sets the peer path up: ranks exchange their buffers, try the copies, and time both paths.
#include <numeric>

#include "base/log.h"
#include "base/parse.h"
#include "comm/all_gather.h"
#include "cuda/cuda_stream.h"
#include "cuda/kernel/fold.h"
#include "cuda/peer_path.h"

namespace hccl::cuda {
namespace {

constexpr int kTimedRuns = 4;
constexpr size_t kTrialBytes = PathCosts::kSizes.back();
constexpr size_t kTestedBytes = 256 << 10;

// The reason why a rank cannot use the peer path, or an empty string. It is sent as raw bytes.
struct SetupError {
  std::array<char, 200> text{};

  static SetupError Of(const Status& status) {
    SetupError setup_error;
    status.message().copy(setup_error.text.data(), setup_error.text.size() - 1);
    return setup_error;
  }
};

struct Offer {
  PeerBuffers::BufferInfo buffer;
  CudaPath choice;
  bool has_kernel;
};

struct Modules {
  Mutex mutex;
  std::map<uint64_t, CUfunction> by_context ABSL_GUARDED_BY(mutex);
};

// The kernel is loaded at start-up, because loading may synchronize the whole device.
StatusOr<CUfunction> LoadKernel(CUcontext context) {
  if (FoldKernelImage() == nullptr) return Error(hcclInvalidUsage, "hccl was built without nvcc");
  HCCL_ASSIGN_OR_RETURN(const uint64_t id, IdOf(context));
  Modules& modules = PerProcess<Modules>();
  const MutexLock lock(modules.mutex);
  if (const auto found = modules.by_context.find(id); found != modules.by_context.end())
    return found->second;
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuModuleLoadData, &module, FoldKernelImage()));
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuModuleGetFunction, &function, module, kFoldKernelName));
  return modules.by_context[id] = function;
}

uint32_t Sample(int rank, size_t index) {
  return (index + 1) * 0x9e3779b1U ^ (rank + 1) * 0x85ebca6bU;
}

class PeerPathSetup {
 public:
  PeerPathSetup(Communicator& communicator, Stream& stream)
      : communicator_(communicator),
        stream_(stream),
        cuda_(*static_cast<CudaStream*>(stream.device())) {}

  // A failure to set up the peer path is not an error. The communicator then uses the host path.
  Status Connect() {
    const Scope scope(cuda_.context());
    std::shared_ptr<const PreparedPlan> barrier;
    HCCL_RETURN_IF_ERROR(
        communicator_.plans().Find({.kind = Kind::kBarrier, .type = DataType::kUint8}, barrier));
    path_ = std::make_shared<PeerPath>(cuda_.context(), *barrier);

    Offer offer = {.choice = communicator_.settings().cuda_path};
    const Status prepared = offer.choice == CudaPath::kHost ? OkStatus() : Prepare(offer);
    HCCL_ASSIGN_OR_RETURN(const std::vector<Offer> offers, AllGather(communicator_, offer));
    const auto forbids = [](const Offer& each) { return each.choice == CudaPath::kHost; };
    any_allocated_ = !std::ranges::all_of(offers, forbids);
    // As with NCCL_P2P_DISABLE, one rank may forbid the peer path.
    if (std::ranges::any_of(offers, forbids)) return OkStatus();
    std::vector<PeerBuffers::BufferInfo> infos;
    for (const Offer& each : offers) {
      if (each.choice != offer.choice)
        return Error(hcclInvalidUsage, "HCCL_CUDA_PATH differs between ranks");
      if (!each.has_kernel) path_->kernel = nullptr;
      infos.push_back(each.buffer);
    }

    HCCL_ASSIGN_OR_RETURN(bool clear, AllSucceeded(prepared));
    if (!clear) return OkStatus();
    // The frees are tried again, because the peers have now closed the buffers of earlier
    // communicators.
    RunDeferredFrees(cuda_.context());
    HCCL_ASSIGN_OR_RETURN(clear, AllSucceeded(path_->buffers.Open(infos)));
    if (!clear) return OkStatus();
    communicator_.device_state() = path_;
    const StatusOr<bool> works = TryOut(offer.choice);
    if (!works.value_or(false)) communicator_.device_state().reset();
    return works.status();
  }

  // After Connect, all ranks return the same value.
  bool any_allocated() const { return any_allocated_; }

 private:
  // All that may wait for the whole device comes here, before any rank's stream waits for a peer.
  Status Prepare(Offer& offer) {
    RunDeferredFrees(cuda_.context());
    // The trials' memory lasts as long, or the next start-up would wait for the device to free it.
    HCCL_RETURN_IF_ERROR(path_->buffers.Allocate(2 * kTrialBytes, offer.buffer));
    trial_ = offer.buffer.address + PeerBuffers::kBytes;
    if (!communicator_.settings().cuda_kernels) return OkStatus();
    const StatusOr<CUfunction> kernel = LoadKernel(cuda_.context());
    if (!kernel.ok()) {
      Log(LogLevel::kWarn, "rank %d has no kernel, so reductions go through the host: %s",
          communicator_.rank(), kernel.status().message());
    }
    path_->kernel = kernel.value_or(nullptr);
    offer.has_kernel = kernel.ok();
    return OkStatus();
  }

  StatusOr<bool> AllSucceeded(const Status& mine) {
    HCCL_ASSIGN_OR_RETURN(const std::vector<SetupError> all,
                          AllGather(communicator_, SetupError::Of(mine)));
    const auto first =
        std::ranges::find_if(all, [](const SetupError& each) { return each.text[0] != '\0'; });
    if (first != all.end() && first - all.begin() == communicator_.rank()) {
      Log(LogLevel::kWarn,
          "device memory goes through the host, since rank %d cannot exchange with the other GPUs: "
          "%s",
          communicator_.rank(), mine.message());
    }
    return first == all.end();
  }

  StatusOr<bool> TryOut(CudaPath choice) {
    path_->choice = CudaPath::kPeer;
    HCCL_ASSIGN_OR_RETURN(const bool copies, Test(Kind::kAllGather));
    HCCL_ASSIGN_OR_RETURN(const bool folds,
                          path_->kernel != nullptr ? Test(Kind::kAllReduce) : StatusOr<bool>(true));
    HCCL_ASSIGN_OR_RETURN(
        const bool intact,
        AllSucceeded(copies && folds ? OkStatus()
                                     : Error(hcclUnhandledCudaError,
                                             "their data arrives damaged, as it can behind an "
                                             "IOMMU or with PCIe ACS on")));
    if (intact && choice == CudaPath::kAuto) HCCL_RETURN_IF_ERROR(TimePaths());
    path_->choice = choice;
    return intact;
  }

  Collective CallOf(Kind kind, size_t bytes) const {
    return {
        .count = bytes / sizeof(uint32_t) / (kind == Kind::kAllGather ? communicator_.ranks() : 1),
        .kind = kind,
        .type = DataType::kUint32};
  }

  Status Run(Collective call) {
    StreamRequest request = {{}, &communicator_.submitter(), &stream_, &communicator_};
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the GPU's alone.
    auto* memory = reinterpret_cast<std::byte*>(trial_);
    HCCL_RETURN_IF_ERROR(
        communicator_.FillCall(call, memory, memory + kTrialBytes, request.launch));
    HCCL_RETURN_IF_ERROR(communicator_.FindPlan(request.launch));
    HCCL_RETURN_IF_ERROR(stream_.Submit(request));
    return stream_.Synchronize();
  }

  // Whether the result is right.
  StatusOr<bool> Test(Kind kind) {
    const Collective call = CallOf(kind, kTestedBytes);
    std::vector<uint32_t> values(kTestedBytes / sizeof(uint32_t));
    std::vector<uint32_t> expected(kind == Kind::kAllGather ? call.count * communicator_.ranks()
                                                            : call.count);
    for (size_t i = 0; i < call.count; ++i) {
      values[i] = Sample(communicator_.rank(), i);
      for (int rank = 0; rank < communicator_.ranks(); ++rank) {
        expected[(rank * call.count + i) % expected.size()] += Sample(rank, i);
      }
    }
    HCCL_RETURN_IF_ERROR(
        HCCL_CUDA(cuMemcpyAsync, trial_, AddressOf(values.data()), kTestedBytes, cuda_.main()));
    HCCL_RETURN_IF_ERROR(Run(call));
    HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuMemcpyAsync, AddressOf(values.data()), trial_ + kTrialBytes,
                                   kTestedBytes, cuda_.main()));
    HCCL_RETURN_IF_ERROR(stream_.Synchronize());
    return std::equal(expected.begin(), expected.end(), values.begin());
  }

  StatusOr<int64_t> Time(const Collective& call) {
    auto least = std::chrono::nanoseconds::max();
    for (int run = 0; run < kTimedRuns; ++run) {
      const auto start = std::chrono::steady_clock::now();
      HCCL_RETURN_IF_ERROR(Run(call));
      // The first run compiles the plan, and may connect links.
      if (run > 0) least = std::min(least, std::chrono::steady_clock::now() - start);
    }
    HCCL_ASSIGN_OR_RETURN(const std::vector<int64_t> all,
                          AllGather<int64_t>(communicator_, least.count()));
    return std::ranges::max(all);
  }

  Status TimePaths() {
    for (size_t reduces = 0; reduces < (path_->kernel != nullptr ? 2 : 1); ++reduces) {
      auto& times = path_->costs.nanoseconds[reduces];
      const Kind kind = reduces != 0 ? Kind::kAllReduce : Kind::kAllGather;
      for (size_t size = 0; size < PathCosts::kSizes.size(); ++size) {
        for (size_t peer = 0; peer < 2; ++peer) {
          path_->choice = peer != 0 ? CudaPath::kPeer : CudaPath::kHost;
          HCCL_ASSIGN_OR_RETURN(times[peer][size], Time(CallOf(kind, PathCosts::kSizes[size])));
        }
        if (communicator_.rank() != 0) continue;
        Log(LogLevel::kInfo, "%s of %s takes %d us through the host, and %d us between GPUs",
            Name(kind), FormatBytes(PathCosts::kSizes[size]), times[0][size] / 1000,
            times[1][size] / 1000);
      }
    }
    return OkStatus();
  }

  Communicator& communicator_;
  Stream& stream_;
  CudaStream& cuda_;
  std::shared_ptr<PeerPath> path_;
  bool any_allocated_ = false;
  CUdeviceptr trial_ = 0;  // An input, and then an output.
};

// The first round closes the peers' buffers, and the second frees this rank's. Its barrier keeps a
// rank's stream from waiting for a peer that shares its context, and is waiting for the device.
Status FreeUnusedBuffers(Communicator& communicator, Stream& stream) {
  stream.SweepDevice();
  for (int round = 0; round < 2; ++round) {
    RunDeferredFrees(static_cast<CudaStream*>(stream.device())->context());
    HCCL_RETURN_IF_ERROR(AllGather(communicator, round).status());
  }
  return OkStatus();
}

Status ConnectOrFree(Communicator& communicator, Stream& stream) {
  std::optional<PeerPathSetup> setup(std::in_place, communicator, stream);
  HCCL_RETURN_IF_ERROR(setup->Connect());
  const bool gave_up = setup->any_allocated() && communicator.device_state() == nullptr;
  setup.reset();  // It holds the buffers.
  return gave_up ? FreeUnusedBuffers(communicator, stream) : OkStatus();
}

}  // namespace

Status ConnectGpus(Communicator& communicator, Stream& stream) {
  if (communicator.ranks() == 1 || communicator.device_state() != nullptr) return OkStatus();
  if (communicator.on_one_host() && communicator.ranks() <= PeerPath::kMostRanks) {
    Status status = stream.SynchronizeForReuse();
    const bool unusable = !status.ok();
    if (!unusable) status = ConnectOrFree(communicator, stream);
    // The communicator fails, because the other ranks would otherwise wait for this one.
    if ((unusable || ResultOf(status) == hcclUnhandledCudaError) && communicator.error().ok()) {
      communicator.Abort("could not connect its GPU");
    }
    return status;
  }
  // A later communicator of one host needs the kernel, and this one may have calls pending by then.
  if (communicator.settings().cuda_kernels &&
      communicator.settings().cuda_path != CudaPath::kHost) {
    CUcontext context = static_cast<CudaStream*>(stream.device())->context();
    const Scope scope(context);
    if (!HasBlockedStream(ContextRef::Of(context).id)) LoadKernel(context).IgnoreError();
  }
  if (communicator.rank() == 0) {
    Log(LogLevel::kInfo,
        "device memory goes through the host, since the peer path is for at most %d ranks of one "
        "host",
        PeerPath::kMostRanks);
  }
  return OkStatus();
}

}  // namespace hccl::cuda
