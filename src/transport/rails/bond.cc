#include "transport/rails/bond.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/log.h"

namespace hccl::rails {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMostPaths = 2 * 2 * kMostRails * kMostStreams;
constexpr auto kHandshakeTimeout = 3s;
constexpr auto kFirstBackoff = 50ms;
// All traffic waits for a sole path, and so does the news that the peer is gone.
constexpr auto kFirstSoleBackoff = 1ms;
// The longest backoff between attempts: with no path at all, for a path that has worked, and
// otherwise.
constexpr auto kOutageBackoff = 400ms;
constexpr auto kRepairBackoff = 1s;
constexpr auto kSearchBackoff = 30s;
// With no path for this long, every pair of rails is worth a try.
constexpr auto kBackupAfter = 500ms;
// Paths also fail when the peer exits, which deserves no warning and is seen within this time.
constexpr auto kWarningDelay = 300ms;
constexpr auto kProbePeriod = 1s;
constexpr int kWarningsASecond = 16;

double Seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

bool IsBackup(int path) { return path % 2 == 1; }

}  // namespace

Bond::Bond(BondContext& context, Delegate& delegate, int peer, bool dialer, std::vector<Rail> own)
    : context_(context),
      delegate_(delegate),
      peer_rank_(peer),
      dialer_(dialer),
      own_(std::move(own)) {}

Status Bond::PairRails(std::vector<Rail> peer, int streams) {
  peer_ = std::move(peer);
  const std::vector<Pair> pairs = MatchRails(own_, peer_);
  if (pairs.empty()) return Error(hcclSystemError, "no rails of the two ranks can meet");
  // A rail of unknown speed is taken to be as fast as the fastest.
  uint32_t fastest = 1;
  for (const std::vector<Rail>* rails : {&own_, &peer_}) {
    for (const Rail& rail : *rails) fastest = std::max(fastest, rail.megabits);
  }
  for (std::vector<Rail>* rails : {&own_, &peer_}) {
    for (Rail& rail : *rails) rail.megabits = rail.megabits == 0 ? fastest : rail.megabits;
  }
  for (int stream = 0; dialer_ && stream < streams; ++stream) {
    for (const Pair pair : pairs) paths_.insert(paths_.end(), 2, Path{.pair = pair});
  }
  return OkStatus();
}

void Bond::AssumeFirstPath(bool sole_path) {
  sole_path_ = sole_path;
  paths_.resize(std::max<size_t>(paths_.size(), 2));
  paths_[0] = {.state = State::kUp, .generation = 1, .last_working = Pair()};
  Rebalance();
}

void Bond::Start(Fd socket) {
  if (socket.valid()) side_.Start(std::move(socket));
  started_ = true;
  pathless_since_ = Clock::now();
  Tick(pathless_since_);
}

void Bond::Stop() {
  stopped_ = true;
  side_.Close();
  active_.clear();
}

// Picks the path that would finish these bytes first, if each ran at its share of its rails' speed.
int Bond::ChooseStripe(size_t bytes) const {
  const auto finish = [&](int path) {
    return paths_[path].busy_until + static_cast<double>(bytes) * paths_[path].byte_time;
  };
  return *std::min_element(active_.begin(), active_.end(),
                           [&](int a, int b) { return finish(a) < finish(b); });
}

void Bond::Rebalance() {
  const bool had_path = !active_.empty();
  active_.clear();
  std::array<double, kMostRails> own_users{};
  std::array<double, kMostRails> peer_users{};
  for (int index = 0; index < std::ssize(paths_); ++index) {
    if (!IsUp(index) || (IsBackup(index) && IsUp(index - 1))) continue;
    active_.push_back(index);
    ++own_users[paths_[index].pair.own];
    ++peer_users[paths_[index].pair.peer];
  }
  if (active_.empty()) {
    if (!had_path) return;
    pathless_since_ = Clock::now();
    for (Path& path : paths_) {
      if (path.state == State::kDown)
        path.due = std::min(path.due, pathless_since_ + kOutageBackoff);
    }
    return;
  }
  for (const int index : active_) {
    Path& path = paths_[index];
    path.byte_time = std::max(own_users[path.pair.own] / own_[path.pair.own].megabits,
                              peer_users[path.pair.peer] / peer_[path.pair.peer].megabits);
    path.busy_until = 0;
  }
  // Each pair of ranks starts on a different one of the fastest paths, and both its ends agree.
  const size_t turn = static_cast<size_t>(context_.plan.rank + peer_rank_) % active_.size();
  std::rotate(active_.begin(), active_.begin() + turn, active_.end());
  std::stable_sort(active_.begin(), active_.end(),
                   [&](int a, int b) { return paths_[a].byte_time < paths_[b].byte_time; });
}

bool Bond::Admit(int path, Pair pair, uint32_t generation) {
  if (stopped_ || dialer_ || static_cast<size_t>(path) >= (sole_path_ ? 1 : kMostPaths) ||
      pair.own >= own_.size() || pair.peer >= peer_.size()) {
    return false;
  }
  paths_.resize(std::max<size_t>(paths_.size(), (path | 1) + 1));
  if (generation <= paths_[path].generation) return false;
  End(path, Error(hcclRemoteError, "the peer gave it up"));
  if (stopped_) return false;
  Path& entry = paths_[path];
  entry.pair = pair;
  entry.state = State::kTrying;
  entry.generation = generation;
  entry.due = Clock::time_point::max();
  return true;
}

void Bond::AwaitHandshake(int path) {
  paths_[path].due = Clock::now() + kHandshakeTimeout;
  context_.timer.FireBy(paths_[path].due);
}

void Bond::Up(int path) {
  Path& entry = paths_[path];
  if (stopped_ || entry.state == State::kDown || entry.state == State::kUp) return;
  if (entry.warning_due) WarnOfFailure(entry);
  entry.state = State::kUp;
  entry.last_working = entry.pair;
  entry.failures = 0;
  entry.backups_tried = 0;
  entry.fault.clear();
  if (std::erase(warned_, entry.pair) > 0) {
    Warn(FormatText("%s works again", NameOf(entry.pair)));
  } else {
    Log(LogLevel::kInfo, "rank %d: %s works", context_.plan.rank, NameOf(entry.pair));
  }
  if (active_.empty()) RetryNow();  // The outage may be over for all of them.
  Rebalance();
  delegate_.OnPathsChanged();
}

void Bond::Fail(int path, const Status& why) {
  if (stopped_ || paths_[path].state == State::kDown) return;
  if (!sole_path_) SendPathMessage(PathMessage::Kind::kDown, path);
  End(path, why);
}

void Bond::Suspend(int path, const Status& why) {
  if (stopped_ || !IsUp(path)) return;
  paths_[path].state = State::kSuspended;
  OnLost(path, why);
}

void Bond::OnLost(int path, const Status& why) {
  const Clock::time_point now = Clock::now();
  paths_[path].fault = std::string(why.message());
  paths_[path].warning_due = now + kWarningDelay;
  Rebalance();
  context_.timer.FireBy(now);
}

void Bond::End(int path, const Status& why) {
  Path& entry = paths_[path];
  const State before = std::exchange(entry.state, State::kDown);
  if (before == State::kDown) return;
  const Clock::time_point now = Clock::now();
  if (before == State::kUp) {
    OnLost(path, why);
  } else {
    if (!entry.last_working) entry.fault = std::string(why.message());
    Log(entry.failures == 0 ? LogLevel::kInfo : LogLevel::kTrace, "rank %d: cannot use %s: %s",
        context_.plan.rank, NameOf(entry.pair), why.message());
  }
  ++entry.failures;
  entry.due = now + Backoff(entry);
  context_.timer.FireBy(now);
  delegate_.Drop(path);
  if (before == State::kUp && !stopped_) delegate_.OnPathsChanged();
}

void Bond::OnGivenUp(int path, uint32_t generation) {
  if (!stopped_ && path < std::ssize(paths_) && paths_[path].generation == generation) {
    End(path, Error(hcclRemoteError, "the peer gave it up"));
  }
}

void Bond::FailRail(int own, const Status& why) {
  for (int index = 0; index < std::ssize(paths_); ++index) {
    if (paths_[index].pair.own == own) Fail(index, why);
  }
}

void Bond::RetryNow() {
  const Clock::time_point now = Clock::now();
  for (Path& path : paths_) {
    if (path.state != State::kDown || path.failures == 0) continue;
    path.failures = 1;
    path.due = now;
    context_.timer.FireBy(now);
  }
}

void Bond::SendPathMessage(PathMessage::Kind kind, int path, const PrivateData& private_data) {
  side_.Send({.kind = kind,
              .path = static_cast<uint16_t>(path),
              .generation = paths_[path].generation,
              .pair = paths_[path].pair,
              .private_data = private_data});
  if (side_.Push()) context_.timer.FireBy(Clock::now() + kFirstBackoff);
}

void Bond::SendNote(const PrivateData& private_data) {
  if (!socket().valid() || side_.Push()) return;
  side_.Send({.kind = PathMessage::Kind::kNote, .private_data = private_data});
  if (side_.Push()) context_.timer.FireBy(Clock::now() + kFirstBackoff);
}

void Bond::OnSocketReadable() {
  const Status open = side_.Receive([this](const PathMessage& message) { OnPathMessage(message); });
  if (open.ok() || stopped_) return;
  // After an outage, the likeliest reason is that the peer was the first to give up.
  const bool outage = active_.empty() && Clock::now() - pathless_since_ > kBackupAfter;
  delegate_.OnPeerClosed(outage ? WithContext(Outage(), open.message()) : open);
}

void Bond::OnPathMessage(const PathMessage& message) {
  const bool current =
      message.path < paths_.size() && paths_[message.path].generation == message.generation;
  if (message.kind == PathMessage::Kind::kOffer) {
    if (Admit(message.path, {message.pair.peer, message.pair.own}, message.generation))
      delegate_.OnPathMessage(message);
  } else if (message.kind == PathMessage::Kind::kAnswer) {
    if (current && dialer_ && paths_[message.path].state == State::kTrying)
      delegate_.OnPathMessage(message);
  } else if (message.kind == PathMessage::Kind::kDown) {
    OnGivenUp(message.path, message.generation);
  } else if (message.kind == PathMessage::Kind::kNote) {
    delegate_.OnNote(message.private_data);
  } else {
    delegate_.Break(Error(hcclRemoteError, "the peer sent a path message of unknown kind"));
  }
}

void Bond::Tick(Clock::time_point now) {
  if (!started_ || stopped_) return;
  TimerFd& timer = context_.timer;
  if (side_.Push()) timer.FireBy(now + kFirstBackoff);
  for (int index = 0; index < std::ssize(paths_) && !stopped_; ++index) {
    Path& path = paths_[index];
    if (path.state == State::kTrying && path.due <= now) {
      Fail(index, Error(hcclRemoteError, "nothing answered a packet of the full MTU in %g s",
                        Seconds(kHandshakeTimeout)));
    }
    if (path.state == State::kDown && path.due <= now && IsWanted(index, now)) Try(index, now);
    if (path.state != State::kUp && path.due > now) timer.FireBy(path.due);
    if (path.warning_due && *path.warning_due <= now) WarnOfFailure(path);
    if (path.warning_due) timer.FireBy(*path.warning_due);
  }
  if (!active_.empty() || stopped_) return;
  if (now >= pathless_since_ + context_.link_timeout) return delegate_.Break(Outage());
  timer.FireBy(pathless_since_ + context_.link_timeout);
  if (now < pathless_since_ + kBackupAfter) timer.FireBy(pathless_since_ + kBackupAfter);
}

void Bond::OnWaiting(Clock::time_point now) {
  if (now - std::exchange(last_waiting_, now) > kProbePeriod) next_probe_ = now + kProbePeriod;
  if (now < next_probe_) return;
  next_probe_ = now + kProbePeriod;
  for (int index = 0; index < std::ssize(paths_) && !stopped_; ++index) {
    if (IsUp(index)) delegate_.Probe(index);
  }
}

bool Bond::IsWanted(int path, Clock::time_point now) const {
  if (sole_path_) return path == 0;
  if (!dialer_) return false;
  if (!IsBackup(path)) return true;
  const Path& primary = paths_[path - 1];
  return (!primary.last_working && primary.failures > 0) ||
         (active_.empty() && now >= pathless_since_ + kBackupAfter);
}

void Bond::Try(int path, Clock::time_point now) {
  Path& entry = paths_[path];
  // A backup that has worked may only have been cut, so other pairs are tried only when no path is
  // up.
  if (entry.last_working && (!IsBackup(path) || !active_.empty() || entry.failures % 2 == 1)) {
    entry.pair = *entry.last_working;
  } else if (IsBackup(path)) {
    const std::optional<Pair> pair = NextBackup(path);
    if (!pair) {
      const Path& primary = paths_[path - 1];
      if (!primary.last_working && !entry.last_working && primary.failures > 0 &&
          !active_.empty() && MarkWarned(primary.pair)) {
        Warn(FormatText("%s is not used: %s", NameOf(primary.pair), primary.fault));
      }
      entry.backups_tried = 0;
      ++entry.failures;
      entry.due = now + (active_.empty() ? Clock::duration(kOutageBackoff) : kSearchBackoff);
      return;
    }
    entry.pair = *pair;
    if (!entry.last_working) entry.failures = 0;  // The next pair need not wait.
  }
  entry.state = State::kTrying;
  if (dialer_) ++entry.generation;
  entry.due = Clock::time_point::max();
  delegate_.Dial(path);
}

// Returns nothing once every candidate has been tried.
std::optional<Pair> Bond::NextBackup(int path) {
  const std::vector<Pair> pairs =
      BackupsFor(paths_[path - 1].pair, own_, peer_, /*any=*/active_.empty());
  const auto is_taken = [&](Pair pair) {
    for (int other = 0; other < std::ssize(paths_); ++other) {
      if (paths_[other].pair != pair || other == path) continue;
      if (!IsBackup(other)) return true;
      // All the streams of one primary pair use the same backup pair.
      if (paths_[other].state != State::kDown && paths_[other - 1].pair != paths_[path - 1].pair) {
        return true;
      }
    }
    return false;
  };
  for (size_t& tried = paths_[path].backups_tried; tried < pairs.size();) {
    if (const Pair pair = pairs[tried++]; !is_taken(pair)) return pair;
  }
  return std::nullopt;
}

Clock::duration Bond::Backoff(const Path& path) const {
  const Clock::duration longest = active_.empty()     ? Clock::duration(kOutageBackoff)
                                  : path.last_working ? kRepairBackoff
                                                      : kSearchBackoff;
  const Clock::duration first = sole_path_ ? kFirstSoleBackoff : kFirstBackoff;
  return std::min(first * (1 << std::min(path.failures - 1, 10)), longest);
}

std::string Bond::NameOf(Pair pair) const {
  return FormatText("the rail from %s to rank %d's %s", own_[pair.own].name.data(), peer_rank_,
                    peer_[pair.peer].name.data());
}

bool Bond::MarkWarned(Pair pair) {
  if (std::count(warned_.begin(), warned_.end(), pair) > 0) return false;
  warned_.push_back(pair);
  return true;
}

void Bond::WarnOfFailure(Path& path) {
  path.warning_due.reset();
  const Pair pair = path.last_working.value_or(path.pair);
  if (!MarkWarned(pair)) return;
  Warn(FormatText("%s failed (%s); %s", NameOf(pair), path.fault,
                  active_.empty()
                      ? FormatText("waiting up to %g s for a path", Seconds(context_.link_timeout))
                      : "its traffic moves to the other paths"));
}

void Bond::Warn(const std::string& message) {
  const Clock::time_point now = Clock::now();
  if (now - context_.warnings_since > 1s) {
    context_.warnings_since = now;
    context_.warnings = 0;
  }
  const bool warns = !quiet_ && ++context_.warnings <= kWarningsASecond;
  Log(warns ? LogLevel::kWarn : LogLevel::kInfo, "rank %d: %s", context_.plan.rank, message);
}

Status Bond::Outage() const {
  if (!active_.empty() || stopped_) return OkStatus();
  std::vector<Pair> reported;
  std::vector<std::string> faults;
  for (int index = 0; index < std::ssize(paths_); ++index) {
    const Path& path = paths_[index];
    const Pair pair = path.last_working.value_or(path.pair);
    if (path.generation == 0 || (IsBackup(index) && !path.last_working) ||
        std::count(reported.begin(), reported.end(), pair) > 0) {
      continue;
    }
    reported.push_back(pair);
    faults.push_back(FormatText("%s failed (%s)", NameOf(pair),
                                path.fault.empty() ? "nothing answered" : path.fault));
  }
  for (size_t i = 0; reported.empty() && i < own_.size(); ++i) {
    faults.push_back(FormatText("it has not reached %s", own_[i].name.data()));
  }
  return Error(hcclRemoteError,
               "no path to rank %d has worked for %.0f s (see HCCL_LINK_TIMEOUT): %s", peer_rank_,
               Seconds(Clock::now() - pathless_since_), absl::StrJoin(faults, "; "));
}

}  // namespace hccl::rails
