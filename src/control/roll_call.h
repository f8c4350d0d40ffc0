// One rank's part in putting a question to many. It calls a few, each of which calls a share of the
// rest, so the depth is logarithmic. Where one of them has gone, it takes over that one's share.
// Answers come back along the same connections, and then the outcome goes out along them.
#pragma once

#include <compare>
#include <map>
#include <span>

#include "control/connection.h"
#include "control/packing.h"

namespace hccl {

struct Topic {
  enum class Kind : uint64_t { kInquest, kWarning, kStatus, kRegrouping };
  Kind kind = Kind::kInquest;
  uint64_t generation = 0;  // Of the communicator, since a spare hears of several.
  uint64_t number = 0;

  auto operator<=>(const Topic&) const = default;
};

// One rank's turn at asking. A later one supersedes it.
struct Term {
  uint32_t number = 0;
  int32_t chair = -1;

  auto operator<=>(const Term&) const = default;
};

struct RollCallMessage {
  Topic topic;
  Term term;
  int32_t rank = -1;  // Of the one who is called, or who appeals.
  std::string question;
  std::vector<Contact> share;

  auto Fields() { return std::tie(topic, term, rank, question, share); }
};

struct Answer {
  enum class State : uint8_t {
    kSilent,
    kGone,  // Its host says that nothing listens there. A slow rank never seems so.
    kPresent,
    kDecided,   // The statement is an earlier outcome.
    kOrphaned,  // It must be called again.
    kOutbid,    // It follows the leader of a later term.
  };
  int32_t rank = -1;
  State state = State::kSilent;
  std::string statement;
  bool unreachable = false;  // It is silent, and so has its host been for the link timeout.
  // When the leader recorded it, since the start of its term. It is not sent.
  std::chrono::milliseconds recorded{0};

  auto Fields() { return std::tie(rank, state, statement, unreachable); }
};
using Roll = std::vector<Answer>;  // By rank.

class RollCall : public std::enable_shared_from_this<RollCall> {
 public:
  static constexpr size_t kWidth = 8;

  RollCall(EventLoop& loop, std::chrono::milliseconds link_timeout, RollCallMessage call,
           std::function<void(const Answer&)> report)
      : loop_(loop),
        link_timeout_(link_timeout),
        call_(std::move(call)),
        report_(std::move(report)) {}

  // Calls these ranks, at most `width` of them directly.
  void Spread(std::span<const Contact> ranks, size_t width = kWidth);
  bool CallsDirectly(int rank) const;
  void Pulse();
  // Also to those who are called later.
  void Announce(const std::string& outcome);

 private:
  struct Branch {
    Contact head;
    std::vector<Contact> share;
    int tries = 0;  // Since the head last answered.
  };

  void Dial(Branch branch);
  void OnMessage(const Connection::Ptr& connection, Message& message);
  void OnEnd(const Connection::Ptr& connection, const Status& why);

  EventLoop& loop_;
  const std::chrono::milliseconds link_timeout_;
  const RollCallMessage call_;
  const std::function<void(const Answer&)> report_;
  std::map<Connection::Ptr, Branch> branches_;
  std::optional<std::string> outcome_;
};

}  // namespace hccl
