#include "control/roll_call.h"

#include <algorithm>

namespace hccl {

void RollCall::Spread(std::span<const Contact> ranks, size_t width) {
  const size_t each = (ranks.size() + width - 1) / width;
  for (; !ranks.empty(); ranks = ranks.subspan(std::min(each, ranks.size()))) {
    const std::span share = ranks.subspan(1, std::min(each, ranks.size()) - 1);
    Dial({ranks.front(), {share.begin(), share.end()}});
  }
}

void RollCall::Dial(Branch branch) {
  RollCallMessage call = call_;
  call.rank = branch.head.rank;
  call.share = branch.share;
  const Connection::Ptr connection = Connection::Dial(loop_, branch.head);
  connection->KeepAlive(link_timeout_);
  connection->SetHandlers(IfAlive(this, &RollCall::OnMessage), IfAlive(this, &RollCall::OnEnd));
  connection->Send(MessageType::kCall, Pack(call));
  if (outcome_) connection->Send(MessageType::kOutcome, *outcome_);
  ++branch.tries;
  branches_[connection] = std::move(branch);
}

bool RollCall::CallsDirectly(int rank) const {
  return std::any_of(branches_.begin(), branches_.end(),
                     [&](const auto& each) { return each.second.head.rank == rank; });
}

// A frozen rank would otherwise collect them without end.
void RollCall::Pulse() {
  for (const auto& [connection, branch] : branches_) {
    if (branch.tries == 0 && connection->flushed()) connection->Send(MessageType::kPulse);
  }
}

// A frozen rank finds it in its socket when it wakes.
void RollCall::Announce(const std::string& outcome) {
  outcome_ = outcome;
  for (const auto& [connection, branch] : branches_) {
    connection->Send(MessageType::kOutcome, outcome);
  }
}

void RollCall::OnMessage(const Connection::Ptr& connection, Message& message) {
  const std::optional<Answer> answer = Unpack<Answer>(message.body);
  if (message.type != MessageType::kAnswer || !answer) return;
  branches_.at(connection).tries = 0;
  report_(*answer);
}

void RollCall::OnEnd(const Connection::Ptr& connection, const Status& /*why*/) {
  Branch branch = std::move(branches_.extract(connection).mapped());
  if (outcome_ && branch.tries == 0) return;
  const Connection::Fate fate = connection->fate();
  if (fate == Connection::Fate::kClosed && branch.tries < Connection::kClosesOfTheDead) {
    return Dial(std::move(branch));
  }
  Spread(branch.share);
  if (fate == Connection::Fate::kClosed || fate == Connection::Fate::kRefused) {
    report_({branch.head.rank, Answer::State::kGone});
  } else if (fate == Connection::Fate::kUnreachable) {
    report_({.rank = branch.head.rank, .unreachable = true});
  }
}

}  // namespace hccl
