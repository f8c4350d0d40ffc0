// The multiplexer alone, on lanes that lead back to itself. It is therefore both ends of each
// route.
#include "transport/multiplexer.h"

#include <gmock/gmock.h>

#include <cstring>
#include <random>

#include "offload/local_lane.h"

namespace hccl {
namespace {

class MultiplexerTest : public testing::Test {
 protected:
  static constexpr int kSlots = 8;

  MultiplexerTest() {
    frames_.Reset(kSlots, sizeof(uint64_t));
    credits_.Reset(kSlots, 1024);
  }

  Lane& Open(int tag) { return multiplexer_.Open(MessageRoute(tag), true, true); }
  // What a worker does in a pass that moves nothing.
  void Idle() {
    multiplexer_.Flush();
    multiplexer_.PrepareToSleep();
  }

  static bool TrySend(Lane& lane, uint64_t value) {
    std::byte* slot = lane.Reserve(sizeof value);
    if (slot == nullptr) return false;
    std::memcpy(slot, &value, sizeof value);
    lane.Commit({}, sizeof value);
    return true;
  }
  static std::optional<uint64_t> TryReceive(Lane& lane) {
    const Frame* frame = lane.Peek();
    if (frame == nullptr) return std::nullopt;
    uint64_t value = 0;
    std::memcpy(&value, frame->data, sizeof value);
    lane.Release();
    return value;
  }

  LocalLane frames_;
  LocalLane credits_;
  Multiplexer multiplexer_{frames_, credits_, kSlots};
};

TEST_F(MultiplexerTest, KeepsEachRoutesOrderWhateverTheOrderOfSendsAndReceives) {
  constexpr int kRoutes = 40;
  constexpr uint64_t kFrames = 300;  // More than the frames' own numbers can count.
  std::vector<Lane*> lanes;
  for (int tag = 1; tag <= kRoutes; ++tag) lanes.push_back(&Open(tag));
  std::array<uint64_t, kRoutes> sent{};
  std::array<uint64_t, kRoutes> received{};
  std::mt19937 random(1);
  for (int step = 0; std::ranges::count(received, kFrames) < kRoutes; ++step) {
    ASSERT_LT(step, 2'000'000) << "a route is stuck";
    const size_t route = random() % kRoutes;
    const size_t action = random() % 9;
    if (action == 0) {
      Idle();
    } else if (action % 2 == 0) {
      if (sent[route] < kFrames && TrySend(*lanes[route], route << 32 | sent[route])) ++sent[route];
    } else if (const std::optional<uint64_t> value = TryReceive(*lanes[route])) {
      ASSERT_EQ(*value, route << 32 | received[route]++);
    }
  }
}

TEST_F(MultiplexerTest, StopsARouteThatIsNotReadAndNoOther) {
  Lane& unread = Open(1);
  Lane& other = Open(2);
  uint64_t accepted = 0;
  for (int attempt = 0; attempt < 100; ++attempt) {
    if (TrySend(unread, accepted)) ++accepted;
    Idle();
    ASSERT_TRUE(TrySend(other, attempt));
    ASSERT_THAT(TryReceive(other), testing::Optional(attempt));
  }
  EXPECT_EQ(accepted, kSlots + kSlots / 2);
  EXPECT_TRUE(multiplexer_.HasFrame(MessageRoute(1)));
  EXPECT_FALSE(multiplexer_.HasFrame(MessageRoute(2)));
  for (uint64_t i = 0; i < accepted; ++i) EXPECT_THAT(TryReceive(unread), testing::Optional(i));
  Idle();
  EXPECT_TRUE(TrySend(unread, accepted));
}

}  // namespace
}  // namespace hccl
