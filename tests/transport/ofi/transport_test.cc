// The libfabric transport on the mock: the conformance suite in each set of modes, and faults.
#include "transport/ofi/transport.h"

#include <algorithm>
#include <cstring>

#include "gmock/gmock.h"
#include "transport/conformance.h"
#include "transport/ofi/on_mock.h"

namespace hccl::ofi {
namespace {

using testing::HasSubstr;

// Memory is bound to the endpoint, keys are the application's, and addresses are offsets.
const mock::Traits kOffsetModes = {
    .mode = FI_CONTEXT, .mr_mode = FI_MR_ENDPOINT | FI_MR_ALLOCATED, .key_bytes = 1};

INSTANTIATE_TEST_SUITE_P(
    OfiMock, LinkConformance,
    testing::Values(OnMock("strict", {}), OnMock("without_wait", {.wait = mock::Wait::kNone}),
                    OnMock("efa_1_17", mock::Efa(FI_VERSION(1, 17))),
                    OnMock("efa_2_6", mock::Efa(FI_VERSION(2, 6))), OnMock("offsets", kOffsetModes),
                    OnMock("two_rails", WithNics({}, "cxi")),
                    OnMock("two_efa_rails", WithNics(mock::Efa(FI_VERSION(2, 6)), "efa")),
                    OnMock("two_socket_rails", WithNics(kOffsetModes, "tcp"),
                           {.socket_ifname = "nic"})),
    NameOfTransport);

TEST_F(OfiOnMock, PutsOvertakingFramesInOrderAndRetriesRefusedOnes) {
  ASSERT_OK(Connect());
  constexpr int kFrames = 400;
  for (int first = 0; first < kFrames; first += kSmall.slots) {
    for (int i = first; i < first + kSmall.slots; ++i) ASSERT_TRUE(Send(dialer.lane(), i, i));
    for (int i = first; i < first + kSmall.slots; ++i) ASSERT_TRUE(Receive(answerer.lane(), i, i));
  }
  EXPECT_GT(mock::counts().overtakings, kFrames / 10);
  EXPECT_GT(mock::counts().refusals, 0);
}

TEST_F(OfiOnMock, AnExchangeNeedsNoMessagesForCredits) {
  ASSERT_OK(Connect());
  const int before = mock::counts().sends;
  for (int i = 0; i < 50; ++i) {
    ASSERT_TRUE(Send(dialer.lane(), i, 8));
    ASSERT_TRUE(Receive(answerer.lane(), i, 8));
    ASSERT_TRUE(Send(answerer.lane(), i, 8));
    ASSERT_TRUE(Receive(dialer.lane(), i, 8));
  }
  EXPECT_EQ(mock::counts().sends - before, 100);
}

TEST_F(OfiOnMock, ReadsRegisteredMemoryStraightIntoPlaceInEveryMode) {
  constexpr int kModes[] = {FI_MR_LOCAL, FI_MR_VIRT_ADDR, FI_MR_PROV_KEY};
  for (int chosen = 0; chosen <= 8; ++chosen) {
    mock::Traits traits = {.mr_mode = chosen == 8 ? FI_MR_ENDPOINT | FI_MR_PROV_KEY : 0};
    for (int i = 0; i < 3; ++i) traits.mr_mode |= (chosen >> i & 1) != 0 ? kModes[i] : 0;
    SCOPED_TRACE(traits.mr_mode);
    ASSERT_OK(Connect(traits));
    destination.assign(kBytes, {});
    PostHalf();
    EXPECT_EQ(ResultOf(dialer.transport->registry()->Deregister(1)), hcclInvalidUsage);
    const Frame* frame = Await(answerer.lane());
    ASSERT_TRUE(IsFrame(frame, 1, kBytes));
    EXPECT_EQ(frame->data, destination.data());
    EXPECT_EQ(mock::counts().bytes_read, kBytes);
    ASSERT_TRUE(PumpUntil([&] { return dialer.zero_copy().AllCompleted(); }));
    ASSERT_OK(dialer.transport->registry()->Deregister(1));
  }
}

TEST_F(OfiOnMock, DestroyingALinkEndsAReadThatIsUnderWay) {
  for (const bool at_reader : {true, false}) {
    ASSERT_OK(Connect({}, 2));
    PostHalf();
    dialer.transport->Flush();
    // The read is posted, and waits for the sender's progress.
    int polls = 0;
    answerer.PumpUntil([&] { return ++polls > 100; });
    ASSERT_EQ(ResultOf(answerer.transport->registry()->Deregister(1)), hcclInvalidUsage);
    End& closer = at_reader ? answerer : dialer;
    closer.links[0].reset();
    PumpAWhile();
    EXPECT_EQ(mock::counts().bytes_read, 0U);
    ASSERT_OK(closer.transport->registry()->Deregister(1));
    EXPECT_THAT(AwaitBreak(closer, 1), HasSubstr("in the middle of a transfer"));
    EXPECT_TRUE(closer.FallAsleep());
  }
}

TEST_F(OfiOnMock, APeerThatDiesWithSendsPendingShowsAtOnce) {
  ASSERT_OK(Connect());
  ASSERT_TRUE(TrySend(dialer.lane(), 0, 8));
  answerer.links.clear();
  answerer.transport.reset();
  dialer.transport->Flush();
  EXPECT_THAT(std::string(dialer.links[0]->health().message()), HasSubstr("the peer closed"));
  EXPECT_FALSE(dialer.zero_copy().AllCompleted());
  EXPECT_FALSE(dialer.links[0]->Delivered());
  EXPECT_TRUE(dialer.FallAsleep());
}

TEST_F(OfiOnMock, GivesUpOnAProviderThatRefusesForEver) {
  ASSERT_OK(Connect({}, 1, {.link_timeout = std::chrono::milliseconds(200)}));
  mock::faults().refuse_for_ever = true;
  ASSERT_TRUE(TrySend(dialer.lane(), 0, 8));
  // It wakes itself to try again.
  while (dialer.links[0]->health().ok()) {
    if (!dialer.transport->PrepareToSleep() || !dialer.links[0]->health().ok()) continue;
    ASSERT_TRUE(Readable(dialer.transport->wake_fd(), kTestTimeout));
  }
  EXPECT_THAT(AwaitBreak(dialer), HasSubstr("for 0.2 s (HCCL_LINK_TIMEOUT)"));
}

TEST_F(OfiOnMock, SendsAgainWhatAFailedSendOrReceiveHasLost) {
  for (const bool on_receive : {true, false}) {
    ASSERT_OK(Connect());
    (on_receive ? mock::faults().next_receive_error : mock::faults().next_send_error) = FI_EIO;
    ASSERT_TRUE(TrySend(dialer.lane(), 0, 8));
    ASSERT_TRUE(Receive(answerer.lane(), 0, 8));
    EXPECT_EQ(dialer.links[0]->failover()->retries(), 1U);
  }
}

TEST_F(OfiOnMock, ALossThatNamesNoOperationIsNotPassedOver) {
  ASSERT_OK(Connect());
  mock::faults().next_send_error = FI_EIO;
  mock::faults().errors_lack_context = true;
  ASSERT_TRUE(TrySend(dialer.lane(), 0, 8));
  EXPECT_THAT(AwaitBreak(dialer), HasSubstr("mock on nic0: a transfer failed"));
  EXPECT_EQ(answerer.lane().Peek(), nullptr);
}

void AlterMessages(const std::function<void(Envelope&)>& change) {
  mock::faults().alter = [change](std::span<std::byte> message) {
    Envelope envelope;
    std::memcpy(static_cast<void*>(&envelope), message.data(), sizeof envelope);
    change(envelope);
    std::memcpy(message.data(), &envelope, sizeof envelope);
  };
}

TEST_F(OfiOnMock, RefusesMalformedMessages) {
  using network::Header;
  const std::pair<void (*)(Header&), const char*> cases[] = {
      {[](Header& h) { h.lane = 2; }, "for lane 2"},
      {[](Header& h) { h.kind = {}; }, "unknown kind"},
      {[](Header& h) { h.kind = network::Kind::kWritten; }, "unknown kind"},
      {[](Header& h) { h.kind = network::Kind::kFirstOfWire; }, "unknown kind"},
      {[](Header& h) { h.kind = network::Kind::kReference; }, "malformed"},
      {[](Header& h) { ++h.size; }, "malformed"},
      {[](Header& h) { h.number = 2 * kSmall.slots; }, "without credit"},
      {[](Header& h) { h.ack.arrived = 1; }, "an ack for a frame"},
      {[](Header& h) { h.ack.released = 1; }, "an ack for a frame"}};
  for (const auto& [change, complaint] : cases) {
    ASSERT_OK(Connect());
    ASSERT_TRUE(Send(dialer.lane(), 0, 8));
    ASSERT_NE(Await(answerer.lane()), nullptr);
    AlterMessages([alter = change](Envelope& envelope) { alter(envelope.header); });
    ASSERT_TRUE(Send(dialer.lane(), 1, 8));
    EXPECT_THAT(AwaitBreak(answerer), HasSubstr(complaint));
    ASSERT_TRUE(Receive(answerer.lane(), 0, 8));
    EXPECT_EQ(answerer.lane().Peek(), nullptr);
  }
}

TEST_F(OfiOnMock, DropsAMessageForNoLinkOfItsOwn) {
  ASSERT_OK(Connect());
  AlterMessages([](Envelope& envelope) { envelope.link += envelope.header.lane; });
  ASSERT_TRUE(Send(dialer.lane(1), 0, 8));
  ASSERT_TRUE(Send(dialer.lane(0), 1, 8));
  ASSERT_TRUE(Receive(answerer.lane(0), 1, 8));
  PumpAWhile();
  EXPECT_EQ(answerer.lane(1).Peek(), nullptr);
  ASSERT_OK(answerer.links[0]->health());
}

TEST_F(OfiOnMock, RefusesAPeerOfAnotherProviderOrShape) {
  ASSERT_OK(Connect({}, 0));
  const auto accept = [&](void (*change)(GreetingHeader&, std::string & rest)) {
    GreetingHeader theirs;
    std::string rest = (*dialer.transport->Open(/*peer=*/1, /*dialer=*/true))->greeting().bytes;
    std::memcpy(&theirs, rest.data(), sizeof theirs);
    change(theirs, rest.erase(0, sizeof theirs));
    rest.insert(0, reinterpret_cast<const char*>(&theirs), sizeof theirs);
    return (*answerer.transport->Open(/*peer=*/0, /*dialer=*/false))->Accept({rest}).ToString();
  };
  EXPECT_THAT(accept([](auto& header, auto&) { header.provider = {"cxi"}; }),
              HasSubstr("mock, and the peer cxi"));
  EXPECT_THAT(accept([](auto& header, auto&) { ++header.address_format; }),
              HasSubstr("of another kind"));
  EXPECT_THAT(accept([](auto& header, auto&) { header.address_bytes = 9999; }),
              HasSubstr("not that of a libfabric link"));
  EXPECT_THAT(accept([](auto&, auto& rest) { rest.replace(rest.find("4 slots"), 1, "5"); }),
              HasSubstr("lanes of 5 slots"));
  EXPECT_THAT(accept([](auto& header, auto& rest) { rest.erase(--header.address_bytes, 1); }),
              HasSubstr("has 7 bytes"));
}

TEST_F(OfiOnMock, OrdinaryTrafficRegistersNothing) {
  ASSERT_OK(Connect({.queue_size = 256}, 20));
  const int before = mock::counts().registrations;
  for (const size_t size : {size_t{8}, kLargestBody, kBytes}) {
    for (int i = 0; i < 20 * kSmall.slots; ++i) ASSERT_TRUE(Send(dialer.lane(0, i % 20), i, size));
    for (int i = 0; i < 20 * kSmall.slots; ++i) {
      ASSERT_TRUE(Receive(answerer.lane(0, i % 20), i, size));
    }
  }
  EXPECT_EQ(mock::counts().registrations, before);
}

TEST_F(OfiOnMock, TooLittlePinnedMemoryIsAnErrorAndNotAHang) {
  Begin({});
  mock::faults().most_registered_bytes = 100 << 10;
  EXPECT_THAT(Create(OnMock("", {}), kSmall).ToString(), HasSubstr("cannot register"));

  // Frames that nobody releases come to outnumber the pinned buffers, and still arrive.
  ASSERT_OK(Connect({}, 0, {.link_timeout = std::chrono::milliseconds(200)}));
  mock::faults().most_registered_bytes = mock::counts().registered_bytes;
  ASSERT_OK(AddLink());
  for (int i = 0; i <= kSmall.slots; ++i) ASSERT_TRUE(Send(dialer.lane(), i, kBytes));
  ASSERT_TRUE(PumpUntil([&] { return dialer.zero_copy().AllCompleted(); }));
  for (int i = 0; i <= kSmall.slots; ++i) ASSERT_TRUE(Receive(answerer.lane(), i, kBytes));
}

TEST_F(OfiOnMock, RefusesAProviderWhoseMessagesAreSmallerThanAFrame) {
  EXPECT_THAT(Connect({.largest_message = 8192}).ToString(),
              HasSubstr("messages of 8 KiB at most"));
}

}  // namespace
}  // namespace hccl::ofi
