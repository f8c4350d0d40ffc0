// Frames, credits, set-up, sleeping and closing. Zero copy is in conformance_direct.cc.
#include "transport/conformance.h"

#include <algorithm>
#include <vector>

namespace hccl {

void LinkConformance::SetUp() {
  if (GetParam().socket == SocketKind::kIpv6 && !HasIpv6Loopback()) {
    GTEST_SKIP() << "this host has no IPv6 loopback address";
  }
  const std::string missing = GetParam().missing ? GetParam().missing() : "";
  if (!missing.empty()) GTEST_SKIP() << missing;
}

namespace {

TEST_P(LinkConformance, StartsEmptyIdleAndHealthy) {
  ASSERT_OK(Connect());
  PumpAWhile();
  for (const End* end : {&dialer, &answerer}) {
    ASSERT_OK(end->links[0]->health());
    for (int lane = 0; lane < kShape.lanes; ++lane) {
      EXPECT_EQ(end->lane(lane).Peek(), nullptr);
      EXPECT_TRUE(end->zero_copy(lane).AllCompleted());
    }
    EXPECT_TRUE(end->PumpUntil([&] { return !end->transport->Poll(); }));
  }
}

TEST_P(LinkConformance, HasCapabilitiesThatFitTogether) {
  ASSERT_OK(Connect());
  const ZeroCopy* zero_copy = dialer.lane().zero_copy();
  ASSERT_NE(zero_copy, nullptr);
  EXPECT_NE(zero_copy->receives() == nullptr, zero_copy->peer_memory() == nullptr);
  const MemoryRegistry* registry = dialer.transport->registry();
  EXPECT_EQ(dialer.lane().device_access() != nullptr,
            registry != nullptr && registry->device_registry() != nullptr);
}

TEST_P(LinkConformance, CountsCommittedFramesAsSentAndThenCompleted) {
  ASSERT_OK(Connect());
  ZeroCopy& zero_copy = dialer.zero_copy();
  const uint64_t first = zero_copy.sent();
  for (int i = 0; i < kShape.slots; ++i) ASSERT_TRUE(Send(dialer.lane(), i, kShape.slot_bytes));
  ASSERT_EQ(zero_copy.sent(), first + kShape.slots);
  uint64_t completed = 0;
  EXPECT_TRUE(PumpUntil([&] {
    const uint64_t before = std::exchange(completed, zero_copy.completed());
    EXPECT_LE(before, completed);
    return completed == zero_copy.sent();
  }));
}

TEST_P(LinkConformance, CarriesEverySmallSizeAndTheLargestAligned) {
  ASSERT_OK(Connect());
  std::vector<size_t> sizes;
  for (size_t size = 0; size <= 520; ++size) sizes.push_back(size);
  for (size_t size = 1024; size < kShape.slot_bytes; size *= 2) {
    sizes.insert(sizes.end(), {size - 24, size - 1, size, size + 1});
  }
  sizes.insert(sizes.end(), {kShape.slot_bytes - 1, kShape.slot_bytes, 0});
  // Several at a time, so that frames follow ones of odd sizes.
  for (size_t first = 0; first < sizes.size(); first += 5) {
    const size_t end = std::min(first + 5, sizes.size());
    for (size_t i = first; i < end; ++i) ASSERT_TRUE(Send(dialer.lane(), i, sizes[i]));
    for (size_t i = first; i < end; ++i) {
      const Frame* frame = Await(answerer.lane());
      ASSERT_TRUE(IsFrame(frame, i, sizes[i]));
      ASSERT_EQ(reinterpret_cast<uintptr_t>(frame->data) % 8, 0U) << sizes[i];
      answerer.lane().Release();
    }
  }
}

TEST_P(LinkConformance, ReserveMayBeRepeated) {
  ASSERT_OK(Connect());
  for (int i = 0; i < 2 * kShape.slots; ++i) ASSERT_NE(dialer.lane().Reserve(100), nullptr);
  PumpAWhile();
  EXPECT_EQ(answerer.lane().Peek(), nullptr);
  ASSERT_TRUE(TrySend(dialer.lane(), 1, 100));
  ASSERT_TRUE(Receive(answerer.lane(), 1, 100));
  PumpAWhile();
  EXPECT_EQ(answerer.lane().Peek(), nullptr);
}

TEST_P(LinkConformance, AFrameStaysPutUntilReleased) {
  ASSERT_OK(Connect());
  ASSERT_TRUE(Send(dialer.lane(0), 0, 3000));
  const Frame* frame = Await(answerer.lane(0));
  ASSERT_NE(frame, nullptr);
  const Frame held = *frame;
  for (int i = 1; i < kShape.slots; ++i) ASSERT_TRUE(Send(dialer.lane(0), i, 3000));
  for (int i = 0; i < 100; ++i) {
    ASSERT_TRUE(Send(dialer.lane(1), 100 + i, 3000));
    ASSERT_TRUE(Receive(answerer.lane(1), 100 + i, 3000));
  }
  EXPECT_TRUE(IsFrame(&held, 0, 3000));
  EXPECT_TRUE(IsFrame(answerer.lane(0).Peek(), 0, 3000));
}

TEST_P(LinkConformance, HasItsSlotsAndFlushReturnsThemAll) {
  for (const int slots : {1, 3, 16}) {
    ASSERT_OK(Connect({.lanes = 1, .slots = slots, .slot_bytes = 1000}));
    // A single release must come back too, though it is not worth a message to a busy link.
    for (const int burst : {slots, 1, slots, 1, 1, slots}) {
      SCOPED_TRACE(testing::Message() << burst << " frames in " << slots << " slots");
      for (int i = 0; i < burst; ++i) {
        ASSERT_TRUE(dialer.PumpUntil([&] { return TrySend(dialer.lane(), i, 40); }));
      }
      for (int i = 0; i < burst; ++i) ASSERT_TRUE(Receive(answerer.lane(), i, 40));
      answerer.transport->Flush();
    }
  }
}

TEST_P(LinkConformance, NeverHasMoreOutstandingThanTwiceItsSlots) {
  ASSERT_OK(Connect());
  int sent = 0;
  for (int released = 0; released < 3 * kShape.slots; ++released) {
    for (int round = 0; round < 20; ++round) {
      while (TrySend(dialer.lane(), sent, 8)) ASSERT_LE(++sent - released, 2 * kShape.slots);
      dialer.transport->Flush();
      answerer.transport->Poll();
      answerer.transport->Flush();
      dialer.transport->Poll();
    }
    if (sent == released) {
      ASSERT_TRUE(Send(dialer.lane(), sent++, 8));
    }
    ASSERT_TRUE(Receive(answerer.lane(), released, 8));
  }
}

TEST_P(LinkConformance, FullLanesDoNotHoldUpAnother) {
  ASSERT_OK(Connect());
  for (int i = 0; i < kShape.slots; ++i) {
    ASSERT_TRUE(Send(dialer.lane(0), i, kShape.slot_bytes));
    ASSERT_TRUE(Send(dialer.lane(2), 50 + i, kShape.slot_bytes));
  }
  for (int i = 100; i < 100 + 5 * kShape.slots; ++i) {
    ASSERT_TRUE(Send(dialer.lane(1), i, 5000));
    ASSERT_TRUE(Receive(answerer.lane(1), i, 5000));
    ASSERT_TRUE(Send(answerer.lane(0), i, 16));
    ASSERT_TRUE(Receive(dialer.lane(0), i, 16));
  }
  for (int i = 0; i < kShape.slots; ++i) {
    ASSERT_TRUE(Receive(answerer.lane(2), 50 + i, kShape.slot_bytes));
    ASSERT_TRUE(Receive(answerer.lane(0), i, kShape.slot_bytes));
  }
}

TEST_P(LinkConformance, EveryLaneOfSeveralLinksFillsInBothDirections) {
  constexpr int kLinks = 4;
  static constexpr LinkShape kSmall{.lanes = 2, .slots = 4, .slot_bytes = 20000};
  ASSERT_OK(Connect(kSmall, kLinks));
  const auto for_each_frame = [&](const auto& step) {
    int number = 0;
    for (int slot = 0; slot < kSmall.slots; ++slot) {
      for (int link = 0; link < kLinks; ++link) {
        for (int lane = 0; lane < kSmall.lanes; ++lane) {
          ASSERT_TRUE(step(dialer.lane(lane, link), answerer.lane(lane, link), number++));
          ASSERT_TRUE(step(answerer.lane(lane, link), dialer.lane(lane, link), number++));
        }
      }
    }
  };
  for (int round = 0; round < 2 && !HasFailure(); ++round) {
    for_each_frame([&](Lane& from, Lane&, int n) { return Send(from, n, kSmall.slot_bytes); });
    for_each_frame([&](Lane&, Lane& to, int n) { return Receive(to, n, kSmall.slot_bytes); });
  }
}

TEST_P(LinkConformance, CountersWrap) {
  constexpr int kSlots = 7;  // Not a factor of any power of two.
  ASSERT_OK(Connect({.lanes = 1, .slots = kSlots, .slot_bytes = 64}));
  const int frames = GetParam().slow ? 600 : 66000;
  for (int first = 0; first < frames; first += kSlots) {
    for (int i = first; i < first + kSlots; ++i) ASSERT_TRUE(Send(dialer.lane(), i, i % 65));
    for (int i = first; i < first + kSlots; ++i) ASSERT_TRUE(Receive(answerer.lane(), i, i % 65));
  }
}

TEST_P(LinkConformance, ACompletedSenderNeedsNoFurtherCall) {
  ASSERT_OK(Connect());
  for (int i = 0; i < kShape.slots; ++i) ASSERT_TRUE(Send(dialer.lane(), i, kShape.slot_bytes));
  ASSERT_TRUE(PumpUntil([&] { return dialer.zero_copy().AllCompleted(); }));
  for (int i = 0; i < kShape.slots; ++i) {
    ASSERT_TRUE(answerer.PumpUntil([&] { return answerer.lane().Peek() != nullptr; }));
    ASSERT_TRUE(Receive(answerer.lane(), i, kShape.slot_bytes));
  }
}

TEST_P(LinkConformance, FramesMayComeBeforeTheAnswererStarts) {
  ASSERT_OK(Connect(kShape, 0));
  StatusOr<Fd> socket = AddUnstartedLink();
  ASSERT_OK(socket.status());
  for (int i = 0; i < kShape.slots; ++i) ASSERT_TRUE(Send(dialer.lane(1), i, i * size_t{999}));
  PumpAWhile();
  ASSERT_OK(answerer.links[0]->Start(*std::move(socket)));
  for (int i = 0; i < kShape.slots; ++i) ASSERT_TRUE(Receive(answerer.lane(1), i, i * size_t{999}));
}

TEST_P(LinkConformance, LinksMayBeDestroyedAtAnyStageWithoutHarmToOthers) {
  ASSERT_OK(Connect());
  ASSERT_OK(dialer.transport->Open(/*peer=*/1, /*dialer=*/true).status());
  ASSERT_OK(answerer.transport->Open(/*peer=*/0, /*dialer=*/false).status());
  ASSERT_OK(AddUnstartedLink().status());
  ASSERT_OK(AddLink());
  ASSERT_TRUE(Send(answerer.lane(0, 2), 1, 5000));
  ASSERT_NE(Await(dialer.lane(0, 2)), nullptr);
  ASSERT_TRUE(Send(dialer.lane(0, 2), 2, 5000));  // It is never flushed.
  ASSERT_NE(dialer.lane(1, 2).Reserve(5000), nullptr);
  dialer.links.resize(1);
  answerer.links.resize(1);

  ASSERT_OK(AddLink());
  for (int i = 0; i < 4 * kShape.slots; ++i) {
    ASSERT_TRUE(Send(dialer.lane(0, i % 2), i, 5000));
    ASSERT_TRUE(Receive(answerer.lane(0, i % 2), i, 5000));
  }
}

TEST_P(LinkConformance, RefusesAGreetingThatIsNotOne) {
  ASSERT_OK(Connect(kShape, 0));
  for (const char* bytes : {"", "hello"}) {
    StatusOr<std::unique_ptr<Link>> link = answerer.transport->Open(/*peer=*/0, /*dialer=*/false);
    ASSERT_OK(link.status());
    EXPECT_FALSE((*link)->Accept({.bytes = bytes}).ok());
  }
}

TEST_P(LinkConformance, AFrameWakesASleeperEveryTime) {
  ASSERT_OK(Connect(kShape, 2));
  for (int i = 0; i < 4; ++i) {
    const End& sleeper = i < 2 ? answerer : dialer;
    const End& sender = i < 2 ? dialer : answerer;
    Lane& from = sender.lane(0, i % 2);
    Lane& to = sleeper.lane(0, i % 2);
    ASSERT_TRUE(sleeper.FallAsleep());
    ASSERT_EQ(to.Peek(), nullptr);
    ASSERT_TRUE(TrySend(from, i, 8));
    sender.transport->Flush();
    ASSERT_TRUE(sender.PumpUntil([&] { return from.zero_copy()->AllCompleted(); }));
    // The last check of one lane must not swallow another lane's wake-up.
    ASSERT_EQ(sleeper.lane(1, i % 2).Peek(), nullptr);
    sleeper.transport->Flush();
    ASSERT_TRUE(Readable(sleeper.transport->wake_fd(), kTestTimeout));
    ASSERT_TRUE(Receive(to, i, 8));
  }
}

TEST_P(LinkConformance, ACreditWakesASleeper) {
  ASSERT_OK(Connect());
  int sent = 0;
  while (TrySend(dialer.lane(), sent, 8)) ASSERT_LE(++sent, 2 * kShape.slots);
  ASSERT_TRUE(PumpUntil([&] { return dialer.zero_copy().AllCompleted(); }));
  ASSERT_TRUE(dialer.FallAsleep());
  ASSERT_EQ(dialer.lane().Reserve(8), nullptr);
  ASSERT_FALSE(dialer.zero_copy().PostSend(LabelOf(0), PayloadOf(0, 8)));
  for (int i = 0; i < sent; ++i) {
    ASSERT_TRUE(answerer.PumpUntil([&] { return answerer.lane().Peek() != nullptr; }));
    answerer.lane().Release();
  }
  answerer.transport->Flush();
  ASSERT_TRUE(Readable(dialer.transport->wake_fd(), kTestTimeout));
  EXPECT_TRUE(dialer.PumpUntil([&] { return dialer.lane().Reserve(8) != nullptr; }));
}

TEST_P(LinkConformance, UnreadFramesDoNotKeepItAwake) {
  ASSERT_OK(Connect());
  for (int i = 0; i < kShape.slots; ++i) ASSERT_TRUE(Send(dialer.lane(), i, 9000));
  ASSERT_TRUE(PumpUntil([&] { return dialer.zero_copy().AllCompleted(); }));
  EXPECT_TRUE(answerer.FallAsleep());
  EXPECT_TRUE(dialer.FallAsleep());
  for (int i = 0; i < kShape.slots; ++i) ASSERT_TRUE(Receive(answerer.lane(), i, 9000));
}

TEST_P(LinkConformance, DeliveredFramesOutliveTheirSender) {
  ASSERT_OK(Connect());
  // The sender closes with this unread, which makes a socket reset its connection.
  ASSERT_TRUE(Send(answerer.lane(1), 9, 8));
  for (int i = 0; i < 4; ++i) ASSERT_TRUE(Send(dialer.lane(), i, 100));
  ASSERT_TRUE(dialer.PumpUntil([&] { return dialer.links[0]->Delivered(); }));
  answerer.transport->Flush();
  dialer.links.clear();

  // Writing to the closed link raises no SIGPIPE, and loses nothing that had come.
  for (int i = 0; i < 3; ++i) {
    TrySend(answerer.lane(2), i, 100);
    answerer.transport->Flush();
  }
  ASSERT_TRUE(PumpUntil([&] { return !answerer.links[0]->health().ok(); }));
  for (int i = 0; i < 4; ++i) ASSERT_TRUE(Receive(answerer.lane(), i, 100));
  PumpAWhile();
  EXPECT_EQ(answerer.lane().Peek(), nullptr);
  EXPECT_TRUE(answerer.zero_copy().AllCompleted())
      << "credits that nobody wants must not hold a lane up";
}

TEST_P(LinkConformance, ABrokenLinkStallsQuietlyAndSparesTheOthers) {
  ASSERT_OK(Connect(kShape, 2));
  answerer.links[0].reset();
  ASSERT_TRUE(PumpUntil([&] { return !dialer.links[0]->health().ok(); }));
  EXPECT_EQ(ResultOf(dialer.links[0]->health()), hcclRemoteError) << dialer.links[0]->health();
  for (int sent = 0; TrySend(dialer.lane(), sent, 100);) ASSERT_LE(++sent, 2 * kShape.slots);
  EXPECT_TRUE(dialer.FallAsleep());

  ASSERT_TRUE(Send(answerer.lane(0, 1), 1, 100));
  ASSERT_TRUE(Receive(dialer.lane(0, 1), 1, 100));
  ASSERT_OK(dialer.links[1]->health());
}

}  // namespace
}  // namespace hccl
