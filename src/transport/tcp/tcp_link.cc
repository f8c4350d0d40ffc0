#include "transport/tcp/tcp_link.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "base/log.h"

namespace hccl::tcp {
namespace {

using namespace std::chrono_literals;

constexpr auto kSilenceCheckPeriod = 100ms;
// This counts from the kernel's second retransmission, which makes about a second in all.
constexpr auto kLongestSilence = 400ms;

struct TcpPrivateData {
  Label secret;
  uint64_t wants_bond;
};

// A link with one socket needs a rail only to name it in messages.
std::vector<rails::Rail> OrUnnamed(std::vector<rails::Rail> list) {
  if (list.empty()) list.push_back({.name = {"TCP"}});
  return list;
}

}  // namespace

TcpLink::TcpLink(CommonState& common, ConnectionManager& manager, int peer, bool dialer,
                 rails::Choice choice, const Label& secret)
    : common_(common),
      manager_(manager),
      interfaces_(std::move(choice.nics)),
      secret_(secret),
      params_{rails::DescribeShape("TCP", common.shape, common.bonding.plan),
              common.streams,
              {},
              choice.rails},
      bond_(common.bonding, *this, peer, dialer, OrUnnamed(std::move(choice.rails))) {
  const RailPlan& plan = common.bonding.plan;
  const bool wants_bond =
      common.streams > 1 || std::any_of(interfaces_.begin(), interfaces_.end(),
                                        [&](int index) { return !plan.interfaces[index].control; });
  params_.private_data = std::bit_cast<rails::PrivateData>(TcpPrivateData{secret, wants_bond});
  lanes_.reserve(common.shape.lanes);
  for (int index = 0; index < common.shape.lanes; ++index) {
    lanes_.push_back(std::make_unique<TcpLane>(*this, common.pool, index,
                                               rails::SlotsOfLane(common.shape, plan, index)));
  }
  ConnectionOf(0);
  failover_ = this;
  common_.links.push_back(this);
}

TcpLink::~TcpLink() {
  common_.epoll.Unwatch(bond_.socket().get());
  std::erase(common_.to_flush, this);
  std::erase(common_.links, this);
}

Status TcpLink::Accept(const Greeting& peer) {
  HCCL_ASSIGN_OR_RETURN(rails::LinkParams theirs, rails::Decode(peer, params_.shape));
  const auto private_data = std::bit_cast<TcpPrivateData>(theirs.private_data);
  peer_secret_ = private_data.secret;
  bonded_ = (private_data.wants_bond |
             std::bit_cast<TcpPrivateData>(params_.private_data).wants_bond) != 0 &&
            !theirs.rails.empty() && !params_.rails.empty();
  if (!bonded_) {
    HCCL_RETURN_IF_ERROR(bond_.PairRails({OrUnnamed(std::move(theirs.rails)).front()}, 1));
    bond_.AssumeFirstPath(/*sole_path=*/true);
    return OkStatus();
  }
  if (!bond_.dialer()) HCCL_RETURN_IF_ERROR(Listen());
  return bond_.PairRails(std::move(theirs.rails), std::max(theirs.streams, params_.streams));
}

// An interface may have lost its address since start-up. Listen fails only if all have.
Status TcpLink::Listen() {
  Status last;
  bool any = false;
  for (size_t rail = 0; rail < interfaces_.size(); ++rail) {
    const StatusOr<uint16_t> port = manager_.Listen(interfaces_[rail]);
    params_.rails[rail].port = port.value_or(0);
    any |= port.ok();
    if (port.ok()) continue;
    last = WithContext(port.status(),
                       FormatText("cannot listen on %s", params_.rails[rail].name.data()));
    Log(LogLevel::kWarn, "rank %d: %s", common_.bonding.plan.rank, last.message());
  }
  return any ? OkStatus() : last;
}

Status TcpLink::Start(Fd socket) {
  if (!health_.ok()) return health_;
  if (!bonded_) {
    HCCL_RETURN_IF_ERROR(connections_[0]->Open(std::exchange(socket, {}), /*authenticated=*/true));
  } else {
    HCCL_RETURN_IF_ERROR(common_.Watch(socket, this));
  }
  writable_ = true;
  bond_.Start(std::move(socket));
  return OkStatus();
}

Status TcpLink::health() {
  if (writable_) {
    const rails::Clock::time_point now = rails::Clock::now();
    bond_.OnWaiting(now);
    // A link with one socket is checked only on demand, so that steady traffic needs no timer.
    if (!bonded_) CheckForSilence(now);
  }
  return health_;
}

bool TcpLink::Delivered() {
  if (!writable_) return true;
  if (!bonded_) return connections_[0]->FramesAreDelivered();
  return std::none_of(lanes_.begin(), lanes_.end(),
                      [](const auto& lane) { return lane->has_unsent(); }) &&
         std::all_of(connections_.begin(), connections_.end(), [](const auto& connection) {
           return connection == nullptr || !connection->authenticated() ||
                  (connection->writable() && connection->AllIsDelivered());
         });
}

uint64_t TcpLink::retries() const {
  uint64_t total = 0;
  for (const auto& lane : lanes_) total += lane->resent();
  return total;
}

TcpConnection& TcpLink::ConnectionOf(int path) {
  connections_.resize(std::max<size_t>(connections_.size(), path + 1));
  if (connections_[path] == nullptr)
    connections_[path] = std::make_unique<TcpConnection>(common_, *this, path);
  return *connections_[path];
}

TcpConnection* TcpLink::ConnectionFor(size_t bytes) {
  HCCL_CHECK(bytes <= common_.shape.slot_bytes);
  const int path = bonded_ ? bond_.Choose(bytes) : 0;
  if (path == rails::Bond::kNoPath) return nullptr;
  if (bonded_) bond_.Charge(path, bytes);
  WantFlush();
  return connections_[path].get();
}

void TcpLink::WantFlush() {
  if (!std::exchange(wants_flush_, true)) common_.to_flush.push_back(this);
}

bool TcpLink::ExchangeUntil(absl::FunctionRef<bool()> satisfied) {
  if (bonded_) return false;  // One call of epoll costs less than trying each socket.
  TcpConnection& connection = *connections_[0];
  if (connection.has_frames() && !connection.blocked()) connection.Write();
  if (common_.sleeping || !connection.open()) return false;
  common_.lane_has_read = true;
  // Reading no further than needed leaves later frames in the socket until their receives are
  // posted.
  TcpConnection::ReadResult result = connection.Read();
  if (result == TcpConnection::ReadResult::kNothing) return false;
  while (result == TcpConnection::ReadResult::kMaybeMore && !satisfied())
    result = connection.Read();
  if (satisfied()) return true;
  common_.lane_read_other_data = true;
  return false;
}

bool TcpLink::Flush() {
  if (bonded_) {
    WriteBonded();
    wants_flush_ = false;
  } else {
    TcpConnection& connection = *connections_[0];
    if (!(connection.blocked() && common_.sleeping)) connection.Write();
    wants_flush_ = connection.blocked();
  }
  return wants_flush_;
}

// Sockets that are full are left to epoll.
void TcpLink::WriteBonded() {
  for (const auto& connection : connections_) {
    if (connection != nullptr && connection->has_records() && !connection->blocked())
      connection->Write();
  }
  // Send the acks that had no frame to piggyback on.
  for (int path = bond_.Choose(0), tries = 0; path >= 0 && tries < std::ssize(connections_);
       ++tries) {
    if (connections_[path] != nullptr && bond_.IsUp(path) && !connections_[path]->blocked()) {
      connections_[path]->Write();
      break;
    }
    path = (path + 1) % static_cast<int>(connections_.size());
  }
}

void TcpLink::QueueAcks(TcpConnection& connection) {
  if (bonded_ && !bond_.IsUp(connection.path())) return;
  for (const auto& lane : lanes_) lane->QueueAck(connection, connection.has_frames());
}

void TcpLink::OnWritten(const RecordHeader& header) {
  if (header.is_frame() || header.kind == RecordKind::kAck) {
    lanes_[header.lane]->OnWritten(header);
  }
  if (bonded_) ScheduleSilenceCheck();
}

void TcpLink::OnWritesEnded() {
  if (bonded_) return;  // The reader ends the path, and its frames are retransmitted.
  writable_ = false;
  for (const auto& lane : lanes_) lane->OnWritesEnded();
}

// Acks go out at once, because a zero-copy send must complete with only this end's Poll.
void TcpLink::AfterRead() {
  if (bonded_ && wants_flush_) WriteBonded();
}

void TcpLink::OnEnded(TcpConnection& connection, const Status& why) {
  if (bonded_) return bond_.Fail(connection.path(), why);
  Break(why);
}

void TcpLink::Break(const Status& why) {
  if (!health_.ok()) return;
  health_ = why;
  writable_ = false;
  common_.epoll.Unwatch(bond_.socket().get());
  bond_.Stop();
  for (const auto& connection : connections_) {
    if (connection != nullptr) connection->Close();
  }
  for (const auto& lane : lanes_) lane->OnWritesEnded();
}

bool TcpLink::OnEvents(uint32_t /*events*/) {
  bond_.OnSocketReadable();
  AfterRead();
  return true;
}

// The peer's last frames are read before its close is reported.
void TcpLink::OnPeerClosed(const Status& why) {
  for (const auto& connection : connections_) {
    if (connection != nullptr) connection->ReadAll();
  }
  Break(why);
}

void TcpLink::Dial(int path) {
  const rails::Pair pair = bond_.PairOf(path);
  TcpConnection& connection = ConnectionOf(path);
  StatusOr<Fd> socket = manager_.Connect(interfaces_[pair.own], bond_.peer_rails()[pair.peer]);
  const Status opened =
      socket.ok() ? connection.Open(*std::move(socket), /*authenticated=*/false) : socket.status();
  if (!opened.ok()) return bond_.Fail(path, opened);
  bond_.AwaitHandshake(path);
  SendHello(connection);
}

void TcpLink::AcceptPath(Fd socket, const RecordHeader& hello) {
  const int path = hello.lane;
  const rails::Pair pair{static_cast<uint8_t>(hello.attempt), static_cast<uint8_t>(hello.number)};
  if (!bond_.Admit(path, pair, hello.amount)) return;
  TcpConnection& connection = ConnectionOf(path);
  if (const Status opened = connection.Open(std::move(socket), /*authenticated=*/true);
      !opened.ok()) {
    return bond_.Fail(path, opened);
  }
  SendHello(connection);
  bond_.Up(path);
  AfterRead();
}

void TcpLink::SendHello(TcpConnection& connection) {
  const int path = connection.path();
  const rails::Pair pair = bond_.PairOf(path);
  static constexpr std::array<std::byte, kHelloPadding> kZeros{};
  connection.Queue({{RecordKind::kHello, static_cast<uint16_t>(path), bond_.GenerationOf(path),
                     peer_secret_, pair.own, pair.peer},
                    std::span(kZeros).first(bond_.dialer() ? kZeros.size() : 0)});
  connection.Write();
}

bool TcpLink::OnHello(TcpConnection& connection, const RecordHeader& header) {
  if (header.kind != RecordKind::kHello || header.label != secret_) return false;
  bond_.Up(connection.path());
  return true;
}

void TcpLink::Drop(int path) {
  TcpConnection& connection = ConnectionOf(path);
  // A peer that has exited relied on the bytes that this host's kernel had acknowledged.
  if (connection.authenticated()) connection.ReadAll();
  connection.Reset();
  for (const auto& lane : lanes_) lane->Retransmit(connection);
  WantFlush();
}

void TcpLink::Probe(int path) {
  TcpConnection& connection = *connections_[path];
  if (!connection.AllIsDelivered()) return;
  connection.Queue({.header = {RecordKind::kProbe}});
  connection.Write();
}

void TcpLink::OnPathsChanged() {
  for (const auto& lane : lanes_) lane->Dispatch();
  WantFlush();
}

void TcpLink::Tick(rails::Clock::time_point now) {
  if (!health_.ok()) return;
  if (std::exchange(silence_check_due_, false)) CheckForSilence(now);
  bond_.Tick(now);
  AfterRead();
}

void TcpLink::CheckForSilence(rails::Clock::time_point now) {
  for (const auto& connection : connections_) {
    if (connection == nullptr || !connection->authenticated()) continue;
    const std::optional<rails::Clock::duration> silence = connection->Silence(now);
    if (silence && *silence >= kLongestSilence) {
      bond_.Fail(connection->path(), Error(hcclRemoteError, "the peer's host does not answer"));
    } else if (!bonded_) {
      bond_.Up(0);
    }
    if (bonded_ ? !connection->AllIsDelivered() : silence.has_value()) ScheduleSilenceCheck();
  }
}

void TcpLink::ScheduleSilenceCheck() {
  if (!std::exchange(silence_check_due_, true))
    common_.bonding.timer.FireBy(rails::Clock::now() + kSilenceCheckPeriod);
}

}  // namespace hccl::tcp
