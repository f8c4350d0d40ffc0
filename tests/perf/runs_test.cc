// Tests that hccl-perf runs every case, in each of its ways of timing.
#include "perf/fixture.h"

namespace hccl::perf_test {
namespace {

TEST_F(PerfTest, RunsEveryCollectiveAtEveryRoot) {
  for (const int ranks : {1, 2, 3}) {
    const json report = Checked(Ranks(ranks) + "all -b 0 -e 1M -f 13 -r all -n 2 -w 1");
    EXPECT_EQ(report.at("version"), 1);
    EXPECT_EQ(report.at("ranks"), ranks);
    EXPECT_EQ(report.at("summary").size(), 11);
    const auto at_last_root = [&](const json& row) { return row.at("root") == ranks - 1; };
    EXPECT_TRUE(std::any_of(report["results"].begin(), report["results"].end(), at_last_root));
  }
}

TEST_F(PerfTest, RunsEveryTypeAndOperation) {
  const json report = Checked(Ranks(3) + "allreduce -d all -o ALL -b 10K -e 10K -n 1 -w 0");
  // Eight integers with nine operations, six floats with six, and bool with seven.
  EXPECT_EQ(report.at("results").size(), 8 * 9 + 6 * 6 + 7);
}

TEST_F(PerfTest, RunsGroupsOnAStreamInRegisteredMemory) {
  const json report = Checked(Ranks(2) + "all -b 64 -e 256K -f 64 -z 0 -R 1 -m 3 -n 2 -c 2 -a 3");
  EXPECT_EQ(report.at("blocking"), false);
  EXPECT_EQ(report.at("registered"), true);
}

TEST_F(PerfTest, LaunchesEveryCollectiveFromAGraphAndByATrigger) {
  for (const std::string launch : {"graph", "Trigger"}) {
    const json report =
        Checked(Ranks(2) + "all -b 64 -e 256K -f 4096 -n 2 -w 1 -R 1 --launch " + launch);
    EXPECT_EQ(report.at("launch"), launch == "graph" ? "graph" : "trigger");
    ASSERT_EQ(report.at("summary").size(), 11);
    for (const json& summary : report["summary"]) EXPECT_EQ(summary.at("wrong"), 0);
  }
  Fail(1, "HCCL_MODE=host " + Ranks(1) + "allreduce -e 8 --launch trigger", "HCCL_MODE=host");
}

TEST_F(PerfTest, MeasuresWhatACallCostsItsCaller) {
  for (const auto& [measure, columns] :
       {std::pair{"submit", 4}, std::pair{"overlap", 5}, std::pair{"isolation", 5}}) {
    for (const std::string launch : {"call", "trigger"}) {
      const Outcome outcome = Shell(Ranks(2) + "allreduce -b 256K -e 256K -n 2 --launch " + launch +
                                    " --measure " + measure);
      ASSERT_EQ(outcome.status, 0) << outcome.err;
      const std::vector<Words> rows = RowsOf(outcome.out);
      ASSERT_THAT(rows, ElementsAre(testing::SizeIs(columns)));
      EXPECT_TRUE(rows[0].front() == "262144" && rows[0].back() == "0");
    }
  }
  Fail(2, Ranks(1) + "allreduce --measure submit -z 1", "only a time");
  Fail(2, Ranks(1) + "allreduce --measure submit --json", "only with --measure time");
}

TEST_F(PerfTest, RunsGroupsOfRanksSideBySide) {
  const std::string command = Ranks(4) + "allgather -b 1K -e 1K -n 1 -w 0 ";
  for (const auto& [split, group] : {std::pair{command + "--split ' div 2'", "0"},
                                     {"NCCL_TESTS_SPLIT=%0b10 " + command, "1"},
                                     {"NCCL_TESTS_SPLIT_MASK=0x1 " + command, "1"}}) {
    const std::string table = Succeed(split);
    EXPECT_THAT(table, HasSubstr(std::string("Rank  1 Group  ") + group));
    EXPECT_EQ(RowsOf(table).at(0).at(1), "128");
  }
  Fail(2, command + "--split 'MOD 3'", "groups of 2 and of 1");
}

TEST_F(PerfTest, FindsTheWorstCallAndTheSlowestRank) {
  const json report = Checked(R"("$HCCL" run -n 3 )" + WithFault("slow") +
                              "allreduce -e 8 -w 0 -n 3 --latency -C 1 -a 3");
  const json& m = report["results"][0].at("out_of_place");
  EXPECT_EQ(m.at("samples"), 3);
  EXPECT_EQ(m.at("slowest_rank"), 1);
  EXPECT_GT(m.at("max_us"), 0.99e6);
  EXPECT_EQ(m.at("p99_us"), m.at("max_us"));
  EXPECT_LT(m.at("median_us"), m.at("max_us"));
  // One of the three blocking calls sleeps for a second, and load can only add to that.
  EXPECT_GT(m.at("cpu_time_us"), 0.33e6);
}

TEST_F(PerfTest, SkewsAnAllToAllV) {
  // The shares are 6, 3 and 2 in 11, so rank 0 receives 18/11 of the size.
  const json report = Checked(Ranks(3) + "alltoallv -b 5280 -e 5280 -n 1 --skew 1");
  const json& row = report.at("results").at(0);
  EXPECT_EQ(row.at("skew"), 1);
  EXPECT_TRUE(row.at("in_place").is_null());
  const json& m = row.at("out_of_place");
  EXPECT_NEAR(m.at("algbw_gbps").get<double>() * m.at("time_us").get<double>() * 1000, 8640, 13);
  Checked(Ranks(3) + "alltoallv -b 0 -e 1M -f 32 -n 1 --skew 100");
}

TEST_F(PerfTest, MeasuresTheRateOfMessages) {
  const json m = Checked(Ranks(2) + "--measure rate -e 8 -n 2")["results"][0].at("out_of_place");
  EXPECT_DOUBLE_EQ(m.at("messages_per_s"), 2e6 / m.at("time_us").get<double>());
}

TEST_F(PerfTest, SweepsOverAlgorithms) {
  const std::string table =
      Succeed(Ranks(3) + "allreduce alltoall -e 1K -n 1 -R 1 --algo Auto,ring,bruck --csv r.csv");
  EXPECT_THAT(
      table, testing::ContainsRegex("Fastest algorithm for alltoall[^\n]*\n[^\n]*\n[^\n]* bruck "));
  Words runs;
  for (const Words& row : RowsOf(Read("r.csv"), ',')) {
    if (row.at(7) == "in_place") runs.push_back(row[0] + ' ' + row[6]);
  }
  EXPECT_THAT(runs,
              ElementsAre("allreduce auto", "alltoall auto", "allreduce ring", "alltoall bruck"));
  EXPECT_EQ(Checked(Ranks(2) + "reduce -e 1K -n 1 --algo all").at("summary").size(), 4);
  Fail(0, Ranks(1) + "allreduce alltoall -e 8 -n 1 --algo ring", "alltoall is left out");
  // Only the library knows this of the algorithm, so the name has reached it.
  Fail(1, "HCCL_REPRODUCIBLE=1 " + Ranks(2) + "allreduce -e 8 --algo direct,ring",
       "HCCL_ALGO=ring");
}

TEST_F(PerfTest, SoaksAndShowsProgress) {
  const std::string table = Succeed(
      Ranks(2) + "allreduce barrier -b 8 -e 8K -f 32 -n 2 --soak 300ms --progress 1ms -J r.json");
  EXPECT_THAT(table,
              testing::ContainsRegex(R"(calls, 0 wrong[^#]*# [^#]*\(100%\): [1-9][0-9]* cycles)"));
  EXPECT_EQ(RowsOf(table).size(), 4);
  EXPECT_GE(json::parse(Read("r.json"))["results"][3]["out_of_place"].at("samples"), 2);
}

}  // namespace
}  // namespace hccl::perf_test
