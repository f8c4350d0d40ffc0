#include "control/ballot_tree.h"

#include <algorithm>

namespace hccl {

void BallotTree::Spread(std::span<const Contact> ranks, size_t width) {
  const size_t each = (ranks.size() + width - 1) / width;
  for (; !ranks.empty(); ranks = ranks.subspan(std::min(each, ranks.size()))) {
    const std::span share = ranks.subspan(1, std::min(each, ranks.size()) - 1);
    Dial({ranks.front(), {share.begin(), share.end()}});
  }
}

void BallotTree::Dial(Branch branch) {
  BallotMessage call = call_;
  call.rank = branch.head.rank;
  call.share = branch.share;
  const Connection::Ptr connection = Connection::Dial(loop_, branch.head);
  connection->KeepAlive(link_timeout_);
  connection->SetHandlers(IfAlive(this, &BallotTree::OnMessage), IfAlive(this, &BallotTree::OnEnd));
  connection->Send(MessageType::kPrepare, Pack(call));
  if (outcome_) connection->Send(MessageType::kOutcome, *outcome_);
  ++branch.tries;
  branches_[connection] = std::move(branch);
}

bool BallotTree::CallsDirectly(int rank) const {
  return std::any_of(branches_.begin(), branches_.end(),
                     [&](const auto& each) { return each.second.head.rank == rank; });
}

// Children that are not reading are skipped, or heartbeats for a frozen rank would pile up.
void BallotTree::SendHeartbeat() {
  for (const auto& [connection, branch] : branches_) {
    if (branch.tries == 0 && connection->flushed()) connection->Send(MessageType::kAlive);
  }
}

// A frozen rank finds the outcome in its socket when it wakes.
void BallotTree::Announce(const std::string& outcome) {
  outcome_ = outcome;
  for (const auto& [connection, branch] : branches_) {
    connection->Send(MessageType::kOutcome, outcome);
  }
}

void BallotTree::OnMessage(const Connection::Ptr& connection, Message& message) {
  const std::optional<Answer> answer = Unpack<Answer>(message.body);
  if (message.type != MessageType::kAnswer || !answer) return;
  branches_.at(connection).tries = 0;
  report_(*answer);
}

void BallotTree::OnEnd(const Connection::Ptr& connection, const Status& /*why*/) {
  Branch branch = std::move(branches_.extract(connection).mapped());
  if (outcome_ && branch.tries == 0) return;
  const Connection::EndReason end_reason = connection->end_reason();
  if (end_reason == Connection::EndReason::kClosed &&
      branch.tries < Connection::kClosesMeaningDeath) {
    return Dial(std::move(branch));
  }
  Spread(branch.share);
  if (end_reason == Connection::EndReason::kClosed ||
      end_reason == Connection::EndReason::kRefused) {
    report_({branch.head.rank, Answer::State::kGone});
  } else if (end_reason == Connection::EndReason::kUnreachable) {
    report_({.rank = branch.head.rank, .unreachable = true});
  }
}

}  // namespace hccl
