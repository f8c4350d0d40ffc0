#include <sys/resource.h>

#include <algorithm>
#include <set>

#include "base/shared_heap.h"
#include "transport/conformance.h"
#include "transport/transports.h"

namespace hccl {
namespace {

StatusOr<std::unique_ptr<Transport>> Make(const LinkShape& shape, bool /*dialer*/) {
  return MakeShmTransport(shape);
}

INSTANTIATE_TEST_SUITE_P(Shm, LinkConformance,
                         testing::Values(TransportUnderTest{.name = "shm", .make = Make}),
                         NameOfTransport);

class ShmBuffers : public testing::Test, protected LinkPair {};

// As in an allreduce: each end sends half a window, answers the peer's, and reads the answers.
TEST_F(ShmBuffers, StayWithTheEndThatHasReadThem) {
  const LinkShape shape;
  ASSERT_OK(Create({.name = "shm", .make = Make}, shape));
  constexpr size_t kBytes = 4096;
  const std::array<Lane*, 2> lanes = {&dialer.lane(), &answerer.lane()};
  std::array<std::set<const std::byte*>, 2> read;
  int cold_sends = 0;
  for (int step = 0; step < 30; ++step) {
    if (step == 15) cold_sends = 0;
    for (size_t end = 0; end < 2; ++end) {
      for (int turn = 0; turn < shape.slots / 2; ++turn) {
        const Frame* frame = step % 3 > 0 ? lanes[end]->Peek() : nullptr;
        ASSERT_EQ(frame != nullptr, step % 3 > 0);
        if (step % 3 < 2) {
          const std::byte* slot = lanes[end]->Reserve(kBytes);
          ASSERT_NE(slot, nullptr);
          if (read[end].erase(slot) == 0) ++cold_sends;
          lanes[end]->Commit(LabelOf(1), kBytes);
        }
        if (frame == nullptr) continue;
        read[end].insert(frame->data);
        lanes[end]->Release();
      }
    }
  }
  EXPECT_EQ(cold_sends, 0);
}

TEST_F(ShmBuffers, HaveNoTunerOnlyWhileAMulticastFrameIsRead) {
  ASSERT_OK(Create({.name = "shm", .make = Make}, {}));
  constexpr size_t kBytes = 4096;
  std::byte* const buffer = dialer.zero_copy().multicast()->Acquire({.run = 1});
  ASSERT_NE(buffer, nullptr);
  std::ranges::copy(PayloadOf(1, kBytes), buffer);
  ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(1), {buffer, kBytes}));
  ASSERT_TRUE(IsFrame(answerer.lane().Peek(), 1, kBytes));
  EXPECT_EQ(answerer.lane().copy_tuner(), nullptr);
  answerer.lane().Release();
  EXPECT_NE(answerer.lane().copy_tuner(), nullptr);
}

class ShmZeroCopy : public testing::Test, protected LinkPair {
 protected:
  static constexpr size_t kBytes = 2 * kMinZeroCopyBytes;

  void SetUp() override {
    ASSERT_OK(Create({.name = "shm", .make = Make}, {}));
    memory_ = *SharedHeap::Get().Allocate(kBytes);
    std::ranges::copy(PayloadOf(1, kBytes), memory_.begin());
    ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(1), memory_));
  }
  void TearDown() override { SharedHeap::Get().Free(memory_.data()); }

  std::span<std::byte> memory_;
};

TEST_F(ShmZeroCopy, IsReadWhereItIs) {
  const Frame* frame = answerer.lane().Peek();
  ASSERT_TRUE(IsFrame(frame, 1, kBytes));
  ASSERT_TRUE(frame->in_peer_memory && answerer.zero_copy().peer_memory()->BeginRead());
  memory_[5] = ~memory_[5];
  EXPECT_EQ(frame->data[5], memory_[5]);
  PumpAWhile();
  EXPECT_FALSE(dialer.zero_copy().AllCompleted());
  EXPECT_TRUE(answerer.zero_copy().peer_memory()->ValidateRead());
  answerer.lane().Release();
  EXPECT_TRUE(dialer.zero_copy().AllCompleted());
}

TEST_F(ShmZeroCopy, CompletesInOrderWhileLaterSendsAreInFlight) {
  const uint64_t mark = dialer.zero_copy().sent();
  ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(1), memory_));
  EXPECT_EQ(dialer.zero_copy().completed(), mark - 1);
  ASSERT_TRUE(answerer.lane().Peek() != nullptr && answerer.zero_copy().peer_memory()->BeginRead());
  answerer.lane().Release();
  EXPECT_EQ(dialer.zero_copy().completed(), mark);
  EXPECT_FALSE(dialer.zero_copy().AllCompleted());
}

TEST_F(ShmZeroCopy, FallsBackToACopyWithNoHelpFromThePeer) {
  ASSERT_TRUE(answerer.lane().Peek()->in_peer_memory);
  ASSERT_TRUE(dialer.PumpUntil([&] { return dialer.zero_copy().AllCompleted(); }));
  std::ranges::fill(memory_, std::byte{0});
  EXPECT_FALSE(answerer.zero_copy().peer_memory()->BeginRead());
  EXPECT_TRUE(IsFrame(answerer.lane().Peek(), 1, kBytes));
  EXPECT_FALSE(answerer.lane().Peek()->in_peer_memory);
}

TEST_F(ShmZeroCopy, IsInvalidOnceItsLinkIsDestroyed) {
  ASSERT_TRUE(answerer.lane().Peek() != nullptr && answerer.zero_copy().peer_memory()->BeginRead());
  dialer.links.clear();
  EXPECT_FALSE(answerer.zero_copy().peer_memory()->ValidateRead());
  EXPECT_EQ(answerer.lane().Peek(), nullptr);
}

TEST_F(ShmZeroCopy, IsCopiedForAPeerThatIsOutOfDescriptors) {
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &before), 0);
  const rlimit none = {0, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &none), 0);
  const Frame* frame = answerer.lane().Peek();
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &before), 0);
  EXPECT_EQ(frame, nullptr);
  EXPECT_TRUE(Receive(answerer.lane(), 1, kBytes));
  EXPECT_FALSE(dialer.zero_copy().SavesCopy(memory_));
}

}  // namespace
}  // namespace hccl
