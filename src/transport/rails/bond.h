// Multi-rail striping and failover for one link, like a bonded interface: which paths to make,
// which are up, which one a frame takes, and what to log when one fails. A path is one socket or
// queue pair between a rail of each end.
//
// The dialer makes the paths. For each matched pair of rails and each stream it keeps a primary
// path, at an even index, and retries it for as long as the link lasts. The next index is that
// path's backup, which tries other pairs until one works, and carries frames only while its primary
// is down.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "transport/rails/rail.h"
#include "transport/rails/side_channel.h"
#include "transport/timer_fd.h"

namespace hccl::rails {

using Clock = TimerFd::Clock;

// What the bonds of one transport share.
struct BondContext {
  RailPlan plan;
  std::chrono::milliseconds link_timeout{0};
  TimerFd timer;  // When it fires, every bond needs a Tick.
  // A NIC's failure affects every peer, so warnings are rate-limited.
  Clock::time_point warnings_since;
  int warnings = 0;
};

class Bond {
 public:
  // The link that owns the bond implements this, and does the transport-specific work.
  class Delegate {
   public:
    // Begins to make the path, which ends in a call of Up or Fail.
    virtual void Dial(int path) = 0;
    // Closes the path, and queues the frames that were on it for retransmission.
    virtual void Drop(int path) = 0;
    // Sends something that the peer's host must acknowledge.
    virtual void Probe(int path) = 0;
    // The set of working paths has changed, so queued frames may now be sent.
    virtual void OnPathsChanged() = 0;
    // Delivers an offer for a path that was admitted, or the answer to an offer of this end's.
    virtual void OnPathMessage(const PathMessage& /*message*/) {}
    virtual void OnNote(const PrivateData& /*private_data*/) {}
    virtual void OnPeerClosed(const Status& why) = 0;
    virtual void Break(const Status& why) = 0;

   protected:
    ~Delegate() = default;
  };

  static constexpr int kNoPath = -1;

  Bond(BondContext& context, Delegate& delegate, int peer, bool dialer, std::vector<Rail> own);

  // Pairs this end's rails with the peer's. Fails if no two are on the same kind of network.
  Status PairRails(std::vector<Rail> peer, int streams);
  // Marks path 0, which the greetings made, as up. With `sole_path`, there will be no other and no
  // side channel. If it fails, both ends then dial it, since only that shows whether the peer
  // lives.
  void AssumeFirstPath(bool sole_path);
  // `socket` is not valid if the link needs no side channel.
  void Start(Fd socket);
  // After this, the delegate is not called again.
  void Stop();

  const std::vector<Rail>& peer_rails() const { return peer_; }
  const Fd& socket() const { return side_.socket(); }
  void set_quiet(bool quiet) { quiet_ = quiet; }
  bool dialer() const { return dialer_; }
  Pair PairOf(int path) const { return paths_[path].pair; }
  uint32_t GenerationOf(int path) const { return paths_[path].generation; }
  bool IsUp(int path) const { return paths_[path].state == State::kUp; }
  size_t active_paths() const { return active_.size(); }
  // Returns an error that names the rails while no path works.
  Status Outage() const;

  // Returns the path for this many bytes, or kNoPath. The caller calls Charge if it sends them.
  int Choose(size_t bytes) {
    if (bytes >= kLeastStripedBytes && active_.size() > 1) return ChooseStripe(bytes);
    return active_.empty() ? kNoPath : active_.front();
  }
  void Charge(int path, size_t bytes) {
    paths_[path].busy_until += static_cast<double>(bytes) * paths_[path].byte_time;
  }

  // The answerer calls this to start a path. Returns false if the dialer's request is stale or
  // invalid.
  bool Admit(int path, Pair pair, uint32_t generation);
  // Starts a timeout, after which the path fails unless Up has been called.
  void AwaitHandshake(int path);
  void Up(int path);
  void Fail(int path, const Status& why);
  // Counts the path as failed until Up, but keeps it and its frames, since it may yet recover.
  void Suspend(int path, const Status& why);
  // The peer has closed its end of this generation of the path.
  void OnGivenUp(int path, uint32_t generation);
  void FailRail(int own, const Status& why);
  // A rail has come back, so paths that are down skip the rest of their backoff.
  void RetryNow();
  void SendPathMessage(PathMessage::Kind kind, int path, const PrivateData& private_data = {});
  // The note is dropped if the socket is full, so that notes never pile up.
  void SendNote(const PrivateData& private_data);

  void OnSocketReadable();
  void Tick(Clock::time_point now);
  // Called while an operation waits for the peer. It sends keepalives, because an end with nothing
  // to send would never see a path fail.
  void OnWaiting(Clock::time_point now);

 private:
  // Smaller frames stay on one path, where they share a doorbell or a packet.
  static constexpr size_t kLeastStripedBytes = 16 << 10;

  enum class State : uint8_t { kDown, kTrying, kUp, kSuspended };
  struct Path {
    State state = State::kDown;
    Pair pair;
    uint32_t generation = 0;
    std::optional<Pair> last_working;  // The pair on which the path last worked.
    int failures = 0;                  // Counts failures since the path last worked.
    size_t backups_tried = 0;
    Clock::time_point due;  // When to retry, or when the current handshake times out.
    std::optional<Clock::time_point> warning_due;
    std::string fault;
    double byte_time = 0;
    double busy_until = 0;
  };

  int ChooseStripe(size_t bytes) const;
  void Rebalance();
  void OnLost(int path, const Status& why);
  void End(int path, const Status& why);
  void OnPathMessage(const PathMessage& message);

  bool IsWanted(int path, Clock::time_point now) const;
  void Try(int path, Clock::time_point now);
  std::optional<Pair> NextBackup(int path);
  Clock::duration Backoff(const Path& path) const;

  std::string NameOf(Pair pair) const;
  // Returns whether the pair is new among those that have been warned of.
  bool MarkWarned(Pair pair);
  void WarnOfFailure(Path& path);
  void Warn(const std::string& message);

  BondContext& context_;
  Delegate& delegate_;
  const int peer_rank_;
  const bool dialer_;
  std::vector<Rail> own_;
  std::vector<Rail> peer_;
  SideChannel side_;

  std::vector<Path> paths_;
  std::vector<int> active_;  // The paths that carry frames. Small frames take the first.
  std::vector<Pair> warned_;
  bool started_ = false;
  bool stopped_ = false;
  bool sole_path_ = false;
  bool quiet_ = false;  // Warnings are logged at the info level.
  Clock::time_point pathless_since_;
  Clock::time_point last_waiting_;
  Clock::time_point next_probe_;
};

}  // namespace hccl::rails
