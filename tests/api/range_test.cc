// If the inputs and the true result are in range, the result is right, whatever happens on the way.
// The suite's name keeps these long tests out of the sanitizers' runs.
#include <cmath>

#include "absl/functional/function_ref.h"
#include "algos/algorithm.h"
#include "api/trial.h"

namespace hccl::test {
namespace {

// Each way of placing 8 ranks, with each algorithm that it adds.
std::vector<Variables> PlacementsAndAlgorithms() {
  std::vector<Variables> all;
  const auto add = [&](const char* topology, const char* algorithm) {
    all.push_back(
        {{"HCCL_TOPOLOGY", topology}, {"HCCL_ALGO", algorithm}, {"HCCL_TRANSPORT", "tcp"}});
  };
  for (const char* algorithm : AlgorithmNames()) {
    const auto reduces = [&](const Algorithm& each) {
      return Reduces(each.kind) && each.name == std::string(algorithm);
    };
    if (std::ranges::any_of(Algorithms(), reduces)) add("racks:2x4", algorithm);
  }
  add("racks:2x4", "");
  add("torus:2x4", "torus");
  add("mesh:2x4", "torus");
  all.emplace_back();
  return all;
}

// Reduces `input` by each collective, and checks what this rank gets: elements from `first` on.
void ReduceEachWay(const Rank& self, DataType type, ReduceOp op, const Bytes& input,
                   absl::FunctionRef<void(size_t first, const Bytes& result)> check) {
  const size_t count = input.size() / SizeOf(type);
  const size_t share = count / self.ranks;
  Bytes all = input;
  Bytes mine(share * SizeOf(type));
  ASSERT_HCCL_OK(hcclAllReduce(all.data(), all.data(), count, PublicType(type), PublicOp(op),
                               self.comm, nullptr));
  check(0, all);
  ASSERT_HCCL_OK(hcclReduce(input.data(), all.data(), count, PublicType(type), PublicOp(op), 1,
                            self.comm, nullptr));
  if (self.rank == 1) check(0, all);
  ASSERT_HCCL_OK(hcclReduceScatter(input.data(), mine.data(), share, PublicType(type), PublicOp(op),
                                   self.comm, nullptr));
  check(self.rank * share, mine);
}

struct Extreme {
  DataType type;
  ReduceOp op;
  double lower_ranks;  // What the first half of the ranks have.
  double upper_ranks;
  double result;
};

void CheckExtremes(const Rank& self) {
  using enum DataType;
  using enum ReduceOp;
  for (const Extreme& each :
       std::initializer_list<Extreme>{{kFloat16, kAvg, 20000, 20000, 20000},
                                      {kFloat16, kAvg, 0x1p-24, 0x1p-24, 0x1p-24},
                                      {kFloat16, kSum, 32768, -32768, 0},
                                      {kFloat16, kProd, 0x1p14, 0x1p-14, 1},
                                      {kFloat8e4m3, kAvg, 128, 128, 128},
                                      {kFloat8e5m2, kSum, 57344, -57344, 0},
                                      {kBfloat16, kAvg, 0x1.fep127, 0x1.fep127, 0x1.fep127},
                                      {kFloat32, kAvg, 0x1.8p127, 0x1.8p127, 0x1.8p127},
                                      {kFloat32, kAvg, 0x1p-149, 0x1p-149, 0x1p-149},
                                      {kFloat32, kSum, -0x1p127, 0x1p127, 0},
                                      {kFloat32, kProd, 0x1p-120, 0x1p120, 1},
                                      {kFloat64, kAvg, -0x1.4p1023, -0x1.4p1023, -0x1.4p1023},
                                      {kFloat64, kProd, 0x1p1000, 0x1p-1000, 1},
                                      {kInt8, kAvg, 100, 100, 100},
                                      {kInt8, kAvg, -128, -127, -127},
                                      {kUint16, kAvg, 65535, 65535, 65535},
                                      {kInt32, kAvg, 0x1p30, 0x1p30, 0x1p30},
                                      {kInt64, kAvg, -0x1p63, -0x1p63, -0x1p63},
                                      {kUint64, kAvg, 0x1.ep63, 0x1.ap63, 0x1.cp63}}) {
    const double mine = self.rank < self.ranks / 2 ? each.lower_ranks : each.upper_ranks;
    const Bytes input = reference::Encode(each.type, std::vector(self.ranks * size_t{37}, mine));
    ReduceEachWay(self, each.type, each.op, input, [&](size_t /*first*/, const Bytes& result) {
      const std::vector<double> values = reference::Decode(each.type, result);
      const auto [least, most] = std::ranges::minmax(values);
      EXPECT_TRUE(least == each.result && std::ranges::count(values, least) == std::ssize(values))
          << Name(each.op) << " of " << Name(each.type) << " " << each.lower_ranks << " gave "
          << least << " to " << most << ", not " << each.result;
    });
  }
}

// The bounds in the manual: a last rounding to the type, and one in `Computed` for each rank.
struct Precision {
  DataType type;
  int digits;
  int computed_digits;
  double smallest;
};

void CheckErrorBounds(const Rank& self) {
  using enum DataType;
  const size_t count = self.ranks * size_t{41};
  for (const Precision& each : std::initializer_list<Precision>{{kFloat8e5m2, 3, 24, 0x1p-16},
                                                                {kFloat8e4m3, 4, 24, 0x1p-9},
                                                                {kBfloat16, 8, 24, 0x1p-133},
                                                                {kFloat16, 11, 24, 0x1p-24},
                                                                {kFloat32, 24, 24, 0x1p-149},
                                                                {kFloat64, 53, 53, 0x1p-1074}}) {
    // Every rank draws the same numbers, and keeps its own.
    std::mt19937_64 random = SeededRandom();
    std::normal_distribution<double> normal(0, 8);
    std::vector<long double> sums(count);
    std::vector<long double> magnitudes(count);
    Bytes input;
    for (int rank = 0; rank < self.ranks; ++rank) {
      std::vector<double> values(count);
      for (double& value : values) value = normal(random);
      const Bytes encoded = reference::Encode(each.type, values);
      values = reference::Decode(each.type, encoded);
      for (size_t i = 0; i < count; ++i) {
        sums[i] += values[i];
        magnitudes[i] += std::abs(values[i]);
      }
      if (rank == self.rank) input = encoded;
    }
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kAvg}) {
      const int divisor = op == ReduceOp::kAvg ? self.ranks : 1;
      ReduceEachWay(self, each.type, op, input, [&](size_t at, const Bytes& result) {
        for (const double value : reference::Decode(each.type, result)) {
          const long double exact = sums[at] / divisor;
          const long double bound =
              std::ldexp(std::abs(exact), -each.digits) + each.smallest +
              std::ldexp(self.ranks * magnitudes[at++] / divisor, -each.computed_digits);
          ASSERT_LE(std::abs(value - exact), bound) << Name(each.type) << " " << Name(op);
        }
      });
    }
  }
}

TEST(Arithmetic, StaysInRangeAndWithinItsBoundOnEveryPlacementAndAlgorithm) {
  for (const Variables& settings : PlacementsAndAlgorithms()) {
    RunRanks(8, settings, [&](Rank& self) {
      SCOPED_TRACE(testing::PrintToString(settings));
      CheckExtremes(self);
      CheckErrorBounds(self);
    });
  }
}

TEST(Arithmetic, StaysInRangeWithMoreRanksThanAnEntryHasSources) {
  RunRanks(18, {{"HCCL_REPRODUCIBLE", "1"}}, CheckExtremes);
}

}  // namespace
}  // namespace hccl::test
