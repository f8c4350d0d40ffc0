// GPUDirect RDMA, between the mocks of the driver and of the verbs. The second lives in one
// process, so all ranks do.
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <thread>

#include "cuda/gpus.h"
#include "transport/verbs/mock.h"

namespace hccl::test {
namespace {

namespace mock = verbs::mock;
using Comms = std::vector<hcclComm_t>;
using Gpus = std::deque<Gpu>;

constexpr size_t kSeveralBatches = 5 << 20;

uint64_t CopiesSoFar() { return CallsOf("cuMemcpyAsync") + CallsOf("cuMemcpy2DAsync"); }

class GpuDirect : public testing::Test {
 protected:
  void SetUp() override {
    if (!OnMock()) GTEST_SKIP() << "the mock of the verbs cannot reach a real GPU";
  }

  void Run(int ranks, const Variables& settings, const std::function<void(Comms&, Gpus&)>& body) {
    InProcesses(1, {}, [&](int /*index*/) {
      void* front = dlopen(VERBS_FRONT, RTLD_NOW);
      ASSERT_NE(front, nullptr);
      *static_cast<const verbs::Library**>(dlsym(front, "verbs_mock_table")) = &library_;
      mock::Install(nics_);
      InOneThread(ranks, With({{"HCCL_TRANSPORT", "verbs"}, {"HCCL_GPUDIRECT", "1"}}, settings),
                  body);
    });
  }

  size_t Total(std::atomic<size_t> mock::Counters::*counter) const {
    size_t total = 0;
    for (int nic = 0; nic < std::ssize(nics_); ++nic) total += mock::CountersOf(nic).*counter;
    return total;
  }
  size_t Served() const { return Total(&mock::Counters::gpu_served_bytes); }
  size_t Fetched() const { return Total(&mock::Counters::gpu_fetched_bytes); }
  size_t Uploaded() const { return Total(&mock::Counters::gpu_uploaded_bytes); }

  verbs::Library library_ = mock::TheLibrary();
  std::vector<mock::DeviceSpec> nics_ = {mock::RoceDevice("nic0", 1)};
};

// One end of a message. On a GPU, it begins and ends in the middle of a page.
class Payload {
 public:
  enum Where : uint8_t { kRegistered, kUnregistered, kOnHost };

  Payload(hcclComm_t comm, Gpu& gpu, size_t size, Where where, uint8_t seed)
      : comm_(comm), gpu_(gpu), initial_(size) {
    for (size_t i = 0; i < size; ++i) initial_[i] = seed * (1 + i % 251);
    data_ = (on_host_ = initial_).data();
    if (where == kOnHost) return;
    constexpr size_t kOffset = 4096 + 100;
    auto* memory = gpu.Allocate<uint8_t>(kOffset + size);
    int file = -1;
    EXPECT_CUDA_OK(cuMemGetHandleForAddressRange(&file, reinterpret_cast<CUdeviceptr>(memory),
                                                 getpagesize(), CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD,
                                                 0));
    mock::AddGpuMemory(std::as_writable_bytes(std::span(memory, kOffset + size)), file);
    data_ = memory + kOffset;
    gpu.Copy(data_, initial_.data(), size);
    if (where == kRegistered) {
      EXPECT_HCCL_OK(hcclCommRegister(comm, data_, size, &handle_));
    }
  }

  hcclResult_t Send(int peer, int tag = 0) {
    return hcclSendTagged(data_, initial_.size(), hcclUint8, peer, tag, comm_, gpu_.stream);
  }
  hcclResult_t Receive(int peer, int tag = 0) {
    return hcclRecvTagged(data_, initial_.size(), hcclUint8, peer, tag, nullptr, comm_,
                          gpu_.stream);
  }
  // The payload is the root's or another rank's floats.
  hcclResult_t Broadcast(const hcclCollConfig_t& config) {
    return hcclBroadcastConfig(data_, data_, initial_.size() / sizeof(float), hcclFloat32, 0, comm_,
                               gpu_.stream, &config);
  }
  std::vector<uint8_t> Read() const {
    EXPECT_HCCL_OK(hcclStreamSynchronize(gpu_.stream));
    return data_ == on_host_.data() ? on_host_ : gpu_.Read(data_, initial_.size());
  }
  hcclResult_t Deregister() { return hcclCommDeregister(comm_, handle_); }
  bool Holds(const Payload& sent) const { return Read() == sent.initial_; }

 private:
  hcclComm_t comm_;
  Gpu& gpu_;
  std::vector<uint8_t> initial_;
  std::vector<uint8_t> on_host_;
  uint8_t* data_;
  void* handle_ = nullptr;
};

void PassMessage(Comms& comms, Gpus& gpus, size_t size, Payload::Where from = Payload::kRegistered,
                 Payload::Where to = Payload::kRegistered, int tag = 0) {
  Payload sent(comms[0], gpus[0], size, from, 1);
  Payload received(comms[1], gpus[1], size, to, 2);
  ASSERT_HCCL_OK(hcclGroupStart());
  ASSERT_HCCL_OK(received.Receive(0, tag));
  ASSERT_HCCL_OK(sent.Send(1, tag));
  ASSERT_HCCL_OK(hcclGroupEnd());
  EXPECT_TRUE(received.Holds(sent)) << size << " bytes from " << +from << " to " << +to;
  EXPECT_HCCL_OK(hcclStreamSynchronize(gpus[0].stream));
  EXPECT_HCCL_OK(sent.Deregister());
  EXPECT_HCCL_OK(received.Deregister());
}

TEST_F(GpuDirect, MovesMessagesWhateverThePeerUses) {
  Run(2, {}, [&](Comms& comms, Gpus& gpus) {
    for (const size_t size : {size_t{1}, size_t{5000}, size_t{700'001}}) {
      for (const auto other : {Payload::kRegistered, Payload::kUnregistered, Payload::kOnHost}) {
        const size_t served = Served();
        const size_t delivered = Fetched() + Uploaded();
        PassMessage(comms, gpus, size, Payload::kRegistered, other, /*tag=*/0);
        PassMessage(comms, gpus, size, other, Payload::kRegistered, /*tag=*/size % 2);
        const size_t direct = other == Payload::kRegistered ? 2 * size : size;
        EXPECT_EQ(Served() - served, direct);
        EXPECT_EQ(Fetched() + Uploaded() - delivered, direct);
      }
    }
    EXPECT_GT(Uploaded(), 0);
  });
}

TEST_F(GpuDirect, AnAwaitedMessageNeverEntersHostMemory) {
  Run(2, {}, [&](Comms& comms, Gpus& gpus) {
    Payload ready(comms[1], gpus[1], 1, Payload::kOnHost, 1);
    Payload heard(comms[0], gpus[0], 1, Payload::kOnHost, 2);
    Payload sent(comms[0], gpus[0], kSeveralBatches, Payload::kRegistered, 1);
    Payload received(comms[1], gpus[1], kSeveralBatches, Payload::kRegistered, 2);
    const uint64_t copies = CopiesSoFar();
    ASSERT_HCCL_OK(hcclGroupStart());
    ASSERT_HCCL_OK(received.Receive(0));
    ASSERT_HCCL_OK(ready.Send(0));
    ASSERT_HCCL_OK(hcclGroupEnd());
    ASSERT_HCCL_OK(heard.Receive(1));
    ASSERT_TRUE(heard.Holds(ready));
    ASSERT_HCCL_OK(sent.Send(1));
    EXPECT_EQ(CopiesSoFar(), copies);
    EXPECT_TRUE(received.Holds(sent));
    EXPECT_EQ(Fetched(), kSeveralBatches);
  });
}

TEST_F(GpuDirect, ALateReceiveUploadsOnlyTheFramesThatHadArrived) {
  Run(2, {}, [&](Comms& comms, Gpus& gpus) {
    Payload sent(comms[0], gpus[0], kSeveralBatches, Payload::kRegistered, 1);
    Payload received(comms[1], gpus[1], kSeveralBatches, Payload::kRegistered, 2);
    const uint64_t copies = CopiesSoFar();
    ASSERT_HCCL_OK(sent.Send(1));
    while (Served() == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    ASSERT_HCCL_OK(received.Receive(0));
    EXPECT_EQ(CopiesSoFar(), copies);
    EXPECT_TRUE(received.Holds(sent));
    EXPECT_GT(Uploaded(), 0);
    EXPECT_GT(Fetched(), 0);
    EXPECT_EQ(Fetched() + Uploaded(), kSeveralBatches);
  });
}

TEST_F(GpuDirect, TagsThatShareALaneAreReceivedInAnyOrder) {
  Run(2, {}, [&](Comms& comms, Gpus& gpus) {
    constexpr int kTags = 4;
    std::deque<Payload> sent;
    std::deque<Payload> received;
    for (int i = 0; i < kTags; ++i) {
      sent.emplace_back(comms[0], gpus[0], 1 << 20, Payload::kRegistered, 2 * i + 1);
      received.emplace_back(comms[1], gpus[1], 1 << 20, Payload::kRegistered, 0);
    }
    ASSERT_HCCL_OK(hcclGroupStart());
    for (int i = 0; i < kTags; ++i) ASSERT_HCCL_OK(sent[i].Send(1, 1 + i));
    for (int i = 1; i < kTags; ++i) ASSERT_HCCL_OK(received[i].Receive(0, 1 + i));
    ASSERT_HCCL_OK(hcclGroupEnd());
    ASSERT_HCCL_OK(received[0].Receive(0, 1));
    for (int i = 0; i < kTags; ++i) EXPECT_TRUE(received[i].Holds(sent[i])) << i;
  });
}

// The first `registered` ranks register their buffers. It gives the copies that the call enqueued.
uint64_t RunTrial(const Trial& trial, Comms& comms, Gpus& gpus, int registered) {
  std::deque<GpuPart> parts;
  for (int rank = 0; rank < std::ssize(comms); ++rank) {
    const std::span memory = parts.emplace_back(trial, rank, gpus[rank]).memory();
    void* handle = nullptr;
    if (rank >= registered) continue;
    EXPECT_HCCL_OK(hcclCommRegister(comms[rank], memory.data(), memory.size(), &handle));
  }
  const uint64_t earlier = CopiesSoFar();
  EXPECT_HCCL_OK(hcclGroupStart());
  for (size_t rank = 0; rank < comms.size(); ++rank)
    EXPECT_HCCL_OK(parts[rank].Submit(comms[rank]));
  EXPECT_HCCL_OK(hcclGroupEnd());
  const uint64_t copies = CopiesSoFar() - earlier;
  for (GpuPart& part : parts) EXPECT_TRUE(part.Correct());
  return copies;
}

TEST_F(GpuDirect, CollectivesThatMoveDataCopyOnlyARanksOwnBlock) {
  constexpr size_t kBlock = 1'100'001;
  struct Case {
    Kind kind;
    uint64_t in_place;
    size_t blocks_moved;
    uint64_t own_blocks;
  };
  Run(3, {}, [&](Comms& comms, Gpus& gpus) {
    for (const Case& each : {Case{Kind::kAllGather, 0, 6, 3}, Case{Kind::kAllGather, 7, 6, 0},
                             Case{Kind::kAllToAll, 0, 6, 3}, Case{Kind::kBroadcast, 7, 2, 0},
                             Case{Kind::kGather, 0, 2, 1}, Case{Kind::kScatter, 0, 2, 1}}) {
      SCOPED_TRACE(Name(each.kind));
      const size_t served = Served();
      const size_t delivered = Fetched() + Uploaded();
      const Call call = {
          .kind = each.kind, .count = kBlock, .type = DataType::kUint8, .in_place = each.in_place};
      EXPECT_EQ(RunTrial(Trial(call, 3), comms, gpus, 3), each.own_blocks);
      EXPECT_EQ(Served() - served, each.blocks_moved * kBlock);
      EXPECT_EQ(Fetched() + Uploaded() - delivered, each.blocks_moved * kBlock);
    }
  });
}

TEST_F(GpuDirect, ServesANamedAlgorithmButNoWireFormat) {
  constexpr size_t kSize = 1'000'000;
  Run(2, {}, [&](Comms& comms, Gpus& gpus) {
    for (const hcclWire_t wire : {hcclWireExact, hcclWireInt8}) {
      hcclCollConfig_t config = HCCL_COLLCONFIG_INITIALIZER;
      config.algorithm = "direct";
      config.wire = wire;
      Payload root(comms[0], gpus[0], kSize, Payload::kRegistered, 1);
      Payload other(comms[1], gpus[1], kSize, Payload::kRegistered, 2);
      const size_t before = Served() + Fetched() + Uploaded();
      ASSERT_HCCL_OK(hcclGroupStart());
      ASSERT_HCCL_OK(root.Broadcast(config));
      ASSERT_HCCL_OK(other.Broadcast(config));
      ASSERT_HCCL_OK(hcclGroupEnd());
      EXPECT_TRUE(other.Read() == root.Read());
      EXPECT_EQ(other.Holds(root), wire == hcclWireExact);
      EXPECT_EQ(Served() + Fetched() + Uploaded() - before, wire == hcclWireExact ? 2 * kSize : 0);
      EXPECT_HCCL_OK(root.Deregister());
      EXPECT_HCCL_OK(other.Deregister());
    }
  });
}

// All share one queue of one GPU.
TEST_F(GpuDirect, EveryCallIsRightBesideARankThatStages) {
  Run(3, With(kSerialised, {{"CUDA_MOCK_DEVICES", "1"}}), [&](Comms& comms, Gpus& gpus) {
    for (const Trial& trial : AssortedTrials(3, 100'000)) RunTrial(trial, comms, gpus, 2);
    const size_t served = Served();
    RunTrial(Trial({.kind = Kind::kAllToAllV, .count = 300'000}, 3), comms, gpus, 2);
    EXPECT_GT(Served(), served);
  });
}

TEST_F(GpuDirect, IsSharedByEngines) {
  Run(2, {{"HCCL_ENGINES", "2"}}, [&](Comms& comms, Gpus& gpus) {
    constexpr size_t kCount = kSeveralBatches / sizeof(float);
    RunTrial(Trial({.kind = Kind::kAllGather, .count = kCount}, 2), comms, gpus, 2);
    EXPECT_EQ(Served(), 2 * kSeveralBatches);
  });
}

TEST_F(GpuDirect, WithoutItsFlushTheDataIsNotOnTheGpu) {
  nics_[0].drops_flushes = true;
  Run(2, {}, [&](Comms& comms, Gpus& gpus) {
    for (const auto from : {Payload::kRegistered, Payload::kOnHost}) {
      Payload sent(comms[0], gpus[0], 1000, from, 1);
      Payload received(comms[1], gpus[1], 1000, Payload::kRegistered, 2);
      ASSERT_HCCL_OK(received.Receive(0));
      ASSERT_HCCL_OK(sent.Send(1));
      EXPECT_FALSE(received.Holds(sent));
      EXPECT_HCCL_OK(hcclStreamSynchronize(gpus[0].stream));
    }
    EXPECT_EQ(Fetched() + Uploaded(), 2000);
  });
}

TEST_F(GpuDirect, IsOffByDefault) {
  Run(2, {{"HCCL_GPUDIRECT", std::nullopt}}, [&](Comms& comms, Gpus& gpus) {
    PassMessage(comms, gpus, 100'000);
    EXPECT_EQ(Served() + Fetched() + Uploaded(), 0);
  });
}

TEST_F(GpuDirect, FallsBackToPeerMemory) {
  const auto serves = [&](Comms& comms, Gpus& gpus) {
    PassMessage(comms, gpus, 100'000);
    EXPECT_EQ(Served(), 100'000);
    EXPECT_EQ(Fetched() + Uploaded(), 100'000);
    EXPECT_EQ(CallsOf("cuPointerSetAttribute"), 2);
  };
  nics_[0].has_peer_memory = true;
  nics_[0].takes_dma_buf = false;
  Run(2, {}, serves);
  library_.reg_dmabuf_mr = nullptr;
  Run(2, {}, serves);
}

TEST_F(GpuDirect, FallsBackToTheHostAndSaysWhy) {
  const auto stages = [&](const Variables& settings, const std::string& reason) {
    Run(2, settings, [&](Comms& comms, Gpus& gpus) {
      testing::internal::CaptureStderr();
      PassMessage(comms, gpus, 100'000);
      EXPECT_THAT(testing::internal::GetCapturedStderr(),
                  testing::ContainsRegex("through the host: .*" + reason));
      EXPECT_EQ(Served(), 0);
    });
  };
  stages({{"HCCL_TRANSPORT", "tcp"}}, "no link of this rank uses verbs");
  // The first such call is the payload's own.
  stages({{"CUDA_MOCK_FAIL", "cuMemGetHandleForAddressRange:2"}},
         "cuMemGetHandleForAddressRange.*nvidia-peermem");
  stages({{"NCCL_DMABUF_ENABLE", "0"}}, "NCCL_DMABUF_ENABLE forbids it.*nvidia-peermem");
  nics_[0].takes_dma_buf = false;
  stages({}, "not supported.*nvidia-peermem");
  library_.reg_dmabuf_mr = nullptr;
  stages({}, "rdma-core 34.*nvidia-peermem");
}

TEST_F(GpuDirect, ARailThatFailsBeforeItsFlushLosesNothing) {
  nics_.push_back(mock::RoceDevice("nic1", 2));
  for (const auto from : {Payload::kRegistered, Payload::kOnHost}) {
    Run(2, {}, [&](Comms& comms, Gpus& gpus) {
      // A second rail comes up in its own time.
      while (mock::CountersOf(1).sends == 0) PassMessage(comms, gpus, 1, from);
      const size_t delivered = Fetched() + Uploaded();
      mock::CutAtFlush(0);
      PassMessage(comms, gpus, kSeveralBatches, from);
      EXPECT_GT(Fetched() + Uploaded() - delivered, kSeveralBatches);
    });
  }
}

TEST_F(GpuDirect, DeliversTheFramesOfAPeerThatHasLeft) {
  Run(2, {}, [&](Comms& comms, Gpus& gpus) {
    Payload sent(comms[0], gpus[0], 1000, Payload::kRegistered, 1);
    Payload received(comms[1], gpus[1], 1000, Payload::kRegistered, 2);
    ASSERT_HCCL_OK(sent.Send(1));
    ASSERT_HCCL_OK(hcclStreamSynchronize(gpus[0].stream));
    ASSERT_HCCL_OK(hcclCommDestroy(comms[0]));
    comms.erase(comms.begin());
    while (Total(&mock::Counters::queue_pairs) > 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    ASSERT_HCCL_OK(received.Receive(0));
    EXPECT_TRUE(received.Holds(sent));
  });
}

TEST_F(GpuDirect, MemoryStaysRegisteredUntilItsCallHasEnded) {
  Run(2, {}, [&](Comms& comms, Gpus& gpus) {
    Payload sent(comms[0], gpus[0], 100'000, Payload::kRegistered, 1);
    Payload received(comms[1], gpus[1], 100'000, Payload::kRegistered, 2);
    const Latch latch(gpus[1]);
    ASSERT_HCCL_OK(received.Receive(0));
    EXPECT_HCCL_ERROR(received.Deregister(), hcclInvalidUsage, "while a call uses it");
    latch.Open();
    ASSERT_HCCL_OK(sent.Send(1));
    EXPECT_CUDA_OK(cuStreamSynchronize(gpus[1].cuda));
    EXPECT_HCCL_OK(received.Deregister());
    EXPECT_TRUE(received.Holds(sent));
  });
}

TEST_F(GpuDirect, AFailureReleasesTheStream) {
  for (const auto from : {Payload::kRegistered, Payload::kOnHost}) {
    Run(2, {{"HCCL_TIMEOUT", "1s"}}, [&](Comms& comms, Gpus& gpus) {
      Payload sent(comms[0], gpus[0], 1000, from, 1);
      Payload received(comms[1], gpus[1], 1000, Payload::kRegistered, 2);
      mock::CutAtFlush(0);
      ASSERT_HCCL_OK(received.Receive(0));
      ASSERT_HCCL_OK(sent.Send(1));
      for (Gpu& gpu : gpus) EXPECT_CUDA_OK(cuStreamSynchronize(gpu.cuda));
      EXPECT_NE(hcclStreamSynchronize(gpus[1].stream), hcclSuccess);
      std::ignore = hcclStreamSynchronize(gpus[0].stream);
    });
  }
}

}  // namespace
}  // namespace hccl::test
