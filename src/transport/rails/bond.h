// The paths of one link: which to make, which work, which one a frame takes, and what to say when
// one fails. A path is one socket or queue pair between a rail of each end.
//
// The dialer makes the paths. For each matched pair of rails and each stream it keeps a primary
// path, at an even index, and tries it again for as long as the link lasts. The next index is that
// path's detour, which goes through other pairs until one works, and carries frames only while its
// primary does not.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "transport/alarm.h"
#include "transport/rails/rail.h"
#include "transport/rails/side_channel.h"

namespace hccl::rails {

using Clock = Alarm::Clock;

// What the bonds of one transport share.
struct Commons {
  RailPlan plan;
  std::chrono::milliseconds link_timeout{0};
  Alarm alarm;  // When it rings, every bond needs a Tick.
  // A NIC's failure touches every peer, so only so many warnings are given at a time.
  Clock::time_point warnings_since;
  int warnings = 0;
};

class Bond {
 public:
  // The link.
  class Carrier {
   public:
    // Begins to make the path, which ends in a call of Up or Fail.
    virtual void Dial(int path) = 0;
    // Ends the path, and recalls what was on it.
    virtual void Drop(int path) = 0;
    // Sends something that the peer's host must acknowledge.
    virtual void Probe(int path) = 0;
    // What waits for a path may now find one.
    virtual void OnPathsChanged() = 0;
    // An offer for a path that has been admitted, or the answer to one of this end's.
    virtual void OnNote(const Note& /*note*/) {}
    virtual void OnPeerClosed(const Status& why) = 0;
    virtual void Break(const Status& why) = 0;

   protected:
    ~Carrier() = default;
  };

  static constexpr int kNoPath = -1;

  Bond(Commons& commons, Carrier& carrier, int peer, bool dialer, std::vector<Rail> own);

  // Fails if no rails of the two ends can meet.
  Status Meet(std::vector<Rail> peer, int streams);
  // Path 0 was made with the greetings. If it is `irreplaceable`, it is the only one there will be,
  // and may come Up again by itself.
  void AssumeFirstPath(bool irreplaceable);
  // `socket` is not valid if the link needs no side channel.
  void Start(Fd socket);
  // After this, the carrier is not called again.
  void Stop();

  const std::vector<Rail>& peer_rails() const { return peer_; }
  const Fd& socket() const { return side_.socket(); }
  void set_quiet(bool quiet) { quiet_ = quiet; }
  bool dialer() const { return dialer_; }
  Pair PairOf(int path) const { return paths_[path].pair; }
  uint32_t GenerationOf(int path) const { return paths_[path].generation; }
  bool IsUp(int path) const { return paths_[path].state == State::kUp; }
  // An error that names the rails, while none works.
  Status Outage() const;

  // The path for this many bytes, or kNoPath. Charge it if they are sent.
  int Choose(size_t bytes) {
    if (bytes >= kLeastStripedBytes && active_.size() > 1) return ChooseStripe(bytes);
    return active_.empty() ? kNoPath : active_.front();
  }
  void Charge(int path, size_t bytes) {
    paths_[path].busy_until += static_cast<double>(bytes) * paths_[path].byte_time;
  }

  // The answerer's start of a path. False if the dialer's request is stale or makes no sense.
  bool Admit(int path, Pair pair, uint32_t generation);
  // The path fails unless it is Up soon.
  void AwaitProof(int path);
  void Up(int path);
  void Fail(int path, const Status& why);
  void FailRail(int own, const Status& why);
  // A rail has come back, so paths that are down need not wait for their turn.
  void Hurry();
  void Tell(Note::Kind kind, int path, const Particulars& particulars = {});

  void OnSocketReadable();
  void Tick(Clock::time_point now);
  // Somebody waits for the peer. With nothing to send, this end would never see a path fail.
  void OnWaiting(Clock::time_point now);

 private:
  // Smaller frames stay on one path, where they share a doorbell or a packet.
  static constexpr size_t kLeastStripedBytes = 16 << 10;

  enum class State : uint8_t { kDown, kTrying, kUp };
  struct Path {
    State state = State::kDown;
    Pair pair;
    uint32_t generation = 0;
    std::optional<Pair> proven;  // Where it last worked.
    int failures = 0;            // Since it last worked.
    size_t detours_tried = 0;
    Clock::time_point due;  // Of the next try, or of this one's proof.
    std::optional<Clock::time_point> warning_due;
    std::string fault;
    double byte_time = 0;
    double busy_until = 0;
  };

  int ChooseStripe(size_t bytes) const;
  void Rebalance();
  void End(int path, const Status& why);
  void OnNote(const Note& note);

  bool IsWanted(int path, Clock::time_point now) const;
  void Try(int path, Clock::time_point now);
  std::optional<Pair> NextDetour(int path);
  Clock::duration Pause(const Path& path) const;

  std::string NameOf(Pair pair) const;
  // Returns whether the pair is new among those that have been warned of.
  bool MarkWarned(Pair pair);
  void WarnOfFailure(Path& path);
  void Warn(const std::string& message);

  Commons& commons_;
  Carrier& carrier_;
  const int peer_rank_;
  const bool dialer_;
  std::vector<Rail> own_;
  std::vector<Rail> peer_;
  SideChannel side_;

  std::vector<Path> paths_;
  std::vector<int> active_;  // Those that carry frames. Small ones take the first.
  std::vector<Pair> warned_;
  bool started_ = false;
  bool stopped_ = false;
  bool irreplaceable_ = false;
  bool quiet_ = false;  // Its warnings are only information.
  Clock::time_point pathless_since_;
  Clock::time_point last_waiting_;
  Clock::time_point next_probe_;
};

}  // namespace hccl::rails
