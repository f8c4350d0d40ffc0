// Kernels that trigger graphs and submit puts. Only rank 0 has one, so no two need to run at once.
#include <cuda.h>
#include <gmock/gmock.h>

#include <fstream>
#include <iterator>
#include <numeric>
#include <string>

#include "bypass/support.h"
#include "cuda/device/kernels.cuh"
#include "cuda/mock/mock.h"

namespace hccl::test {
namespace {

#define CU(call) ASSERT_EQ(call, CUDA_SUCCESS)

template <void (*kKernel)(Scene*, unsigned)>
void StandIn(void** parameters, unsigned /*blocks*/, unsigned threads) {
  void* scene =
      CUDA_MOCK_FIND(cudaMockReach)(*static_cast<void**>(parameters[0]), sizeof(Scene), true);
  RunThreads(threads, [&](int thread) { kKernel(static_cast<Scene*>(scene), thread); });
}

class Device : public BypassTest {
 protected:
  static constexpr int kRanks = 3;

  void SetUp() override {
    if (const auto add = CUDA_MOCK_FIND(cudaMockAddKernel)) {
      const size_t sizes[] = {sizeof(void*), 0};
      add("TriggerRounds", StandIn<TriggerRounds>, sizes);
      add("PutRounds", StandIn<PutRounds>, sizes);
    }
    std::ifstream file(HCCL_TEST_KERNELS);
    const std::string ptx(std::istreambuf_iterator<char>(file), {});
    CU(cuInit(0));
    CU(cuDevicePrimaryCtxRetain(&context_, 0));
    CU(cuCtxSetCurrent(context_));
    CU(cuModuleLoadData(&module_, ptx.c_str()));
    CU(cuMemHostAlloc(reinterpret_cast<void**>(&scenes_), kRanks * sizeof(Scene),
                      CU_MEMHOSTALLOC_DEVICEMAP));
    std::fill_n(scenes_, kRanks, Scene{});
  }

  void TearDown() override { cuDevicePrimaryCtxRelease(0); }

  void Launch(const char* name, int rounds, unsigned threads = 1) {
    CUfunction function = nullptr;
    void* parameters[] = {static_cast<void*>(&scenes_)};
    scenes_->rounds = rounds;
    CU(cuCtxSetCurrent(context_));
    CU(cuModuleGetFunction(&function, module_, name));
    CU(cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, 0, nullptr, parameters, nullptr));
  }

  static void AwaitKernel() { CU(cuCtxSynchronize()); }

  hcclGraph_t ArmSum(const Rank& self) {
    Scene& scene = scenes_[self.rank];
    const hcclGraph_t graph = CapturedSum({scene.source, 1}, self.comm);
    EXPECT_HCCL_OK(hcclGraphArm(graph, &scene.trigger, &scene.done));
    return graph;
  }

  hcclWindow_t OpenInbox(const Rank& self) {
    hcclWindow_t window = nullptr;
    EXPECT_HCCL_OK(hcclCommWindowRegister(self.comm, scenes_[self.rank].inbox, sizeof(Scene::inbox),
                                          &window, HCCL_WIN_DEFAULT));
    return window;
  }

  hcclResult_t StartQueue(hcclWindow_t window, hcclComm_t comm) {
    return hcclDeviceQueueStart(&scenes_->queue, scenes_->source, sizeof(Scene::source), window,
                                comm);
  }

  // Word i of the source is i + 1, and goes to the same place on rank i % `ranks`.
  void PlanPuts(int ranks, int signal) {
    std::iota(std::begin(scenes_->source), std::end(scenes_->source), 1);
    for (int i = 0; i < Scene::kWords; ++i) {
      scenes_->puts[i] = {0, i * sizeof(int), sizeof(int), i * sizeof(int), i % ranks, signal};
    }
  }

  void ExpectInbox(const Rank& self) {
    for (int i = 0; i < Scene::kWords; ++i) {
      ASSERT_EQ(scenes_[self.rank].inbox[i], i % self.ranks == self.rank ? i + 1 : 0) << i;
    }
  }

  CUcontext context_ = nullptr;
  CUmodule module_ = nullptr;
  Scene* scenes_ = nullptr;
};

IN_MODES(Device, "auto");

TEST_P(Device, KernelRunsAGraphManyTimes) {
  constexpr int kRounds = 10;
  Run(kRanks, [&](Rank& self) {
    const hcclGraph_t graph = ArmSum(self);
    Scene& scene = scenes_[self.rank];
    if (self.rank == 0) {
      Launch("TriggerRounds", kRounds);
      AwaitKernel();
    } else {
      scene.rounds = kRounds;
      TriggerRounds(&scene, 0);
    }
    EXPECT_EQ(scene.successes[0], kRounds);
    for (int round = 0; round < kRounds; ++round) EXPECT_EQ(scene.inbox[round], kRanks * round);
    EXPECT_HCCL_OK(hcclGraphDestroy(graph));
  });
}

TEST_P(Device, PeersAbortReleasesAKernelThatAwaitsAGraph) {
  Run(2, [&](Rank& self) {
    if (self.rank == 0) {
      const hcclGraph_t graph = ArmSum(self);
      Launch("TriggerRounds", 1);
      AwaitKernel();
      EXPECT_EQ(scenes_->successes[0], 0);
      EXPECT_HCCL_ERROR(hcclGraphDestroy(graph), hcclRemoteError, "rank 1 aborted");
    } else {
      AwaitWord(scenes_->trigger, 1);
    }
    Abandon(self);
  });
}

TEST_P(Device, ThreadsPutMoreThanTheRingHolds) {
  PlanPuts(kRanks, /*signal=*/5);
  Run(kRanks, [&](Rank& self) {
    const hcclWindow_t window = OpenInbox(self);
    if (self.rank == 0) {
      EXPECT_HCCL_OK(StartQueue(window, self.comm));
      Launch("PutRounds", Scene::kWords / 4, 4);
      AwaitKernel();
      EXPECT_THAT(scenes_->successes, testing::Each(1));
      EXPECT_HCCL_OK(hcclDeviceQueueStop(&scenes_->queue));
    }
    const hcclWaitSignalDesc_t signals = {(Scene::kWords - self.rank + kRanks - 1) / kRanks, 0, 5};
    EXPECT_HCCL_OK(hcclWaitSignal(1, &signals, self.comm, nullptr));
    ExpectInbox(self);
    EXPECT_HCCL_OK(hcclBarrier(self.comm, nullptr));
  });
}

TEST_P(Device, StopRunsWhatWasSubmittedAndAFlushCoversIt) {
  PlanPuts(2, HCCL_NO_SIGNAL);
  Run(2, [&](Rank& self) {
    const hcclWindow_t window = OpenInbox(self);
    if (self.rank == 0) {
      hcclDeviceQueue_t* queue = &scenes_->queue;
      EXPECT_HCCL_OK(StartQueue(window, self.comm));
      for (const hcclDevicePut_t& put : scenes_->puts) {
        device::Put(queue, put.sourceOffset, put.bytes, put.peer, put.peerWinOffset);
      }
      EXPECT_HCCL_OK(hcclDeviceQueueStop(queue));
      EXPECT_HCCL_OK(hcclFlush(HCCL_ALL_PEERS, self.comm, nullptr));
      EXPECT_FALSE(device::Wait(&queue->done, device::Put(queue, 0, 4, 1, 0)));
    }
    EXPECT_HCCL_OK(hcclBarrier(self.comm, nullptr));
    // TSan cannot see the order that a link gives. This shows it the engine's writes.
    EXPECT_HCCL_OK(hcclCommWindowDeregister(self.comm, window));
    ExpectInbox(self);
  });
}

TEST_P(Device, BadPutFailsItsQueueAlone) {
  constexpr uint64_t kBytes = sizeof(Scene::source);
  const std::pair<hcclDevicePut_t, const char*> cases[] = {
      {{.peer = 1}, "the peer is 1"},
      {{.peer = -1}, "the peer is -1"},
      {{.sigIdx = 65536}, "sigIdx is 65536"},
      {{.sigIdx = -2}, "sigIdx is -2"},
      {{.sourceOffset = kBytes - 3, .bytes = 4}, "4 bytes at offset 1021 lie outside the source"},
      {{.sourceOffset = 8, .bytes = UINT64_MAX}, "18446744073709551615 bytes at offset 8 lie"},
      {{.bytes = 4, .peerWinOffset = kBytes},
       "4 bytes at offset 1024 lie outside rank 0's window"}};
  Run(1,
      [&](Rank& self) {
        const hcclWindow_t window = OpenInbox(self);
        for (const auto& [bad, text] : cases) {
          *scenes_ = {};
          PlanPuts(1, HCCL_NO_SIGNAL);
          scenes_->puts[1] = bad;
          EXPECT_HCCL_OK(StartQueue(window, self.comm));
          Launch("PutRounds", Scene::kWords);  // It also finds the ring full.
          AwaitKernel();
          EXPECT_EQ(scenes_->successes[0], 0);
          EXPECT_HCCL_ERROR(hcclDeviceQueueStop(&scenes_->queue), hcclInvalidArgument,
                            std::string("put 2 of a device queue: ") + text);
          EXPECT_HCCL_OK(hcclFlush(0, self.comm, nullptr));
          EXPECT_EQ(scenes_->inbox[0], 1);
          EXPECT_EQ(scenes_->inbox[2], 0);
        }
      },
      {{"HCCL_DEBUG", "none"}});
}

TEST_P(Device, EndOfTheCommunicatorReleasesAKernelThatAwaitsAPut) {
  for (const auto end : {hcclCommAbort, hcclCommDestroy}) {
    PlanPuts(1, HCCL_NO_SIGNAL);
    Run(1, [&](Rank& self) {
      EXPECT_HCCL_OK(StartQueue(OpenInbox(self), self.comm));
      scenes_->queue.issued = 1;  // As if a thread had taken the first place and then stalled.
      Launch("PutRounds", 1);
      AwaitWord(scenes_->queue.issued, 2);
      EXPECT_HCCL_OK(end(std::exchange(self.comm, nullptr)));
      AwaitKernel();
      EXPECT_EQ(scenes_->successes[0], 0);
      EXPECT_HCCL_ERROR(hcclDeviceQueueStop(&scenes_->queue), hcclAborted, "");
    });
  }
}

TEST_P(Device, QueueRefusesBadArguments) {
  CUdeviceptr address = 0;
  CU(cuMemAlloc(&address, sizeof(hcclDeviceQueue_t)));
  auto* on_device =
      reinterpret_cast<hcclDeviceQueue_t*>(address);  // NOLINT(performance-no-int-to-ptr)
  Run(1, [&](Rank& self) {
    hcclDeviceQueue_t* queue = &scenes_->queue;
    EXPECT_HCCL_ERROR(StartQueue(nullptr, self.comm), hcclInvalidUsage, "need a window");
    const hcclWindow_t window = OpenInbox(self);
    const auto refused = [&](hcclDeviceQueue_t* ring, const void* source, size_t bytes,
                             const char* text) {
      EXPECT_HCCL_ERROR(hcclDeviceQueueStart(ring, source, bytes, window, self.comm),
                        hcclInvalidArgument, text);
    };
    hcclDeviceQueue_t pageable;
    refused(nullptr, nullptr, 0, "queue is NULL");
    refused(&pageable, nullptr, 0, "must be pinned host memory");
    refused(on_device, nullptr, 0, "host memory");
    refused(queue, on_device, 4, "source, 4 bytes");
    refused(queue, scenes_->source, SIZE_MAX, "must be pinned host memory");
    EXPECT_HCCL_ERROR(StartQueue(nullptr, self.comm), hcclInvalidArgument, "the window is not");
    EXPECT_HCCL_ERROR(hcclDeviceQueueStop(queue), hcclInvalidArgument, "not started");
    EXPECT_HCCL_OK(StartQueue(window, self.comm));
    EXPECT_HCCL_ERROR(StartQueue(window, self.comm), hcclInvalidUsage, "started already");
    EXPECT_HCCL_OK(hcclDeviceQueueStop(queue));
  });
}

}  // namespace
}  // namespace hccl::test
