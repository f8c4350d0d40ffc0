// Tests `hccl-perf compare` and `hccl-perf plot`.
#include "perf/fixture.h"

namespace hccl::perf_test {
namespace {

// Version 1, with only the fields that every release has written.
constexpr const char* kFirstResults = R"({"version": 1, "hccl_version": "0.1.0",
  "command": "hccl-perf allreduce -b 8 -e 16 -f 2 --json '<b>&'", "blocking": true,
  "registered": false, "ranks": 2, "hosts": ["a", "a"], "results": [
  {"collective": "allreduce", "size_bytes": 8, "count": 2, "type": "float", "redop": "sum", "root": -1,
   "out_of_place": {"time_us": 100.0, "algbw_gbps": 8e-05, "busbw_gbps": 8e-05, "wrong": 0},
   "in_place": null},
  {"collective": "allreduce", "size_bytes": 16, "count": 4, "type": "float", "redop": "sum", "root": -1,
   "out_of_place": {"time_us": 200.0, "algbw_gbps": 8e-05, "busbw_gbps": 8e-05, "wrong": null},
   "in_place": null}],
  "summary": {"allreduce": {"wrong": 0, "avg_busbw_gbps": 8e-05}}})";

class ResultFilesTest : public PerfTest {
 protected:
  ResultFilesTest() { std::ofstream(folder_ + "/old.json") << kFirstResults; }

  static std::string CompareAfter(const std::string& edit) {
    return "sed '" + edit + "' old.json >new.json; " + kAlone + "compare old.json new.json ";
  }
};

TEST_F(ResultFilesTest, ARegressionSetsTheExitStatus) {
  EXPECT_THAT(RowsOf(Fail(1, CompareAfter("s/100.0/111/; s/200.0/100/"), "").out),
              ElementsAre(ElementsAre("8", "100.00", "111.00", "+11.0%", "SLOWER"),
                          ElementsAre("16", "200.00", "100.00", "-50.0%", "faster")));
  Succeed(CompareAfter("s/100.0/110/"));
  Succeed(CompareAfter("s/100.0/111/") + "--tolerance '12 %'");
  Succeed(CompareAfter("s/100.0/111/") + "--noise 20us");
  EXPECT_THAT(Fail(1, CompareAfter(R"(s/"wrong": null/"wrong": 3/)"), "").out, HasSubstr("WRONG"));
  EXPECT_THAT(
      Succeed(CompareAfter("s/: 16,/: 32,/; s/true/false/")),
      testing::AllOf(HasSubstr("1 that only old.json has"), HasSubstr("differ in \"blocking\"")));
  // Two runs of one case count as their median.
  EXPECT_THAT(Fail(1, CompareAfter("s/: 16,/: 8,/"), "").out, HasSubstr("150.00"));
}

TEST_F(ResultFilesTest, ComparesAnOldFileWithANewRun) {
  Succeed(
      Ranks(2) +
      "allreduce -b 8 -e 8 --latency -m 2 -a 3 -J run.json && iconv -t UTF-16 old.json >wide.json");
  const std::string compare = std::string(kAlone) + "compare ";
  EXPECT_THAT(Succeed(compare + "wide.json run.json --tolerance 1e6"),
              testing::AllOf(HasSubstr("Of 1 cases"), HasSubstr("\"agg_iters\": 1, then 2"),
                             HasSubstr("\"average\": 1, then 3")));
  EXPECT_THAT(Succeed(compare + "run.json run.json --metric p99"), HasSubstr("Of 2 cases, 0"));
  Fail(2, compare + "old.json run.json --metric median", "old.json has no percentiles");
}

TEST_F(ResultFilesTest, RefusesWhatCannotBeCompared) {
  for (const auto& [edit, message] :
       {std::pair{R"(s/"ranks": 2/"ranks": 4/)", "of 2 ranks, and new.json of 4"},
        {R"(s/"version": 1/"version": 2/)", "reads version 1"},
        {"s/200.0/0/", "new.json: results[1].out_of_place.time_us: must be a time"},
        {"s/size_bytes/size/", "\"size_bytes\" is missing"},
        {"s/float/half/", "no case in common"},
        {"$d", "what --json writes"}}) {
    EXPECT_EQ(Fail(2, CompareAfter(edit), message).out, "");
  }
  Fail(2, std::string(kAlone) + "compare old.json absent.json", "cannot read absent.json");
}

TEST_F(ResultFilesTest, PlotsInOneFileAndKeepsTextAsText) {
  Succeed(
      Ranks(2) +
      "allreduce barrier -b 0 -e 1K -f 32 -n 2 -I 1 --algo auto,ring -J 'a<.json' --plot run.svg");
  EXPECT_THAT(Read("run.svg"),
              testing::AllOf(testing::StartsWith("<svg"), HasSubstr(">hccl ring, 99th percentile<"),
                             HasSubstr(">allreduce float sum, in place<"), Not(HasSubstr("nan"))));
  Succeed(std::string(kAlone) + "plot old.json 'a<.json' -o both.HTML");
  EXPECT_THAT(Read("both.HTML"),
              testing::AllOf(testing::StartsWith("<!DOCTYPE html>"),
                             HasSubstr(">hccl (a&lt;.json)<"), HasSubstr("&lt;b&gt;&amp;"),
                             Not(HasSubstr("href")), Not(HasSubstr("<script"))));
}

TEST_F(ResultFilesTest, NoTwoCurvesShareAColour) {
  Succeed("for i in $(seq 20); do cp old.json $i.json; done; " + std::string(kAlone) +
          "plot [0-9]*.json -o all.svg");
  EXPECT_EQ(Succeed("grep -o \"stroke='[^']*' stroke-width='1.8'\" all.svg | sort -u | wc -l"),
            "20\n");
}

}  // namespace
}  // namespace hccl::perf_test
