// Options for one call: a named algorithm, and floats in a lossy format on the wire.
#include <cmath>
#include <cstring>
#include <fstream>

#include "algos/algorithm.h"
#include "api/trial.h"
#include "base/format.h"
#include "support/scratch_folder.h"

namespace hccl::test {
namespace {

using Floats = std::vector<float>;

struct Format {
  hcclWire_t wire;
  double most_error;  // Of an allreduce of Gaussian data on 8 ranks.
  double most_bytes;
};
constexpr std::array<Format, 4> kFormats = {{{hcclWireBfloat16, 0.003, 0.51},
                                             {hcclWireInt8, 0.01, 0.285},
                                             {hcclWireMxfp8, 0.045, 0.265},
                                             {hcclWireNvfp4, 0.15, 0.15}}};
const char* const kNetwork = kTransports.back();
const Variables kOnNetwork = {{"HCCL_TRANSPORT", kNetwork}};

hcclCollConfig_t Config(hcclWire_t wire, const char* algorithm = nullptr,
                        const char* tier = nullptr) {
  hcclCollConfig_t config = HCCL_COLLCONFIG_INITIALIZER;
  config.wire = wire;
  config.algorithm = algorithm;
  config.wireTier = tier;
  return config;
}

// The high half of each value is a bfloat16, and all are exact in float16 too.
Floats Gaussian(uint64_t seed, size_t count, bool narrow = false) {
  std::mt19937_64 random = SeededRandom(seed);
  std::normal_distribution<float> normal;
  Floats values(count);
  for (float& value : values)
    value = narrow ? std::round(32 * normal(random)) / 32 : normal(random);
  return values;
}

uint16_t Narrow(float value, hcclDataType_t type) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (type == hcclBfloat16 || value == 0) return static_cast<uint16_t>(bits >> 16);
  return static_cast<uint16_t>((bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10)));
}

float Widen(uint16_t bits, hcclDataType_t type) {
  if (type == hcclBfloat16) return std::bit_cast<float>(uint32_t{bits} << 16);
  return std::bit_cast<float>((bits & 0x8000U) << 16 | (bits & 0x7fffU) << 13) * 0x1p112F;
}

double RelativeError(const Floats& actual, const Floats& expected) {
  double difference = 0;
  double norm = 1e-300;
  for (size_t i = 0; i < expected.size(); ++i) {
    difference += std::pow(double{actual[i]} - expected[i], 2);
    norm += std::pow(double{expected[i]}, 2);
  }
  return std::sqrt(difference / norm);
}

uint64_t BytesSent(const Rank& self, int peer = HCCL_ALL_PEERS) {
  hcclCounters_t counters = HCCL_COUNTERS_INITIALIZER;
  EXPECT_HCCL_OK(hcclCommGetCounters(self.comm, peer, &counters));
  return counters.bytesSent;
}

void ExpectSameOnAllRanks(const Rank& self, const Floats& values) {
  Floats first = values;
  ASSERT_HCCL_OK(
      hcclBroadcast(first.data(), first.data(), first.size(), hcclFloat32, 0, self.comm, nullptr));
  EXPECT_EQ(std::memcmp(first.data(), values.data(), values.size() * sizeof(float)), 0);
}

struct WireCall {
  Kind kind;
  size_t count;
  hcclDataType_t type = hcclFloat32;
  bool in_place = false;
  hcclRedOp_t op = hcclSum;
};

// Runs the call on a rank's input of whole blocks, with rank 1 as the root, and gives its output.
Floats RunCall(const Rank& self, const WireCall& call, const Floats& input,
               const hcclCollConfig_t* config) {
  const size_t size = call.type == hcclFloat32 ? 4 : 2;
  const BlockCounts blocks = BlocksOf({.root = 1, .kind = call.kind}, self.rank, self.ranks);
  const Aliasing places = AliasingOf(blocks, self.rank);
  const size_t block = call.count * size;
  Bytes memory((2 * self.ranks + 1) * block);
  std::byte* in = memory.data() + (call.in_place ? places.input_block * block : 0);
  std::byte* out = memory.data() + (call.in_place ? places.output_block : self.ranks) * block;
  for (size_t i = 0; i < blocks.input * call.count; ++i) {
    const uint16_t narrow = Narrow(input[i], call.type);
    std::memcpy(in + i * size, size == 4 ? static_cast<const void*>(&input[i]) : &narrow, size);
  }
  const std::vector<size_t> counts(self.ranks, call.count);
  std::vector<size_t> offsets(self.ranks);
  for (int peer = 0; peer < self.ranks; ++peer) offsets[peer] = peer * call.count;
  const auto [kind, count, type, in_place, op] = call;
  hcclComm_t comm = self.comm;
  EXPECT_HCCL_OK(
      kind == Kind::kAllReduce
          ? hcclAllReduceConfig(in, out, count, type, op, comm, nullptr, config)
      : kind == Kind::kReduceScatter
          ? hcclReduceScatterConfig(in, out, count, type, op, comm, nullptr, config)
      : kind == Kind::kReduce ? hcclReduceConfig(in, out, count, type, op, 1, comm, nullptr, config)
      : kind == Kind::kAllGather ? hcclAllGatherConfig(in, out, count, type, comm, nullptr, config)
      : kind == Kind::kBroadcast
          ? hcclBroadcastConfig(in, out, count, type, 1, comm, nullptr, config)
      : kind == Kind::kGather  ? hcclGatherConfig(in, out, count, type, 1, comm, nullptr, config)
      : kind == Kind::kScatter ? hcclScatterConfig(in, out, count, type, 1, comm, nullptr, config)
      : kind == Kind::kAllToAll
          ? hcclAlltoAllConfig(in, out, count, type, comm, nullptr, config)
          : hcclAlltoAllvConfig(in, counts.data(), offsets.data(), out, counts.data(),
                                offsets.data(), type, comm, nullptr, config));
  Floats output(blocks.output * count);
  for (size_t i = 0; i < output.size(); ++i) {
    uint16_t narrow = 0;
    std::memcpy(size == 4 ? static_cast<void*>(&output[i]) : &narrow, out + i * size, size);
    if (size == 2) output[i] = Widen(narrow, type);
  }
  return output;
}

// Two racks, of which the first has the odd rank.
class Racks {
 public:
  explicit Racks(int ranks) {
    const int first = (ranks + 1) / 2;
    std::ofstream(path_) << FormatText(
        R"({"version": 1, "ranks": %d, "tiers": [
            {"name": "rack", "bandwidth": "100Gb/s", "latency": "2us",
             "groups": {"r0": "0-%d", "r1": "%d-%d"}},
            {"name": "spine", "bandwidth": "1Gb/s", "latency": "5us", "size": 2}]})",
        ranks, first - 1, first, ranks - 1);
  }
  Variables settings() const { return {{"HCCL_TRANSPORT", kNetwork}, {"HCCL_TOPOLOGY", path_}}; }

 private:
  const ScratchFolder folder_;
  const std::string path_ = folder_.path() + "/racks.json";
};

void CheckEveryAlgorithm(const Rank& self, const char* tier) {
  std::mt19937_64 random = SeededRandom(self.ranks);
  for (const Algorithm& algorithm : Algorithms()) {
    if (algorithm.kind == Kind::kBarrier || algorithm.kind == Kind::kSendRecv) continue;
    for (const size_t count : {1 + random() % 200, 1000 + random() % (kSanitized ? 2000 : 20000)}) {
      const Format& format = kFormats[random() % kFormats.size()];
      const WireCall call = {algorithm.kind, count,
                             std::array{hcclFloat32, hcclBfloat16, hcclFloat16}[random() % 3],
                             random() % 2 == 0, random() % 2 == 0 ? hcclSum : hcclAvg};
      SCOPED_TRACE(testing::Message()
                   << algorithm.name << " " << Name(call.kind) << " of " << count << ", type "
                   << call.type << ", wire " << format.wire << (call.in_place ? ", in place" : ""));
      const Floats input = Gaussian(self.rank, self.ranks * count, call.type != hcclFloat32);
      const hcclCollConfig_t config = Config(format.wire, algorithm.name, tier);
      const Floats output = RunCall(self, call, input, &config);
      const double error = RelativeError(output, RunCall(self, call, input, nullptr));
      if (count >= 1000) {
        EXPECT_LT(error, 1.6 * format.most_error + (call.type == hcclFloat32 ? 0 : 0.004));
      }
      if (call.kind == Kind::kAllReduce || call.kind == Kind::kAllGather ||
          call.kind == Kind::kBroadcast) {
        ExpectSameOnAllRanks(self, output);
        if (count >= 1000 && call.type == hcclFloat32) {
          EXPECT_GT(error, 0);
        }
      }
    }
  }
}

TEST(Wire, GivesAllRanksTheSameBitsWithEveryAlgorithm) {
  RunRanks(4, kOnNetwork, [](Rank& self) { CheckEveryAlgorithm(self, nullptr); });
  RunRanks(5, Racks(5).settings(), [](Rank& self) {
    CheckEveryAlgorithm(self, nullptr);
    CheckEveryAlgorithm(self, "spine");
  });
}

TEST(Wire, MeetsItsErrorAndItsShareOfTheBytes) {
  RunRanks(8, kOnNetwork, [](Rank& self) {
    const WireCall call = {Kind::kAllReduce, kSanitized ? 1 << 16 : 1 << 19};
    const Floats input = Gaussian(self.rank, call.count);
    const hcclCollConfig_t direct = Config(hcclWireExact, "direct");
    const Floats exact = RunCall(self, call, input, &direct);
    const auto exact_bytes = static_cast<double>(BytesSent(self));
    for (const Format& format : kFormats) {
      const hcclCollConfig_t config = Config(format.wire);
      const uint64_t before = BytesSent(self);
      EXPECT_LT(RelativeError(RunCall(self, call, input, &config), exact), format.most_error);
      EXPECT_LT(static_cast<double>(BytesSent(self) - before) / exact_bytes, format.most_bytes);
    }
  });
}

TEST(Wire, EncodesOnlyFromTheNamedTierOutward) {
  RunRanks(4, Racks(4).settings(), [](Rank& self) {
    const hcclCollConfig_t config = Config(hcclWireInt8, "direct", " Spine ");
    const Floats input = Gaussian(self.rank, size_t{4} * 640);
    const Floats output = RunCall(self, {Kind::kAllToAll, 640}, input, &config);
    EXPECT_EQ(BytesSent(self, self.rank ^ 1), 2560);
    EXPECT_EQ(BytesSent(self, self.rank ^ 2), 680);
    EXPECT_EQ(output[640 * (self.rank ^ 1)],
              Gaussian(self.rank ^ 1, input.size())[640 * self.rank]);
  });
}

TEST(Wire, LeavesSharedMemoryExact) {
  RunRanks(3, {{"HCCL_TRANSPORT", "shm"}}, [](Rank& self) {
    const hcclCollConfig_t config = Config(hcclWireNvfp4);
    const Floats input = Gaussian(self.rank, 5000);
    EXPECT_EQ(RunCall(self, {Kind::kAllReduce, 5000}, input, &config),
              RunCall(self, {Kind::kAllReduce, 5000}, input, nullptr));
  });
}

TEST(Wire, KeepsZerosInfinitiesAndTheAccuracyOfTinyAndHugeBlocks) {
  RunRanks(3, kOnNetwork, [](Rank& self) {
    constexpr size_t kRun = 1024;
    Floats input = Gaussian(self.rank, 4 * kRun + 3);
    for (size_t i = 0; i < kRun; ++i) {
      input[i] *= 1e-30F;
      input[kRun + i] *= 1e30F;
      input[2 * kRun + i] = 0;
    }
    input[3 * kRun + 100 * self.rank] = std::array{INFINITY, -INFINITY, NAN}[self.rank];
    const WireCall call = {Kind::kAllReduce, input.size()};
    const Floats exact = RunCall(self, call, input, nullptr);
    for (const char* algorithm : {"ring", "direct", "oneshot", "recursive-doubling"}) {
      for (const Format& format : kFormats) {
        const hcclCollConfig_t config = Config(format.wire, algorithm);
        const Floats output = RunCall(self, call, input, &config);
        const auto run = [](const Floats& all, size_t index) {
          return Floats(&all[index * kRun], &all[(index + 1) * kRun]);
        };
        EXPECT_LT(RelativeError(run(output, 0), run(exact, 0)), 1.3 * format.most_error);
        EXPECT_LT(RelativeError(run(output, 1), run(exact, 1)), 1.3 * format.most_error);
        EXPECT_EQ(run(output, 2), Floats(kRun));
        for (size_t rank = 0; rank < 3; ++rank)
          EXPECT_FALSE(std::isfinite(output[3 * kRun + 100 * rank]));
        EXPECT_TRUE(std::isfinite(output.back()));
      }
    }
  });
}

TEST(Wire, GivesTheSameBitsWithAnyNumberOfEnginesAndInAGraph) {
  constexpr size_t kCount = kSanitized ? 300'001 : 3'000'001;
  std::vector<Floats> results;
  for (const char* engines : {"1", "3"}) {
    RunRanks(2, {{"HCCL_TRANSPORT", kNetwork}, {"HCCL_ENGINES", engines}}, [&](Rank& self) {
      const Floats input = Gaussian(self.rank, kCount);
      const hcclCollConfig_t config = Config(hcclWireInt8);
      const Floats output = RunCall(self, {Kind::kAllReduce, kCount}, input, &config);
      if (self.rank == 0) results.push_back(output);

      const ScopedStream stream;
      Floats replayed(kCount);
      hcclGraph_t graph = nullptr;
      ASSERT_HCCL_OK(hcclStreamBeginCapture(stream));
      ASSERT_HCCL_OK(hcclAllReduceConfig(input.data(), replayed.data(), kCount, hcclFloat32,
                                         hcclSum, self.comm, stream, &config));
      ASSERT_HCCL_OK(hcclStreamEndCapture(stream, &graph));
      EXPECT_HCCL_OK(hcclGraphLaunch(graph, stream));
      EXPECT_HCCL_OK(hcclStreamSynchronize(stream));
      EXPECT_HCCL_OK(hcclGraphDestroy(graph));
      EXPECT_TRUE(replayed == output);
    });
  }
  EXPECT_TRUE(results[0] == results[1]);
}

TEST(Wire, ServesPremultipliedSumsAndCountsThatAreReadLate) {
  RunRanks(3, kOnNetwork, [](Rank& self) {
    float factor = 0.5F + static_cast<float>(self.rank);
    WireCall call = {Kind::kAllReduce, 3000};
    ASSERT_HCCL_OK(hcclRedOpCreatePreMulSum(&call.op, &factor, hcclFloat32, hcclScalarHostImmediate,
                                            self.comm));
    const Floats input = Gaussian(self.rank, 3000);
    for (const char* algorithm : {"oneshot", "ring", "recursive-doubling"}) {
      const hcclCollConfig_t config = Config(hcclWireInt8, algorithm);
      const Floats output = RunCall(self, call, input, &config);
      EXPECT_LT(RelativeError(output, RunCall(self, call, input, nullptr)), 0.012);
      ExpectSameOnAllRanks(self, output);
    }

    const hcclCollConfig_t config = Config(hcclWireInt8);
    const std::array<size_t, 3> counts = {0, 70 + static_cast<size_t>(self.rank), 900};
    std::array<size_t, 3> received{};
    std::array<Floats, 2> outputs = {Floats(3000), Floats(3000)};
    for (Floats& output : outputs) {
      EXPECT_HCCL_OK(hcclAlltoAllvDynamicConfig(input.data(), input.size(), counts.data(), nullptr,
                                                output.data(), output.size(), received.data(),
                                                hcclFloat32, self.comm, nullptr,
                                                &output == outputs.data() ? &config : nullptr));
    }
    EXPECT_LT(RelativeError(outputs[0], outputs[1]), 0.01);
    EXPECT_EQ(outputs[0] == outputs[1], self.rank == 0);
  });
}

TEST(CallOptions, AreRefusedWhereTheyCannotServe) {
  RunRanks(2, Racks(2).settings(), [](Rank& self) {
    std::array<double, 2> data{};
    const auto sum = [&](const hcclCollConfig_t& config, hcclDataType_t type = hcclFloat32,
                         hcclRedOp_t op = hcclSum) {
      return hcclAllReduceConfig(data.data(), data.data(), 2, type, op, self.comm, nullptr,
                                 &config);
    };
    EXPECT_HCCL_ERROR(sum(Config(hcclWireInt8), hcclFloat64), hcclInvalidArgument, "not float64");
    EXPECT_HCCL_ERROR(sum(Config(hcclWireInt8), hcclInt32), hcclInvalidArgument, "not int32");
    EXPECT_HCCL_ERROR(sum(Config(hcclWireInt8), hcclFloat32, hcclMax), hcclInvalidArgument,
                      "not max");
    EXPECT_HCCL_ERROR(sum(Config(static_cast<hcclWire_t>(5))), hcclInvalidArgument,
                      "5 is not a wire");
    EXPECT_HCCL_ERROR(sum(Config(hcclWireInt8, nullptr, "row")), hcclInvalidArgument, "spine");
    EXPECT_HCCL_ERROR(sum(Config(hcclWireExact, "rign")), hcclInvalidArgument, "ring");
    EXPECT_HCCL_ERROR(sum(Config(hcclWireExact, "bruck")), hcclInvalidArgument, "has no algorithm");
    EXPECT_HCCL_ERROR(sum({}), hcclInvalidArgument, "HCCL_COLLCONFIG_INITIALIZER");
    // One rank's empty options are another's plain call, and spellings do not matter.
    EXPECT_HCCL_OK(self.rank == 0 ? sum(Config(hcclWireExact, "", "rack"))
                                  : hcclAllReduce(data.data(), data.data(), 2, hcclFloat32, hcclSum,
                                                  self.comm, nullptr));
    EXPECT_HCCL_OK(
        sum(Config(hcclWireExact, self.rank == 0 ? "Recursive_Doubling" : "recursive-doubling")));
  });
}

// Shared memory gives both the same plan, which the ranks then evict at different times.
TEST(CallOptions, DoNotPassToALaterCallWithTheSamePlan) {
  for (const size_t between : {62, 63, 64, 65}) {
    RunRanks(2, {{"HCCL_TRANSPORT", "shm"}}, [&](Rank& self) {
      const Floats input(4096, 1);
      const hcclCollConfig_t config = Config(hcclWireInt8);
      RunCall(self, {Kind::kAllReduce, 8}, input, &config);
      for (size_t call = 0; call <= between; ++call) {
        const size_t other = call % between;
        RunCall(self,
                {Kind::kAllReduce, (9 + other % 8) << (other / 8), hcclFloat32,
                 call == between && self.rank == 1},
                input, nullptr);
      }
      EXPECT_EQ(RunCall(self, {Kind::kAllReduce, 8}, input, nullptr), Floats(8, 2));
    });
  }
}

TEST(CallOptions, ThatDifferBetweenRanksAreAMismatch) {
  const std::array<std::pair<hcclCollConfig_t, hcclCollConfig_t>, 4> pairs = {
      {{Config(hcclWireInt8), Config(hcclWireExact)},
       {Config(hcclWireInt8), Config(hcclWireMxfp8)},
       {Config(hcclWireInt8), Config(hcclWireInt8, nullptr, "spine")},
       {Config(hcclWireExact, "direct"), Config(hcclWireExact)}}};
  for (const char* transport : kTransports) {
    for (size_t index = 0; index < pairs.size(); ++index) {
      const Racks racks(2);
      Variables settings = racks.settings();
      settings[0].second = transport;
      RunRanks(2, settings, [&](Rank& self) {
        const hcclCollConfig_t& config = self.rank == 0 ? pairs[index].first : pairs[index].second;
        Floats data(400);
        const std::array<size_t, 2> counts = {100, 100};
        const std::array<size_t, 2> offsets = {0, 100};
        EXPECT_HCCL_ERROR(index % 2 == 0
                              ? hcclAllReduceConfig(data.data(), data.data(), 400, hcclFloat32,
                                                    hcclSum, self.comm, nullptr, &config)
                              : hcclAlltoAllvConfig(data.data(), counts.data(), offsets.data(),
                                                    &data[200], counts.data(), offsets.data(),
                                                    hcclFloat32, self.comm, nullptr, &config),
                          hcclMismatch, index < 3 ? "int8 on the wire" : "algorithm");
      });
    }
  }
}

}  // namespace
}  // namespace hccl::test
