// hcclQuantize gives the values that a collective in that format delivers.
#include <array>
#include <vector>

#include "support/ranks.h"

namespace hccl::test {
namespace {

TEST(Quantize, GivesTheBitsOfABroadcast) {
  RunRanks(2, {{"HCCL_TRANSPORT", "tcp"}}, [](Rank& self) {
    for (const hcclDataType_t type : {hcclFloat32, hcclBfloat16, hcclFloat16}) {
      for (const hcclWire_t wire : {hcclWireExact, hcclWireInt8, hcclWireMxfp8, hcclWireNvfp4}) {
        // These are finite in each type, and the count ends inside a group.
        std::vector<uint16_t> original(2002);
        for (size_t i = 0; i < original.size(); ++i) {
          original[i] = static_cast<uint16_t>(0x3c00 | (i * 40503 & 0x83ff));
        }
        const size_t count = 1001;
        std::vector<uint16_t> sent = original;
        std::vector<uint16_t> quantized = original;
        hcclCollConfig_t config = HCCL_COLLCONFIG_INITIALIZER;
        config.wire = wire;
        ASSERT_HCCL_OK(hcclBroadcastConfig(sent.data(), sent.data(), count, type, 0, self.comm,
                                           nullptr, &config));
        ASSERT_HCCL_OK(hcclQuantize(quantized.data(), count, type, wire));
        EXPECT_EQ(quantized, sent);
        EXPECT_EQ(quantized == original, wire == hcclWireExact);
      }
    }
  });
}

TEST(Quantize, RefusesBadArguments) {
  std::array<float, 2> values = {};
  EXPECT_HCCL_OK(hcclQuantize(nullptr, 0, hcclFloat32, hcclWireInt8));
  EXPECT_HCCL_ERROR(hcclQuantize(nullptr, 1, hcclFloat32, hcclWireInt8), hcclInvalidArgument,
                    "values is NULL");
  EXPECT_HCCL_ERROR(hcclQuantize(values.data(), 1, hcclInt32, hcclWireInt8), hcclInvalidArgument,
                    "but not int32");
  EXPECT_HCCL_ERROR(hcclQuantize(values.data(), 1, hcclFloat32, static_cast<hcclWire_t>(7)),
                    hcclInvalidArgument, "7 is not a wire format");
  EXPECT_HCCL_ERROR(hcclQuantize(values.data(), SIZE_MAX, hcclFloat32, hcclWireInt8),
                    hcclInvalidArgument, "do not fit");
  EXPECT_HCCL_ERROR(
      hcclQuantize(reinterpret_cast<char*>(values.data()) + 1, 1, hcclFloat32, hcclWireInt8),
      hcclInvalidArgument, "not aligned");
}

}  // namespace
}  // namespace hccl::test
