#include "cuda/gpus.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "cuda/scoped_log.h"

namespace hccl::test {

Gpu::Gpu(int index, unsigned flags) {
  int count = 0;
  CUdevice device = 0;
  EXPECT_CUDA_OK(cuInit(0));
  EXPECT_CUDA_OK(cuDeviceGetCount(&count));
  EXPECT_CUDA_OK(cuDeviceGet(&device, index % std::max(count, 1)));
  EXPECT_CUDA_OK(cuDevicePrimaryCtxRetain(&context, device));
  EXPECT_CUDA_OK(cuCtxSetCurrent(context));
  EXPECT_CUDA_OK(cuStreamCreate(&cuda, CU_STREAM_NON_BLOCKING));
  EXPECT_HCCL_OK(hcclStreamFromCudaWithFlags(&stream, cuda, flags));
}

Gpu::~Gpu() {
  EXPECT_CUDA_OK(cuCtxSetCurrent(context));
  EXPECT_CUDA_OK(cuStreamDestroy(cuda));
  EXPECT_HCCL_OK(hcclStreamDestroy(stream));
  for (const CUdeviceptr each : allocations_) EXPECT_CUDA_OK(cuMemFree(each));
}

void* Gpu::AllocateBytes(size_t bytes) {
  EXPECT_CUDA_OK(cuCtxSetCurrent(context));
  EXPECT_CUDA_OK(cuMemAlloc(&allocations_.emplace_back(), bytes));
  return reinterpret_cast<void*>(allocations_.back());  // NOLINT(performance-no-int-to-ptr)
}

void Gpu::Copy(void* to, const void* from, size_t bytes) const {
  EXPECT_CUDA_OK(cuCtxSetCurrent(context));
  EXPECT_CUDA_OK(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(to),
                               reinterpret_cast<CUdeviceptr>(from), bytes, cuda));
  EXPECT_CUDA_OK(cuStreamSynchronize(cuda));
}

GpuPart::GpuPart(const Trial& trial, int rank, Gpu& gpu)
    : part_(trial, rank), gpu_(gpu), on_gpu_(gpu.Allocate(part_.memory().size())) {
  part_.UseCopyAt(on_gpu_);
  Reset();
}

void GpuPart::Reset() {
  part_.Reset();
  gpu_.Copy(on_gpu_, part_.memory().data(), part_.memory().size());
}

testing::AssertionResult GpuPart::Correct() {
  gpu_.Copy(part_.memory().data(), on_gpu_, part_.memory().size());
  return part_.Correct();
}

Latch::Latch(const Gpu& gpu) {
  EXPECT_CUDA_OK(
      cuMemHostAlloc(reinterpret_cast<void**>(&word_), sizeof *word_, CU_MEMHOSTALLOC_DEVICEMAP));
  *word_ = 0;
  CUdeviceptr mapped = 0;
  EXPECT_CUDA_OK(cuMemHostGetDevicePointer(&mapped, word_, 0));
  EXPECT_CUDA_OK(cuStreamWaitValue64(gpu.cuda, mapped, 1, CU_STREAM_WAIT_VALUE_GEQ));
}

void InProcesses(int count, const Variables& settings, const std::function<void(int)>& body) {
  const ScopedEnvironment defaults(
      {{"HCCL_SOCKET_IFNAME", "lo"}, {"HCCL_TIMEOUT", "1min"}, {"CUDA_MOCK_DEVICES", "4"}});
  const ScopedEnvironment environment(settings);
  const bool failed_before = testing::Test::HasFailure();
  std::vector<pid_t> children;
  for (int index = 0; index < count; ++index) {
    ASSERT_EQ(fflush(nullptr), 0);
    if (children.emplace_back(fork()) != 0) continue;
    alarm(200);
    {
      SCOPED_TRACE("process " + std::to_string(index) + " with " +
                   testing::PrintToString(settings));
      body(index);
    }
    std::exit(!failed_before && testing::Test::HasFailure() ? 1
                                                            : 0);  // NOLINT(concurrency-mt-unsafe)
  }
  for (const pid_t child : children) {
    int status = 0;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    // No test's process is killed but by itself.
    EXPECT_TRUE(status == 0 || WEXITSTATUS(status) == kIntendedError ||
                (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL))
        << "status " << status << " with " << testing::PrintToString(settings);
  }
}

void InRankProcesses(int ranks, const Variables& settings, const std::function<void(Rank&)>& body) {
  struct Meeting {
    std::atomic<bool> open;
    hcclUniqueId id;
  };
  auto* meeting = static_cast<Meeting*>(
      mmap(nullptr, sizeof(Meeting), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  InProcesses(ranks, settings, [&](int rank) {
    if (rank == 0) {
      EXPECT_HCCL_OK(hcclGetUniqueId(&meeting->id));
      meeting->open.store(true);
    }
    while (!meeting->open.load()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    Rank self = {rank, ranks, nullptr};
    ASSERT_HCCL_OK(hcclCommInitRank(&self.comm, ranks, meeting->id, rank));
    body(self);
    EXPECT_HCCL_OK(hcclCommDestroy(self.comm));
  });
  munmap(meeting, sizeof(Meeting));
}

void AwaitUserObjectDestructors() {
  static std::atomic<bool> destroyed;
  destroyed = false;
  CUuserObject object = nullptr;
  EXPECT_CUDA_OK(cuUserObjectCreate(
      &object, &destroyed, [](void* /*data*/) { destroyed = true; }, 1,
      CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
  EXPECT_CUDA_OK(cuUserObjectRelease(object, 1));
  EXPECT_TRUE(BecomesTrue([] { return destroyed.load(); }));
}

void OnGpus(int ranks, const Variables& settings, const std::function<void(Rank&, Gpu&)>& body) {
  InRankProcesses(ranks, settings, [&](Rank& self) {
    Gpu gpu(self.rank);
    body(self, gpu);
    EXPECT_HCCL_OK(hcclCommDestroy(std::exchange(self.comm, nullptr)));
    // A graph may be the last to hold an engine, whose thread must be joined before the exit.
    AwaitUserObjectDestructors();
  });
}

void InOneThread(int ranks, const Variables& settings,
                 const std::function<void(std::vector<hcclComm_t>&, std::deque<Gpu>&)>& body) {
  InProcesses(1, settings, [&](int /*index*/) {
    hcclUniqueId id;
    std::vector<hcclComm_t> comms(ranks);
    std::deque<Gpu> gpus;
    ASSERT_HCCL_OK(hcclGetUniqueId(&id));
    ASSERT_HCCL_OK(hcclGroupStart());
    for (int rank = 0; rank < ranks; ++rank) {
      gpus.emplace_back(rank);
      ASSERT_HCCL_OK(hcclCommInitRank(&comms[rank], ranks, id, rank));
    }
    ASSERT_HCCL_OK(hcclGroupEnd());
    body(comms, gpus);
    for (hcclComm_t comm : comms) EXPECT_HCCL_OK(hcclCommDestroy(comm));
  });
}

uint64_t CallsOf(const char* name) {
  const auto count = CUDA_MOCK_FIND(cudaMockCount);
  return count != nullptr ? count(name) : 0;
}

Variables With(Variables some, const Variables& more) {
  some.insert(some.end(), more.begin(), more.end());
  return some;
}

std::vector<Trial> AssortedTrials(int ranks, size_t most_bytes) {
  std::mt19937_64 random = SeededRandom(ranks + most_bytes);
  std::vector<Trial> trials;
  for (size_t kind = 0; kind < kKindNames.size(); ++kind) {
    for (const bool large : {false, true}) {
      Call call = RandomCall(static_cast<Kind>(kind), ranks, 4096, random);
      if (large) call.count = most_bytes / SizeOf(call.type) - random() % 1000;
      if (call.kind == Kind::kBarrier) call.count = 0;
      call.allocated = 0;
      trials.emplace_back(call, ranks);
    }
  }
  return trials;
}

}  // namespace hccl::test
