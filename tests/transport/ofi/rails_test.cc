// Striping and failover over several of the mock's NICs.
#include <algorithm>
#include <chrono>

#include "gmock/gmock.h"
#include "transport/ofi/on_mock.h"
#include "transport/traffic.h"

namespace hccl::ofi {
namespace {

using namespace std::chrono_literals;
using mock::Cut;
using testing::HasSubstr;

class OfiRails : public OfiOnMock {
 protected:
  static constexpr uint32_t kRecent = FI_VERSION(2, 6);

  // A provider whose name is "tcp" is one of sockets.
  Status ConnectRails(const std::string& provider, const std::vector<size_t>& gigabits = {100, 100},
                      std::chrono::milliseconds link_timeout = {}) {
    Settings settings = {.link_timeout = link_timeout};
    settings.socket_ifname = "nic";
    settings.ib_hca = "=nic0,nic1,nic2";
    const mock::Traits traits =
        provider == "efa" ? mock::Efa(kRecent) : mock::Traits{.queue_size = 64};
    return Connect(WithNics(traits, provider, gigabits), 1, settings);
  }
  // The watchdog makes this call while an operation waits.
  static void Wait(const End& end) { EXPECT_EQ(end.links[0]->health(), OkStatus()); }
  void WaitAtBothEnds() const {
    Wait(dialer);
    Wait(answerer);
  }
  static size_t ReadBy(const std::string& nic) {
    const auto found = mock::counts().bytes_read_by.find(nic);
    return found != mock::counts().bytes_read_by.end() ? found->second : 0;
  }
  uint64_t Retries() const {
    return dialer.links[0]->failover()->retries() + answerer.links[0]->failover()->retries();
  }

  void CutEachRailUnderTraffic(Cut how) {
    CheckedTraffic traffic(*this, kSmall, 1);
    for (const std::string nic : {"nic0", "nic1"}) {
      int passes = 0;
      const uint64_t retries = Retries();
      ASSERT_TRUE(traffic.Run(100, [&] {
        if (++passes == 10) mock::faults().cuts[nic] = how;
        WaitAtBothEnds();
      }));
      EXPECT_GT(Retries(), retries);
      mock::faults().cuts.clear();
      // Abandoned reads end now too, but they are no more than the lanes' windows.
      const size_t goal = ReadBy(nic) + 50 * kBytes;
      ASSERT_TRUE(Eventually([&] { return !traffic.Run(10) || ReadBy(nic) > goal; }));
      ASSERT_TRUE(traffic.Run(10));
    }
    dialer.links.clear();
    answerer.links.clear();
  }
  // The send completes, as one does that is in this host's socket.
  void SendAndLose() {
    mock::faults().alter = [](std::span<std::byte> message) { message[0] ^= std::byte{1}; };
    ASSERT_TRUE(TrySend(dialer.lane(), 0, 8));
    ASSERT_TRUE(dialer.PumpUntil([&] { return dialer.zero_copy().AllCompleted(); }));
    mock::faults().alter = nullptr;
  }
  // Cuts the NIC on which the answerer has posted its read of PostHalf's frame, and names it.
  std::string CutUnderARead() {
    PostHalf();
    int polls = 0;
    dialer.PumpUntil([&] { return ++polls > 100; });
    polls = 0;
    answerer.PumpUntil([&] { return ++polls > 100; });
    EXPECT_EQ(mock::counts().bytes_read, 0U);
    mock::faults().cuts[mock::counts().last_reader] = Cut::kSilent;
    return mock::counts().last_reader;
  }
};

TEST_F(OfiRails, LargeFramesAreSharedInProportionToSpeed) {
  ASSERT_OK(ConnectRails("cxi", {100, 200, 100}));
  for (int i = 0; i < 200; ++i) {
    ASSERT_TRUE(Send(dialer.lane(), i, kBytes));
    ASSERT_TRUE(Receive(answerer.lane(), i, kBytes));
  }
  EXPECT_NEAR(static_cast<double>(ReadBy("nic0")) / kBytes, 50, 2);
  EXPECT_NEAR(static_cast<double>(ReadBy("nic1")) / kBytes, 100, 2);
  EXPECT_NEAR(static_cast<double>(ReadBy("nic2")) / kBytes, 50, 2);
}

TEST_F(OfiRails, ATierChoosesTheRails) {
  const mock::Traits traits = WithNics({}, "tcp");
  Begin(traits);
  ASSERT_OK(Create(
      OnMock("", traits, {.tier_nics = "rack=nic1"}, {.nics_for = [](int) { return "nic1"; }}),
      kSmall));
  ASSERT_TRUE(Send(dialer.lane(), 0, kBytes));
  ASSERT_TRUE(Receive(answerer.lane(), 0, kBytes));
  EXPECT_EQ(ReadBy("nic1"), kBytes);
}

TEST_F(OfiRails, ANicThatCannotBeOpenedIsLeftOut) {
  testing::internal::CaptureStderr();
  const Status connected = Connect(WithNics({.broken_domain = "nic0"}, "cxi"));
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              HasSubstr("left out: cxi on nic0: fi_domain"));
  ASSERT_OK(connected);
  ASSERT_TRUE(Send(dialer.lane(), 0, kBytes));
  ASSERT_TRUE(Receive(answerer.lane(), 0, kBytes));
}

TEST_F(OfiRails, AStandbyTakesOverFromALoneNic) {
  const mock::Traits traits = WithNics(mock::Efa(kRecent), "efa");
  Begin(traits);
  const RailPlan plan = {.distance = [](const std::string& nic) { return nic == "nic0" ? 0 : 2; }};
  ASSERT_OK(Create(OnMock("", traits, {}, plan), kSmall));
  for (int i = 0; i < 8; ++i) {
    if (i == 4) mock::faults().cuts["nic0"] = Cut::kFailing;
    ASSERT_TRUE(Send(dialer.lane(), i, kBytes));
    ASSERT_TRUE(Receive(answerer.lane(), i, kBytes));
  }
  EXPECT_EQ(ReadBy("nic0"), 4 * kBytes);
  EXPECT_EQ(ReadBy("nic1"), 4 * kBytes);
}

TEST_F(OfiRails, ResultsAreExactWhileRailsFailWithErrors) {
  for (const char* provider : {"cxi", "efa"}) {
    ASSERT_OK(ConnectRails(provider));
    CutEachRailUnderTraffic(Cut::kFailing);
  }
}

TEST_F(OfiRails, ResultsAreExactWhileRailsGoSilent) {
  ASSERT_OK(ConnectRails("tcp"));
  CutEachRailUnderTraffic(Cut::kSilent);
}

// The provider goes on with the read when the rail returns.
TEST_F(OfiRails, AReadThatWasGivenUpTouchesNoMemoryOfTheUser) {
  ASSERT_OK(ConnectRails("tcp"));
  const std::string nic = CutUnderARead();
  EXPECT_FALSE(dialer.zero_copy().SavesCopy(source))
      << "the provider may serve the read at any time";
  ASSERT_TRUE(PumpUntil([&] {
    WaitAtBothEnds();
    return answerer.lane().Peek() != nullptr && dialer.zero_copy().AllCompleted();
  }));
  ASSERT_EQ(answerer.links[0]->failover()->retries(), 1U);
  ASSERT_TRUE(Receive(answerer.lane(), 1, kBytes));
  for (const End* end : {&dialer, &answerer}) ASSERT_OK(end->transport->registry()->Deregister(1));
  std::ranges::fill(destination, std::byte{7});
  // Later frames take the answerer's free buffers, and then the dialer's buffers change.
  for (const int lane : {0, 1}) {
    for (int i = 0; i < kSmall.slots; ++i)
      ASSERT_TRUE(Send(dialer.lane(lane), 10 * lane + 2 + i, kBytes));
    ASSERT_TRUE(PumpUntil([&] { return dialer.zero_copy(lane).AllCompleted(); }));
  }

  mock::faults().cuts.clear();
  ASSERT_TRUE(PumpUntil([&] { return ReadBy(nic) == kBytes; }));
  EXPECT_EQ(std::ranges::count(destination, std::byte{7}), kBytes);
  for (const int lane : {0, 1}) {
    for (int i = 0; i < kSmall.slots; ++i)
      ASSERT_TRUE(Receive(answerer.lane(lane), 10 * lane + 2 + i, kBytes));
  }
}

TEST_F(OfiRails, AReadIntoPlaceIsMadeAgainOnlyOnceTheProviderHasEndedIt) {
  ASSERT_OK(ConnectRails("cxi"));
  const std::string nic = CutUnderARead();
  // One of these is read on the same rail, and so arrives only after that has been given up.
  for (const int i : {2, 3}) ASSERT_TRUE(TrySend(answerer.lane(1), i, kBytes));
  ASSERT_TRUE(PumpUntil([&] {
    WaitAtBothEnds();
    return answerer.zero_copy(1).AllCompleted();
  }));
  PumpAWhile();
  EXPECT_EQ(answerer.lane().Peek(), nullptr);
  EXPECT_EQ(ResultOf(answerer.transport->registry()->Deregister(1)), hcclInvalidUsage);

  mock::faults().cuts[nic] = Cut::kFailing;
  const Frame* frame = Await(answerer.lane());
  ASSERT_TRUE(IsFrame(frame, 1, kBytes));
  EXPECT_EQ(frame->data, destination.data());
  EXPECT_EQ(ReadBy(nic), 0U);
}

TEST_F(OfiRails, APeerThatMakesNoCallFailsNoPath) {
  ASSERT_OK(ConnectRails("tcp"));
  ASSERT_TRUE(TrySend(dialer.lane(), 0, kBytes));
  const auto end = RunningClock::now() + 3500ms;
  dialer.PumpUntil([&] {
    Wait(dialer);
    return RunningClock::now() > end;
  });
  ASSERT_TRUE(Receive(answerer.lane(), 0, kBytes));
  PumpAWhile();
  EXPECT_EQ(Retries(), 0U);
}

TEST_F(OfiRails, TheLastPathIsGivenLongerToAnswer) {
  ASSERT_OK(ConnectRails("tcp", {100}));
  mock::faults().cuts["nic0"] = Cut::kSilent;
  ASSERT_TRUE(TrySend(dialer.lane(), 0, 8));
  const auto end = RunningClock::now() + 2500ms;
  PumpUntil([&] {
    WaitAtBothEnds();
    return RunningClock::now() > end;
  });
  mock::faults().cuts.clear();
  ASSERT_TRUE(Receive(answerer.lane(), 0, 8));
  EXPECT_EQ(dialer.links[0]->failover()->outage(), OkStatus());
  EXPECT_EQ(Retries(), 0U);
}

// When a connection is reset, ofi_rxm makes it again and reports nothing of the sends that it held.
TEST_F(OfiRails, AFrameThatTheProviderLosesWithoutAnErrorIsSentAgain) {
  ASSERT_OK(ConnectRails("tcp", {100}, 3s));
  SendAndLose();
  ASSERT_TRUE(PumpUntil([&] {
    Wait(answerer);
    return answerer.lane().Peek() != nullptr;
  }));
  ASSERT_TRUE(Receive(answerer.lane(), 0, 8));
}

TEST_F(OfiRails, ClosingWaitsForFramesThatASilentRailHolds) {
  ASSERT_OK(ConnectRails("tcp"));
  SendAndLose();
  mock::faults().cuts["nic1"] = Cut::kSilent;  // Between ranks 0 and 1, it has the small frames.
  ASSERT_TRUE(PumpUntil([&] { return dialer.links[0]->Delivered(); }));
  dialer.links.clear();
  PumpAWhile();
  EXPECT_TRUE(IsFrame(answerer.lane().Peek(), 0, 8));
}

TEST_F(OfiRails, WithNoRailLeftTheErrorNamesThemAll) {
  for (const std::vector<size_t>& gigabits : {std::vector<size_t>{100}, {100, 100}}) {
    ASSERT_OK(ConnectRails("tcp", gigabits, 1s));
    mock::faults().cuts = {{"nic0", Cut::kSilent}, {"nic1", Cut::kSilent}};
    ASSERT_TRUE(TrySend(answerer.lane(), 0, 8));
    const std::string message = AwaitBreak(answerer);
    EXPECT_THAT(message, HasSubstr("no path to rank 0"));
    EXPECT_THAT(message, HasSubstr("the rail from nic0 to rank 0's nic0 failed"));
    EXPECT_EQ(message.find("the rail from nic1") != std::string::npos, gigabits.size() > 1);
  }
}

}  // namespace
}  // namespace hccl::ofi
