// One rank's node in the broadcast and gather tree of one ballot (see control/agreement.h). A node
// calls up to eight children, and gives each a share of the remaining ranks to call, so the depth
// is logarithmic. If a child dies, its parent takes over its share. Answers travel up these
// connections, and heartbeats and the outcome travel down.
#pragma once

#include <compare>
#include <map>
#include <span>

#include "control/connection.h"
#include "control/packing.h"

namespace hccl {

struct Topic {
  enum class Kind : uint64_t { kFailure, kWarning, kStatus, kReconfiguration };
  Kind kind = Kind::kFailure;
  // This is the communicator's generation, which is needed because a spare hears from several.
  uint64_t generation = 0;
  uint64_t number = 0;

  auto operator<=>(const Topic&) const = default;
};

// One leader's attempt to reach an outcome. As in Paxos, a higher ballot supersedes a lower one.
struct Ballot {
  uint32_t number = 0;
  int32_t leader = -1;

  auto operator<=>(const Ballot&) const = default;
};

struct BallotMessage {
  Topic topic;
  Ballot ballot;
  int32_t rank = -1;  // This is the receiver of a kPrepare, or the sender of a kLeaderRequest.
  std::string question;
  std::vector<Contact> share;

  auto Fields() { return std::tie(topic, ballot, rank, question, share); }
};

struct Answer {
  enum class State : uint8_t {
    kSilent,
    kGone,  // Its host refuses the connection. That never happens to a rank that is only slow.
    kPresent,
    kDecided,    // The statement is an earlier outcome.
    kOrphaned,   // The rank has lost its parent, and must be called again.
    kPreempted,  // The rank follows the leader of a higher ballot.
  };
  int32_t rank = -1;
  State state = State::kSilent;
  std::string statement;
  // The rank is silent, and its host has not answered for the link timeout.
  bool unreachable = false;
  // The leader notes here when the answer came, from the start of its ballot. It is not sent.
  std::chrono::milliseconds recorded{0};

  auto Fields() { return std::tie(rank, state, statement, unreachable); }
};
using Answers = std::vector<Answer>;  // By rank.

class BallotTree : public std::enable_shared_from_this<BallotTree> {
 public:
  static constexpr size_t kWidth = 8;

  BallotTree(EventLoop& loop, std::chrono::milliseconds link_timeout, BallotMessage call,
             std::function<void(const Answer&)> report)
      : loop_(loop),
        link_timeout_(link_timeout),
        call_(std::move(call)),
        report_(std::move(report)) {}

  // Calls these ranks, at most `width` of them directly.
  void Spread(std::span<const Contact> ranks, size_t width = kWidth);
  bool CallsDirectly(int rank) const;
  void SendHeartbeat();
  // Sends the outcome to all children, including those that are added later.
  void Announce(const std::string& outcome);

 private:
  struct Branch {
    Contact head;
    std::vector<Contact> share;
    int tries = 0;  // This counts the connections made since the head last answered.
  };

  void Dial(Branch branch);
  void OnMessage(const Connection::Ptr& connection, Message& message);
  void OnEnd(const Connection::Ptr& connection, const Status& why);

  EventLoop& loop_;
  const std::chrono::milliseconds link_timeout_;
  const BallotMessage call_;
  const std::function<void(const Answer&)> report_;
  std::map<Connection::Ptr, Branch> branches_;
  std::optional<std::string> outcome_;
};

}  // namespace hccl
