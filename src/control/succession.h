// One process's part in the councils that make the next communicator: as a rank of this one, or as
// a spare that waits beside it.
#pragma once

#include "control/council.h"
#include "control/seating.h"

namespace hccl {

class Succession : public std::enable_shared_from_this<Succession> {
 public:
  // A spare that is never needed gets a seating without itself.
  using Done = std::function<void(const StatusOr<Seating>&)>;

  struct Handlers {
    std::function<Evidence()> testify;
    // It is told of every outcome that ends this communicator, or was meant to.
    std::function<void(const Seating&)> learn;
  };

  Succession(EventLoop& loop, const Peers& peers, std::chrono::milliseconds link_timeout,
             Handlers handlers)
      : loop_(loop), peers_(peers), link_timeout_(link_timeout), handlers_(std::move(handlers)) {}

  void Offer(const Bid& bid, Done done);
  void WaitAsSpare(const Bid& bid, const Seating& seating, Done done);
  void Cancel(const Status& why) { Finish(why); }

  bool is_waiting() const { return done_ != nullptr; }
  // Whether this rank has let a regrouping that is still under way leave it out.
  bool has_yielded() const { return !yielded_.empty(); }

  // From now on, a shrink that needs a healthy communicator is declined.
  void NoteFailure(const Status& error) { broken_ = error; }

  // Null if the topic is another communicator's.
  Council* CouncilFor(const Topic& topic);

 private:
  Topic NextTopic(const Regrouping& regrouping);
  Council::Agenda AgendaFor(const Topic& topic);
  std::string Testify(const Topic& topic, const Regrouping& asked, int rank);
  bool IsLeftOut(const Topic& topic, const Regrouping& asked);
  Council::Summons Summon(const Regrouping& regrouping) const;
  void OnOutcome(const Topic& topic, const std::string& outcome);
  void Finish(const StatusOr<Seating>& seating);
  void Watch(size_t rank);

  EventLoop& loop_;
  const Peers& peers_;
  const std::chrono::milliseconds link_timeout_;
  const Handlers handlers_;
  std::map<Topic, std::shared_ptr<Council>> councils_;
  std::map<uint64_t, uint32_t> attempts_;
  std::optional<std::string> final_outcome_;
  Status broken_;
  std::map<Topic, EventLoop::Clock::time_point> first_asked_;
  std::set<Topic> yielded_;

  Done done_;
  Bid bid_;
  std::optional<Topic> offered_;

  bool is_spare_ = false;
  Seating watched_;
  Connection::Ptr vigil_;  // To a rank of that seating. When none is left, the job has ended.
};

}  // namespace hccl
