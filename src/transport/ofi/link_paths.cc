// How a libfabric link makes its paths, and finds those that have gone silent.
//
// A socket provider reports no error for a silent rail, and a peer that makes no calls is silent
// too. So a link probes all its paths and the side channel at once. A path becomes suspect when the
// peer answers by another way, and fails if it has still not answered when the peer does so again.
#include <algorithm>
#include <bit>
#include <cstring>

#include "transport/ofi/link.h"
#include "transport/ofi/transport.h"

namespace hccl::ofi {
namespace {

using namespace std::chrono_literals;

// A hello and a welcome fill a jumbo frame, so that a switch with too small an MTU stops them.
constexpr size_t kHandshakeBytes = 9 << 10;

}  // namespace

const Status& OfiLink::OpenPath(int path) {
  const rails::Pair pair = bond_.PairOf(path);
  const size_t bytes = peer_addresses_.size() / bond_.peer_rails().size();
  const StatusOr<fi_addr_t> peer = transport_.endpoint(nics_[pair.own])
                                       .Resolve(peer_addresses_.substr(pair.peer * bytes, bytes));
  paths_.resize(std::max<size_t>(paths_.size(), path + 1));
  paths_[path] = {.generation = bond_.GenerationOf(path),
                  .nic = nics_[pair.own],
                  .peer = peer.value_or(FI_ADDR_NOTAVAIL),
                  .fault = peer.status()};
  return paths_[path].fault;
}

void OfiLink::Dial(int path) {
  OpenPath(path).IgnoreError();
  bond_.AwaitHandshake(path);
  Queue(SignalOn(path, Signal::Kind::kHello));
}

void OfiLink::FailPathsOf(int nic, const Status& why) {
  bond_.FailRail(static_cast<int>(std::ranges::find(nics_, nic) - nics_.begin()), why);
}

OfiLink::Path* OfiLink::Find(network::PathId id) {
  const bool is_valid = id.index < paths_.size() && id.generation != 0;
  return is_valid && paths_[id.index].generation == id.generation ? &paths_[id.index] : nullptr;
}

Signal OfiLink::SignalOn(int path, Signal::Kind kind, int64_t number) const {
  if (path == kSideChannel) return {.kind = kind, .number = number};
  return {kind, bond_.PairOf(path), path, paths_[path].generation, 0, number, paths_[path].sent};
}

void OfiLink::Queue(const Signal& signal) {
  signals_.push_back(signal);
  ScheduleFlush();
}

bool OfiLink::SendSignal(const Signal& signal) {
  if (signal.path == kSideChannel) {
    bond_.SendNote(std::bit_cast<rails::PrivateData>(signal));
    return true;
  }
  using enum Signal::Kind;
  std::array<std::byte, kHandshakeBytes> body{};
  std::memcpy(body.data(), &signal, sizeof signal);
  const size_t size =
      signal.kind == kHello || signal.kind == kWelcome ? body.size() : sizeof signal;
  return Post(signal.path, signal.kind == kSleepNotice ? Use::kSleepNotice : Use::kSend,
              {.kind = network::Kind::kFirstOfWire}, {body.data(), size}, {});
}

void OfiLink::OnNote(const rails::PrivateData& note) {
  const auto signal = std::bit_cast<Signal>(note);
  if (signal.kind != Signal::Kind::kWakeUp) return OnSignal(signal);
  // This may be another thread than the one that sleeps.
  transport_.ExpectLateMessages();
  transport_.WakeSleeper();
}

void OfiLink::OnSignal(const Signal& signal) {
  using enum Signal::Kind;
  const int path = signal.path;
  if (broken()) return;
  if (signal.kind == kHello || signal.kind == kWelcome) transport_.NoteConnection();
  if (signal.kind == kHello) {
    if (!bond_.Admit(path, {signal.pair.peer, signal.pair.own}, signal.generation)) return;
    OpenPath(path).IgnoreError();
    bond_.AwaitHandshake(path);
    return Queue(SignalOn(path, kWelcome));
  }
  // A path that this end has given up stays silent, so that the peer gives it up too.
  Path* const open = Find({static_cast<uint16_t>(path), 0, signal.generation});
  if (open == nullptr && path != kSideChannel) return;
  if (open != nullptr) bond_.Up(path);
  if (signal.kind == kEcho) {
    if (open != nullptr) open->probed_at = open->suspect_since = std::nullopt;
    return OnEcho(Clock::time_point(Clock::duration(signal.number)));
  }
  if (signal.kind != kProbe) ScheduleProbes(kProbe);
  if (open == nullptr) return Queue(SignalOn(path, kEcho, signal.number));
  if (signal.kind != kWelcome) open->unanswered = signal;
  AnswerProbe(*open);
}

// A path that has lost a message stays silent too. When a connection is reset, ofi_rxm makes it
// again, and reports nothing of the sends that had completed but were still in its socket.
void OfiLink::AnswerProbe(Path& path) {
  if (!path.unanswered || path.received < path.unanswered->after) return;
  Queue(SignalOn(path.unanswered->path, Signal::Kind::kEcho, path.unanswered->number));
  path.unanswered.reset();
}

void OfiLink::ScheduleProbes(Signal::Kind kind) {
  due_probes_ = std::max(due_probes_.value_or(kind), kind);
  ScheduleFlush();
}

void OfiLink::QueueProbes(Signal::Kind kind) {
  const Clock::time_point now = Clock::now();
  for (int path = kSideChannel; path < std::ssize(paths_); ++path) {
    if (path != kSideChannel) {
      if (!bond_.IsUp(path) || paths_[path].probed_at) continue;
      paths_[path].probed_at = now;
    }
    signals_.push_back(SignalOn(path, kind, now.time_since_epoch().count()));
  }
}

// A second allows for two retransmissions by TCP. The last path has longer, because it may only be
// congested, and sending its frames again would then make that worse.
OfiLink::Clock::duration OfiLink::LongestSilence() const {
  const Clock::duration of_last = bond_.active_paths() > 1 ? 0s : context_.bonding.link_timeout / 3;
  return std::max<Clock::duration>(1s, of_last);
}

void OfiLink::OnEcho(Clock::time_point probed_at) {
  if (messages_sent_ == 0) return;  // The provider is still making its first connection.
  for (int index = 0; index < std::ssize(paths_); ++index) {
    Path& path = paths_[index];
    if (!path.probed_at || *path.probed_at > probed_at) continue;
    path.suspect_since = path.suspect_since.value_or(Clock::now());
    if (const Clock::time_point due = *path.suspect_since + LongestSilence(); probed_at < due) {
      context_.bonding.timer.FireBy(due);
    } else {
      bond_.Fail(index, Error(hcclRemoteError,
                              "it is silent or has lost a message, while the peer answers"));
    }
  }
}

// In libfabric 1.17, the tcp provider may keep a connection that was reset, and refuse a new one
// for ever. With one rail at each end no other path can help. The link then ends early, since a
// lasting outage would be taken for a fault of the network, and cost the job a rank.
void OfiLink::NoteConnectionState(bool works) {
  if (works || !has_completed_) return unconnected_since_.reset();
  if (unconnected_since_ || !reads_end_ || !UsesSockets(transport_.endpoint().info())) return;
  unconnected_since_ = Clock::now();
  if (bond_.active_paths() == 0) context_.bonding.timer.FireBy(*unconnected_since_);
}

void OfiLink::Tick(Clock::time_point now) {
  bond_.Tick(now);
  if (unconnected_since_ && bond_.active_paths() == 0) {
    const Clock::time_point due = *unconnected_since_ + context_.bonding.link_timeout / 6;
    if (now < due) context_.bonding.timer.FireBy(due);
    if (now >= due) Break(Error(hcclRemoteError, "the provider has not made its connection again"));
  }
  for (const Path& path : paths_) {
    if (!path.suspect_since || broken()) continue;
    const Clock::time_point due = *path.suspect_since + LongestSilence();
    now < due ? context_.bonding.timer.FireBy(due) : ScheduleProbes(Signal::Kind::kProbe);
  }
}

}  // namespace hccl::ofi
