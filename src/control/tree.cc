#include "control/tree.h"

#include <algorithm>

#include "base/log.h"

namespace hccl {
namespace {

constexpr std::chrono::milliseconds kWaitForCause{300};
constexpr std::chrono::seconds kRedialDelay{1};

}  // namespace

void Tree::AttachTo(const Contact& parent) { parent_ = Dial(parent); }

Connection::Ptr Tree::Dial(const Contact& contact) {
  Connection::Ptr connection = Connection::Dial(loop_, contact);
  Add(connection, {contact});
  connection->Send(MessageType::kAttach, BytesOf(own_) + BytesOf(generation_));
  return connection;
}

void Tree::BuildFromRanks(const Peers& peers) {
  built_from_ranks_ = true;
  generation_ = peers.generation;
  std::erase_if(neighbours_,
                [&](const auto& each) { return each.second.generation != generation_; });
  if (peers.rank > 0) AttachTo(peers.contacts[(peers.rank - 1) / 2]);
  for (const int child : {2 * peers.rank + 1, 2 * peers.rank + 2}) {
    if (child >= std::ssize(peers.contacts)) continue;
    const Connection::Ptr& watch =
        awaited_.emplace_back(Connection::Dial(loop_, peers.contacts[child]));
    watch->KeepAlive(link_timeout_);
    watch->SetHandlers(
        nullptr, IfAlive(this, [contact = peers.contacts[child]](
                                   Tree& self, const Connection::Ptr& ended, const Status& why) {
          self.NoteIfUnreachable(*ended, contact, why);
          self.Lose(contact);
        }));
    watch->Send(MessageType::kWatch);
  }
  children_ = static_cast<int>(awaited_.size());
}

// A rival leader's communicator must not start with the help of a rank that has joined this one.
void Tree::OnAttach(const Connection::Ptr& connection, const Contact& child, uint64_t generation) {
  if (built_from_ranks_ && generation != generation_) return;
  if (left_) return connection->Send(MessageType::kLeave, LeaveMessage());
  Add(connection,
      {.contact = child, .is_child = !started_, .answered = true, .generation = generation});
  if (!built_from_ranks_) ++children_;
  out_of_reach_.erase(child.rank);
  connection->Send(MessageType::kAttached);
}

void Tree::Add(const Connection::Ptr& connection, const Neighbour& neighbour) {
  neighbours_[connection] = neighbour;
  connection->KeepAlive(link_timeout_);
  connection->SetHandlers(IfAlive(this, &Tree::OnMessage), IfAlive(this, &Tree::OnEnd));
}

void Tree::OnMessage(const Connection::Ptr& connection, Message& message) {
  const auto found = neighbours_.find(connection);
  if (found == neighbours_.end()) return;
  found->second.answered = true;
  out_of_reach_.erase(found->second.contact.rank);
  switch (message.type) {
    case MessageType::kAttached:
      return handlers_.on_attached();
    case MessageType::kWatch:
      return connection->Send(MessageType::kAlive);
    case MessageType::kReady:
      found->second.ready = true;
      return GoIfReady();
    case MessageType::kGo:
      return Go();
    case MessageType::kLeave:
      neighbours_.erase(found);
      [[fallthrough]];
    case MessageType::kDeparted:
      return NoteDepartures(message);
    default:
      return handlers_.on_message(message);
  }
}

// Only the first departures are forwarded, which costs one message for each rank. So all ranks
// learn that some have begun to leave, even if this one dies before its own leave message.
void Tree::NoteDepartures(const Message& message) {
  const auto ranks = Unpack<std::vector<int32_t>>(message.body).value_or(std::vector<int32_t>{});
  if (departed_.empty() && !ranks.empty()) Tell(MessageType::kDeparted, message.body);
  departed_.insert(ranks.begin(), ranks.end());
}

// A connection can end while both processes live, so the neighbour is asked before it is blamed.
void Tree::OnEnd(const Connection::Ptr& connection, const Status& why) {
  const auto ended = neighbours_.extract(connection);
  if (!ended) return;
  const Neighbour& neighbour = ended.mapped();
  NoteIfUnreachable(*connection, neighbour.contact, why);
  if (!started_) return OnEndDuringStartUp(neighbour, why);
  if (connection->end_reason() == Connection::EndReason::kUnreachable) {
    loop_.After(kRedialDelay, IfAlive(this, [contact = neighbour.contact](Tree& self) {
                  if (!self.left_ && self.out_of_reach_.contains(contact.rank)) self.Dial(contact);
                }));
  } else if (neighbour.answered) {
    Dial(neighbour.contact);
  } else {
    Lose(neighbour.contact);
  }
}

void Tree::NoteIfUnreachable(const Connection& ended, const Contact& neighbour, const Status& why) {
  if (ended.end_reason() != Connection::EndReason::kUnreachable) return;
  if (out_of_reach_.insert(neighbour.rank).second && started_) {
    Log(LogLevel::kWarn, "rank %d cannot reach rank %d at %s: %s", own_.rank, neighbour.rank,
        neighbour.network.ToString(), why.message());
  }
}

void Tree::OnEndDuringStartUp(const Neighbour& neighbour, const Status& why) {
  if (neighbour.answered || built_from_ranks_) return Lose(neighbour.contact);
  const int rank = neighbour.contact.rank;
  const Status unreachable =
      WithContext(why, FormatText("rank %d cannot reach rank %d at %s", own_.rank, rank,
                                  neighbour.contact.network.ToString()));
  if (ResultOf(why) != hcclRemoteError) return handlers_.on_loss(rank, unreachable);
  // A parent that has failed could not tell this rank why, but the rendezvous will.
  loop_.After(kWaitForCause, IfAlive(this, [rank, unreachable](Tree& self) {
                self.handlers_.on_loss(rank, unreachable);
              }));
}

void Tree::Lose(const Contact& neighbour) {
  if (departed_.contains(neighbour.rank) && started_) return;
  handlers_.on_loss(neighbour.rank,
                    Error(hcclRemoteError, "rank %d died (%s), or its connection to rank %d broke",
                          neighbour.rank, neighbour.Whereabouts(), own_.rank));
}

void Tree::ReportReady() {
  ready_ = true;
  GoIfReady();
}

void Tree::GoIfReady() {
  const auto ready_children = std::count_if(neighbours_.begin(), neighbours_.end(),
                                            [](const auto& each) { return each.second.ready; });
  if (!ready_ || started_ || ready_children != children_) return;
  if (parent_ == nullptr) return Go();
  parent_->Send(MessageType::kReady);
}

void Tree::Go() {
  started_ = true;
  awaited_.clear();
  parent_.reset();
  TellChildren(MessageType::kGo, {});
  handlers_.on_go();
}

void Tree::FindSilent(std::function<void(const Contact&)> found) {
  for (auto& [connection, neighbour] : neighbours_) {
    neighbour.answered = false;
    connection->Send(MessageType::kWatch);
  }
  loop_.After(kWaitForCause, IfAlive(this, [found = std::move(found)](Tree& self) {
                for (const auto& [connection, neighbour] : self.neighbours_) {
                  if (!neighbour.answered) return found(neighbour.contact);
                }
              }));
}

void Tree::Tell(MessageType type, absl::string_view body) {
  for (const auto& [connection, neighbour] : neighbours_) connection->Send(type, body);
}

void Tree::TellChildren(MessageType type, absl::string_view body) {
  for (const auto& [connection, neighbour] : neighbours_) {
    if (neighbour.is_child) connection->Send(type, body);
  }
}

// The message also lists the ranks that left earlier, so that the others do not take them for dead.
std::string Tree::LeaveMessage() const {
  std::vector<int32_t> ranks = departed();
  ranks.push_back(own_.rank);
  return Pack(ranks);
}

void Tree::AnnounceLeave() {
  left_ = true;
  Tell(MessageType::kLeave, LeaveMessage());
  neighbours_.clear();
  awaited_.clear();
  parent_.reset();
}

}  // namespace hccl
