// Verbs links on several rails of the mock: finding them, striping, and failing over.
#include <filesystem>
#include <fstream>
#include <optional>
#include <thread>

#include "gmock/gmock.h"
#include "transport/conformance.h"
#include "transport/route.h"
#include "transport/traffic.h"
#include "transport/verbs/mock.h"
#include "transport/verbs/transport.h"

namespace hccl::verbs {
namespace {

// The dialer's devices, d0 and so on, and then the answerer's, a0 and so on.
std::vector<mock::DeviceSpec> RailDevices(int dialers, int answerers) {
  std::vector<mock::DeviceSpec> devices;
  for (int i = 0; i < dialers + answerers; ++i) {
    devices.push_back(mock::RoceDevice(
        i < dialers ? absl::StrFormat("d%d", i) : absl::StrFormat("a%d", i - dialers), 1));
    devices.back().ports[0].gids = {{3, {absl::StrFormat("::ffff:192.0.2.%d", i + 1)}}};
  }
  return devices;
}

std::string ExactNames(const std::vector<mock::DeviceSpec>& devices, const std::string& prefix) {
  std::string filter = "=";
  for (const mock::DeviceSpec& each : devices) {
    if (each.name.starts_with(prefix)) filter += each.name + ",";
  }
  return filter;
}

// With "=" for HCCL_IB_HCA, each end names its devices exactly.
TransportUnderTest OnRails(const std::vector<mock::DeviceSpec>& devices, const Settings& settings,
                           const RailPlan& plan = {}) {
  const auto make = [=](const LinkShape& shape, bool dialer) {
    if (mock::OpenDevices() == 0) mock::Install(devices);
    Settings own = settings;
    own.ib_hca = dialer ? "d" : "a";
    if (settings.ib_hca == "=") own.ib_hca = ExactNames(devices, own.ib_hca);
    RailPlan placed = plan;
    placed.rank = dialer ? 0 : 1;
    return VerbsTransport::Make(mock::TheLibrary(), shape, own, placed);
  };
  return {.name = "rails", .make = make, .slow = true, .finds_paths = true};
}

Settings WithQueuePairs(int count) {
  Settings settings = DefaultSettings();
  settings.ib_queue_pairs = count;
  return settings;
}

INSTANTIATE_TEST_SUITE_P(VerbsBonded, LinkConformance,
                         testing::Values(OnRails(RailDevices(3, 2), WithQueuePairs(2))),
                         NameOfTransport);

class VerbsRails : public testing::Test, public LinkPair {
 protected:
  static constexpr LinkShape kLinks{.lanes = 2, .slots = 8, .slot_bytes = 20000};

  void SetUp() override { testing::internal::CaptureStderr(); }
  void TearDown() override {
    for (End* end : {&dialer, &answerer}) {
      end->links.clear();
      end->transport.reset();
    }
    EXPECT_EQ(mock::OpenDevices(), 0);
    testing::internal::GetCapturedStderr();
  }

  Status Connect(const std::vector<mock::DeviceSpec>& devices, const RailPlan& plan = {}) {
    HCCL_RETURN_IF_ERROR(Create(OnRails(devices, settings, plan), kLinks));
    traffic.emplace(*this, kLinks, 1);
    return OkStatus();
  }

  static size_t BytesOn(int device) {
    return mock::CountersOf(device).sent_bytes + mock::CountersOf(device).read_bytes;
  }
  // Runs traffic until the device has carried large frames.
  bool ComesIntoUse(int device) {
    const size_t enough = BytesOn(device) + 2 * kLinks.slot_bytes;
    return Eventually([&] { return !traffic->Run(20) || BytesOn(device) > enough; }) &&
           BytesOn(device) > enough;
  }

  // All that has been logged so far.
  const std::string& Warnings() {
    warnings_ += testing::internal::GetCapturedStderr();
    testing::internal::CaptureStderr();
    return warnings_;
  }
  bool AwaitWarning(const char* text) {
    return PumpUntil([&] { return Warnings().find(text) != std::string::npos; });
  }

  Settings settings = DefaultSettings();
  std::optional<CheckedTraffic> traffic;

 private:
  std::string warnings_;
};

TEST_F(VerbsRails, ANearManagementNicStandsByForAFarFastOne) {
  std::vector devices = RailDevices(2, 2);
  devices[0].ports[0].speed = devices[2].ports[0].speed = 2;
  ASSERT_OK(Connect(devices, {.distance = [](const std::string& nic) { return nic[1] - '0'; }}));
  ASSERT_TRUE(ComesIntoUse(1));
  EXPECT_EQ(BytesOn(0), 0U);
  mock::Cut(1, /*down=*/true);
  EXPECT_TRUE(ComesIntoUse(0));
}

TEST_F(VerbsRails, APortWhoseQueuesCannotBeMadeIsLeftOut) {
  std::vector devices = RailDevices(2, 1);
  devices[0].creates_completion_queues = false;
  ASSERT_OK(Connect(devices));
  EXPECT_TRUE(ComesIntoUse(1));
  EXPECT_TRUE(AwaitWarning("verbs leaves out d0:1: cannot create a completion queue"));
}

TEST_F(VerbsRails, ABondHasAQueuePairForEachMember) {
  const std::string sysfs = absl::StrFormat("%s/hccl-bond-%d", testing::TempDir(), getpid());
  const std::string bonding = sysfs + "/device/net/eth0/master/bonding";
  std::filesystem::create_directories(bonding);
  std::ofstream(bonding + "/slaves") << "eth0 eth1\n";
  std::vector devices = RailDevices(1, 1);
  devices[1].sysfs_folder = sysfs;
  const Status connected = Connect(devices);
  std::filesystem::remove_all(sysfs);
  ASSERT_OK(connected);
  ASSERT_TRUE(ComesIntoUse(0));
  EXPECT_TRUE(PumpUntil(
      [] { return mock::CountersOf(0).queue_pairs == 2 && mock::CountersOf(1).queue_pairs == 2; }));
}

TEST_F(VerbsRails, TwelveNamedRailsCarryBytesInProportionToTheirSpeeds) {
  constexpr int kRails = 12;
  settings.ib_hca = "=";
  settings.ib_queue_pairs = 2;
  std::vector devices = RailDevices(kRails, kRails);
  devices[1].ports[0].speed = 32;           // A quarter of the others'.
  devices[kRails + 2].ports[0].speed = 64;  // Half, at the far end.
  ASSERT_OK(Connect(devices));
  for (int i = 0; i < kRails; ++i) ASSERT_TRUE(ComesIntoUse(i));
  std::vector<double> bytes(kRails);
  for (int i = 0; i < kRails; ++i) bytes[i] = -static_cast<double>(BytesOn(i));
  ASSERT_TRUE(traffic->Run(1000));
  for (int i = 0; i < kRails; ++i) bytes[i] += static_cast<double>(BytesOn(i));
  for (int i = 0; i < kRails; ++i) {
    EXPECT_NEAR(bytes[i] / bytes[0], i == 1 ? 0.25 : i == 2 ? 0.5 : 1, 0.1) << i;
    EXPECT_EQ(mock::CountersOf(i).queue_pairs, 2U);
  }
  EXPECT_EQ(Warnings(), "");
}

TEST_F(VerbsRails, RailsThatAreWiredCrosswiseAreFound) {
  std::vector devices = RailDevices(3, 3);
  for (int i = 0; i < 6; ++i) devices[i].network = std::array{0, 1, 2, 2, 0, 1}[i];
  ASSERT_OK(Connect(devices));
  for (int i = 0; i < 6; ++i) EXPECT_TRUE(ComesIntoUse(i)) << i;
  EXPECT_EQ(Warnings(), "");
}

TEST_F(VerbsRails, AFrameThatADyingNicAcknowledgedIsSentAgain) {
  ASSERT_OK(Connect(RailDevices(1, 1)));
  PumpAWhile();
  // The receiver takes it for a probe, and so never has the frame.
  mock::Tamper([](std::span<std::byte> message) { message[0] = static_cast<std::byte>(kProbe); });
  ASSERT_TRUE(TrySend(dialer.lane(), 0, 1000));
  PumpAWhile();
  ASSERT_EQ(answerer.lane().Peek(), nullptr);
  mock::Cut(1, /*down=*/true);
  ASSERT_TRUE(PumpUntil([&] { return !dialer.links[0]->failover()->outage().ok(); }));
  mock::Mend(1);
  EXPECT_TRUE(Receive(answerer.lane(), 0, 1000));
}

TEST_F(VerbsRails, ALatePacketOfAFailedWriteCannotReachMemoryThatHasBeenReused) {
  ASSERT_OK(Connect(RailDevices(2, 2)));
  ASSERT_TRUE(ComesIntoUse(0) && ComesIntoUse(1));
  std::vector<std::byte> destination(2 * kLinks.slot_bytes);
  ASSERT_OK(answerer.transport->registry()->Register(1, destination));
  PumpAWhile();
  for (const int i : {0, 1}) {
    PostRecv(answerer.lane(), i, LabelOf(i),
             std::span(destination).subspan(i * kLinks.slot_bytes, kLinks.slot_bytes));
  }
  PumpAWhile();
  // The news of the failure takes the side channel, which the answerer is slow to read.
  mock::Cut(0);
  for (const int i : {0, 1}) ASSERT_TRUE(TrySend(dialer.lane(), i, kLinks.slot_bytes));
  auto& receiver = static_cast<VerbsTransport&>(*answerer.transport);
  for (const int i : {0, 1}) {
    ASSERT_TRUE(dialer.PumpUntil([&] {
      receiver.TakeCompletions();
      receiver.common().network.FetchOverdue();
      receiver.Flush();
      return answerer.lane().Peek() != nullptr;
    }));
    ASSERT_TRUE(IsFrame(answerer.lane().Peek(), i, kLinks.slot_bytes));
    answerer.lane().Release();
  }
  ASSERT_GT(dialer.links[0]->failover()->retries(), 0U);
  std::ranges::fill(destination, std::byte{});
  mock::DeliverDelayedWrites();
  EXPECT_EQ(std::ranges::count(destination, std::byte{}), std::ssize(destination));
  ASSERT_OK(answerer.transport->registry()->Deregister(1));
}

TEST_F(VerbsRails, TimeForWhichTheProcessIsStoppedIsNoPartOfAnOutage) {
  settings.link_timeout = std::chrono::seconds(1);
  ASSERT_OK(Connect(RailDevices(1, 1)));
  ASSERT_TRUE(traffic->Run(10));
  mock::Cut(0, /*down=*/true);
  ASSERT_TRUE(PumpUntil([&] { return !dialer.links[0]->failover()->outage().ok(); }));
  // No thread reads the clock meanwhile, which is all that shows of a stop.
  std::this_thread::sleep_for(std::chrono::milliseconds(1100));
  mock::Mend(0);
  EXPECT_TRUE(traffic->Run(10));
  EXPECT_EQ(dialer.links[0]->health(), OkStatus());
}

TEST_F(VerbsRails, ARailThatReachesNothingIsNamed) {
  std::vector devices = RailDevices(2, 2);
  devices[1].network = 1;
  devices[3].network = 2;
  ASSERT_OK(Connect(devices));
  EXPECT_TRUE(AwaitWarning("the rail from d1:1 to rank 1's a1:1 is not used"));
  EXPECT_TRUE(traffic->Run(50));
}

TEST_F(VerbsRails, ARailThatDropsOnlyLargePacketsIsNotUsed) {
  std::vector devices = RailDevices(2, 2);
  for (const int device : {1, 3}) devices[device].switch_mtu = 1024;
  ASSERT_OK(Connect(devices));
  EXPECT_TRUE(AwaitWarning("the rail from d1:1 to rank 1's a1:1 is not used"));
  EXPECT_TRUE(traffic->Run(50));
  EXPECT_EQ(dialer.links[0]->failover()->retries() + answerer.links[0]->failover()->retries(), 0U);
}

TEST_F(VerbsRails, IfTheOnlyRailDropsLargePacketsTheLinkGivesUp) {
  settings.link_timeout = std::chrono::milliseconds(300);
  std::vector devices = RailDevices(1, 1);
  devices[1].switch_mtu = 1024;
  ASSERT_OK(Connect(devices));
  ASSERT_TRUE(TrySend(answerer.lane(), 0, kLinks.slot_bytes));
  ASSERT_TRUE(PumpUntil([&] { return !dialer.links[0]->health().ok(); }));
  EXPECT_THAT(Warnings(), testing::Not(testing::HasSubstr("works again")));
}

TEST_F(VerbsRails, AFarNicStandsByUntilTheNearOneFails) {
  ASSERT_OK(Connect(RailDevices(2, 2),
                    {.distance = [](const std::string& nic) { return nic[1] == '1' ? 0 : 2; }}));
  ASSERT_TRUE(ComesIntoUse(1));
  const size_t before = BytesOn(0);
  EXPECT_EQ(before, 0U);
  mock::Cut(1);
  ASSERT_TRUE(ComesIntoUse(0));
  mock::Mend(1);
  ASSERT_TRUE(ComesIntoUse(1));
  const size_t meanwhile = BytesOn(0);
  ASSERT_TRUE(traffic->Run(50));
  EXPECT_EQ(BytesOn(0), meanwhile);
}

TEST_F(VerbsRails, ARailThatDiesIsNamedAndUsedAgainWhenItReturns) {
  ASSERT_OK(Connect(RailDevices(2, 2)));
  for (const bool down : {false, true}) {
    ASSERT_TRUE(ComesIntoUse(1));
    int passes = 0;
    ASSERT_TRUE(traffic->Run(100, [&] {
      if (++passes == 5) mock::Cut(1, down);
    }));
    EXPECT_TRUE(AwaitWarning("rank 0: the rail from d1:1 to rank 1's a1:1 failed"));
    mock::Mend(1);
  }
  ASSERT_TRUE(ComesIntoUse(1));
  EXPECT_TRUE(AwaitWarning("rank 1: the rail from a1:1 to rank 0's d1:1 works again"));
  EXPECT_GT(dialer.links[0]->failover()->retries() + answerer.links[0]->failover()->retries(), 0U);
}

TEST_F(VerbsRails, CutsAtRandomLoseAndRepeatNothing) {
  settings.ib_queue_pairs = 2;
  std::vector devices = RailDevices(3, 3);
  devices[0].max_inline = 0;
  devices[4].max_send_queue = 6;
  devices[5].reports_last_receive = false;
  ASSERT_OK(Connect(devices));
  std::mt19937 random(11);
  std::optional<int> cut;
  for (int cuts = 0; cuts < 60;) {
    ASSERT_TRUE(traffic->Run(50, [&] {
      if (random() % 20 != 0) return;
      mock::DeliverDelayedWrites();
      if (cut) return mock::Mend(*std::exchange(cut, std::nullopt));
      const auto device = static_cast<int>(random() % 6);
      if (mock::CountersOf(device).queue_pairs == 0) return;
      mock::Cut(cut.emplace(device), /*down=*/random() % 2 == 0);
      ++cuts;
    }));
  }
  EXPECT_GT(dialer.links[0]->failover()->retries() + answerer.links[0]->failover()->retries(), 0U);
}

TEST_F(VerbsRails, ADeviceThatFailsForGoodLeavesTheOthersWorking) {
  ASSERT_OK(Connect(RailDevices(2, 2)));
  ASSERT_TRUE(ComesIntoUse(0) && ComesIntoUse(1));
  mock::Raise(0, IBV_EVENT_DEVICE_FATAL);
  EXPECT_TRUE(AwaitWarning("d0:1 to rank 1's a0:1 failed (the device failed"));
  EXPECT_TRUE(ComesIntoUse(1));
}

TEST_F(VerbsRails, TheOnlyRailIsMadeAgainAfterAnOutage) {
  ASSERT_OK(Connect(RailDevices(1, 1)));
  for (const bool down : {false, true}) {
    int passes = 0;
    std::optional<std::chrono::steady_clock::time_point> mend;
    ASSERT_TRUE(traffic->Run(100, [&] {
      const auto now = std::chrono::steady_clock::now();
      if (++passes == 5) {
        mock::Cut(1, down);
        mend = now + std::chrono::milliseconds(100);
      }
      if (mend && now > *mend) mock::Mend(1);
    }));
  }
  EXPECT_TRUE(AwaitWarning("works again"));
}

TEST_F(VerbsRails, ALinkThatIsMadeDuringAnOutageWaitsForItsEnd) {
  TransportUnderTest kind = OnRails(RailDevices(1, 1), settings);
  kind.finds_paths = false;
  ASSERT_OK(Create(kind, kLinks, 0));
  for (const int device : {0, 1}) {
    mock::Cut(device);
    ASSERT_OK(AddLink());
    ASSERT_TRUE(TrySend(dialer.lane(0, device), 1, 8) && TrySend(answerer.lane(0, device), 2, 8));
    PumpAWhile();
    mock::Mend(device);
    EXPECT_TRUE(Receive(answerer.lane(0, device), 1, 8) && Receive(dialer.lane(0, device), 2, 8));
  }
}

TEST_F(VerbsRails, WithNoPathLeftEvenAnEndThatOnlyWaitsNamesTheRailsAndThePeer) {
  settings.link_timeout = std::chrono::seconds(1);
  ASSERT_OK(Connect(RailDevices(2, 2)));
  ASSERT_TRUE(ComesIntoUse(0) && ComesIntoUse(1));
  PumpAWhile();
  for (const int device : {0, 1}) mock::Cut(device);
  ASSERT_TRUE(answerer.PumpUntil([&] { return !answerer.links[0]->health().ok(); }));
  EXPECT_THAT(std::string(answerer.links[0]->health().message()),
              testing::AllOf(testing::HasSubstr("no path to rank 0 has worked for"),
                             testing::HasSubstr("from a0:1"), testing::HasSubstr("from a1:1")));
}

TEST_F(VerbsRails, TheEndThatIsSecondToGiveUpNamesTheRailToo) {
  ASSERT_OK(Connect(RailDevices(1, 1)));
  mock::Cut(0, /*down=*/true);
  ASSERT_TRUE(PumpUntil([&] { return !answerer.links[0]->failover()->outage().ok(); }));
  const auto later = std::chrono::steady_clock::now() + std::chrono::milliseconds(600);
  PumpUntil([&] { return std::chrono::steady_clock::now() > later; });
  dialer.links.clear();
  ASSERT_TRUE(PumpUntil([&] { return !answerer.links[0]->health().ok(); }));
  EXPECT_THAT(std::string(answerer.links[0]->health().message()),
              testing::HasSubstr("the rail from a0:1 to rank 0's d0:1 failed"));
}

TEST_F(VerbsRails, TheSettingsReachTheDevice) {
  settings.ib_traffic_class = 106;
  settings.ib_service_level = 3;
  settings.ib_timeout = 14;
  settings.ib_retries = 2;
  ASSERT_OK(Connect(RailDevices(1, 1)));
  const ibv_qp_attr given = mock::LastAttributesOf(0);
  EXPECT_EQ(given.ah_attr.grh.traffic_class, 106);
  EXPECT_EQ(given.ah_attr.sl, 3);
  EXPECT_EQ(given.timeout, 14);
  EXPECT_EQ(given.retry_cnt, 2);
  EXPECT_EQ(mock::CountersOf(0).relaxed_bytes, mock::CountersOf(0).pinned_bytes);
}

TEST_F(VerbsRails, RelaxedOrderingCanBeTurnedOff) {
  settings.ib_relaxed_ordering = false;
  ASSERT_OK(Connect(RailDevices(1, 1)));
  EXPECT_EQ(mock::CountersOf(0).relaxed_bytes, 0U);
}

TEST_F(VerbsRails, TheSharedLaneHasAWindowForEachChannel) {
  ASSERT_OK(Create(OnRails(RailDevices(1, 1), settings, {.shared_windows = 5}),
                   {.lanes = kLanesPerLink, .slots = 16, .slot_bytes = 128 << 10}));
  mock::Hold(true);
  for (int i = 0; i < 5 * 16; ++i) ASSERT_TRUE(TrySend(dialer.lane(kSharedLane), i, 128 << 10));
  mock::Hold(false);
  for (int i = 0; i < 5 * 16; ++i) ASSERT_TRUE(Receive(answerer.lane(kSharedLane), i, 128 << 10));
}

TEST_F(VerbsRails, IdlePeersPinOnlyAFewSmallReceiveBuffers) {
  TransportUnderTest kind = OnRails(RailDevices(1, 1), settings);
  kind.finds_paths = false;
  ASSERT_OK(Create(kind, {.lanes = kLanesPerLink, .slots = 8, .slot_bytes = 128 << 10}, 8));
  const size_t pinned = mock::CountersOf(0).pinned_bytes;
  for (int i = 0; i < 56; ++i) ASSERT_OK(AddLink());
  EXPECT_LT(mock::CountersOf(0).pinned_bytes - pinned, 56U * (140 << 10));
  EXPECT_EQ(mock::CountersOf(0).queue_pairs, 64U);
}

}  // namespace
}  // namespace hccl::verbs
