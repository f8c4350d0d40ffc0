#include "comm/watchdog.h"

#include <algorithm>

#include "base/device_presence.h"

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

// A captured collective has no number, so peers know it by its route.
Label CallOf(const OpDescriptor& op) {
  Label call = op.label();
  if (op.captured != 0) call.route = op.route;
  return call;
}

}  // namespace

void Watchdog::Tick(Member& member) {
  LookForDeviceDriverAgain();
  const auto now = Worker::Clock::now();
  const std::vector<Stall> stalls = FindStalls(now);
  const bool probe_is_due = now >= next_probe_;
  const std::set<int> pathless = WatchPaths(member.prober(), stalls, now);
  bool any_broken = false;
  bool any_old = false;
  for (const Stall& stall : stalls) {
    // A rail may take a good part of the link timeout to fail over.
    const bool cut_off = !member.out_of_reach().empty() &&
                         stall.stalled >= std::max(kStallWithoutControl, link_timeout_ / 3);
    const std::optional<Symptom> loss = BrokenLink(stall, cut_off, member.prober());
    any_broken |= loss.has_value();
    if (loss || (probe_is_due && stall.stalled >= kProbeAfter)) {
      for (const int peer : stall.peers) {
        if (stall.op.IsCollective()) {
          member.prober().Ask(peer, Probe{rank_, CallOf(stall.op)});
        } else if (pathless.contains(peer)) {
          member.prober().Ask(peer, std::nullopt);
        }
      }
      next_probe_ = now + kProbePeriod;
    }
    if (stall.stalled >= std::min(kWarnAfter, timeout() / 2)) {
      if (!std::exchange(any_old, true) && !warned_) member.Warn(SymptomOf(stall), stall.stalled);
    }
    const bool lost = loss && (cut_off || broken_ticks_ + 1 >= kBrokenTicks);
    if ((lost || cut_off || stall.stalled >= timeout()) && IsStillStalled(stall, now)) {
      Symptom symptom = lost ? *loss : SymptomOf(stall);
      if (cut_off) symptom.patience_ms = kLeastPatience.count();
      return member.Raise(std::move(symptom));
    }
  }
  broken_ticks_ = any_broken ? broken_ticks_ + 1 : 0;
  warned_ = any_old;
}

// Returns the awaited peers that are not linked yet, or whose links have no path.
std::set<int> Watchdog::WatchPaths(Prober& prober, std::span<const Stall> stalls,
                                   Worker::Clock::time_point now) {
  std::map<Worker*, std::set<int>> awaited;
  for (const Stall& stall : stalls)
    awaited[stall.worker].insert(stall.peers.begin(), stall.peers.end());
  const auto earlier_outages = std::exchange(outages_, {});
  std::set<int> all_awaited;
  std::set<int> pathless;
  std::set<int> lasting;
  for (const auto& each : awaited) {
    all_awaited.insert(each.second.begin(), each.second.end());
    each.first->WithLinks([&](LinkSet& links) {
      for (const int peer : each.second) {
        const bool linked = std::ranges::count(links.linked(), peer) > 0;
        if (linked && links.Health(peer).ok() && links.Outage(peer).ok()) continue;
        pathless.insert(peer);
        const auto earlier = earlier_outages.find({peer, each.first});
        if (earlier == earlier_outages.end() && !(linked && links.Health(peer).ok())) continue;
        const auto since = earlier != earlier_outages.end() ? earlier->second : now;
        outages_[{peer, each.first}] = since;
        if (now - since >= link_timeout_ / 3) lasting.insert(peer);
      }
    });
  }
  prober.KeepOnly(all_awaited);
  prober.SetOutages(std::move(lasting));
  return pathless;
}

std::vector<Watchdog::Stall> Watchdog::FindStalls(Worker::Clock::time_point now) {
  std::vector<Stall> stalls;
  for (const std::shared_ptr<Worker>& worker : workers_) {
    // Lanes share a connection. If this rank makes no call, a large message that it has yet to
    // receive would fill the connection, and hold up the peer's other work for ever.
    if (!worker->HasWorkForEngine()) worker->WithLinks([](LinkSet& links) { links.Serve(); });
    for (const Worker::Pending& each : worker->FindStalls(now))
      stalls.push_back({each, worker.get()});
  }
  return stalls;
}

// Without an engine, a launch also stands still because its caller is away.
bool Watchdog::IsStillStalled(const Stall& stall, Worker::Clock::time_point now) {
  stall.worker->TryAdvance(1);
  stall.worker->HandOver();
  return std::ranges::any_of(stall.worker->FindStalls(now), [&](const Worker::Pending& still) {
    return DescribeInFull(still.op) == DescribeInFull(stall.op);
  });
}

Symptom Watchdog::SymptomOf(const Stall& stall) const {
  const Status late = Error(hcclTimeout, "%s has waited %.1f s", DescribeInFull(stall.op),
                            std::chrono::duration<double>(stall.stalled).count());
  return {.kind = Symptom::Kind::kStall,
          .rank = rank_,
          .error = EncodeError(late),
          .peers = stall.peers,
          .about_call = stall.op.IsCollective(),
          .call = CallOf(stall.op),
          .patience_ms = static_cast<int32_t>(
              std::clamp(timeout() / 10, kLeastPatience, kMostPatience).count())};
}

std::optional<Symptom> Watchdog::BrokenLink(const Stall& stall, bool cut_off,
                                            const Prober& prober) {
  std::optional<Symptom> loss;
  stall.worker->WithLinks([&](LinkSet& links) {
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
                                 peer, DescribeInFull(stall.op), health.message());
      loss = {.kind = Symptom::Kind::kLoss, .error = EncodeError(error), .peers = {peer}};
    }
  });
  return loss;
}

}  // namespace hccl
