#include "transport/copy_tuner.h"

#include <gtest/gtest.h>

namespace hccl {
namespace {

class CopyTunerTest : public testing::Test {
 protected:
  using Costs = std::array<float, kCopyMethods>;
  static constexpr size_t kLarge = 64 << 10;
  static constexpr int kTrialFrames = CopyTuner::kWarmUpFrames + CopyTuner::kCountedFrames;
  static constexpr int kRoundFrames = CopyTuner::kFramesBetweenTrials + kCopyMethods * kTrialFrames;

  CopyTuner::Request NextRequest(size_t size) {
    sender_.BeginWrite(size);
    sender_.EndWrite();
    return sender_.TakeStamp().request;
  }
  // Returns how many of the frames were timed.
  int Send(int frames, size_t size, const Costs& ns) {
    int timed = 0;
    for (int frame = 0; frame < frames; ++frame) {
      const CopyTuner::Request request = NextRequest(size);
      receiver_.CountFrame(request, size, ns[static_cast<size_t>(request.method)]);
      timed += request.is_timed ? 1 : 0;
    }
    return timed;
  }

  std::array<CopyTuner::Requests, 2> requests_{};
  CopyTuner sender_{requests_[0], requests_[1]};
  CopyTuner receiver_{requests_[1], requests_[0]};
};

TEST_F(CopyTunerTest, FollowsTheFastestMethodAsItChanges) {
  Send(200, kLarge, {9, 2, 5});
  EXPECT_EQ(sender_.BeginWrite(kLarge), CopyMethod::kString);
  EXPECT_EQ(receiver_.ReadMethod(kLarge), CopyMethod::kString);

  EXPECT_EQ(Send(kRoundFrames, kLarge, {9, 7, 5}), kCopyMethods * kTrialFrames);
  EXPECT_EQ(sender_.BeginWrite(kLarge), CopyMethod::kStreaming);
  EXPECT_EQ(receiver_.ReadMethod(kLarge), CopyMethod::kVector);

  Send(kRoundFrames, kLarge, {1, 7, 5});
  EXPECT_EQ(sender_.BeginWrite(kLarge), CopyMethod::kVector);
}

TEST_F(CopyTunerTest, TunesEachSizeClassApart) {
  Send(200, 4 << 10, {9, 2, 5});
  Send(200, kLarge, {9, 7, 5});
  EXPECT_EQ(sender_.BeginWrite(4 << 10), CopyMethod::kString);
  EXPECT_EQ(sender_.BeginWrite(16 << 10), CopyMethod::kVector);
  EXPECT_EQ(sender_.BeginWrite(kLarge), CopyMethod::kStreaming);
}

TEST_F(CopyTunerTest, IgnoresFramesDuringWhichAnEndLostItsCore) {
  for (int round = 0; round < 50; ++round) {
    Send(3, kLarge, {9, 2, 5});
    Send(1, kLarge, {9, 1e6, 5});
  }
  EXPECT_EQ(sender_.BeginWrite(kLarge), CopyMethod::kString);
}

TEST_F(CopyTunerTest, CountsOnlyFramesThatWereCopiedAsItAsked) {
  while (!NextRequest(kLarge).is_timed) Send(1, kLarge, {});
  const CopyTuner::Request asked = NextRequest(kLarge);
  for (int frame = 0; frame < 2 * kTrialFrames; ++frame) {
    receiver_.EndRead({.request = asked, .is_copy = false}, kLarge);
    receiver_.EndRead({.request = {}, .is_copy = true}, kLarge);
  }
  EXPECT_EQ(NextRequest(kLarge), asked);
}

}  // namespace
}  // namespace hccl
