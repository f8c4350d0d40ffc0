// Options for one call, with buffers on GPUs. Such a call must give the bits that it gives in host
// memory.
#include <cstring>

#include "cuda/gpus.h"

namespace hccl::test {
namespace {

using Floats = std::vector<float>;

const Variables kOnTcp = {{"HCCL_TRANSPORT", "tcp"}};

hcclCollConfig_t ConfigOf(hcclWire_t wire, const char* algorithm = nullptr) {
  hcclCollConfig_t config = HCCL_COLLCONFIG_INITIALIZER;
  config.wire = wire;
  config.algorithm = algorithm;
  return config;
}

uint64_t BytesOnLinks(const Rank& self) {
  hcclCounters_t counters = HCCL_COUNTERS_INITIALIZER;
  EXPECT_HCCL_OK(hcclCommGetCounters(self.comm, HCCL_ALL_PEERS, &counters));
  return counters.bytesSent;
}

// One rank's call of floats, whose input and output are parts of one array.
class CallWithOptions {
 public:
  CallWithOptions(const Rank& self, Kind kind, size_t count, bool in_place,
                  const hcclCollConfig_t& config)
      : self_(self), kind_(kind), count_(count), config_(config) {
    const BlockCounts blocks = BlocksOf({.kind = kind}, /*rank=*/0, self.ranks);
    const Aliasing places = AliasingOf(blocks, self.rank);
    input_ = in_place ? places.input_block * count : 0;
    output_ = (in_place ? places.output_block : blocks.input) * count;
    size_ = std::max(input_ + blocks.input * count, output_ + blocks.output * count);
  }

  // The magnitudes vary, so a group that began elsewhere would get another scale.
  Floats Values(uint32_t seed) const {
    Floats values(size_);
    uint32_t state = seed * self_.ranks + self_.rank;
    for (float& value : values) {
      state = state * 1664525 + 1013904223;
      value = static_cast<float>(static_cast<int32_t>(state)) * 1e-9F;
    }
    return values;
  }

  Floats OnHost(Floats values) const {
    EXPECT_HCCL_OK(Submit(values.data(), nullptr));
    return values;
  }
  Floats OnGpu(const Floats& values, Gpu& gpu) const {
    float* memory = gpu.Holding(values);
    EXPECT_HCCL_OK(Submit(memory, gpu.stream));
    EXPECT_HCCL_OK(hcclStreamSynchronize(gpu.stream));
    return gpu.Read(memory, values.size());
  }

  hcclResult_t Submit(float* memory, hcclStream_t stream) const {
    const float* in = memory + input_;
    float* out = memory + output_;
    hcclComm_t comm = self_.comm;
    switch (kind_) {
      case Kind::kAllReduce:
        return hcclAllReduceConfig(in, out, count_, hcclFloat32, hcclSum, comm, stream, &config_);
      case Kind::kReduceScatter:
        return hcclReduceScatterConfig(in, out, count_, hcclFloat32, hcclAvg, comm, stream,
                                       &config_);
      case Kind::kAllGather:
        return hcclAllGatherConfig(in, out, count_, hcclFloat32, comm, stream, &config_);
      case Kind::kBroadcast:
        return hcclBroadcastConfig(in, out, count_, hcclFloat32, 0, comm, stream, &config_);
      case Kind::kAllToAll:
        return hcclAlltoAllConfig(in, out, count_, hcclFloat32, comm, stream, &config_);
      default:
        std::vector<size_t> counts;
        std::vector<size_t> offsets;
        for (int peer = 0; peer < self_.ranks; ++peer) {
          counts.push_back(count_ / (1 + (peer + self_.rank) % 3));
          offsets.push_back(peer * count_);
        }
        return hcclAlltoAllvConfig(in, counts.data(), offsets.data(), out, counts.data(),
                                   offsets.data(), hcclFloat32, comm, stream, &config_);
    }
  }

 private:
  const Rank& self_;
  Kind kind_;
  size_t count_;
  hcclCollConfig_t config_;
  size_t input_;
  size_t output_;
  size_t size_;
};

bool SameBits(const Floats& a, const Floats& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

TEST(GpuOptions, GiveTheHostsBitsInSeveralSegments) {
  OnGpus(3, kOnTcp, [](Rank& self, Gpu& gpu) {
    int turn = 0;
    for (const Kind kind : {Kind::kAllReduce, Kind::kReduceScatter, Kind::kAllGather,
                            Kind::kBroadcast, Kind::kAllToAll, Kind::kAllToAllV}) {
      for (const bool in_place : {false, true}) {
        SCOPED_TRACE(testing::Message() << Name(kind) << (in_place ? " in place" : ""));
        const auto wire = static_cast<hcclWire_t>(hcclWireBfloat16 + turn++ % 4);
        // A segment fills the frames of a batch, and so holds more values in a narrower format.
        const size_t groups = 1'200'000 / EncodedBytes(static_cast<WireFormat>(wire), kWireGroup);
        const bool is_one_block = kind == Kind::kAllReduce || kind == Kind::kBroadcast;
        const size_t count = groups * kWireGroup * (is_one_block ? self.ranks : 1) + 37;
        const CallWithOptions call(self, kind, count, in_place, ConfigOf(wire));
        const Floats values = call.Values(turn);
        const uint64_t waits = CallsOf("cuStreamWaitValue64");
        const uint64_t bytes = BytesOnLinks(self);
        const Floats on_gpu = call.OnGpu(values, gpu);
        const uint64_t sent = BytesOnLinks(self) - bytes;
        EXPECT_TRUE(!OnMock() || CallsOf("cuStreamWaitValue64") - waits > 1);
        EXPECT_TRUE(SameBits(on_gpu, call.OnHost(values)));
        EXPECT_EQ(BytesOnLinks(self) - bytes, 2 * sent);
      }
    }
  });
}

// The root gets the quantized values too, though an exact broadcast in place leaves its buffer
// alone.
TEST(GpuOptions, MixWithHostBuffersAndChangeTheRootsBuffer) {
  OnGpus(2, kOnTcp, [](Rank& self, Gpu& gpu) {
    const CallWithOptions call(self, Kind::kBroadcast, 300'001, true, ConfigOf(hcclWireNvfp4));
    const Floats values = call.Values(1);
    const Floats mixed = self.rank == 0 ? call.OnGpu(values, gpu) : call.OnHost(values);
    EXPECT_FALSE(SameBits(mixed, values));
    EXPECT_TRUE(SameBits(mixed, call.OnHost(values)));
  });
}

TEST(GpuOptions, AreKeptByACapturedCall) {
  OnGpus(2, kOnTcp, [](Rank& self, Gpu& gpu) {
    for (const bool in_place : {false, true}) {
      const CallWithOptions call(self, Kind::kAllReduce, 700'001, in_place,
                                 ConfigOf(hcclWireInt8, "ring"));
      float* memory = gpu.Holding(call.Values(0));
      const Replay replay(gpu, [&] { EXPECT_HCCL_OK(call.Submit(memory, gpu.stream)); });
      for (const uint32_t seed : {1, 2}) {
        const Floats values = call.Values(seed);
        gpu.Copy(memory, values.data(), values.size() * sizeof(float));
        replay.Launch(gpu.cuda);
        const Floats replayed = gpu.Read(memory, values.size());
        EXPECT_TRUE(SameBits(replayed, call.OnHost(values)));
      }
    }
  });
}

TEST(GpuOptions, TakeThePeerPathOnlyIfTheyChangeNothing) {
  for (const char* transport : {"shm", "tcp"}) {
    OnGpus(2, {{"HCCL_CUDA_PATH", "peer"}, {"HCCL_TRANSPORT", transport}},
           [&](Rank& self, Gpu& gpu) {
             ASSERT_HCCL_OK(hcclCommConnectGpus(self.comm, gpu.stream));
             const auto takes_peer_path = [&](const hcclCollConfig_t& config) {
               const CallWithOptions call(self, Kind::kAllGather, 5000, false, config);
               const uint64_t before = BytesOnLinks(self);
               const Floats on_gpu = call.OnGpu(call.Values(1), gpu);
               const bool used_no_link = BytesOnLinks(self) == before;
               EXPECT_TRUE(SameBits(on_gpu, call.OnHost(call.Values(1))));
               return used_no_link;
             };
             EXPECT_TRUE(takes_peer_path(ConfigOf(hcclWireExact)));
             EXPECT_FALSE(takes_peer_path(ConfigOf(hcclWireExact, "ring")));
             // Shared memory stays exact.
             EXPECT_EQ(takes_peer_path(ConfigOf(hcclWireInt8)), std::string(transport) == "shm");
           });
  }
}

// The two ranks are both on the host path, both on the peer path, or one on each.
TEST(GpuOptions, ThatDifferBetweenRanksAreAMismatch) {
  for (const char* path : {"host", "peer"}) {
    for (const char* transport : {"shm", "tcp"}) {
      SCOPED_TRACE(testing::Message() << path << " path, " << transport);
      OnGpus(2, {{"HCCL_CUDA_PATH", path}, {"HCCL_TRANSPORT", transport}},
             [](Rank& self, Gpu& gpu) {
               ASSERT_HCCL_OK(hcclCommConnectGpus(self.comm, gpu.stream));
               const CallWithOptions call(self, Kind::kAllReduce, 5000, true,
                                          ConfigOf(self.rank == 0 ? hcclWireInt8 : hcclWireExact));
               hcclResult_t result = call.Submit(gpu.Holding(call.Values(1)), gpu.stream);
               if (result == hcclSuccess) result = hcclStreamSynchronize(gpu.stream);
               EXPECT_HCCL_ERROR(result, hcclMismatch, "int8 on the wire");
             });
    }
  }
}

}  // namespace
}  // namespace hccl::test
