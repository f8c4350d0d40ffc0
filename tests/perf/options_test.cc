// Tests how hccl-perf reads its command line.
#include "perf/fixture.h"

namespace hccl::perf_test {
namespace {

TEST_F(PerfTest, StepsThroughSizes) {
  const std::string command = std::string(kAlone) + "allreduce ";
  EXPECT_THAT(Sizes(command + "-b 8 -e 40 -i 16"), ElementsAre(8, 24, 40));
  EXPECT_THAT(Sizes(command + "-b 64 -e 216 -f 1.5"), ElementsAre(64, 96, 144, 216));
  EXPECT_THAT(Sizes(command + "-b 8 -e 32 --between"), ElementsAre(8, 12, 16, 24, 32));
  EXPECT_THAT(Sizes(command + "-b 0 -e 8 -f 2"), ElementsAre(0, 4, 8));
  EXPECT_THAT(Sizes(std::string(kAlone) + "allgather --sizes 1K,20,21"), ElementsAre(20, 1024));
}

TEST_F(PerfTest, ExplainsBadCommandLines) {
  const std::pair<const char*, const char*> cases[] = {
      {"", "name a collective"},
      {"allreduse", "\"allreduse\" is not one of allreduce, allgather"},
      {"allreduce --fast", "--fast"},
      {"allreduce -b", "--minbytes"},
      {"allreduce -b lots", "--minbytes: \"lots\" is not a size"},
      {"allreduce -b 2M -e 1M", "2 MiB is more than -e"},
      {"allreduce -f 0.5", "not a factor"},
      {"allreduce -f nan", "not a factor"},
      {"allreduce -i 0", "at least 1 byte"},
      {"allreduce -i 8 -f 2", "not both"},
      {"allreduce -b 1 -e 1G -i 1", "more than 100000 sizes"},
      {"allreduce -n 0", "--iters"},
      {"allreduce -d quad", "is not one of int8"},
      {"allreduce -o bxor", "bxor is not defined for float"},
      {"broadcast -r 1", "there is no rank 1"},
      {"allreduce -g 8", "hccl run -n N"},
      {"allreduce --compare nccl", "not one of mpi"},
      {"allreduce --compare mpi -m 2", "-m must be 1"},
      {"allreduce --pairs 4", "it is for --compare"},
      {"allreduce --compare blocking --compare-time 1s -n 4", "--pairs sets the length"},
      {"allreduce --compare blocking --measure overlap", "against MPI"},
      {"allreduce --sizes 8,,16", "--sizes: \"\" is not a size"},
      {"allreduce --sizes 8 -e 16", "takes the place of -b"},
      {"allreduce --via put", "sendrecv alone"},
      {"allreduce --json --csv", "same place"},
      {"allreduce --algo bruck", "not one of auto, direct"},
      {"allreduce --skew 1", "is for alltoallv"},
      {"alltoallv --skew -1", "not a number from 0"},
      {"allreduce --split 'MOD 0'", "not a rule"},
      {"allreduce --plot a.png", ".svg or .html"},
      {"allreduce --soak 0", "is not a time"},
      {"allreduce --soak 1s -m 2", "single calls"},
      {"allreduce --measure rate", "sendrecv alone"},
      {"allreduce -I 1 -K 20", "leave none"},
      {"allreduce --latency=0", "latency"},
      {"allreduce -G 2 --latency", "one graph"},
      {"allreduce -G 1 -n 4097", "at most 4096 calls"},
      {"sendrecv -G 1 -n 1025 -m 2", "at most 4096 calls"},
      {"allreduce -D 1", "no device kernels"},
      {"allreduce --min-busbw 40", "--min-busbw"},
      {"allreduce --device gpu", "not one of cpu, cuda"},
      {"allreduce --device cuda:-1", "not a whole number"},
      {"allreduce --device cpu:0", "only cuda"},
      {"allreduce --device cuda --launch trigger", "need --device cpu"},
      {"allreduce --device cuda -R 2", "needs --device cpu"},
      {"compare a.json", "two result files"},
      {"compare a b --tolerance 0.05", "percent sign"},
      {"plot a.json -o a.json", ".svg or .html"},
      {"allreduce --json -N 0", "never reaches"}};
  for (const auto& [arguments, message] : cases) {
    EXPECT_EQ(Fail(2, std::string(kAlone) + arguments, message).out, "");
  }
  EXPECT_THAT(Succeed(std::string(kAlone) + "--help"), HasSubstr("--stepfactor"));
}

TEST_F(PerfTest, TakesTheRestOfNcclTestsFlags) {
  const std::string table =
      Succeed(Ranks(2) +
              "allreduce -b 1K -e 1K -n 3 -p 1 -y 0 -x 1 -V 8 -D 0 -z 3 -C 1 -S 1 -M 1 -R 2 "
              "-I 1 -K 1 --output_file r.json");
  EXPECT_THAT(table, testing::ContainsRegex("cputime +algbw +busbw +#wrong +i_min +i_max +i_p99"));
  EXPECT_THAT(table, testing::ContainsRegex(" 2[0-9]{3}-[0-9]{2}-[0-9]{2} [0-9:]{8}\n"));
  const json report = json::parse(Read("r.json"));
  EXPECT_GT(report.at("resident_bytes").at("finished"), 1 << 20);
  const json& m = report["results"][0].at("in_place");
  EXPECT_EQ(m.at("samples"), 2);
  EXPECT_GT(m.at("cpu_time_us"), 0);

  EXPECT_EQ(Checked(Ranks(2) + "all -b 1K -e 1K -n 2 -m 2 -G 2 -z 0 -u 1").at("launch"), "graph");
  Succeed(WithFault("misaligned") + "allreduce -e 1K -u 3");
}

}  // namespace
}  // namespace hccl::perf_test
