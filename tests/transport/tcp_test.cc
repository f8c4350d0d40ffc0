#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cstring>
#include <vector>

#include "gmock/gmock.h"
#include "transport/conformance.h"
#include "transport/tcp/record.h"
#include "transport/transports.h"

namespace hccl::tcp {
namespace {

using network::Kind;
using network::WindowFor;
using testing::HasSubstr;

StatusOr<std::unique_ptr<Transport>> Make(const LinkShape& shape, bool /*dialer*/) {
  return MakeTcpTransport(shape);
}

const TransportUnderTest kIpv4{.name = "ipv4", .make = Make, .socket = SocketKind::kIpv4};
const TransportUnderTest kIpv6{
    .name = "ipv6", .make = Make, .socket = SocketKind::kIpv6, .slow = true};
// Nearly every write and read is partial.
const TransportUnderTest kTinyBuffers{.name = "tiny_buffers",
                                      .make = Make,
                                      .socket = SocketKind::kIpv4,
                                      .slow = true,
                                      .socket_buffer_bytes = 4096};

}  // namespace
}  // namespace hccl::tcp

namespace hccl {
INSTANTIATE_TEST_SUITE_P(Tcp, LinkConformance,
                         testing::Values(tcp::kIpv4, tcp::kIpv6, tcp::kTinyBuffers),
                         NameOfTransport);
}  // namespace hccl

namespace hccl::tcp {
namespace {

constexpr LinkShape kShape{.lanes = 2, .slots = 8, .slot_bytes = 64 << 10};

Header FrameHeader(uint16_t lane, uint32_t size, const Label& label = {}, uint32_t number = 0) {
  return {.kind = Kind::kBytes, .lane = lane, .number = number, .size = size, .label = label};
}

// A link whose peer is a bare socket that the test writes to.
class TcpWire : public testing::Test, public LinkPair {
 protected:
  void SetUp() override { Reconnect(); }

  void Reconnect() {
    ASSERT_OK(Create(kIpv4, kShape, 0));
    StatusOr<Fd> socket = AddUnstartedLink();
    ASSERT_OK(socket.status());
    peer_ = *std::move(socket);
    written_ = 0;
    const int on = 1;
    ASSERT_EQ(setsockopt(peer_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), 0);
  }

  void Write(std::span<const std::byte> bytes) {
    ASSERT_EQ(send(peer_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
  }
  void Write(const Header& header) { Write(std::as_bytes(std::span(&header, 1))); }
  void WriteFrame(uint64_t number, uint32_t size) {
    Write(FrameHeader(0, size, LabelOf(number), written_++));
    Write(PayloadOf(number, size));
  }

  std::string AwaitFailure() {
    EXPECT_TRUE(PumpUntil([&] { return !dialer.links[0]->health().ok(); }));
    EXPECT_EQ(ResultOf(dialer.links[0]->health()), hcclRemoteError);
    return std::string(dialer.links[0]->health().message());
  }

  Fd peer_;
  uint32_t written_ = 0;  // Frames on lane 0.
};

TEST_F(TcpWire, NonsenseBreaksTheLinkButEarlierFramesSurvive) {
  Header text;
  std::memcpy(static_cast<void*>(&text),
              "This is not a record, but only some text of a header's length.", sizeof text);
  const std::pair<Header, const char*> cases[] = {
      {text, "unknown kind"},
      {{}, "unknown kind"},
      {FrameHeader(2, 0), "lane 2, with only 2 lanes"},
      {{.kind = Kind::kAck, .lane = 65535}, "lane 65535"},
      {FrameHeader(1, 65537), "65537 bytes, over the limit of 65536"},
      {FrameHeader(1, 0xffffffff), "4294967295 bytes"},
      {{.kind = kHello}, "unknown kind"},
      {{.kind = Kind::kWritten}, "unknown kind"},
      {{.kind = Kind::kReference}, "malformed"},
      {{.kind = Kind::kAck, .lane = 1, .ack = {1, 1}}, "a frame that it did not have"}};
  for (const auto& [header, complaint] : cases) {
    Reconnect();
    WriteFrame(1, 100);
    Write(header);
    EXPECT_THAT(AwaitFailure(), HasSubstr(complaint));
    EXPECT_TRUE(Receive(dialer.lane(), 1, 100));
    EXPECT_EQ(dialer.lane().Peek(), nullptr);
    EXPECT_EQ(dialer.lane().Reserve(8), nullptr);
    EXPECT_TRUE(dialer.links[0]->Delivered());
    EXPECT_TRUE(Readable(peer_.get(), kTestTimeout)) << "the peer is not told";
  }
}

TEST_F(TcpWire, AFrameWithoutACreditBreaksTheLink) {
  for (int i = 0; i <= WindowFor(kShape.slots); ++i) WriteFrame(i, 10);
  EXPECT_THAT(AwaitFailure(), HasSubstr("without credit"));
  for (int i = 0; i < WindowFor(kShape.slots); ++i) EXPECT_TRUE(Receive(dialer.lane(), i, 10));
  EXPECT_EQ(dialer.lane().Peek(), nullptr);
}

TEST_F(TcpWire, AFrameThatIsCutShortNeverArrives) {
  Write(FrameHeader(0, 100, LabelOf(1)));
  Write(PayloadOf(1, 99));
  peer_.Close();
  EXPECT_THAT(AwaitFailure(), HasSubstr("closed"));
  EXPECT_EQ(dialer.lane().Peek(), nullptr);
}

TEST_F(TcpWire, RecordsMayArriveAByteAtATime) {
  uint32_t number = 0;
  for (const uint32_t size : {5, 0, 40}) {
    const Header header = FrameHeader(1, size, LabelOf(size), number++);
    for (const auto part : {std::span<const std::byte>(std::as_bytes(std::span(&header, 1))),
                            PayloadOf(size, size)}) {
      for (size_t i = 0; i < part.size(); ++i) {
        ASSERT_EQ(dialer.lane(1).Peek(), nullptr);
        Write(part.subspan(i, 1));
      }
    }
    ASSERT_TRUE(Receive(dialer.lane(1), size, size));
  }
}

TEST_F(TcpWire, PostedReceivesAreFilledInPlaceEvenIfTheFrameHasBegun) {
  constexpr uint32_t kSize = 20000;
  std::vector<std::byte> destinations[] = {std::vector<std::byte>(kSize),
                                           std::vector<std::byte>(kSize)};
  Write(FrameHeader(0, kSize, LabelOf(0), written_++));
  Write(PayloadOf(0, kSize).first(777));
  PumpAWhile();
  for (const int i : {0, 1})
    dialer.zero_copy().receives()->PostRecv(i, LabelOf(i), destinations[i]);
  Write(PayloadOf(0, kSize).subspan(777));
  WriteFrame(1, kSize);
  for (const int i : {0, 1}) {
    const Frame* frame = Await(dialer.lane());
    ASSERT_TRUE(IsFrame(frame, i, kSize));
    EXPECT_EQ(frame->data, destinations[i].data());
    dialer.lane().Release();
  }
}

TEST_F(TcpWire, FramesAreReadInOrderAndOnlyOnce) {
  for (const uint32_t number : {2, 2, 0, 0, 1, 2, 3}) {
    written_ = number;
    WriteFrame(number, 20000);
  }
  for (int number = 0; number < 4; ++number) ASSERT_TRUE(Receive(dialer.lane(), number, 20000));
  PumpAWhile();
  EXPECT_EQ(dialer.lane().Peek(), nullptr);
  ASSERT_OK(dialer.links[0]->health());
}

TEST_F(TcpWire, ACreditWaitsToTravelWithAFrame) {
  WriteFrame(1, 8);
  ASSERT_TRUE(Receive(dialer.lane(), 1, 8));
  PumpAWhile();
  EXPECT_FALSE(Readable(peer_.get(), {}));
  ASSERT_TRUE(TrySend(dialer.lane(), 2, 0));
  dialer.transport->Flush();
  ASSERT_TRUE(Readable(peer_.get(), kTestTimeout));
  Header headers[2];
  ASSERT_EQ(recv(peer_.get(), headers, sizeof headers, 0), ssize_t{sizeof headers[0]});
  EXPECT_EQ(headers[0].kind, Kind::kBytes);
  EXPECT_EQ(headers[0].ack.released, 1U);
}

TEST_F(TcpWire, AZeroCopySendCompletesWithoutAnAck) {
  ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(1), PayloadOf(1, 20000)));
  ASSERT_TRUE(dialer.PumpUntil([&] { return dialer.zero_copy().AllCompleted(); }));
  ASSERT_TRUE(Readable(peer_.get(), kTestTimeout));
  Header header;
  ASSERT_EQ(recv(peer_.get(), &header, sizeof header, 0), ssize_t{sizeof header});
  EXPECT_FALSE(header.wants_ack);
}

TEST_F(TcpWire, AZeroCopySendCompletesAlthoughThePeerHasReadItAndLeft) {
  ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(1), PayloadOf(1, 20000)));
  ASSERT_TRUE(dialer.PumpUntil([&] { return dialer.links[0]->Delivered(); }));
  shutdown(peer_.get(), SHUT_WR);
  AwaitFailure();
  EXPECT_TRUE(dialer.zero_copy().AllCompleted());
}

TEST_F(TcpWire, AFrameThatCouldNotBeWrittenNeverCompletes) {
  ASSERT_NE(dialer.lane().Reserve(8), nullptr);
  peer_.Close();
  AwaitFailure();
  dialer.lane().Commit(LabelOf(0), 8);
  PumpAWhile();
  EXPECT_FALSE(dialer.zero_copy().AllCompleted());
}

TEST_F(TcpWire, IsNotDeliveredWhileThePeersSocketIsFull) {
  ASSERT_OK(Create(kTinyBuffers, kShape));
  ASSERT_TRUE(TrySend(dialer.lane(), 1, kShape.slot_bytes));
  EXPECT_FALSE(dialer.links[0]->Delivered());
  dialer.transport->Flush();
  EXPECT_FALSE(dialer.links[0]->Delivered());
  EXPECT_TRUE(PumpUntil([&] { return dialer.links[0]->Delivered(); }));
}

TEST_F(TcpWire, RefusesAnotherShape) {
  const auto other = *MakeTcpTransport({.lanes = 2, .slots = 4, .slot_bytes = 64 << 10});
  const Status status =
      (*other->Open(/*peer=*/0, /*dialer=*/false))->Accept(dialer.links[0]->greeting());
  EXPECT_EQ(ResultOf(status), hcclInvalidUsage);
  EXPECT_THAT(std::string(status.message()), AllOf(HasSubstr("8 slots"), HasSubstr("4 slots")));
}

TEST(TcpTransport, StatesItsLimits) {
  for (const LinkShape& shape :
       {LinkShape{.lanes = 0}, LinkShape{.lanes = 1025}, LinkShape{.slots = 0},
        LinkShape{.slots = 17}, LinkShape{.slot_bytes = (1 << 30) + 1}}) {
    EXPECT_EQ(ResultOf(MakeTcpTransport(shape).status()), hcclInvalidArgument);
  }
}

}  // namespace
}  // namespace hccl::tcp
