// Tells a rank that has ended from one that may have gone on without this one.
//
// Both refuse connections. But no recovery drops a rank until that rank has been told, or has been
// silent for kLeaseTime. So a rank that ends while this one has been running and in touch with it,
// with no gap of that length, has not gone on without it. Such an end is "witnessed", and a rank
// whose end would be witnessed is "covered".
//
// Each rank sends heartbeats to the next live rank in a ring. The reply says how many further ranks
// that one covers, so that one connection a rank covers any number of simultaneous deaths.
//
// A rank also says on that connection when it moves to the next communicator. TCP delivers that
// before the close, so an orderly close without it is witnessed however late it is read.
#pragma once

#include <map>
#include <set>

#include "control/connection.h"
#include "control/peers.h"

namespace hccl {

inline constexpr std::chrono::milliseconds kLeaseTime{1000};

class Lease : public std::enable_shared_from_this<Lease> {
 public:
  // The time since boot. Unlike the event loop's clock, it counts stops, and also a suspended
  // host's sleep.
  using Time = std::chrono::nanoseconds;
  static Time Now();

  // `on_fenced` is called if another rank has dropped this one.
  Lease(EventLoop& loop, const Peers& peers, std::chrono::milliseconds link_timeout,
        std::function<void()> on_fenced)
      : loop_(loop), peers_(peers), link_timeout_(link_timeout), on_fenced_(std::move(on_fenced)) {}

  // Call this once the peers are known.
  void Begin();
  // Records that no rank had gone on without this one at `time`.
  void Renew(Time time);
  void OnCaller(const Connection::Ptr& connection, Message& message);
  // This rank has learned of the next communicator, which lacks the ranks in `left_out`.
  void Retire(const std::set<int>& left_out);
  void Leave();

  // Tells those of `ranks` that are frozen, if they are being watched, that they are dropped.
  void Fence(const std::set<int>& ranks);
  // Returns the ranks whose hosts have acknowledged the fence. Such a rank reads it when it wakes,
  // and gives up.
  std::vector<int32_t> Fenced();

  std::vector<int32_t> witnessed() const;
  // Whether the end of any other rank would now be witnessed.
  bool CoversAll();

 private:
  struct Heartbeat {
    uint64_t generation = 0;
    Time sent{};
    int32_t rank = -1;
    int32_t fences = 0;
  };
  struct Reply {
    Time sent{};  // It echoes the time in the caller's last heartbeat.
    // How many of the next ranks the sender covers. -1 if it has gone on itself.
    int32_t covered = 0;
    int32_t retired = 0;  // The sender has learned of the next communicator.
  };
  struct Watch {
    Connection::Ptr connection;
    bool covered = false;
    bool fenced = false;  // The last heartbeat told the rank that it is dropped.
    // It has replied on this connection, and so would report its retirement there.
    bool would_report = false;
    bool closed_unretired = false;
    // These count since the last reply.
    int closes = 0;
    int unanswered = 0;
    int unread = 0;  // Those of the unanswered heartbeats that are on this connection.
    Time sent{};
    Time acknowledged{};  // When the last heartbeat that its host is known to have was sent.
  };

  int others() const { return static_cast<int>(peers_.contacts.size()) - 1; }
  int RankAt(int distance) const { return (peers_.rank + distance) % (others() + 1); }

  void Tick();
  void WatchAtLeast(size_t count);
  void Dial(int distance);
  bool IsToBeFenced(int distance) const;
  void Beat(int distance);
  void OnReply(int distance, Message& message);
  void OnEnd(int distance);
  void Expire();
  int Covered() const;

  void OnHeartbeat(const Connection::Ptr& connection, Message& message);
  void Answer(const Connection::Ptr& connection, const Heartbeat& heartbeat, bool has_gone_on);
  void Publish();

  EventLoop& loop_;
  const Peers& peers_;
  const std::chrono::milliseconds link_timeout_;
  const std::function<void()> on_fenced_;
  bool retired_ = false;
  bool left_ = false;

  // Ranks are named by their distance along the ring.
  std::map<int, Watch> watches_;  // The next live rank, and those behind it while it is frozen.
  std::map<int, bool> ended_;     // The value says whether the end was witnessed.
  int horizon_ = 0;               // Ranks up to this distance were covered at `renewed_`.
  Time renewed_{};
  std::set<int> to_fence_;  // This and the next are by rank.
  std::set<int> fenced_;

  std::map<Connection::Ptr, Heartbeat> callers_;
  int published_ = 0;
};

}  // namespace hccl
