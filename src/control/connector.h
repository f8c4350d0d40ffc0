// Makes one worker's links on first use, with no help from either application thread. It lives on
// the event loop. If two ranks dial each other at once, the lower rank's offer stands.
//
// A pair tries its transports in order of preference, each on a new connection. Every offer, answer
// and refusal says which transports its sender knows to be unusable. That set only grows, so the
// two ends agree in whatever order their messages arrive.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>

#include "control/connection.h"
#include "control/data_plane.h"
#include "control/link_refusals.h"

namespace hccl {

struct LinkOffer {
  int32_t rank = 0;
  int32_t worker = 0;
  TransportKind kind = TransportKind::kShm;
  LinkRefusals refusals;
};

class Connector : public std::enable_shared_from_this<Connector> {
 public:
  // `fail` is told of this rank's own failures.
  Connector(EventLoop& loop, int rank, DataPlane& data_plane, int worker,
            std::function<void(const Status&)> fail)
      : loop_(loop),
        rank_(rank),
        data_plane_(data_plane),
        worker_(worker),
        fail_(std::move(fail)) {}

  void Dial(const Contact& peer);
  void OnOffer(const Connection::Ptr& connection, Message& message, int ranks);

 private:
  // One attempt to link over one transport.
  struct Attempt {
    Connection::Ptr connection;  // Null while the link is being probed.
    TransportKind kind;
    bool dialer;
  };
  // What is known of a peer that has no link yet.
  struct Pending {
    uint8_t allowed = 0;
    LinkRefusals refusals;
    std::optional<Contact> wanted;  // Set once this rank needs the link.
    std::optional<Attempt> attempt;

    // The bits of the allowed transports that have not been refused.
    uint8_t Left() const { return allowed & ~refusals.kinds(); }
  };

  Pending& PendingFor(int peer);
  void Offer(int peer);
  void Follow(int peer, const Attempt& attempt);
  void OnMessage(int peer, Message& message);
  void OnEnd(int peer, const Status& why);
  void Start(int peer);
  void AdvanceProbes();
  void Finish(int peer);

  // Runs one stage of the attempt on the links. On failure, it gives up and returns false.
  bool Stage(int peer, absl::FunctionRef<Status(LinkSet&)> stage);
  // Ends the attempt, and goes on to the next transport. With none left, it reports.
  void GiveUp(int peer, const Status& why, bool own_fault);
  // Ends the attempt for good. That fails this rank if it is at fault, and breaks the link.
  void Report(int peer, const Status& why, bool own_fault);
  void EndAttempt(int peer);

  EventLoop& loop_;
  const int rank_;
  DataPlane& data_plane_;
  const int worker_;
  const std::function<void(const Status&)> fail_;
  std::map<int, Pending> pending_;
  std::set<int> linked_;
  std::set<int> probing_;
  int probe_rounds_ = 0;      // Since the last probe began.
  uint64_t probe_timer_ = 0;  // Timers with an earlier number are ignored.
  // By the transports that were refused, so that failures of one do not hide those of another.
  std::array<int, 1 << kTransportNames.size()> warnings_{};
};

}  // namespace hccl
