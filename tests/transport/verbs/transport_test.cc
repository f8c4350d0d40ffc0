// The verbs transport on the mock: the conformance suite, and what only a mock can show.
#include "transport/verbs/transport.h"

#include <sys/resource.h>

#include <cstring>

#include "base/mapping.h"
#include "gmock/gmock.h"
#include "transport/conformance.h"
#include "transport/route.h"
#include "transport/verbs/mock.h"

namespace hccl::verbs {
namespace {

using mock::CountersOf;
using mock::DeviceSpec;
using network::Header;
using network::Kind;
using network::Reference;
using testing::HasSubstr;

constexpr int kDialer = 0;
constexpr int kAnswerer = 1;

std::vector<DeviceSpec> Roce() {
  std::vector devices{mock::RoceDevice("dialer", 1), mock::RoceDevice("answerer", 2)};
  devices[kAnswerer].ports[0].mtu = IBV_MTU_1024;
  return devices;
}

std::vector<DeviceSpec> Infiniband() {
  return {mock::InfinibandDevice("dialer", 1), mock::InfinibandDevice("answerer", 2)};
}

// Queues far too small for the credits, and nothing inline.
std::vector<DeviceSpec> Cramped() {
  std::vector devices = Infiniband();
  for (DeviceSpec& device : devices) {
    device.max_inline = 0;
    device.max_send_queue = 5;
    device.max_receive_queue = 6;
    device.max_completions = 64;
    device.reports_last_receive = false;
  }
  devices[kDialer].max_reads = 1;
  devices[kAnswerer].ports[0].needs_global_route = true;
  return devices;
}

std::vector<DeviceSpec> Like(DeviceSpec (*provider)(DeviceSpec)) {
  return {provider(Roce()[kDialer]), provider(Roce()[kAnswerer])};
}

TransportUnderTest On(std::string name, const std::vector<DeviceSpec>& devices) {
  const auto make = [devices](const LinkShape& shape, bool dialer) {
    if (mock::OpenDevices() == 0) mock::Install(devices);
    Settings settings = DefaultSettings();
    settings.ib_hca = dialer ? "dialer" : "answerer";
    settings.link_timeout = std::chrono::milliseconds(500);
    return VerbsTransport::Make(
        mock::TheLibrary(), shape, settings,
        {.pinnable_bytes = devices[dialer ? kDialer : kAnswerer].pinnable_bytes});
  };
  return {.name = std::move(name), .make = make, .slow = true};
}

INSTANTIATE_TEST_SUITE_P(VerbsDouble, LinkConformance,
                         testing::Values(On("mlx5", Like(mock::LikeMlx5)),
                                         On("bnxt_re", Like(mock::LikeBnxtRe)),
                                         On("irdma", Like(mock::LikeIrdma)),
                                         On("infiniband", Infiniband()), On("cramped", Cramped())),
                         NameOfTransport);

class Verbs : public testing::Test, public LinkPair {
 protected:
  static constexpr LinkShape kShape{.lanes = 3, .slots = 8, .slot_bytes = 128 << 10};
  static constexpr size_t kSize = kShape.slot_bytes;

  void TearDown() override {
    Disconnect();
    EXPECT_EQ(mock::OpenDevices(), 0);
  }

  Status Connect(const std::vector<DeviceSpec>& devices = Roce(), int links = 1,
                 const LinkShape& shape = kShape) {
    Disconnect();
    return Create(On("", devices), shape, links);
  }

  void Disconnect() {
    for (End* end : {&dialer, &answerer}) {
      end->links.clear();
      end->transport.reset();
    }
  }

  Status ConnectAndRegister() {
    HCCL_RETURN_IF_ERROR(Connect());
    HCCL_RETURN_IF_ERROR(dialer.transport->registry()->Register(1, source));
    return answerer.transport->registry()->Register(1, destination);
  }

  std::string FailureAt(const End& end) const {
    PumpUntil([&] { return !end.links[0]->health().ok(); });
    return std::string(end.links[0]->health().message());
  }

  bool FillEveryLane(const End& end) const {
    for (int slot = 0; slot < kShape.slots; ++slot) {
      for (const auto& link : end.links) {
        for (int lane = 0; lane < kShape.lanes; ++lane) {
          if (!Send(link->lane(lane), slot, kSize)) return false;
        }
      }
    }
    return true;
  }

  std::vector<std::byte> source{PayloadOf(0, kSize).begin(), PayloadOf(0, kSize).end()};
  std::vector<std::byte> destination = std::vector<std::byte>(kSize);
};

TEST_F(Verbs, SmallFramesGoInlineInOnePostAndAreSeldomSignalled) {
  ASSERT_OK(Connect());
  for (int i = 0; i < kShape.slots; ++i) {
    for (int lane = 0; lane < kShape.lanes; ++lane) ASSERT_TRUE(TrySend(dialer.lane(lane), i, 64));
  }
  EXPECT_EQ(CountersOf(kDialer).posts, 0U);
  dialer.transport->Flush();
  EXPECT_EQ(CountersOf(kDialer).posts, 1U);
  EXPECT_EQ(CountersOf(kDialer).inline_sends, 24U);
  EXPECT_LE(CountersOf(kDialer).signalled, 1U);
}

TEST_F(Verbs, CreditsArePiggybackedOnReplies) {
  constexpr size_t kRounds = 100;
  ASSERT_OK(Connect());
  for (size_t i = 0; i < kRounds; ++i) {
    ASSERT_TRUE(TrySend(dialer.lane(), i, 8));
    ASSERT_TRUE(Receive(answerer.lane(), i, 8));
    ASSERT_TRUE(TrySend(answerer.lane(), i, 8));
    ASSERT_TRUE(Receive(dialer.lane(), i, 8));
  }
  EXPECT_EQ(CountersOf(kDialer).sends, kRounds);
  EXPECT_EQ(CountersOf(kAnswerer).sends, kRounds);
}

TEST_F(Verbs, ASendThatCompletesWakesNobody) {
  ASSERT_OK(Connect());
  mock::Hold(true);
  ASSERT_TRUE(TrySend(dialer.lane(), 0, kEagerBytes));
  ASSERT_TRUE(dialer.FallAsleep());
  mock::RunAllRequests();
  EXPECT_FALSE(Readable(dialer.transport->wake_fd(), {}));
  mock::Hold(false);
}

TEST_F(Verbs, RegisteredFramesAreReadStraightIntoPlace) {
  ASSERT_OK(ConnectAndRegister());
  ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(0), source));
  // The reference arrives first, and the executor still gets its chance.
  dialer.transport->Flush();
  mock::RunAllRequests();
  ASSERT_TRUE(answerer.transport->Poll());
  answerer.zero_copy().receives()->PostRecv(0, LabelOf(0), destination);

  const Frame* frame = Await(answerer.lane());
  ASSERT_TRUE(IsFrame(frame, 0, kSize));
  EXPECT_EQ(frame->data, destination.data());
  EXPECT_EQ(CountersOf(kAnswerer).read_bytes, kSize);
  EXPECT_EQ(CountersOf(kDialer).sent_bytes, sizeof(Header) + Reference::BytesFor(1));
}

TEST_F(Verbs, AFrameIsWrittenToAReceiverThatWasFirst) {
  ASSERT_OK(ConnectAndRegister());
  answerer.zero_copy().receives()->PostRecv(0, LabelOf(0), destination);
  PumpAWhile();
  ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(0), source));
  const Frame* frame = Await(answerer.lane());
  ASSERT_TRUE(IsFrame(frame, 0, kSize));
  EXPECT_EQ(frame->data, destination.data());
  EXPECT_EQ(CountersOf(kDialer).writes, 1U);
  EXPECT_EQ(CountersOf(kAnswerer).reads, 0U);
}

// Each message with a tag has the same label on the shared lane.
TEST_F(Verbs, AnAdvertisementThatItsFrameCrossedIsNotUsedForTheNext) {
  ASSERT_OK(Connect(Roce(), 1, {.lanes = kLanesPerLink, .slots = 8, .slot_bytes = kSize}));
  ASSERT_OK(dialer.transport->registry()->Register(1, source));
  ASSERT_OK(answerer.transport->registry()->Register(1, destination));
  const Label label = {.route = 77};
  answerer.zero_copy(kSharedLane).receives()->PostRecv(0, label, destination);
  answerer.transport->Flush();
  ASSERT_TRUE(TrySend(dialer.lane(kSharedLane), 0, 8));
  ASSERT_TRUE(dialer.zero_copy(kSharedLane).PostSend(label, source));
  dialer.transport->Flush();
  ASSERT_TRUE(Receive(answerer.lane(kSharedLane), 0, 8));
  ASSERT_EQ(Await(answerer.lane(kSharedLane))->data, destination.data());
  answerer.lane(kSharedLane).Release();
  PumpAWhile();

  std::ranges::fill(destination, std::byte{});
  ASSERT_TRUE(dialer.zero_copy(kSharedLane).PostSend(label, source));
  ASSERT_NE(Await(answerer.lane(kSharedLane)), nullptr);
  EXPECT_TRUE(destination == std::vector<std::byte>(kSize));
}

TEST_F(Verbs, AFrameIsAckedAlthoughAnotherRoutesFrameBehindItIsNeverTaken) {
  ASSERT_OK(Connect(Roce(), 1, {.lanes = kLanesPerLink, .slots = 8, .slot_bytes = kSize}));
  ASSERT_OK(dialer.transport->registry()->Register(1, source));
  ZeroCopy& sender = dialer.zero_copy(kSharedLane);
  for (const uint64_t route : {7, 8}) {
    ASSERT_TRUE(sender.PostSend({.route = route << kSequenceBits}, source));
  }
  answerer.zero_copy(kSharedLane)
      .receives()
      ->PostRecv(0, {.route = 7 << kSequenceBits}, destination);
  dialer.transport->Flush();
  // This fetches only what is posted, as for a caller that returns at once.
  auto& receiver = static_cast<VerbsTransport&>(*answerer.transport);
  ASSERT_TRUE(Eventually([&] {
    receiver.TakeCompletions();
    receiver.Flush();
    return answerer.lane(kSharedLane).Peek() != nullptr;
  }));
  EXPECT_TRUE(dialer.PumpUntil([&] { return sender.completed() == 1; }));
}

TEST_F(Verbs, OnceOneHasBeenReadCopiedFramesAreWrittenToGrants) {
  ASSERT_OK(Connect());
  for (int i = 0; i < 20; ++i) {
    ASSERT_TRUE(Send(dialer.lane(), i, kSize));
    ASSERT_TRUE(Receive(answerer.lane(), i, kSize));
    PumpAWhile();
  }
  EXPECT_EQ(CountersOf(kAnswerer).reads, 1U);
  EXPECT_EQ(CountersOf(kDialer).writes, 19U);
}

TEST_F(Verbs, WithOnDemandPagingMemoryIsSentAsItIsMappedNow) {
  ASSERT_OK(Connect(Like(mock::LikeMlx5)));
  ASSERT_TRUE(Send(dialer.lane(), 0, kSize));
  ASSERT_TRUE(Receive(answerer.lane(), 0, kSize));
  PumpAWhile();
  const size_t buffered = CountersOf(kDialer).buffered_bytes;
  const size_t registrations = CountersOf(kDialer).registrations;
  for (int i = 1; i < 5; ++i) {
    const Mapping memory = *Mapping::Private(kSize);
    std::ranges::copy(PayloadOf(i, kSize), memory.data());
    ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(i), {memory.data(), kSize}));
    ASSERT_TRUE(PumpUntil([&] { return dialer.zero_copy().AllCompleted(); }));
    ASSERT_TRUE(Receive(answerer.lane(), i, kSize));
    PumpAWhile();
  }
  EXPECT_EQ(CountersOf(kDialer).buffered_bytes, buffered);
  EXPECT_EQ(CountersOf(kDialer).registrations, registrations);
}

TEST_F(Verbs, ARegionIsKeptWhileItIsReadOrWritten) {
  ASSERT_OK(ConnectAndRegister());
  mock::Hold(true);
  answerer.zero_copy().receives()->PostRecv(0, LabelOf(0), destination);
  ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(0), source));
  dialer.transport->Flush();
  mock::RunAllRequests();
  answerer.transport->Poll();
  for (End* end : {&dialer, &answerer}) {
    EXPECT_EQ(ResultOf(end->transport->registry()->Deregister(1)), hcclInvalidUsage);
  }
  mock::Hold(false);
  ASSERT_TRUE(PumpUntil([&] { return dialer.zero_copy().AllCompleted(); }));
  for (End* end : {&dialer, &answerer}) ASSERT_OK(end->transport->registry()->Deregister(1));
}

TEST_F(Verbs, DestroyingTheSendersLinkRevokesAccess) {
  ASSERT_OK(ConnectAndRegister());
  mock::Hold(true);
  answerer.zero_copy().receives()->PostRecv(0, LabelOf(0), destination);
  ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(0), source));
  dialer.transport->Flush();
  mock::RunAllRequests();
  ASSERT_TRUE(answerer.transport->Poll());
  dialer.links.clear();
  mock::RunAllRequests();
  mock::Hold(false);
  PumpAWhile();
  EXPECT_EQ(CountersOf(kAnswerer).reads, 1U);
  EXPECT_FALSE(answerer.links[0]->health().ok());
  EXPECT_EQ(answerer.lane().Peek(), nullptr);
  EXPECT_TRUE(destination == std::vector<std::byte>(kSize));
}

TEST_F(Verbs, AStaleKeyBreaksBothEnds) {
  ASSERT_OK(ConnectAndRegister());
  std::array<std::byte, Reference::BytesFor(1)> first{};
  mock::Tamper([&](auto message) { std::ranges::copy(message.last(first.size()), first.begin()); });
  ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(0), source));
  ASSERT_TRUE(Receive(answerer.lane(), 0, kSize));
  PumpAWhile();
  ASSERT_OK(dialer.transport->registry()->Deregister(1));
  ASSERT_OK(dialer.transport->registry()->Register(2, source));

  mock::Tamper([&](auto message) { std::ranges::copy(first, &message[sizeof(Header)]); });
  ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(1), source));
  ASSERT_TRUE(PumpUntil([&] { return CountersOf(kAnswerer).reads == 2; }));
  PumpAWhile();
  EXPECT_THAT(FailureAt(answerer), HasSubstr("remote access error"));
  EXPECT_EQ(answerer.lane().Peek(), nullptr);
  EXPECT_NE(FailureAt(dialer), "");
  ASSERT_OK(dialer.transport->registry()->Deregister(2));
}

TEST_F(Verbs, ACorruptMessageBreaksTheLinkAndNothingAfterItIsDelivered) {
  const struct {
    void (*corrupt)(Header&);
    const char* error;
  } cases[] = {
      {[](Header& header) { header.number = 2 * kShape.slots; }, "without credit"},
      {[](Header& header) { ++header.size; }, "malformed"},
      {[](Header& header) { header.kind = {}; }, "unknown kind"},
      {[](Header& header) {
         header.size = kSize + 1;
         header.kind = Kind::kReference;
       },
       "over the limit"},
      {[](Header& header) { header.lane = kShape.lanes; }, "with only 3 lanes"},
      {[](Header& header) { header.ack.released = 1; }, "did not have"},
      {[](Header& header) { header.ack.arrived = 1; }, "did not have"},
  };
  for (const auto& test : cases) {
    ASSERT_OK(Connect());
    mock::Tamper([&](auto message) { test.corrupt(*reinterpret_cast<Header*>(message.data())); });
    ASSERT_TRUE(TrySend(dialer.lane(0), 0, Reference::BytesFor(1)));
    ASSERT_TRUE(TrySend(dialer.lane(1), 0, 8));
    EXPECT_THAT(FailureAt(answerer), HasSubstr(test.error));
    EXPECT_EQ(answerer.lane(0).Peek(), nullptr);
    EXPECT_EQ(answerer.lane(1).Peek(), nullptr);
  }
}

TEST_F(Verbs, AnAckThatWasOvertakenTakesNothingBack) {
  ASSERT_OK(Connect());
  for (int i = 0; i < 3 * kShape.slots; ++i) {
    ASSERT_TRUE(Send(dialer.lane(), i, 8) && Receive(answerer.lane(), i, 8));
  }
  PumpAWhile();
  mock::Tamper([](auto message) { reinterpret_cast<Header*>(message.data())->ack = {}; });
  ASSERT_TRUE(TrySend(answerer.lane(), 0, 8) && Receive(dialer.lane(), 0, 8));
  for (int i = 0; i < kShape.slots; ++i) EXPECT_TRUE(TrySend(dialer.lane(), i, 8));
}

TEST_F(Verbs, AWriteThatWasNotOfferedBreaksTheLink) {
  for (const Kind kind : {Kind::kWritten, Kind::kWrittenToGrant}) {
    ASSERT_OK(Connect());
    mock::Tamper([&](auto message) { reinterpret_cast<Header*>(message.data())->kind = kind; });
    ASSERT_TRUE(TrySend(dialer.lane(), 0, 0));
    EXPECT_THAT(FailureAt(answerer), HasSubstr("the peer broke the protocol"));
    EXPECT_EQ(answerer.lane().Peek(), nullptr);
  }
}

TEST_F(Verbs, OneLinksCreditsAreAllBackedByBuffers) {
  ASSERT_OK(Connect());
  mock::Hold(true);
  for (int i = 0; i < kShape.lanes * kShape.slots; ++i) {
    ASSERT_TRUE(TrySend(dialer.lane(i % kShape.lanes), i, kEagerBytes));
  }
  dialer.transport->Flush();
  mock::RunAllRequests();
  EXPECT_EQ(CountersOf(kDialer).not_ready, 0U);
  mock::Hold(false);
  EXPECT_TRUE(dialer.links[0]->Delivered());
}

TEST_F(Verbs, SevenFullLinksStayWithinTheMemoryBudget) {
  ASSERT_OK(Connect(Roce(), 7));
  EXPECT_LT(CountersOf(kDialer).pinned_bytes, 20U << 20);
  ASSERT_TRUE(FillEveryLane(dialer));
  ASSERT_TRUE(FillEveryLane(answerer));
  for (const End* end : {&dialer, &answerer}) {
    for (const auto& link : end->links) ASSERT_TRUE(PumpUntil([&] { return link->Delivered(); }));
  }
  EXPECT_LE(CountersOf(kDialer).pinned_bytes, 20U << 20);
  EXPECT_TRUE(Receive(answerer.lane(2, 6), 0, kSize));
}

TEST_F(Verbs, PastTheSendBudgetAnIdleLaneStillSendsAndTheOthersAreWoken) {
  ASSERT_OK(Connect(Roce(), 4));
  mock::Hold(true);
  int sent = 0;
  for (int slot = 0; slot < kShape.slots; ++slot) {
    for (int i = 0; i < 3 * kShape.lanes; ++i) {
      sent += TrySend(dialer.lane(i % kShape.lanes, i / kShape.lanes), 0, kSize) ? 1 : 0;
    }
  }
  ASSERT_LT(sent, 3 * kShape.lanes * kShape.slots);
  for (int lane = 0; lane < kShape.lanes; ++lane) {
    EXPECT_TRUE(TrySend(dialer.lane(lane, 3), 0, kSize));
  }
  while (TrySend(dialer.lane(0, 3), 0, kSize)) continue;
  ASSERT_TRUE(dialer.FallAsleep());
  mock::Hold(false);
  EXPECT_TRUE(answerer.PumpUntil([&] { return Readable(dialer.transport->wake_fd(), {}); }));
}

class ReceiveQueues : public Verbs, public testing::WithParamInterface<std::vector<DeviceSpec>> {};

std::vector<DeviceSpec> WithSilentFlushes(std::vector<DeviceSpec> devices) {
  for (DeviceSpec& device : devices) device.hides_flushed_receives = true;
  return devices;
}

INSTANTIATE_TEST_SUITE_P(SharedOrNot, ReceiveQueues,
                         testing::Values(Roce(), Like(mock::LikeIrdma),
                                         WithSilentFlushes(Like(mock::LikeIrdma))));

TEST_P(ReceiveQueues, LoseNoBuffersWhenBusyLinksClose) {
  ASSERT_OK(Connect(GetParam()));
  size_t pinned = 0;
  for (int round = 0; round < 40; ++round) {
    ASSERT_OK(AddLink());
    for (int i = 0; i < kShape.slots; ++i) {
      ASSERT_TRUE(TrySend(dialer.lane(0, 1), i, 5000));
      ASSERT_TRUE(TrySend(answerer.lane(0, 1), i, 5000));
    }
    answerer.transport->Flush();
    for (int step = 0; step <= round % 10; ++step) dialer.transport->Poll();
    answerer.links.pop_back();
    dialer.links.pop_back();
    if (round == 0) pinned = CountersOf(kAnswerer).pinned_bytes;
    ASSERT_TRUE(Send(dialer.lane(), round, 100));
    ASSERT_TRUE(Receive(answerer.lane(), round, 100));
  }
  EXPECT_EQ(CountersOf(kAnswerer).pinned_bytes, pinned);
}

TEST_F(Verbs, MorePeersThanOneCompletionQueueHoldsAreServedAndWakeTheSleeper) {
  constexpr int kLinks = 60;
  std::vector devices = Roce();
  devices[kDialer].max_completions = 8000;  // This is enough for 25 of them.
  ASSERT_OK(Connect(devices, kLinks, {.lanes = 8, .slots = 16, .slot_bytes = 8}));
  for (int link = 0; link < kLinks; ++link) {
    ASSERT_TRUE(dialer.FallAsleep());
    ASSERT_TRUE(TrySend(answerer.lane(0, link), link, 8));
    answerer.transport->Flush();
    ASSERT_TRUE(Readable(dialer.transport->wake_fd(), kTestTimeout));
    ASSERT_TRUE(Receive(dialer.lane(0, link), link, 8));
  }
}

TEST_F(Verbs, WorksWhereOnlyTheKernelHasSharedReceiveQueues) {
  std::vector devices = Roce();
  devices[kAnswerer].provider_has_srq = false;
  ASSERT_OK(Connect(devices, 2));
  ASSERT_TRUE(FillEveryLane(dialer));
  for (const int link : {0, 1}) EXPECT_TRUE(Receive(answerer.lane(2, link), 0, kSize));
}

TEST_F(Verbs, ConnectsInAContainerThatSeesItsHostsGids) {
  std::vector devices = Roce();
  // The loopback interface gives this namespace an address that the test can count on.
  devices[kDialer].ports[0].gids = {{3, {.address = "::ffff:192.0.2.1", .is_foreign = true}},
                                    {7, {"::ffff:127.0.0.1"}}};
  ASSERT_OK(Connect(devices));
  EXPECT_EQ(mock::LastAttributesOf(kDialer).ah_attr.grh.sgid_index, 7);
  ASSERT_TRUE(Send(dialer.lane(), 0, 8));
  EXPECT_TRUE(Receive(answerer.lane(), 0, 8));
}

TEST_F(Verbs, FindsATenantsPartitionAndNamesKeysThatCannotMeet) {
  std::vector devices = Infiniband();
  devices[kDialer].ports[0].partition_keys = {0x7fff, 0x8000, 0x8012};
  devices[kAnswerer].ports[0].partition_keys = {0x7fff, 0x8012};
  ASSERT_OK(Connect(devices));
  ASSERT_TRUE(Send(dialer.lane(), 0, 8));
  EXPECT_TRUE(Receive(answerer.lane(), 0, 8));
  devices[kAnswerer].ports[0].partition_keys = {0x8034};
  EXPECT_THAT(Connect(devices).ToString(),
              HasSubstr("key 0x8034 cannot reach the peer's 0x8012 (see HCCL_IB_PKEY)"));
}

TEST_F(Verbs, UnreadFramesOfPeersThatHaveLeftDoNotStarveTheRest) {
  ASSERT_OK(Connect(Roce(), 3));
  for (const int link : {1, 2}) {
    for (int i = 0; i < kShape.lanes * kShape.slots; ++i) {
      ASSERT_TRUE(Send(dialer.lane(i % kShape.lanes, link), i, 8));
    }
    ASSERT_TRUE(PumpUntil([&] { return dialer.links[link]->Delivered(); }));
  }
  dialer.links.resize(1);
  ASSERT_TRUE(PumpUntil([&] { return CountersOf(kAnswerer).queue_pairs == 1; }));
  for (int i = 0; i < 100; ++i) {
    ASSERT_TRUE(Send(dialer.lane(), i, 8));
    ASSERT_TRUE(Receive(answerer.lane(), i, 8));
  }
  EXPECT_TRUE(Receive(answerer.lane(0, 2), 0, 8));
}

TEST_F(Verbs, RefusesWhatCannotWork) {
  std::vector devices = Roce();
  devices[kDialer].ports[0].max_message = 64 << 10;
  EXPECT_THAT(Connect(devices).ToString(), HasSubstr("64 KiB, cannot hold a frame of 128 KiB"));
  EXPECT_THAT(Connect({Roce()[kDialer], Infiniband()[kAnswerer]}).ToString(),
              HasSubstr("this port is InfiniBand and the peer's is RoCE"));
}

TEST_F(Verbs, AFatalEventWakesTheSleeperAndBreaksEveryLink) {
  ASSERT_OK(Connect(Roce(), 2));
  ASSERT_TRUE(dialer.FallAsleep());
  mock::Raise(kDialer, IBV_EVENT_DEVICE_FATAL);
  EXPECT_TRUE(Readable(dialer.transport->wake_fd(), {}));
  for (const auto& link : dialer.links) EXPECT_EQ(ResultOf(link->health()), hcclSystemError);
  EXPECT_FALSE(dialer.transport->Open(/*peer=*/1, /*dialer=*/true).ok());
  EXPECT_TRUE(dialer.FallAsleep());
}

// The mock enforces a limit of its own. The process's is lowered so that errors can quote it.
class LowMemlock : public Verbs {
 protected:
  static constexpr const char* kAdvice = "memlock limit is 32 KiB: raise it with `ulimit -l";

  LowMemlock() {
    getrlimit(RLIMIT_MEMLOCK, &usual_);
    const rlimit low{32 << 10, usual_.rlim_max};
    EXPECT_EQ(setrlimit(RLIMIT_MEMLOCK, &low), 0);
  }
  ~LowMemlock() override { setrlimit(RLIMIT_MEMLOCK, &usual_); }

  Status ConnectWithin(size_t bytes, int links, std::vector<DeviceSpec> devices = Roce()) {
    devices[kAnswerer].pinnable_bytes = bytes;
    return Connect(devices, links);
  }

 private:
  rlimit usual_{};
};

TEST_F(LowMemlock, IsReportedAtOnceIfNoLinkCouldWork) {
  EXPECT_THAT(ConnectWithin(1 << 20, 0).ToString(), HasSubstr(kAdvice));
}

TEST_F(LowMemlock, LetsUnreadFramesWaitInOrdinaryMemory) {
  ASSERT_OK(ConnectWithin(4 << 20, 2));
  for (int i = 0; i < 100; ++i) {
    ASSERT_TRUE(Send(dialer.lane(0, i % 2), i, kSize));
    ASSERT_TRUE(Receive(answerer.lane(0, i % 2), i, kSize));
  }
  std::vector<std::byte> large(2 << 20);
  EXPECT_THAT(answerer.transport->registry()->Register(1, large).ToString(), HasSubstr(kAdvice));
  ASSERT_TRUE(FillEveryLane(dialer));
  ASSERT_TRUE(
      PumpUntil([&] { return dialer.links[0]->Delivered() && dialer.links[1]->Delivered(); }));
  for (int i = 0; i < kShape.slots; ++i) ASSERT_TRUE(Receive(answerer.lane(2, 1), i, kSize));
}

TEST_F(LowMemlock, WithoutASharedReceiveQueueRefusesOnlyTheLinkThatDoesNotFit) {
  EXPECT_THAT(ConnectWithin(6 << 20, 100, Like(mock::LikeIrdma)).ToString(), HasSubstr(kAdvice));
  EXPECT_GE(answerer.links.size(), 4U);
  for (int i = 0; i < 100; ++i) {
    ASSERT_TRUE(Send(dialer.lane(), i, kSize));
    ASSERT_TRUE(Receive(answerer.lane(), i, kSize));
  }
}

TEST_F(LowMemlock, IsReportedIfAStoppedPeerHoldsAllBuffers) {
  ASSERT_OK(ConnectWithin(7 << 19, 2));
  while (TrySend(answerer.lane(0, 0), 0, kSize)) continue;
  // The link breaks in the middle of a flush, with more frames queued behind the one that starves.
  for (int lane = 0; lane < kShape.lanes; ++lane)
    ASSERT_TRUE(TrySend(answerer.lane(lane, 1), 0, kSize));
  ASSERT_TRUE(answerer.PumpUntil([&] { return !answerer.links[1]->health().ok(); }));
  EXPECT_THAT(answerer.links[1]->health().ToString(), HasSubstr(kAdvice));
}

}  // namespace
}  // namespace hccl::verbs
