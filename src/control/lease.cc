#include "control/lease.h"

#include <algorithm>
#include <ctime>

namespace hccl {
namespace {

// The period is longer than TCP's delayed ack, and several heartbeats fit in one lease.
constexpr std::chrono::milliseconds kHeartbeatPeriod = kLeaseTime / 4;
// Dying processes may stand still for seconds, while they dump core or free their memory.
constexpr size_t kMostWatches = 16;
// A frozen rank's host stops acknowledging once the socket's buffer is full, so a long freeze needs
// a new connection from time to time.
constexpr int kMostUnread = 512;

}  // namespace

Lease::Time Lease::Now() {
  timespec time{};
  clock_gettime(CLOCK_BOOTTIME, &time);
  return std::chrono::seconds(time.tv_sec) + Time(time.tv_nsec);
}

// The first heartbeat waits, so that a communicator with a short life makes no connection for it.
void Lease::Begin() {
  if (others() > 0) loop_.After(kHeartbeatPeriod, IfAlive(this, &Lease::Tick));
}

void Lease::Renew(Time time) {
  if (Now() - time > kLeaseTime) return;
  horizon_ = others();
  renewed_ = time;
  for (auto& [distance, watch] : watches_) {
    watch.covered = true;
    watch.acknowledged = std::max(watch.acknowledged, time);
  }
  Publish();
}

void Lease::Tick() {
  if (left_ || retired_) return;
  loop_.After(kHeartbeatPeriod, IfAlive(this, &Lease::Tick));
  Expire();
  bool all_frozen = !watches_.empty();
  for (auto& [distance, watch] : watches_) {
    const bool reached = watch.connection != nullptr && watch.connection->acknowledged();
    all_frozen &= reached && watch.unanswered > 0;
    if (watch.connection == nullptr || (reached && watch.unread >= kMostUnread)) {
      Dial(distance);
    } else if (reached) {
      Beat(distance);
    }
  }
  // A frozen rank cannot report on the ranks after it in the ring, so they are watched directly.
  WatchAtLeast(all_frozen ? kMostWatches : 1);
  Publish();
}

void Lease::WatchAtLeast(size_t count) {
  for (int distance = 1; distance <= others() && watches_.size() < count; ++distance) {
    if (ended_.contains(distance) || watches_.contains(distance)) continue;
    watches_[distance] = {.covered = distance <= horizon_, .acknowledged = renewed_};
    Dial(distance);
  }
}

void Lease::Dial(int distance) {
  Watch& watch = watches_.at(distance);
  watch.connection = Connection::Dial(loop_, peers_.contacts[RankAt(distance)]);
  watch.unread = 0;
  watch.would_report = false;
  watch.connection->KeepAlive(link_timeout_);
  watch.connection->SetHandlers(
      IfAlive(this, [distance](Lease& self, const Connection::Ptr& /*from*/,
                               Message& message) { self.OnReply(distance, message); }),
      IfAlive(this, [distance](Lease& self, const Connection::Ptr& /*ended*/,
                               const Status& /*why*/) { self.OnEnd(distance); }));
  Beat(distance);
}

// A running rank answers a heartbeat long before the next.
bool Lease::IsToBeFenced(int distance) const {
  const Watch& watch = watches_.at(distance);
  return watch.covered && watch.unanswered >= 2 && to_fence_.contains(RankAt(distance));
}

void Lease::Beat(int distance) {
  Watch& watch = watches_.at(distance);
  const Time now = Now();
  watch.fenced = IsToBeFenced(distance);
  ++watch.unanswered;
  ++watch.unread;
  watch.sent = now;
  watch.connection->Send(MessageType::kHeartbeat,
                         BytesOf(Heartbeat{peers_.generation, now, peers_.rank, watch.fenced}));
}

// A TCP ack from the rank's host renews the lease, since a frozen rank cannot join another
// communicator. Once the lease has expired, only a reply from the rank itself shows that it has not
// done so.
void Lease::Expire() {
  const Time now = Now();
  if (now - renewed_ > kLeaseTime) horizon_ = 0;
  for (auto& [distance, watch] : watches_) {
    watch.covered &= now - watch.acknowledged <= kLeaseTime;
    if (watch.connection == nullptr || !watch.connection->acknowledged()) continue;
    watch.acknowledged = watch.sent;
    if (watch.fenced && watch.covered) fenced_.insert(RankAt(distance));
  }
}

void Lease::OnReply(int distance, Message& message) {
  const std::optional<Reply> reply = Take<Reply>(message.body);
  if (!reply) return;
  const Time now = Now();
  Watch& watch = watches_.at(distance);
  watch.closes = watch.unanswered = watch.unread = 0;
  watch.covered &= reply->covered >= 0;
  watch.would_report = reply->covered >= 0 && reply->retired == 0;
  watch.closed_unretired = false;
  const int horizon = distance + std::clamp(reply->covered, -1, others() - distance);
  horizon_ = std::min(horizon_, horizon);
  // A rank that wakes finds old replies in its socket.
  if (reply->sent >= now - kLeaseTime && reply->sent <= now) {
    watch.covered = reply->covered >= 0;
    watch.acknowledged = std::max(watch.acknowledged, reply->sent);
    horizon_ = horizon;
    renewed_ = reply->sent;
    watches_.erase(watches_.upper_bound(distance), watches_.end());
  }
  Publish();
}

void Lease::OnEnd(int distance) {
  Watch& watch = watches_.at(distance);
  watch.closed_unretired |= watch.would_report && watch.connection->closed_in_order();
  const Connection::EndReason end_reason = std::exchange(watch.connection, nullptr)->end_reason();
  Expire();
  if (end_reason == Connection::EndReason::kClosed &&
      ++watch.closes < Connection::kClosesMeaningDeath) {
    return Dial(distance);
  }
  if (end_reason != Connection::EndReason::kClosed && end_reason != Connection::EndReason::kRefused)
    return;
  ended_[distance] = watch.covered || watch.closed_unretired;
  const size_t count = watches_.size();
  watches_.erase(distance);
  WatchAtLeast(count);
  Publish();
}

int Lease::Covered() const {
  for (int distance = 1; distance <= others(); ++distance) {
    if (const auto end = ended_.find(distance); end != ended_.end()) {
      if (!end->second) return distance - 1;
    } else if (const auto watch = watches_.find(distance); watch != watches_.end()) {
      if (!watch->second.covered) return distance - 1;
    } else {
      return std::max(distance - 1, horizon_);
    }
  }
  return others();
}

bool Lease::CoversAll() {
  Expire();
  return Covered() == others();
}

std::vector<int32_t> Lease::witnessed() const {
  std::vector<int32_t> ranks;
  for (const auto& [distance, was_witnessed] : ended_) {
    if (was_witnessed) ranks.push_back(RankAt(distance));
  }
  return ranks;
}

void Lease::Fence(const std::set<int>& ranks) {
  if (left_ || retired_) return;
  to_fence_.insert(ranks.begin(), ranks.end());
  Expire();
  // The fence is sent at once, since this process may exit before the next heartbeat.
  for (const auto& [distance, watch] : watches_) {
    if (watch.connection != nullptr && IsToBeFenced(distance)) Beat(distance);
  }
  WatchAtLeast(1);
}

std::vector<int32_t> Lease::Fenced() {
  Expire();
  return {fenced_.begin(), fenced_.end()};
}

void Lease::OnCaller(const Connection::Ptr& connection, Message& message) {
  if (left_ && !retired_) return;
  connection->SetHandlers(IfAlive(this, &Lease::OnHeartbeat),
                          IfAlive(this, [](Lease& self, const Connection::Ptr& ended,
                                           const Status& /*why*/) { self.callers_.erase(ended); }));
  OnHeartbeat(connection, message);
}

void Lease::OnHeartbeat(const Connection::Ptr& connection, Message& message) {
  const Heartbeat heartbeat = Take<Heartbeat>(message.body).value_or(Heartbeat{});
  callers_[connection] = heartbeat;
  if (peers_.contacts.empty()) return;
  Expire();
  Answer(connection, heartbeat, /*has_gone_on=*/retired_);
  if (heartbeat.fences != 0 && heartbeat.generation == peers_.generation) on_fenced_();
}

void Lease::Answer(const Connection::Ptr& connection, const Heartbeat& heartbeat,
                   bool has_gone_on) {
  has_gone_on |= heartbeat.generation != peers_.generation;
  connection->Send(MessageType::kHeartbeat,
                   BytesOf(Reply{heartbeat.sent, has_gone_on ? -1 : Covered(), retired_}));
}

// A drop in the number of covered ranks is sent round the ring at once, and so is a return to all
// of them. Smaller increases wait for the next heartbeat, since passing each on would take a
// quadratic number of messages.
void Lease::Publish() {
  const int covered = Covered();
  const int before = std::exchange(published_, covered);
  if (retired_ || covered == before || (covered > before && covered < others())) return;
  for (const auto& [connection, heartbeat] : callers_) {
    Answer(connection, heartbeat, /*has_gone_on=*/false);
  }
}

// Ranks that stay remain covered, and the next communicator's lease starts from that.
void Lease::Retire(const std::set<int>& left_out) {
  retired_ = true;
  Expire();
  for (const auto& [connection, heartbeat] : callers_) {
    Answer(connection, heartbeat, /*has_gone_on=*/left_out.contains(heartbeat.rank));
  }
}

void Lease::Leave() {
  left_ = true;
  watches_.clear();
  if (!retired_) callers_.clear();
}

}  // namespace hccl
