// One rank's connections to its parent and children. The tree carries start-up, and then stays open
// so that a death shows at once. It lives on the event loop.
#pragma once

#include <map>
#include <set>

#include "control/diagnosis.h"
#include "control/peers.h"

namespace hccl {

class Tree : public std::enable_shared_from_this<Tree> {
 public:
  struct Handlers {
    std::function<void()> on_attached;
    std::function<void()> on_go;
    // This receives the table of ranks, a symptom or a diagnosis.
    std::function<void(Message&)> on_message;
    std::function<void(int rank, const Status& why)> on_loss;
  };

  Tree(EventLoop& loop, const Contact& own, std::chrono::milliseconds link_timeout,
       Handlers handlers)
      : loop_(loop), own_(own), link_timeout_(link_timeout), handlers_(std::move(handlers)) {}

  // A rank joins the tree in one of two ways: the rendezvous names its parent, or all ranks are
  // known and its position follows from its rank.
  void AttachTo(const Contact& parent);
  void BuildFromRanks(const Peers& peers);
  void OnAttach(const Connection::Ptr& connection, const Contact& child, uint64_t generation);
  // Once all ranks have called it, each gets on_go.
  void ReportReady();

  // Reports a neighbour that does not answer soon, for ranks that cannot run a diagnosis.
  void FindSilent(std::function<void(const Contact&)> found);

  void Tell(MessageType type, absl::string_view body);
  void TellChildren(MessageType type, absl::string_view body);
  void AnnounceLeave();

  bool started() const { return started_; }
  std::vector<int32_t> departed() const { return {departed_.begin(), departed_.end()}; }
  // Neighbours whose hosts have not answered for the link timeout, nor since.
  const std::set<int>& out_of_reach() const { return out_of_reach_; }

 private:
  struct Neighbour {
    Contact contact;
    bool is_child = false;
    bool answered = false;
    bool ready = false;
    uint64_t generation = 0;  // This is set only for a child.
  };

  Connection::Ptr Dial(const Contact& contact);
  void Add(const Connection::Ptr& connection, const Neighbour& neighbour);
  void OnMessage(const Connection::Ptr& connection, Message& message);
  void NoteDepartures(const Message& message);
  void OnEnd(const Connection::Ptr& connection, const Status& why);
  void OnEndDuringStartUp(const Neighbour& neighbour, const Status& why);
  void NoteIfUnreachable(const Connection& ended, const Contact& neighbour, const Status& why);
  void Lose(const Contact& neighbour);
  void GoIfReady();
  void Go();
  std::string LeaveMessage() const;

  EventLoop& loop_;
  const Contact& own_;
  const std::chrono::milliseconds link_timeout_;
  const Handlers handlers_;
  std::map<Connection::Ptr, Neighbour> neighbours_;
  std::set<int> departed_;
  std::set<int> out_of_reach_;
  bool started_ = false;
  bool left_ = false;

  // Start-up.
  Connection::Ptr parent_;
  bool built_from_ranks_ = false;
  uint64_t generation_ = 0;
  // These connections watch the children, which might die before they attach.
  std::vector<Connection::Ptr> awaited_;
  int children_ = 0;
  bool ready_ = false;
};

}  // namespace hccl
