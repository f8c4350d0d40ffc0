// hccl-perf --wire: its check, its figures and its files.
#include "fixture.h"

namespace hccl::perf_test {
namespace {

std::string OnTcp(const std::string& command) { return "HCCL_TRANSPORT=tcp " + command; }

class PerfWire : public PerfTest {};

TEST_F(PerfWire, ReportsEachFormatsErrorAndBytes) {
  for (const auto& [format, error, share] : {std::tuple{"bfloat16", 0.0017, 128 / 256.0},
                                             {"int8", 0.0054, 68 / 256.0},
                                             {"mxfp8", 0.0266, 66 / 256.0},
                                             {"nvfp4", 0.095, 37 / 256.0}}) {
    const json report =
        Checked(OnTcp(Ranks(2) + "broadcast -b 256K -e 256K -w 0 -n 1 --wire " + format));
    EXPECT_EQ(report.at("version"), 1);
    EXPECT_EQ(report.at("wire"), format);
    for (const char* placement : {"out_of_place", "in_place"}) {
      const json& figures = report.at("results")[0].at(placement);
      EXPECT_NEAR(figures.at("l2_error"), error, 0.05 * error) << format;
      EXPECT_EQ(figures.at("byte_share"), share) << format;
    }
  }
}

TEST_F(PerfWire, AcceptsEveryCallThatAFormatServes) {
  for (const auto& [flags, cases] :
       {std::pair{"all -d half --wire int8 --values heavy-tailed", 6 + 3 * 3},
        {"reducescatter -d all --wire nvfp4 --launch graph", 3 * 3}}) {
    const json report = Checked(OnTcp(Ranks(3) + flags + " -o all --sizes 4,25000 -w 0 -n 1"));
    EXPECT_EQ(report.at("results").size(), 2 * cases);
  }
}

TEST_F(PerfWire, ItsCheckCanFail) {
  for (const auto& [fault, format] : {std::pair{"stale", "nvfp4"},
                                      {"halved", "nvfp4"},
                                      {"nan", "nvfp4"},
                                      {"bit", "nvfp4"},
                                      {"element", "int8"},
                                      {"coarse", "bfloat16"}}) {
    Fail(1,
         OnTcp(R"("$HCCL" run -n 2 )" + WithFault(fault) +
               "allreduce -b 64K -e 64K -w 0 -n 1 --wire " + format),
         "elements were wrong");
  }
}

TEST_F(PerfWire, ShowsThatSharedMemoryAndInnerTiersStayExact) {
  const std::string call = "alltoall -b 64K -e 64K -w 0 -n 1 --wire bfloat16";
  const std::vector<Words> rows = RowsOf(Succeed(Ranks(2) + call));
  ASSERT_EQ(rows.size(), 1);
  EXPECT_THAT(Words(rows[0].end() - 3, rows[0].end()), ElementsAre("0", "0.00", "100.00"));

  const json report = Checked("HCCL_TOPOLOGY=racks:2x2 " + OnTcp(Ranks(4) + call) +
                              " --algo direct --wire-tier cluster");
  EXPECT_EQ(report.at("wire_tier"), "cluster");
  EXPECT_DOUBLE_EQ(report.at("results")[0].at("in_place").at("byte_share"), 2 / 3.0);
}

TEST_F(PerfWire, ComparesWithTheExactCallAndWithItsFiles) {
  const std::string run = OnTcp(Ranks(2) + "allreduce -b 64K -e 64K -w 0 -n 1 ");
  Succeed(run + "--json exact.json");
  Succeed(run + "--wire int8 --compare exact --pairs 2 --json int8.json --csv int8.csv");
  const json report = json::parse(Read("int8.json"));
  EXPECT_EQ(report.at("compare"), "exact");
  EXPECT_EQ(report.at("results")[0].at("in_place").at("mpi_wrong"), 0);
  EXPECT_THAT(Read("int8.csv"),
              testing::AllOf(HasSubstr("l2_error,byte_share"), HasSubstr(",int8,")));
  EXPECT_THAT(Read("exact.json"), Not(HasSubstr("\"wire")));
  EXPECT_THAT(Shell(std::string(kAlone) + "compare exact.json int8.json").out,
              HasSubstr("differ in \"wire\": exact, then int8"));
}

TEST_F(PerfWire, RefusesWhatNoFormatServes) {
  const std::string perf = kAlone;
  Fail(2, perf + "allreduce --wire int4", "nvfp4");
  Fail(2, perf + "allreduce --wire int8 -d double", "serves float, half and bfloat16");
  Fail(2, perf + "allreduce --wire int8 -o max", "sum, avg or mulsum");
  Fail(2, perf + "sendrecv --wire int8", "no wire format");
  Fail(2, perf + "allreduce --wire-tier rack", "it is for --wire");
  Fail(2, perf + "allreduce --values heavy-tailed", "it is for --wire");
  Fail(2, perf + "allreduce --compare exact", "is for --wire");
  Fail(1, perf + "allreduce -b 8 -e 8 --wire int8 --wire-tier attic", "the wire tier");
}

}  // namespace
}  // namespace hccl::perf_test
