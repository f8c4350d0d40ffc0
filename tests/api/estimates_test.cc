// hcclGroupSimulateEnd, which gives a group's time by the cost model and runs nothing.
#include "api/trial.h"

namespace hccl::test {
namespace {

constexpr size_t kCount = 1 << 20;
const Variables kSlowRacks = {{"HCCL_TRANSPORT", "tcp"},
                              {"HCCL_TOPOLOGY", "racks:2x1,bandwidth=1Gb/s,uplink=1Gb/s"}};

float Estimate(const std::function<void()>& calls) {
  hcclSimInfo_t info = HCCL_SIM_INFO_INITIALIZER;
  EXPECT_HCCL_OK(hcclGroupStart());
  calls();
  EXPECT_HCCL_OK(hcclGroupSimulateEnd(&info));
  return info.estimatedTime;
}

TEST(Estimates, FollowTheLinksAndTheOptionsAndInvolveNoOtherRank) {
  const Trial trial({.count = 100}, 2);
  RunRanks(2, kSlowRacks, [&](Rank& self) {
    if (self.rank == 0) {
      std::vector<float> data(kCount, 1);
      const auto sum = [&](hcclWire_t wire) {
        hcclCollConfig_t config = HCCL_COLLCONFIG_INITIALIZER;
        config.wire = wire;
        EXPECT_HCCL_OK(hcclAllReduceConfig(data.data(), data.data(), kCount, hcclFloat32, hcclSum,
                                           self.comm, nullptr, &config));
      };
      // Each rank sends the whole size, at 1,000 bits a microsecond.
      constexpr float kOnLink = kCount * 32 / 1000.0F;
      const float exact = Estimate([&] { sum(hcclWireExact); });
      EXPECT_NEAR(exact, kOnLink, 0.1 * kOnLink);
      EXPECT_NEAR(Estimate([&] { sum(hcclWireInt8); }), 0.28 * kOnLink, 0.05 * kOnLink);
      EXPECT_FLOAT_EQ(Estimate([&] {
                        sum(hcclWireExact);
                        sum(hcclWireExact);
                      }),
                      2 * exact);
      EXPECT_NEAR(
          Estimate([&] {
            EXPECT_HCCL_OK(hcclSend(data.data(), kCount, hcclFloat32, 1, self.comm, nullptr));
          }),
          kOnLink, 0.1 * kOnLink);
      EXPECT_EQ(Estimate([] {}), 0);
      EXPECT_TRUE(data == std::vector<float>(kCount, 1));
    }
    // The ranks are still in step.
    EXPECT_TRUE(Passes(trial, self));
  });
}

TEST(Estimates, AreRefusedWithTheCauseAndEndTheGroup) {
  const Trial trial({.count = 100}, 2);
  RunRanks(2, [&](Rank& self) {
    hcclSimInfo_t info = HCCL_SIM_INFO_INITIALIZER;
    EXPECT_HCCL_ERROR(hcclGroupSimulateEnd(&info), hcclInvalidUsage, "no hcclGroupStart");

    ASSERT_HCCL_OK(hcclGroupStart());
    EXPECT_HCCL_ERROR(hcclGroupSimulateEnd(nullptr), hcclInvalidArgument, "simInfo");

    hcclSimInfo_t blank = {};
    ASSERT_HCCL_OK(hcclGroupStart());
    EXPECT_HCCL_ERROR(hcclGroupSimulateEnd(&blank), hcclInvalidArgument,
                      "HCCL_SIM_INFO_INITIALIZER");

    ASSERT_HCCL_OK(hcclGroupStart());
    ASSERT_HCCL_OK(hcclGroupStart());
    EXPECT_HCCL_ERROR(hcclGroupSimulateEnd(&info), hcclInvalidUsage, "outermost");
    EXPECT_HCCL_ERROR(hcclGroupEnd(), hcclInvalidUsage, "outermost");

    uint64_t word = 0;
    hcclWindow_t window = nullptr;
    ASSERT_HCCL_OK(
        hcclCommWindowRegister(self.comm, &word, sizeof(word), &window, HCCL_WIN_DEFAULT));
    ASSERT_HCCL_OK(hcclGroupStart());
    EXPECT_HCCL_OK(hcclSignal(1 - self.rank, 0, 0, 0, self.comm, nullptr));
    EXPECT_HCCL_ERROR(hcclGroupSimulateEnd(&info), hcclInvalidUsage, "only collectives");
    EXPECT_HCCL_OK(hcclCommWindowDeregister(self.comm, window));

    EXPECT_EQ(info.estimatedTime, -1);
    EXPECT_TRUE(Passes(trial, self));
  });
}

}  // namespace
}  // namespace hccl::test
