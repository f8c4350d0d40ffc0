// Tests `hccl-perf --device cuda`, on the mock of CUDA's driver.
#include "perf/fixture.h"

namespace hccl::perf_test {
namespace {

#ifdef HCCL_HAS_CUDA

// The mock's device memory faults if the host touches it.
std::string OnMock(const std::string& command) {
  return R"(export LD_LIBRARY_PATH="$MOCK" CUDA_MOCK_DEVICES=2; )" + command + " --device cuda";
}

TEST_F(PerfTest, RunsEveryCollectiveOnGpus) {
  for (const std::string path : {"host", "peer"}) {
    const json report = Checked(OnMock("HCCL_CUDA_PATH=" + path + ' ' + Ranks(3) +
                                       "all -b 0 -e 64K -f 256 -r 1 -n 1 -w 0 -u 1"));
    EXPECT_EQ(report.at("summary").size(), 11);
    EXPECT_EQ(report.at("device"), "cuda");
    EXPECT_EQ(report.at("blocking"), false);
    using testing::StartsWith;
    EXPECT_THAT(report.at("gpus").get<Words>(),
                ElementsAre(StartsWith("0 ("), StartsWith("1 ("), StartsWith("0 (")));
  }
}

TEST_F(PerfTest, TimesGpusInEveryWay) {
  for (const char* how : {"-G 2 -m 2", "--launch graph -z 1", "--latency -o mulsum -R 1",
                          "--soak 10ms --split 'MOD 1' --algo auto,ring"}) {
    const std::string command = Ranks(2) + "allreduce sendrecv -e 4K -n 2 -w 1 " + how;
    EXPECT_THAT(Checked(OnMock(command) + ":1").at("gpus").get<Words>(),
                testing::Each(testing::StartsWith("1 (")));
  }
}

TEST_F(PerfTest, ChecksWhatIsOnTheGpu) {
  Fail(1, OnMock(WithFault("stale") + "allreduce -e 1K"), "256 elements were wrong");
  Fail(1, OnMock("CUDA_MOCK_FAIL=cuGraphLaunch:1 " + Ranks(1) + "allreduce -e 8 -G 1"),
       "cuGraphLaunch");
  Fail(1, OnMock("CUDA_MOCK_FAIL=cuMemAlloc:1 " + Ranks(1) + "allreduce -e 8"), "lower -e");
  Fail(1, OnMock(Ranks(1) + "allreduce") + ":2", "there is no GPU 2");
}

#else

TEST_F(PerfTest, SaysThatItWasBuiltWithoutCuda) {
  Fail(1, Ranks(1) + "allreduce --device cuda", "without CUDA's headers");
}

#endif

}  // namespace
}  // namespace hccl::perf_test
