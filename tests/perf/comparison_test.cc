// Tests how the pairs of batches of a comparison are summed up, and the comparison that needs no
// MPI.
#include "comparison.h"

#include <sched.h>

#include <vector>

#include "perf/fixture.h"

namespace hccl::perf_test {
namespace {

perf::BatchPair PairWith(double ratio, std::optional<double> before_ns,
                         std::optional<double> after_ns) {
  return {{2, 4}, {2 * ratio, 4}, before_ns, after_ns};
}

TEST(ComparisonTest, CountsAPairForADistanceOnlyIfItStayedThere) {
  const std::vector pairs = {PairWith(2, 60, 70),   PairWith(4, 70, 80),  PairWith(9, 80, 300),
                             PairWith(1, 300, 320), PairWith(9, 320, {}), PairWith(9, {}, 60),
                             PairWith(9, 300, 60)};
  const perf::Comparison comparison = perf::SumUpPairs(pairs, /*memory_load_ns=*/90);
  EXPECT_EQ(comparison.all.pairs, 7);
  EXPECT_EQ(comparison.all.ratio, 9);
  EXPECT_THAT(comparison.by_distance,
              ElementsAre(testing::Optional(testing::FieldsAre(2, 2, 6, 3, 1, 70)),
                          testing::Optional(testing::FieldsAre(1, 2, 2, 1, 1, 310))));
}

TEST(ComparisonTest, JudgesDistanceByTheCachesLatency) {
  const std::vector pairs = {PairWith(2, 300, 300)};
  EXPECT_FALSE(perf::SumUpPairs(pairs, /*memory_load_ns=*/90).by_distance[0]);
  EXPECT_TRUE(perf::SumUpPairs(pairs, /*memory_load_ns=*/300).by_distance[0]);
}

constexpr const char* kBriefly = " -n 2 -w 0 --pairs 3 --compare blocking";

TEST_F(PerfTest, MeasuresTheDistanceOnlyOfRanksWithTheirOwnCores) {
  const std::string run = Ranks(2) + "allreduce -e 8" + kBriefly;
  const json crowded = Checked("taskset -c " + std::to_string(sched_getcpu()) + ' ' + run);
  EXPECT_FALSE(crowded.contains("memory_load_ns"));
  const json& unplaced = crowded["results"][0]["in_place"];
  EXPECT_EQ(unplaced.at("pairs"), 4);
  EXPECT_EQ(unplaced.at("near_pairs"), 0);
  EXPECT_TRUE(unplaced.at("far_ratio").is_null());

  cpu_set_t cpus;
  sched_getaffinity(0, sizeof cpus, &cpus);
  if (CPU_COUNT(&cpus) < 2) GTEST_SKIP() << "there is only one CPU";
  EXPECT_THAT(Succeed(run + " --json r.json"), HasSubstr("Ranks 0 and 1 are far if"));
  const json report = json::parse(Read("r.json"));
  EXPECT_GT(report.at("far_above_ns"), report.at("memory_load_ns"));
  Succeed(std::string(kAlone) + "compare r.json r.json");
}

TEST_F(PerfTest, ComparesOtherWaysToCallWithBlockingCalls) {
  for (const char* way : {"allreduce -z 0", "allgather --launch graph", "sendrecv --via put -u 1",
                          "sendrecv --via get -R 2 -z 0"}) {
    EXPECT_EQ(Checked(Ranks(3) + way + " --sizes 12,70K" + kBriefly).at("compare"), "blocking");
  }
  EXPECT_EQ(Checked(Ranks(3) + "sendrecv --via get -e 1K -n 2 -c 3").at("via"), "get");
}

TEST_F(PerfTest, ComparesMemAllocMemoryWithMallocMemory) {
  const std::string run = Ranks(3) + "all --sizes 12,300K -n 2 -w 0 --pairs 3 --compare malloc";
  EXPECT_EQ(Checked(run + " -R 1").at("compare"), "malloc");
}

}  // namespace
}  // namespace hccl::perf_test
