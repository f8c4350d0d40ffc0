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
// Work that keeps moving does not need the control network.
constexpr milliseconds kStallWithoutControl{2000};
constexpr milliseconds kLeastPatience{1000};
constexpr milliseconds kMostPatience{10'000};

}  // namespace

void Watchdog::Tick(Member& member) {
  LookForCudaDriverAgain();
  ServeLinks();
  const auto now = Worker::Clock::now();
  const std::vector<Worker::Stall> stalls = worker_.FindStalls(now);
  const bool probe_is_due = now >= next_probe_;
  const std::set<int> pathless = WatchPaths(member.prober(), stalls, now);
  bool any_broken = false;
  bool any_old = false;
  for (const Worker::Stall& stall : stalls) {
    // A rail may take a good part of the link timeout to fail over.
    const bool cut_off = !member.out_of_reach().empty() &&
                         stall.duration >= std::max(kStallWithoutControl, link_timeout_ / 3);
    const std::optional<Symptom> loss = BrokenLink(stall, cut_off, member.prober());
    any_broken |= loss.has_value();
    if (loss || (probe_is_due && stall.duration >= kProbeAfter)) {
      for (const int peer : stall.peers) {
        if (stall.collective) {
          member.prober().Ask(peer, Probe{rank_, stall.call});
        } else if (pathless.contains(peer)) {
          member.prober().Ask(peer, std::nullopt);
        }
      }
      next_probe_ = now + kProbePeriod;
    }
    if (stall.duration >= std::min(kWarnAfter, timeout() / 2)) {
      if (!std::exchange(any_old, true) && !warned_) member.Warn(SymptomOf(stall), stall.duration);
    }
    const bool lost = loss && (cut_off || broken_ticks_ + 1 >= kBrokenTicks);
    if ((lost || cut_off || stall.duration >= timeout()) && IsStillStalled(stall, now)) {
      Symptom symptom = lost ? *loss : SymptomOf(stall);
      if (cut_off) symptom.patience_ms = kLeastPatience.count();
      return member.Raise(std::move(symptom));
    }
  }
  broken_ticks_ = any_broken ? broken_ticks_ + 1 : 0;
  warned_ = any_old;
}

// Returns the awaited peers that are not linked yet, or whose links have no path.
std::set<int> Watchdog::WatchPaths(Prober& prober, std::span<const Worker::Stall> stalls,
                                   Worker::Clock::time_point now) {
  std::set<int> awaited;
  for (const Worker::Stall& stall : stalls) awaited.insert(stall.peers.begin(), stall.peers.end());
  prober.KeepOnly(awaited);
  std::erase_if(outages_, [&](const auto& each) { return !awaited.contains(each.first); });
  std::set<int> pathless = awaited;
  if (!awaited.empty()) {
    worker_.WithLinks([&](LinkSet& links) {
      for (const int peer : links.linked()) {
        if (!awaited.contains(peer) || !links.Health(peer).ok()) continue;
        if (links.Outage(peer).ok()) {
          outages_.erase(peer);
          pathless.erase(peer);
        } else {
          outages_.try_emplace(peer, now);
        }
      }
    });
  }
  std::set<int> lasting;
  for (const auto& [peer, since] : outages_) {
    if (now - since >= link_timeout_ / 3) lasting.insert(peer);
  }
  prober.SetOutages(std::move(lasting));
  return pathless;
}

// Lanes share a connection. If this rank makes no call, a large message that it has yet to receive
// would fill the connection, and hold up the peer's other work for ever.
void Watchdog::ServeLinks() {
  if (!worker_.HasWorkForEngine()) worker_.WithLinks([](LinkSet& links) { links.Serve(); });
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

Symptom Watchdog::SymptomOf(const Worker::Stall& stall) const {
  const Status late = Error(hcclTimeout, "%s has waited %.1f s", stall.description,
                            std::chrono::duration<double>(stall.duration).count());
  return {.kind = Symptom::Kind::kStall,
          .rank = rank_,
          .error = EncodeError(late),
          .peers = stall.peers,
          .about_call = stall.collective,
          .call = stall.call,
          .patience_ms = static_cast<int32_t>(
              std::clamp(timeout() / 10, kLeastPatience, kMostPatience).count())};
}

std::optional<Symptom> Watchdog::BrokenLink(const Worker::Stall& stall, bool cut_off,
                                            const Prober& prober) {
  std::optional<Symptom> loss;
  worker_.WithLinks([&](LinkSet& links) {
    for (const int peer : stall.peers) {
      Status health = links.Health(peer);
      if (health.ok() && cut_off) health = links.Outage(peer);
      // A link has no timeout of its own until it has been made.
      if (health.ok() && prober.Silence(peer) >= link_timeout_ &&
          std::count(links.linked().begin(), links.linked().end(), peer) == 0) {
        health = Error(hcclRemoteError, "its host has not answered for %g s (HCCL_LINK_TIMEOUT)",
                       std::chrono::duration<double>(link_timeout_).count());
      }
      if (health.ok()) continue;
      const Status error = Error(hcclRemoteError, "rank %d needs rank %d for %s, but: %s", rank_,
                                 peer, stall.description, health.message());
      loss = {.kind = Symptom::Kind::kLoss, .error = EncodeError(error), .peers = {peer}};
    }
  });
  return loss;
}

}  // namespace hccl
