#include "comm/watchdog.h"

#include <algorithm>

#include "base/cuda_presence.h"

namespace hccl {
namespace {

using std::chrono::milliseconds;

// Ranks that disagree may never exchange a frame, so a stalled rank asks its peers.
constexpr milliseconds kProbeAfter{200};
constexpr milliseconds kProbePeriod{1000};
constexpr milliseconds kWarnAfter{30'000};
// A peer that failed closes its links. This leaves time for the cause to arrive.
constexpr int kBrokenTicks = 3;
constexpr int kMostPolls = 64;
// Work that keeps moving does not need the control network.
constexpr milliseconds kStallWithoutControl{2000};
// A longer gap between ticks means that this process was frozen, which is not the peers' delay.
constexpr milliseconds kLongestGap{1000};
constexpr milliseconds kLeastPatience{1000};
constexpr milliseconds kMostPatience{10'000};

}  // namespace

void Watchdog::Tick(Member& member) {
  LookForCudaDriverAgain();
  ServeLinks();
  const auto now = Worker::Clock::now();
  if (now - std::exchange(last_tick_, now) > kLongestGap) woken_at_ = now;
  const bool probe_is_due = now >= next_probe_;
  bool any_broken = false;
  bool any_old = false;
  for (Worker::Stall& stall : worker_.FindStalls(now)) {
    stall.duration = std::min(stall.duration, now - woken_at_);
    // A rail may take a good part of the link timeout to fail over.
    const bool cut_off = !member.out_of_reach().empty() &&
                         stall.duration >= std::max(kStallWithoutControl, link_timeout_ / 3);
    const std::optional<Cause> loss = BrokenLink(stall, cut_off);
    any_broken |= loss.has_value();
    if (stall.collective && (loss || (probe_is_due && stall.duration >= kProbeAfter))) {
      for (const int peer : stall.peers) member.Ask(peer, {rank_, stall.call});
      next_probe_ = now + kProbePeriod;
    }
    if (stall.duration >= std::min(kWarnAfter, timeout() / 2)) {
      if (!std::exchange(any_old, true) && !warned_) member.Warn(CauseOf(stall), stall.duration);
    }
    const bool lost = loss && (cut_off || broken_ticks_ + 1 >= kBrokenTicks);
    if ((lost || cut_off || stall.duration >= timeout()) && IsStillStalled(stall, now)) {
      Cause cause = lost ? *loss : CauseOf(stall);
      if (cut_off) cause.patience_ms = kLeastPatience.count();
      return member.Raise(std::move(cause));
    }
  }
  broken_ticks_ = any_broken ? broken_ticks_ + 1 : 0;
  warned_ = any_old;
}

// Lanes share a connection. If this rank makes no call, a large message that it has yet to receive
// would fill the connection, and hold up the peer's other work for ever.
void Watchdog::ServeLinks() {
  if (!has_network_ || worker_.HasWorkForEngine()) return;
  worker_.WithLinks([](LinkSet& links) {
    for (int polls = 0; polls < kMostPolls && links.Poll(); ++polls) links.Flush();
    links.Flush();
  });
}

// Without an engine, a launch also stands still because its caller is away.
bool Watchdog::IsStillStalled(const Worker::Stall& stall, Worker::Clock::time_point now) {
  worker_.TryAdvance(1);
  worker_.HandOver();
  const std::vector<Worker::Stall> stalls = worker_.FindStalls(now);
  return std::any_of(stalls.begin(), stalls.end(), [&](const Worker::Stall& still) {
    return still.description == stall.description;
  });
}

Cause Watchdog::CauseOf(const Worker::Stall& stall) const {
  const Status late = Error(hcclTimeout, "%s has waited %.1f s", stall.description,
                            std::chrono::duration<double>(stall.duration).count());
  return {.kind = Cause::Kind::kStall,
          .rank = rank_,
          .error = EncodeError(late),
          .peers = stall.peers,
          .about_call = stall.collective,
          .call = stall.call,
          .patience_ms = static_cast<int32_t>(
              std::clamp(timeout() / 10, kLeastPatience, kMostPatience).count())};
}

std::optional<Cause> Watchdog::BrokenLink(const Worker::Stall& stall, bool cut_off) {
  std::optional<Cause> loss;
  worker_.WithLinks([&](LinkSet& links) {
    for (const int peer : stall.peers) {
      Status health = links.Health(peer);
      if (health.ok() && cut_off) health = links.Outage(peer);
      if (health.ok()) continue;
      const Status error = Error(hcclRemoteError, "rank %d needs rank %d for %s, but: %s", rank_,
                                 peer, stall.description, health.message());
      loss = {.kind = Cause::Kind::kLoss, .error = EncodeError(error), .peers = {peer}};
    }
  });
  return loss;
}

}  // namespace hccl
