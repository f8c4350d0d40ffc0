#include "transport/tcp/tcp_link.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "base/log.h"

namespace hccl::tcp {
namespace {

using namespace std::chrono_literals;

constexpr auto kLookPeriod = 100ms;
// After the kernel's second try, which makes about a second in all.
constexpr auto kLongestSilence = 400ms;

struct TcpParticulars {
  Label secret;
  uint64_t wants_bond;
};

// A link of one socket has no other use for a rail than to name it.
std::vector<rails::Rail> OrUnnamed(std::vector<rails::Rail> list) {
  if (list.empty()) list.push_back({.name = {"TCP"}});
  return list;
}

}  // namespace

TcpLink::TcpLink(Hub& hub, Switchboard& switchboard, int peer, bool dialer, rails::Choice choice,
                 const Label& secret)
    : hub_(hub),
      switchboard_(switchboard),
      interfaces_(std::move(choice.nics)),
      secret_(secret),
      terms_{
          rails::ShapeInWords("TCP", hub.shape, hub.commons.plan), hub.streams, {}, choice.rails},
      bond_(hub.commons, *this, peer, dialer, OrUnnamed(std::move(choice.rails))) {
  const RailPlan& plan = hub.commons.plan;
  const bool wants_bond =
      hub.streams > 1 || std::any_of(interfaces_.begin(), interfaces_.end(),
                                     [&](int index) { return !plan.interfaces[index].control; });
  terms_.particulars = std::bit_cast<rails::Particulars>(TcpParticulars{secret, wants_bond});
  lanes_.reserve(hub.shape.lanes);
  for (int index = 0; index < hub.shape.lanes; ++index) {
    lanes_.push_back(std::make_unique<TcpLane>(*this, hub.pool, index,
                                               rails::SlotsOfLane(hub.shape, plan, index)));
  }
  StreamOf(0);
  hub_.links.push_back(this);
}

TcpLink::~TcpLink() {
  hub_.Unwatch(bond_.socket());
  std::erase(hub_.to_flush, this);
  std::erase(hub_.links, this);
}

Status TcpLink::Accept(const Greeting& peer) {
  HCCL_ASSIGN_OR_RETURN(rails::Terms theirs, rails::Decode(peer, terms_.shape));
  const auto particulars = std::bit_cast<TcpParticulars>(theirs.particulars);
  peer_secret_ = particulars.secret;
  bonded_ = (particulars.wants_bond |
             std::bit_cast<TcpParticulars>(terms_.particulars).wants_bond) != 0 &&
            !theirs.rails.empty() && !terms_.rails.empty();
  if (!bonded_) {
    HCCL_RETURN_IF_ERROR(bond_.Meet({OrUnnamed(std::move(theirs.rails)).front()}, 1));
    bond_.AssumeFirstPath(/*irreplaceable=*/true);
    return OkStatus();
  }
  if (!bond_.dialer()) HCCL_RETURN_IF_ERROR(Listen());
  return bond_.Meet(std::move(theirs.rails), std::max(theirs.streams, terms_.streams));
}

// An interface may have lost its address since start-up. That fails only if all have.
Status TcpLink::Listen() {
  Status last;
  bool any = false;
  for (size_t rail = 0; rail < interfaces_.size(); ++rail) {
    const StatusOr<uint16_t> port = switchboard_.Listen(interfaces_[rail]);
    terms_.rails[rail].port = port.value_or(0);
    any |= port.ok();
    if (port.ok()) continue;
    last = WithContext(port.status(),
                       FormatText("cannot listen on %s", terms_.rails[rail].name.data()));
    Log(LogLevel::kWarn, "rank %d: %s", hub_.commons.plan.rank, last.message());
  }
  return any ? OkStatus() : last;
}

Status TcpLink::Start(Fd socket) {
  if (!health_.ok()) return health_;
  if (!bonded_) {
    HCCL_RETURN_IF_ERROR(streams_[0]->Open(std::exchange(socket, {}), /*proven=*/true));
  } else if (hub_.Watch(EPOLL_CTL_ADD, socket, EPOLLIN, this) != 0) {
    return SystemError("watching a TCP socket");
  }
  writable_ = true;
  bond_.Start(std::move(socket));
  return OkStatus();
}

Status TcpLink::health() {
  if (writable_) {
    const rails::Clock::time_point now = rails::Clock::now();
    bond_.OnWaiting(now);
    // One socket is looked at only on demand, so that steady traffic needs no timer.
    if (!bonded_) LookForSilence(now);
  }
  return health_;
}

bool TcpLink::Delivered() {
  if (!writable_) return true;
  if (!bonded_) return streams_[0]->FramesAreDelivered();
  return std::none_of(lanes_.begin(), lanes_.end(),
                      [](const auto& lane) { return lane->has_unsent(); }) &&
         std::all_of(streams_.begin(), streams_.end(), [](const auto& stream) {
           return stream == nullptr || !stream->proven() ||
                  (stream->writable() && stream->AllIsDelivered());
         });
}

uint64_t TcpLink::retries() const {
  uint64_t total = 0;
  for (const auto& lane : lanes_) total += lane->resent();
  return total;
}

Stream& TcpLink::StreamOf(int path) {
  streams_.resize(std::max<size_t>(streams_.size(), path + 1));
  if (streams_[path] == nullptr) streams_[path] = std::make_unique<Stream>(hub_, *this, path);
  return *streams_[path];
}

Stream* TcpLink::StreamFor(size_t bytes) {
  HCCL_CHECK(bytes <= hub_.shape.slot_bytes);
  const int path = bonded_ ? bond_.Choose(bytes) : 0;
  if (path == rails::Bond::kNoPath) return nullptr;
  if (bonded_) bond_.Charge(path, bytes);
  WantFlush();
  return streams_[path].get();
}

void TcpLink::WantFlush() {
  if (!std::exchange(wants_flush_, true)) hub_.to_flush.push_back(this);
}

bool TcpLink::ExchangeUntil(absl::FunctionRef<bool()> satisfied) {
  if (bonded_) return false;  // One call of epoll costs less than trying each socket.
  Stream& stream = *streams_[0];
  if (stream.has_frames() && !stream.blocked()) stream.Write();
  if (hub_.sleeping || !stream.open()) return false;
  hub_.lane_has_read = true;
  // Reading no further than needed leaves later frames in the socket until they are expected.
  Stream::ReadResult result = stream.Read();
  if (result == Stream::ReadResult::kNothing) return false;
  while (result == Stream::ReadResult::kMaybeMore && !satisfied()) result = stream.Read();
  if (satisfied()) return true;
  hub_.lane_found_news = true;
  return false;
}

bool TcpLink::Flush() {
  if (bonded_) {
    WriteBonded();
    wants_flush_ = false;
  } else {
    Stream& stream = *streams_[0];
    if (!(stream.blocked() && hub_.sleeping)) stream.Write();
    wants_flush_ = stream.blocked();
  }
  return wants_flush_;
}

// Sockets that are full are left to epoll.
void TcpLink::WriteBonded() {
  for (const auto& stream : streams_) {
    if (stream != nullptr && stream->has_records() && !stream->blocked()) stream->Write();
  }
  // Receipts that have found no frame to go with.
  for (int path = bond_.Choose(0), tries = 0; path >= 0 && tries < std::ssize(streams_); ++tries) {
    if (streams_[path] != nullptr && bond_.IsUp(path) && !streams_[path]->blocked()) {
      streams_[path]->Write();
      break;
    }
    path = (path + 1) % static_cast<int>(streams_.size());
  }
}

void TcpLink::QueueReceipts(Stream& stream) {
  if (bonded_ && !bond_.IsUp(stream.path())) return;
  for (const auto& lane : lanes_) lane->QueueReceipt(stream, stream.has_frames());
}

void TcpLink::OnWritten(const RecordHeader& header) {
  if (header.is_frame() || header.kind == RecordKind::kReceipt) {
    lanes_[header.lane]->OnWritten(header);
  }
  if (bonded_) LookAgainSoon();
}

void TcpLink::OnWritesEnded() {
  if (bonded_) return;  // The reader ends the path, and its records are recalled.
  writable_ = false;
  for (const auto& lane : lanes_) lane->OnWritesEnded();
}

// A lender must need no more of this end than its Poll.
void TcpLink::AfterRead() {
  if (bonded_ && wants_flush_) WriteBonded();
}

void TcpLink::OnEnded(Stream& stream, const Status& why) {
  if (bonded_) return bond_.Fail(stream.path(), why);
  Break(why);
}

void TcpLink::Break(const Status& why) {
  if (!health_.ok()) return;
  health_ = why;
  writable_ = false;
  hub_.Unwatch(bond_.socket());
  bond_.Stop();
  for (const auto& stream : streams_) {
    if (stream != nullptr) stream->Close();
  }
  for (const auto& lane : lanes_) lane->OnWritesEnded();
}

bool TcpLink::OnEvents(uint32_t /*events*/) {
  bond_.OnSocketReadable();
  AfterRead();
  return true;
}

// The peer's last frames count before its end does.
void TcpLink::OnPeerClosed(const Status& why) {
  for (const auto& stream : streams_) {
    if (stream != nullptr) stream->ReadAll();
  }
  Break(why);
}

void TcpLink::Dial(int path) {
  const rails::Pair pair = bond_.PairOf(path);
  Stream& stream = StreamOf(path);
  StatusOr<Fd> socket = switchboard_.Call(interfaces_[pair.own], bond_.peer_rails()[pair.peer]);
  const Status opened =
      socket.ok() ? stream.Open(*std::move(socket), /*proven=*/false) : socket.status();
  if (!opened.ok()) return bond_.Fail(path, opened);
  bond_.AwaitProof(path);
  SayHello(stream);
}

void TcpLink::Answer(Fd socket, const RecordHeader& hello) {
  const int path = hello.lane;
  const rails::Pair pair{static_cast<uint8_t>(hello.sending), static_cast<uint8_t>(hello.number)};
  if (!bond_.Admit(path, pair, hello.amount)) return;
  Stream& stream = StreamOf(path);
  if (const Status opened = stream.Open(std::move(socket), /*proven=*/true); !opened.ok()) {
    return bond_.Fail(path, opened);
  }
  SayHello(stream);
  bond_.Up(path);
  AfterRead();
}

void TcpLink::SayHello(Stream& stream) {
  const int path = stream.path();
  const rails::Pair pair = bond_.PairOf(path);
  static constexpr std::array<std::byte, kHelloPadding> kZeros{};
  stream.Queue({{RecordKind::kHello, static_cast<uint16_t>(path), bond_.GenerationOf(path),
                 peer_secret_, pair.own, pair.peer},
                std::span(kZeros).first(bond_.dialer() ? kZeros.size() : 0)});
  stream.Write();
}

bool TcpLink::OnHello(Stream& stream, const RecordHeader& header) {
  if (header.kind != RecordKind::kHello || header.label != secret_) return false;
  bond_.Up(stream.path());
  return true;
}

void TcpLink::Drop(int path) {
  Stream& stream = StreamOf(path);
  // A peer that has left counted on what this host had acknowledged.
  if (stream.proven()) stream.ReadAll();
  stream.Reset();
  for (const auto& lane : lanes_) lane->Recall(stream);
  WantFlush();
}

void TcpLink::Probe(int path) {
  Stream& stream = *streams_[path];
  if (!stream.AllIsDelivered()) return;
  stream.Queue({.header = {RecordKind::kProbe}});
  stream.Write();
}

void TcpLink::OnPathsChanged() {
  for (const auto& lane : lanes_) lane->Dispatch();
  WantFlush();
}

void TcpLink::Tick(rails::Clock::time_point now) {
  if (!health_.ok()) return;
  if (std::exchange(looking_, false)) LookForSilence(now);
  bond_.Tick(now);
  AfterRead();
}

void TcpLink::LookForSilence(rails::Clock::time_point now) {
  for (const auto& stream : streams_) {
    if (stream == nullptr || !stream->proven()) continue;
    const std::optional<rails::Clock::duration> silence = stream->Silence(now);
    if (silence && *silence >= kLongestSilence) {
      bond_.Fail(stream->path(), Error(hcclRemoteError, "the peer's host does not answer"));
    } else if (!bonded_) {
      bond_.Up(0);
    }
    if (bonded_ ? !stream->AllIsDelivered() : silence.has_value()) LookAgainSoon();
  }
}

void TcpLink::LookAgainSoon() {
  if (!std::exchange(looking_, true)) hub_.commons.alarm.RingBy(rails::Clock::now() + kLookPeriod);
}

}  // namespace hccl::tcp
