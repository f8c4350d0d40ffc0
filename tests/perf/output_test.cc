// Tests the table and the files that hccl-perf writes.
#include "perf/fixture.h"

namespace hccl::perf_test {
namespace {

TEST_F(PerfTest, PrintsNcclTestsTable) {
  const std::string table =
      Succeed(Ranks(2) + "all_gather --minbytes 1K --maxbytes=1KiB -d Float16 -g 1 -t 1 -N 2");
  const std::vector<Words> rows = RowsOf(table);
  ASSERT_EQ(rows.size(), 2);
  using testing::_;
  EXPECT_THAT(rows[0],
              ElementsAre("1024", "256", "half", "none", "-1", _, _, _, "0", _, _, _, "0"));
  EXPECT_THAT(table, HasSubstr("# Out of bounds values : 0 OK\n# Avg bus bandwidth    : "));
  EXPECT_EQ(RowsOf(Succeed(Ranks(1) + "reduce -e 8 -c 0")).at(0).back(), "N/A");
}

TEST_F(PerfTest, FollowsTheBandwidthConventions) {
  const json factors = {{"allreduce", 4.0 / 3}, {"reducescatter", 2.0 / 3}, {"alltoall", 2.0 / 3},
                        {"gather", 2.0 / 3},    {"broadcast", 1},           {"sendrecv", 1}};
  const json report = Checked(
      Ranks(3) + "allreduce reducescatter,alltoall gather broadcast sendrecv -b 1000 -e 1000");
  ASSERT_EQ(report.at("results").size(), factors.size());
  for (const json& row : report["results"]) {
    const double factor = factors.at(row.at("collective").get<std::string>());
    const int size = factor < 1 ? 3 * 320 : 1000;
    const json& m = row.at("out_of_place");
    EXPECT_EQ(row.at("size_bytes"), size);
    EXPECT_DOUBLE_EQ(m.at("algbw_gbps"), size / m.at("time_us").get<double>() / 1000);
    EXPECT_DOUBLE_EQ(m.at("busbw_gbps"), m.at("algbw_gbps").get<double>() * factor);
  }
}

TEST_F(PerfTest, WritesFilesBesideTheTable) {
  EXPECT_EQ(Sizes("echo old >real; ln -s real link; " + Ranks(2) +
                  R"(allreduce -b 8 -e 16 -f 2 --json 'a "b".json' --csv link --force)")
                .size(),
            2);
  const json report = json::parse(Read("a \"b\".json"));
  EXPECT_THAT(report.at("command"), HasSubstr(R"(--json 'a "b".json')"));
  const std::vector<Words> csv = RowsOf(Read("real"), ',');
  ASSERT_EQ(csv.size(), 5);
  EXPECT_THAT(csv[0], ElementsAre("collective", "size_bytes", "count", "type", "redop", "root",
                                  "placement", "time_us", "algbw_gbps", "busbw_gbps", "wrong"));
  EXPECT_EQ(csv[4].at(6), "in_place");
  EXPECT_EQ(std::stod(csv[4].at(7)), report["results"][1]["in_place"]["time_us"]);
  EXPECT_EQ(Succeed("LC_ALL=C ls -A"), ".err\n.out\na \"b\".json\nlink\nreal\n");
}

TEST_F(PerfTest, CsvReplacesTheTable) {
  EXPECT_THAT(Succeed(std::string(kAlone) + "--csv barrier"),
              testing::MatchesRegex("collective,[^#]*\nbarrier,0,[^#]*"));
}

TEST_F(PerfTest, RefusesAnUnwritableFileBeforeRunning) {
  EXPECT_EQ(Fail(1, Ranks(2) + "allreduce --json no/such.json", "cannot write no/such.json").out,
            "");
  EXPECT_EQ(Fail(1, Ranks(1) + "allreduce --csv .", "not the name of a regular file").out, "");
  Fail(1, std::string(kAlone) + "barrier --json >/dev/full", "cannot write standard output");
}

TEST_F(PerfTest, ReplacesAFileOnlyWhenForced) {
  Succeed(std::string(kAlone) + "barrier -n 1 --json r.json --csv /dev/null");
  for (const char* command : {"barrier -n 1 --json", "barrier -n 1 --csv", "barrier -n 1 --plot",
                              "plot r.json -o", "compare r.json r.json -o"}) {
    const std::string write = std::string(kAlone) + command + " a.svg";
    const Outcome refused = Shell("echo mine >a.svg; " + write);
    EXPECT_NE(refused.status, 0) << command;
    EXPECT_THAT(refused.err, HasSubstr("a.svg exists; --force replaces it"));
    EXPECT_EQ(refused.out, "");
    EXPECT_EQ(Read("a.svg"), "mine\n");
    Succeed(write + " --force");
    EXPECT_THAT(Read("a.svg"), HasSubstr("barrier"));
  }
}

TEST_F(PerfTest, ARefusedFileIsTheOnlyErrorOfAnyRank) {
  const Outcome refused =
      Fail(1, "echo mine >r.json; " + Ranks(3) + "barrier --json r.json", "r.json exists");
  EXPECT_THAT(refused.err, testing::Not(HasSubstr("has left")));
}

TEST_F(PerfTest, AddsToWhatTheShellHasOpened) {
  for (const char* target : {"/dev/stderr 2>>log", "/dev/fd/3 --force 3>>log"}) {
    Succeed("echo earlier >log; " + std::string(kAlone) + "barrier -n 1 --json " + target);
    EXPECT_THAT(Read("log"), testing::StartsWith("earlier\n{")) << target;
  }
  Fail(1, std::string(kAlone) + "barrier --json /dev/fd/3 --force 3<log", "not open for writing");
}

}  // namespace
}  // namespace hccl::perf_test
