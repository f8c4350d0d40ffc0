// Bonded TCP links, with addresses of the loopback interface as rails.
#include <linux/filter.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <optional>

#include "base/log.h"
#include "gmock/gmock.h"
#include "transport/conformance.h"
#include "transport/rails/link_params.h"
#include "transport/route.h"
#include "transport/tcp/record.h"
#include "transport/traffic.h"
#include "transport/transports.h"

namespace hccl::tcp {
namespace {

using namespace std::chrono_literals;

// Rail N of the dialer is 127.0.N.1, and the answerer's 127.0.N.2.
TransportUnderTest OnRails(const std::vector<int>& megabits, int streams,
                           std::chrono::milliseconds timeout = kTestTimeout, int shared_windows = 1,
                           bool control = false) {
  const auto make = [=](const LinkShape& shape, bool dialer) {
    RailPlan plan{.rank = dialer ? 0 : 1, .shared_windows = shared_windows};
    for (size_t rail = 1; rail <= megabits.size(); ++rail) {
      plan.interfaces.push_back({absl::StrFormat("lo:%d", rail),
                                 {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 127, 0,
                                  static_cast<uint8_t>(rail), static_cast<uint8_t>(plan.rank + 1)},
                                 megabits[rail - 1],
                                 control});
    }
    return MakeTcpTransport(shape, {.socket_streams = streams, .link_timeout = timeout}, plan);
  };
  return {.name = "rails",
          .make = make,
          .socket = SocketKind::kIpv4,
          .slow = true,
          .finds_paths = !megabits.empty()};
}

// A link of one socket, whose ends listen on rail 1.
TransportUnderTest OnOneSocket(std::chrono::milliseconds timeout = kTestTimeout) {
  TransportUnderTest kind = OnRails({100}, 1, timeout, 1, /*control=*/true);
  kind.name = "one_socket";
  kind.finds_paths = false;
  return kind;
}

// This process's sockets on a rail: those that listen, or those that are connected. Rail 0 has the
// ones that carried the greetings.
std::vector<int> SocketsOn(int rail, bool listening = false) {
  std::vector<int> found;
  for (int fd = 3; fd < 256; ++fd) {
    sockaddr_in address{};
    socklen_t length = sizeof address;
    auto* any = reinterpret_cast<sockaddr*>(&address);
    if (getsockname(fd, any, &length) == 0 && address.sin_family == AF_INET &&
        ntohl(address.sin_addr.s_addr) >> 8 == 0x7f0000U + rail &&
        (getpeername(fd, any, &length) != 0) == listening) {
      found.push_back(fd);
    }
  }
  return found;
}

// The kernel resets the connection, and forgets what it held for it.
bool Reset(int socket) {
  const sockaddr nothing{.sa_family = AF_UNSPEC};
  return connect(socket, &nothing, sizeof nothing) == 0;
}

// The kernel drops every packet for these sockets, as a cut cable would.
void Silence(int rail, bool silent) {
  sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
  const sock_fprog program{1, &drop};
  for (const bool listening : {true, false}) {
    for (const int fd : SocketsOn(rail, listening)) {
      setsockopt(fd, SOL_SOCKET, silent ? SO_ATTACH_FILTER : SO_DETACH_FILTER, &program,
                 sizeof program);
    }
  }
}

// The same for large packets alone. Sockets that are accepted later inherit it.
void DropLargePackets(int rail) {
  sock_filter steps[] = {BPF_STMT(BPF_LD | BPF_W | BPF_LEN, 0),
                         BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, 1500, 0, 1),
                         BPF_STMT(BPF_RET | BPF_K, 0), BPF_STMT(BPF_RET | BPF_K, ~0U)};
  const sock_fprog program{std::size(steps), steps};
  for (const bool listening : {true, false}) {
    for (const int fd : SocketsOn(rail, listening)) {
      setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program);
    }
  }
}

double BytesOn(int rail) {
  double bytes = 0;
  for (const int fd : SocketsOn(rail)) {
    tcp_info info{};
    socklen_t length = sizeof info;
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &length);
    bytes += static_cast<double>(info.tcpi_bytes_received);
  }
  return bytes;
}

class TcpRails : public testing::Test, public LinkPair {
 protected:
  static constexpr LinkShape kLinks{.lanes = 2, .slots = 4, .slot_bytes = 100000};

  void SetUp() override { testing::internal::CaptureStderr(); }
  void TearDown() override {
    dialer.links.clear();
    answerer.links.clear();
    testing::internal::GetCapturedStderr();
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
  bool AwaitSockets(int rail, size_t count) const {
    const bool found = PumpUntil([&] { return SocketsOn(rail).size() == count; });
    PumpAWhile();
    return found;
  }

  std::optional<CheckedTraffic> traffic;

 private:
  std::string warnings_;
};

TEST_F(TcpRails, LargeFramesAreStripedByTheRailsSpeeds) {
  SetLogLevel(LogLevel::kInfo);
  ASSERT_OK(Create(OnRails({100, 300}, 2), kLinks));
  // Each end logs its four paths as they come up. From then on, timing has no part in the striping.
  ASSERT_TRUE(PumpUntil([&] { return std::ranges::count(Warnings(), '\n') >= 8; }));
  SetLogLevel(LogLevel::kWarn);
  ASSERT_TRUE(traffic.emplace(*this, kLinks, 1).Run(200));
  EXPECT_NEAR(BytesOn(2) / BytesOn(1), 3, 0.3);
  EXPECT_LT(BytesOn(0), 100);
  EXPECT_THAT(Warnings(), testing::MatchesRegex("([^\n]* works\n){8}"));
}

TEST_F(TcpRails, ConnectionsThatAreResetAtRandomLoseAndRepeatNothing) {
  ASSERT_OK(Create(OnRails({100, 100, 100}, 2), kLinks));
  std::mt19937 random(7);
  traffic.emplace(*this, kLinks, 2);
  for (int resets = 0; resets < 40;) {
    ASSERT_TRUE(traffic->Run(50, [&] {
      if (random() % 16 != 0) return;
      const std::vector<int> sockets = SocketsOn(1 + static_cast<int>(random() % 3));
      if (!sockets.empty() && Reset(sockets[random() % sockets.size()])) ++resets;
    }));
  }
  EXPECT_GT(dialer.links[0]->failover()->retries() + answerer.links[0]->failover()->retries(), 0U);
}

TEST_F(TcpRails, ASilentRailIsLeftAndUsedAgainWhenItReturns) {
  ASSERT_OK(Create(OnRails({100, 100}, 1), kLinks));
  ASSERT_TRUE(AwaitSockets(2, 2));
  int passes = 0;
  ASSERT_TRUE(traffic.emplace(*this, kLinks, 3).Run(100, [&] {
    if (++passes == 10) Silence(2, true);
  }));
  EXPECT_TRUE(AwaitWarning("rank 0: the rail from lo:2 to rank 1's lo:2 failed"));
  Silence(2, false);
  EXPECT_TRUE(AwaitWarning("rank 0: the rail from lo:2 to rank 1's lo:2 works again"));
  ASSERT_TRUE(traffic->Run(50));
  EXPECT_GT(BytesOn(2), 1e6);
}

TEST_F(TcpRails, TheOnlySocketRidesOutAnOutage) {
  ASSERT_OK(Create(OnRails({}, 1), kLinks));
  ASSERT_TRUE(traffic.emplace(*this, kLinks, 4).Run(10));
  Silence(0, true);
  Status outage;
  ASSERT_TRUE(traffic->Run(10, [&] {
    EXPECT_EQ(dialer.links[0]->health(), OkStatus());
    if (dialer.links[0]->failover()->outage().ok()) return;
    outage = dialer.links[0]->failover()->outage();
    Silence(0, false);
  }));
  EXPECT_THAT(std::string(outage.message()), testing::HasSubstr("to rank 1's TCP failed"));
  EXPECT_TRUE(AwaitWarning("works again"));
}

TEST_F(TcpRails, TheOnlySocketIsMadeAgainAfterEachResetAndLosesAndRepeatsNothing) {
  ASSERT_OK(Create(OnOneSocket(), kLinks));
  std::mt19937 random(8);
  traffic.emplace(*this, kLinks, 6);
  for (int resets = 0; resets < 100;) {
    ASSERT_TRUE(traffic->Run(50, [&] {
      // A caller has the routing table's address, which is on rail 0.
      if (random() % 16 != 0) return;
      const std::vector<int> sockets = SocketsOn(static_cast<int>(random() % 2));
      if (!sockets.empty() && Reset(sockets[random() % sockets.size()])) ++resets;
    }));
  }
  for (const End* end : {&dialer, &answerer}) EXPECT_GT(end->links[0]->failover()->retries(), 0U);
  EXPECT_TRUE(AwaitWarning("rank 0: the rail from lo:1 to rank 1's lo:1 works again"));
}

TEST_F(TcpRails, TheOnlySocketIsMadeAgainIfOnlyTheAnswererSawTheReset) {
  ASSERT_OK(Create(OnOneSocket(), kLinks));
  const std::vector<int> sockets = SocketsOn(0);  // The dialer's was opened first.
  ASSERT_EQ(sockets.size(), 2U);
  Silence(0, true);
  ASSERT_TRUE(Reset(sockets[1]));
  ASSERT_TRUE(Send(answerer.lane(), 1, 8) && Receive(dialer.lane(), 1, 8));
}

TEST_F(TcpRails, ACompletedSendIsSentAgainAsItWasAlthoughItsBufferHasChanged) {
  ASSERT_OK(Create(OnOneSocket(), kLinks));
  const std::span<const std::byte> payload = PayloadOf(1, 20000);
  std::vector buffer(payload.begin(), payload.end());
  ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(1), buffer));
  ASSERT_TRUE(dialer.PumpUntil([&] { return dialer.zero_copy().AllCompleted(); }));
  std::ranges::fill(buffer, std::byte{});
  ASSERT_TRUE(Reset(SocketsOn(0).at(1)));
  ASSERT_TRUE(Receive(answerer.lane(), 1, buffer.size()));
  EXPECT_EQ(dialer.links[0]->failover()->retries(), 1U);
}

TEST_F(TcpRails, TheOnlySocketMayBeReplacedBeforeTheAnswererStarts) {
  ASSERT_OK(Create(OnOneSocket(), kLinks, 0));
  StatusOr<Fd> socket = AddUnstartedLink();
  ASSERT_OK(socket.status());
  ASSERT_TRUE(Send(dialer.lane(), 1, 8) && Reset(socket->get()));
  ASSERT_NE(Await(answerer.lane()), nullptr);
  ASSERT_OK(answerer.links[0]->Start(*std::move(socket)));
  ASSERT_TRUE(Receive(answerer.lane(), 1, 8));
  ASSERT_TRUE(Send(answerer.lane(), 2, 8) && Receive(dialer.lane(), 2, 8));
}

// A process that is killed with bytes unread sends an RST and no FIN.
TEST_F(TcpRails, EitherEndLearnsThatAPeerWhichResetTheOnlySocketIsGone) {
  for (const bool still_listens : {false, true}) {
    for (auto [leaver, survivor] : {std::pair(&dialer, &answerer), std::pair(&answerer, &dialer)}) {
      ASSERT_OK(Create(OnOneSocket(10 * kTestTimeout), kLinks));
      ASSERT_TRUE(Reset(SocketsOn(0).at(leaver == &dialer ? 0 : 1)));
      leaver->links.clear();
      if (!still_listens) leaver->transport = *MakeTcpTransport(kLinks);
      Link& link = *survivor->links[0];
      ASSERT_TRUE(PumpUntil([&] { return !link.health().ok(); }));
      EXPECT_EQ(link.health().message(), "the peer refused a new TCP connection");
    }
  }
  EXPECT_EQ(Warnings(), "");
}

TEST_F(TcpRails, ClosingWithBytesUnreadIsNotTakenForAReset) {
  ASSERT_OK(Create(OnOneSocket(), kLinks));
  ASSERT_TRUE(TrySend(dialer.lane(), 1, 8));
  ASSERT_TRUE(dialer.PumpUntil([&] { return dialer.links[0]->Delivered(); }));
  answerer.links.clear();
  ASSERT_TRUE(TrySend(dialer.lane(), 2, 8));
  ASSERT_TRUE(dialer.PumpUntil([&] { return !dialer.links[0]->health().ok(); }));
  EXPECT_EQ(dialer.links[0]->health().message(), "the peer closed its TCP connection");
}

TEST_F(TcpRails, WithNoInterfaceToListenOnAResetEndsTheLink) {
  ASSERT_OK(Create(OnRails({}, 1), kLinks));
  ASSERT_TRUE(Reset(SocketsOn(0).at(1)));
  ASSERT_TRUE(PumpUntil([&] { return !dialer.links[0]->health().ok(); }));
  EXPECT_THAT(std::string(dialer.links[0]->health().message()), testing::HasSubstr("reset"));
}

TEST(TcpPorts, TheListenerForResetsLeavesMostOfThePortRangeToOthers) {
  const auto port_taken = [](uint16_t last) -> int {
    const RailPlan plan = {
        .interfaces = {{"lo", {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 127, 0, 0, 1}, 0, true}},
        .ports = {21000, last}};
    const auto transport = MakeTcpTransport({}, DefaultSettings(), plan).value();
    const Greeting greeting = transport->Open(1, /*dialer=*/true).value()->greeting();
    return rails::Decode(greeting, rails::DescribeShape("TCP", {}, plan)).value().rails[0].port;
  };
  EXPECT_EQ(port_taken(21016), 0);
  EXPECT_GE(port_taken(21399), 21300);
}

TEST_F(TcpRails, WithNoPathLeftEvenAnEndThatOnlyWaitsNamesTheRailsAndThePeer) {
  ASSERT_OK(Create(OnRails({100, 100}, 1, 1s), kLinks));
  ASSERT_TRUE(AwaitSockets(1, 2) && AwaitSockets(2, 2));
  for (const int rail : {0, 1, 2}) Silence(rail, true);
  ASSERT_TRUE(PumpUntil([&] { return !answerer.links[0]->health().ok(); }));
  EXPECT_THAT(std::string(answerer.links[0]->health().message()),
              testing::AllOf(testing::HasSubstr("no path to rank 0 has worked for"),
                             testing::HasSubstr("from lo:1"), testing::HasSubstr("from lo:2")));
}

TEST_F(TcpRails, ARailThatDropsOnlyLargePacketsIsNotTakenBack) {
  ASSERT_OK(Create(OnRails({100}, 1, 1s), kLinks));
  DropLargePackets(1);
  ASSERT_TRUE(TrySend(dialer.lane(), 0, kLinks.slot_bytes));
  ASSERT_TRUE(PumpUntil([&] { return !dialer.links[0]->health().ok(); }));
  EXPECT_THAT(Warnings(), testing::Not(testing::HasSubstr("works again")));
}

TEST_F(TcpRails, APeerThatLeavesIsNoFailureOfARail) {
  ASSERT_OK(Create(OnRails({100, 100}, 2), kLinks));
  ASSERT_TRUE(Send(dialer.lane(), 1, 8) && Receive(answerer.lane(), 1, 8));
  // Its other sockets may well be seen to end before the one that says that it has left.
  for (const int rail : {1, 2}) {
    for (const int fd : SocketsOn(rail)) shutdown(fd, SHUT_RDWR);
  }
  ASSERT_TRUE(dialer.PumpUntil([&] { return !dialer.links[0]->failover()->outage().ok(); }));
  answerer.links.clear();
  ASSERT_TRUE(PumpUntil([&] { return !dialer.links[0]->health().ok(); }));
  EXPECT_TRUE(dialer.zero_copy().AllCompleted());
  EXPECT_THAT(std::string(dialer.links[0]->health().message()), testing::HasSubstr("closed"));
  EXPECT_EQ(Warnings(), "");
}

TEST_F(TcpRails, AConnectionWithoutTheSecretIsClosed) {
  ASSERT_OK(Create(OnRails({100}, 1), kLinks));
  sockaddr_in address{};
  socklen_t length = sizeof address;
  auto* any = reinterpret_cast<sockaddr*>(&address);
  ASSERT_EQ(getsockname(SocketsOn(1, /*listening=*/true).at(0), any, &length), 0);
  const Fd caller = Fd::Receive([] { return socket(AF_INET, SOCK_STREAM, 0); });
  ASSERT_EQ(connect(caller.get(), any, length), 0);
  Header hello{.kind = kHello, .attempt = 99};
  ASSERT_EQ(send(caller.get(), &hello, sizeof hello, 0), ssize_t{sizeof hello});
  ASSERT_TRUE(PumpUntil([&] { return Readable(caller.get(), {}); }));
  EXPECT_EQ(recv(caller.get(), &hello, sizeof hello, 0), 0);
  EXPECT_TRUE(traffic.emplace(*this, kLinks, 5).Run(10));
  EXPECT_EQ(Warnings(), "");
}

TEST_F(TcpRails, TheSharedLaneHasAWindowForEachChannel) {
  ASSERT_OK(Create(OnRails({}, 1, kTestTimeout, 5), {.lanes = kLanesPerLink, .slots = 16}));
  for (int i = 0; i < 5 * 16; ++i) ASSERT_TRUE(TrySend(dialer.lane(kSharedLane), i, 20000));
  for (int i = 0; i < 5 * 16; ++i) ASSERT_TRUE(Receive(answerer.lane(kSharedLane), i, 20000));
}

}  // namespace
}  // namespace hccl::tcp

namespace hccl {
INSTANTIATE_TEST_SUITE_P(TcpListening, LinkConformance,
                         testing::Values(tcp::OnRails({100, 200}, 2), tcp::OnOneSocket()),
                         NameOfTransport);
}  // namespace hccl
