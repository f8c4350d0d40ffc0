#include "transport/rails/bond.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/log.h"

namespace hccl::rails {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMostPaths = 2 * 2 * kMostRails * kMostStreams;
constexpr auto kProofTime = 3s;
constexpr auto kFirstPause = 50ms;
// The longest pause between tries: with no path at all, for a path that has worked, and otherwise.
constexpr auto kUrgentPause = 400ms;
constexpr auto kRepairPause = 1s;
constexpr auto kSearchPause = 30s;
// With no path for this long, every pair of rails is worth a try.
constexpr auto kDetourAfter = 500ms;
// Paths also end when the peer leaves. That shows in this time, and deserves no warning.
constexpr auto kWarningDelay = 300ms;
constexpr auto kProbePeriod = 1s;
constexpr int kWarningsASecond = 16;

double Seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

bool IsDetour(int path) { return path % 2 == 1; }

}  // namespace

Bond::Bond(Commons& commons, Carrier& carrier, int peer, bool dialer, std::vector<Rail> own)
    : commons_(commons),
      carrier_(carrier),
      peer_rank_(peer),
      dialer_(dialer),
      own_(std::move(own)) {}

Status Bond::Meet(std::vector<Rail> peer, int streams) {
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

void Bond::AssumeFirstPath(bool irreplaceable) {
  irreplaceable_ = irreplaceable;
  paths_.resize(std::max<size_t>(paths_.size(), 2));
  paths_[0] = {.state = State::kUp, .generation = 1, .proven = Pair()};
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

// The one that would be done with these bytes first, if each ran at its share of its rails' speed.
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
    if (!IsUp(index) || (IsDetour(index) && IsUp(index - 1))) continue;
    active_.push_back(index);
    ++own_users[paths_[index].pair.own];
    ++peer_users[paths_[index].pair.peer];
  }
  if (active_.empty()) {
    if (!had_path) return;
    pathless_since_ = Clock::now();
    for (Path& path : paths_) {
      if (path.state == State::kDown) path.due = std::min(path.due, pathless_since_ + kUrgentPause);
    }
    return;
  }
  for (const int index : active_) {
    Path& path = paths_[index];
    path.byte_time = std::max(own_users[path.pair.own] / own_[path.pair.own].megabits,
                              peer_users[path.pair.peer] / peer_[path.pair.peer].megabits);
    path.busy_until = 0;
  }
  // Each pair of ranks begins on another of the fastest paths, the same at both its ends.
  const size_t turn = static_cast<size_t>(commons_.plan.rank + peer_rank_) % active_.size();
  std::rotate(active_.begin(), active_.begin() + turn, active_.end());
  std::stable_sort(active_.begin(), active_.end(),
                   [&](int a, int b) { return paths_[a].byte_time < paths_[b].byte_time; });
}

bool Bond::Admit(int path, Pair pair, uint32_t generation) {
  if (stopped_ || dialer_ || irreplaceable_ || static_cast<size_t>(path) >= kMostPaths ||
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

void Bond::AwaitProof(int path) {
  paths_[path].due = Clock::now() + kProofTime;
  commons_.alarm.RingBy(paths_[path].due);
}

void Bond::Up(int path) {
  Path& entry = paths_[path];
  if (stopped_ || entry.state != (irreplaceable_ ? State::kDown : State::kTrying)) return;
  if (entry.warning_due) WarnOfFailure(entry);
  entry.state = State::kUp;
  entry.proven = entry.pair;
  entry.failures = 0;
  entry.detours_tried = 0;
  entry.fault.clear();
  if (std::erase(warned_, entry.pair) > 0) {
    Warn(FormatText("%s works again", NameOf(entry.pair)));
  } else {
    Log(LogLevel::kInfo, "rank %d: %s works", commons_.plan.rank, NameOf(entry.pair));
  }
  if (active_.empty()) Hurry();  // The outage may be over for all of them.
  Rebalance();
  carrier_.OnPathsChanged();
}

void Bond::Fail(int path, const Status& why) {
  if (stopped_ || paths_[path].state == State::kDown) return;
  if (!irreplaceable_) Tell(Note::Kind::kDown, path);
  End(path, why);
}

void Bond::End(int path, const Status& why) {
  Path& entry = paths_[path];
  const State before = std::exchange(entry.state, State::kDown);
  if (before == State::kDown) return;
  const Clock::time_point now = Clock::now();
  if (before == State::kUp || !entry.proven) entry.fault = std::string(why.message());
  if (before == State::kUp) {
    entry.warning_due = now + kWarningDelay;
    Rebalance();
  } else {
    Log(entry.failures == 0 ? LogLevel::kInfo : LogLevel::kTrace, "rank %d: cannot use %s: %s",
        commons_.plan.rank, NameOf(entry.pair), why.message());
  }
  ++entry.failures;
  entry.due = now + Pause(entry);
  commons_.alarm.RingBy(now);
  if (irreplaceable_) return;
  carrier_.Drop(path);
  if (before == State::kUp && !stopped_) carrier_.OnPathsChanged();
}

void Bond::FailRail(int own, const Status& why) {
  for (int index = 0; index < std::ssize(paths_); ++index) {
    if (paths_[index].pair.own == own) Fail(index, why);
  }
}

void Bond::Hurry() {
  const Clock::time_point now = Clock::now();
  for (Path& path : paths_) {
    if (path.state != State::kDown || path.failures == 0) continue;
    path.failures = 1;
    path.due = now;
    commons_.alarm.RingBy(now);
  }
}

void Bond::Tell(Note::Kind kind, int path, const Particulars& particulars) {
  side_.Send({.kind = kind,
              .path = static_cast<uint16_t>(path),
              .generation = paths_[path].generation,
              .pair = paths_[path].pair,
              .particulars = particulars});
  if (side_.Push()) commons_.alarm.RingBy(Clock::now() + kFirstPause);
}

void Bond::OnSocketReadable() {
  const Status open = side_.Receive([this](const Note& note) { OnNote(note); });
  if (open.ok() || stopped_) return;
  // After an outage, the likeliest reason is that the peer was the first to give up.
  const bool outage = active_.empty() && Clock::now() - pathless_since_ > kDetourAfter;
  carrier_.OnPeerClosed(outage ? WithContext(Outage(), open.message()) : open);
}

void Bond::OnNote(const Note& note) {
  const bool current = note.path < paths_.size() && paths_[note.path].generation == note.generation;
  if (note.kind == Note::Kind::kOffer) {
    if (Admit(note.path, {note.pair.peer, note.pair.own}, note.generation)) carrier_.OnNote(note);
  } else if (note.kind == Note::Kind::kAnswer) {
    if (current && dialer_ && paths_[note.path].state == State::kTrying) carrier_.OnNote(note);
  } else if (note.kind == Note::Kind::kDown) {
    if (current) End(note.path, Error(hcclRemoteError, "the peer gave it up"));
  } else {
    carrier_.Break(Error(hcclRemoteError, "the peer sent a note of unknown kind"));
  }
}

void Bond::Tick(Clock::time_point now) {
  if (!started_ || stopped_) return;
  Alarm& alarm = commons_.alarm;
  if (side_.Push()) alarm.RingBy(now + kFirstPause);
  for (int index = 0; index < std::ssize(paths_) && !stopped_; ++index) {
    Path& path = paths_[index];
    if (path.state == State::kTrying && path.due <= now) {
      Fail(index, Error(hcclRemoteError, "nothing answered a packet of the full MTU in %g s",
                        Seconds(kProofTime)));
    }
    if (path.state == State::kDown && path.due <= now && IsWanted(index, now)) Try(index, now);
    if (path.state != State::kUp && path.due > now) alarm.RingBy(path.due);
    if (path.warning_due && *path.warning_due <= now) WarnOfFailure(path);
    if (path.warning_due) alarm.RingBy(*path.warning_due);
  }
  if (!active_.empty() || stopped_) return;
  if (now >= pathless_since_ + commons_.link_timeout) return carrier_.Break(Outage());
  alarm.RingBy(pathless_since_ + commons_.link_timeout);
  if (now < pathless_since_ + kDetourAfter) alarm.RingBy(pathless_since_ + kDetourAfter);
}

void Bond::OnWaiting(Clock::time_point now) {
  if (now - std::exchange(last_waiting_, now) > kProbePeriod) next_probe_ = now + kProbePeriod;
  if (now < next_probe_) return;
  next_probe_ = now + kProbePeriod;
  for (int index = 0; index < std::ssize(paths_) && !stopped_; ++index) {
    if (IsUp(index)) carrier_.Probe(index);
  }
}

bool Bond::IsWanted(int path, Clock::time_point now) const {
  if (!dialer_ || irreplaceable_) return false;
  if (!IsDetour(path)) return true;
  const Path& primary = paths_[path - 1];
  return (!primary.proven && primary.failures > 0) ||
         (active_.empty() && now >= pathless_since_ + kDetourAfter);
}

void Bond::Try(int path, Clock::time_point now) {
  Path& entry = paths_[path];
  // A detour that has worked may only have been cut. It looks further only if it must.
  if (entry.proven && (!IsDetour(path) || !active_.empty() || entry.failures % 2 == 1)) {
    entry.pair = *entry.proven;
  } else if (IsDetour(path)) {
    const std::optional<Pair> pair = NextDetour(path);
    if (!pair) {
      const Path& primary = paths_[path - 1];
      if (!primary.proven && !entry.proven && primary.failures > 0 && !active_.empty() &&
          MarkWarned(primary.pair)) {
        Warn(FormatText("%s is not used: %s", NameOf(primary.pair), primary.fault));
      }
      entry.detours_tried = 0;
      ++entry.failures;
      entry.due = now + (active_.empty() ? Clock::duration(kUrgentPause) : kSearchPause);
      return;
    }
    entry.pair = *pair;
    if (!entry.proven) entry.failures = 0;  // The next pair need not wait.
  }
  entry.state = State::kTrying;
  ++entry.generation;
  entry.due = Clock::time_point::max();
  carrier_.Dial(path);
}

// Empty at the end of a round.
std::optional<Pair> Bond::NextDetour(int path) {
  const std::vector<Pair> pairs =
      DetoursFor(paths_[path - 1].pair, own_, peer_, /*any=*/active_.empty());
  const auto is_taken = [&](Pair pair) {
    for (int other = 0; other < std::ssize(paths_); ++other) {
      if (paths_[other].pair != pair || other == path) continue;
      if (!IsDetour(other)) return true;
      // The streams of one primary all take the same detour.
      if (paths_[other].state != State::kDown && paths_[other - 1].pair != paths_[path - 1].pair) {
        return true;
      }
    }
    return false;
  };
  for (size_t& tried = paths_[path].detours_tried; tried < pairs.size();) {
    if (const Pair pair = pairs[tried++]; !is_taken(pair)) return pair;
  }
  return std::nullopt;
}

Clock::duration Bond::Pause(const Path& path) const {
  const Clock::duration longest = active_.empty() ? Clock::duration(kUrgentPause)
                                  : path.proven   ? kRepairPause
                                                  : kSearchPause;
  return std::min<Clock::duration>(kFirstPause * (1 << std::min(path.failures - 1, 10)), longest);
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
  const Pair pair = path.proven.value_or(path.pair);
  if (!MarkWarned(pair)) return;
  Warn(FormatText("%s failed (%s); %s", NameOf(pair), path.fault,
                  active_.empty()
                      ? FormatText("waiting up to %g s for a path", Seconds(commons_.link_timeout))
                      : "its traffic moves to the other paths"));
}

void Bond::Warn(const std::string& message) {
  const Clock::time_point now = Clock::now();
  if (now - commons_.warnings_since > 1s) {
    commons_.warnings_since = now;
    commons_.warnings = 0;
  }
  const bool warns = !quiet_ && ++commons_.warnings <= kWarningsASecond;
  Log(warns ? LogLevel::kWarn : LogLevel::kInfo, "rank %d: %s", commons_.plan.rank, message);
}

Status Bond::Outage() const {
  if (!active_.empty() || stopped_) return OkStatus();
  std::vector<Pair> told;
  std::vector<std::string> faults;
  for (int index = 0; index < std::ssize(paths_); ++index) {
    const Path& path = paths_[index];
    const Pair pair = path.proven.value_or(path.pair);
    if (path.generation == 0 || (IsDetour(index) && !path.proven) ||
        std::count(told.begin(), told.end(), pair) > 0) {
      continue;
    }
    told.push_back(pair);
    faults.push_back(FormatText("%s failed (%s)", NameOf(pair),
                                path.fault.empty() ? "nothing answered" : path.fault));
  }
  for (size_t i = 0; told.empty() && i < own_.size(); ++i) {
    faults.push_back(FormatText("it has not reached %s", own_[i].name.data()));
  }
  return Error(hcclRemoteError,
               "no path to rank %d has worked for %.0f s (see HCCL_LINK_TIMEOUT): %s", peer_rank_,
               Seconds(Clock::now() - pathless_since_), absl::StrJoin(faults, "; "));
}

}  // namespace hccl::rails
