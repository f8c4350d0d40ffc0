#include "transport/tcp/tcp_link.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace hccl::tcp {
namespace {

using namespace std::chrono_literals;

constexpr auto kSilenceCheckPeriod = 100ms;
// This counts from the kernel's second retransmission, which makes about a second in all.
constexpr auto kLongestSilence = 400ms;
constexpr uint64_t kLargeFramesPerWrite = 4;

struct TcpPrivateData {
  Label secret;
  uint64_t wants_bond;
};

}  // namespace

TcpLink::TcpLink(CommonState& common, ConnectionManager& manager, int peer, bool dialer,
                 rails::Choice choice, int streams, const Label& secret)
    : NetworkLink(common.context, peer, dialer, std::move(choice), streams),
      common_(common),
      manager_(manager),
      secret_(secret) {
  const auto is_control = [&](int nic) { return context_.bonding.plan.interfaces[nic].control; };
  const bool wants_bond = streams > 1 || !std::ranges::all_of(nics_, is_control);
  params_.private_data = std::bit_cast<rails::PrivateData>(TcpPrivateData{secret, wants_bond});
  // A link of one socket works without a listener, until it is reset.
  if (!wants_bond) Listen(/*is_optional=*/true).IgnoreError();
  ConnectionOf(0);
}

Status TcpLink::Accept(const Greeting& peer) {
  HCCL_ASSIGN_OR_RETURN(rails::LinkParams theirs, rails::Decode(peer, params_.shape));
  const auto private_data = std::bit_cast<TcpPrivateData>(theirs.private_data);
  peer_secret_ = private_data.secret;
  const bool have_rails = !theirs.rails.empty() && !params_.rails.empty();
  bonded_ = have_rails && (private_data.wants_bond |
                           std::bit_cast<TcpPrivateData>(params_.private_data).wants_bond) != 0;
  if (!bonded_) {
    can_redial_ = have_rails && theirs.rails[0].port != 0 && params_.rails[0].port != 0;
    theirs.rails.resize(1, {.name = {"TCP"}});
    HCCL_RETURN_IF_ERROR(bond_.PairRails(std::move(theirs.rails), 1));
    bond_.AssumeFirstPath(/*sole_path=*/true);
    return OkStatus();
  }
  if (!bond_.dialer()) HCCL_RETURN_IF_ERROR(Listen(/*is_optional=*/false));
  return bond_.PairRails(std::move(theirs.rails), std::max(theirs.streams, params_.streams));
}

// An interface may have lost its address since start-up. Listen fails only if all have.
Status TcpLink::Listen(bool is_optional) {
  Status last;
  bool any = false;
  for (size_t rail = 0; rail < nics_.size(); ++rail) {
    const StatusOr<uint16_t> port = manager_.Listen(nics_[rail], is_optional);
    params_.rails[rail].port = port.value_or(0);
    any |= port.ok();
    if (port.ok()) continue;
    last = WithContext(port.status(),
                       FormatText("cannot listen on %s", params_.rails[rail].name.data()));
    Log(is_optional ? LogLevel::kInfo : LogLevel::kWarn, "rank %d: %s", context_.bonding.plan.rank,
        last.message());
  }
  return any ? OkStatus() : last;
}

Status TcpLink::Start(Fd socket) {
  if (bonded_ || broken()) return NetworkLink::Start(std::move(socket));
  // The dialer starts first, so it may already have replaced this socket.
  if (bond_.GenerationOf(0) == 1) {
    HCCL_RETURN_IF_ERROR(connections_[0]->Open(std::move(socket), /*authenticated=*/true));
  }
  return NetworkLink::Start(Fd());
}

// A link with one socket is checked for silence only on demand, so steady traffic needs no timer.
Status TcpLink::health() {
  if (!bonded_) CheckForSilence(rails::Clock::now());
  return NetworkLink::health();
}

// What the peer's kernel has acknowledged can be read there even after a reset.
bool TcpLink::Delivered() {
  if (!started() || broken()) return true;
  return !HasUnsent() && std::ranges::all_of(connections_, [](const auto& connection) {
    return connection == nullptr || connection->AwaitedRecordsAreDelivered();
  });
}

TcpConnection& TcpLink::ConnectionOf(int path) {
  connections_.resize(std::max<size_t>(connections_.size(), path + 1));
  if (connections_[path] == nullptr)
    connections_[path] = std::make_unique<TcpConnection>(common_, *this, path);
  return *connections_[path];
}

TcpLink::Posted TcpLink::Send(int path, const Header& header, std::span<const std::byte> body,
                              const network::Request& request) {
  if (connections_[path]->Queue({header, body, request})) return Posted::kPending;
  found_queue_full_ = true;
  return Posted::kNoRoom;
}

// A full socket is left to epoll. The sole one is also tried again while the thread is awake,
// because epoll is then seldom asked.
bool TcpLink::FlushPaths() {
  const bool retries = !bonded_ && !common_.sleeping;
  bool wrote = false;
  for (const auto& connection : connections_) {
    if (connection != nullptr && (retries || !connection->blocked())) wrote |= connection->Write();
  }
  if (std::exchange(found_queue_full_, false) && wrote) common_.has_unreported_progress = true;
  return bonded_ || !connections_[0]->blocked();
}

void TcpLink::ReceiveUntil(absl::FunctionRef<bool()> satisfied) {
  if (bonded_) return;  // One call of epoll costs less than trying each socket.
  TcpConnection& connection = *connections_[0];
  // The peer may be waiting for these frames. But while large ones come in, each may be sent on,
  // and a write for each costs more than the wait for a few.
  const uint64_t batch = connection.receives_large_frames() ? kLargeFramesPerWrite : 1;
  if (flush_scheduled() && !connection.blocked() && UnsentFrames() >= batch) Flush();
  if (common_.sleeping || !connection.authenticated()) return;
  common_.lane_has_read = true;
  // Reading no further than needed leaves later frames in the socket until their receives are
  // posted.
  TcpConnection::ReadResult result = connection.Read();
  if (result == TcpConnection::ReadResult::kNothing) return;
  while (result == TcpConnection::ReadResult::kMaybeMore && !satisfied())
    result = connection.Read();
  if (!satisfied()) common_.has_unreported_progress = true;
}

void TcpLink::ClosePath(int path) {
  TcpConnection& connection = ConnectionOf(path);
  // A peer that has exited relied on the bytes that this host's kernel had acknowledged.
  if (connection.authenticated()) connection.ReadAll();
  connection.Reset();
}

void TcpLink::CloseAllPaths() {
  for (const auto& connection : connections_) {
    if (connection != nullptr) connection->Shutdown();
  }
  ReleaseMemory();
}

// The peer's last frames are read before its close is reported.
void TcpLink::OnPeerClosed(const Status& why) {
  for (const auto& connection : connections_) {
    if (connection != nullptr) connection->ReadAll();
  }
  Break(why);
}

void TcpLink::OnEnded(int path, const Status& why, bool by_peer) {
  bonded_ || (can_redial_ && !by_peer) ? bond_.Fail(path, why) : Break(why);
}

void TcpLink::Dial(int path) {
  const rails::Pair pair = bond_.PairOf(path);
  TcpConnection& connection = ConnectionOf(path);
  // The sole path is left to the routing table, as the greetings' socket was.
  StatusOr<Fd> socket = manager_.Connect(bonded_ ? std::optional(nics_[pair.own]) : std::nullopt,
                                         bond_.peer_rails()[pair.peer]);
  const Status opened =
      socket.ok() ? connection.Open(*std::move(socket), /*authenticated=*/false) : socket.status();
  if (!opened.ok()) return bond_.Fail(path, opened);
  bond_.AwaitHandshake(path);
  SendHello(path, kHelloPadding);
}

void TcpLink::AcceptPath(Fd socket, const Header& hello) {
  const int path = hello.lane;
  const rails::Pair pair{static_cast<uint8_t>(hello.size), static_cast<uint8_t>(hello.number)};
  if (!bond_.Admit(path, pair, hello.attempt)) {
    // The network may have reset only the answerer's end.
    if (bond_.dialer()) bond_.OnGivenUp(path, hello.attempt);
    return ResetSocket(socket);
  }
  if (const Status opened = ConnectionOf(path).Open(std::move(socket), /*authenticated=*/true);
      !opened.ok()) {
    return bond_.Fail(path, opened);
  }
  SendHello(path, 0);
  bond_.Up(path);
}

void TcpLink::SendHello(int path, size_t padding) {
  static constexpr std::array<std::byte, kHelloPadding> kZeros{};
  const rails::Pair pair = bond_.PairOf(path);
  const Header hello = {.kind = kHello,
                        .lane = static_cast<uint16_t>(path),
                        .attempt = bond_.GenerationOf(path),
                        .number = pair.own,
                        .size = pair.peer,
                        .label = peer_secret_};
  connections_[path]->Queue({hello, std::span(kZeros).first(padding)});
  connections_[path]->Write();
}

bool TcpLink::OnHello(int path, const Header& header) {
  if (header.kind != kHello || header.label != secret_ || !bond_.dialer()) return false;
  bond_.Up(path);
  return true;
}

void TcpLink::Probe(int path) {
  TcpConnection& connection = *connections_[path];
  if (connection.AllIsDelivered() && connection.Queue({.header = {kProbe}})) connection.Write();
}

void TcpLink::Tick(rails::Clock::time_point now) {
  manager_.Tick(now);
  if (std::exchange(silence_check_due_, false)) CheckForSilence(now);
  NetworkLink::Tick(now);
}

void TcpLink::CheckForSilence(rails::Clock::time_point now) {
  for (int path = 0; path < std::ssize(connections_); ++path) {
    TcpConnection* const connection = connections_[path].get();
    if (connection == nullptr || !connection->authenticated()) continue;
    const std::optional<rails::Clock::duration> silence = connection->Silence(now);
    if (silence && *silence >= kLongestSilence) {
      const Status why = Error(hcclRemoteError, "the peer's host does not answer");
      bonded_ ? bond_.Fail(path, why) : bond_.Suspend(path, why);
    } else if (!bonded_) {
      bond_.Up(path);
    }
    if (bonded_ ? !connection->AllIsDelivered() : silence.has_value()) ScheduleSilenceCheck();
  }
}

void TcpLink::ScheduleSilenceCheck() {
  if (!std::exchange(silence_check_due_, true))
    context_.bonding.timer.FireBy(rails::Clock::now() + kSilenceCheckPeriod);
}

}  // namespace hccl::tcp
