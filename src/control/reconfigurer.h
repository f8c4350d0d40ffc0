// Runs one process's side of reconfiguration (a view change): the agreement on the membership of
// the next communicator, for a shrink or a recovery. The process is a rank of this communicator or
// a spare. Each sends a JoinRequest, and the leader calls DecideMembership. Unlike ULFM's
// MPI_Comm_shrink, it needs a quorum to replace a broken communicator, and can promote spares.
#pragma once

#include "control/agreement.h"
#include "control/membership.h"

namespace hccl {

class Reconfigurer : public std::enable_shared_from_this<Reconfigurer> {
 public:
  // A spare that is never needed gets a membership without itself.
  using Done = std::function<void(const StatusOr<Membership>&)>;

  struct Handlers {
    std::function<Evidence()> report_state;
    // This is called with every outcome that ends this communicator, or was meant to.
    std::function<void(const Membership&)> learn;
  };

  Reconfigurer(EventLoop& loop, const Peers& peers, std::chrono::milliseconds link_timeout,
               Handlers handlers)
      : loop_(loop), peers_(peers), link_timeout_(link_timeout), handlers_(std::move(handlers)) {}

  void Offer(const JoinRequest& request, Done done);
  void WaitAsSpare(const JoinRequest& request, const Membership& membership, Done done);
  void Cancel(const Status& why) { Finish(why); }

  bool is_waiting() const { return done_ != nullptr; }
  // Whether this rank has let a reconfiguration that is still under way leave it out.
  bool has_yielded() const { return !yielded_.empty(); }

  // From now on, a shrink that needs a healthy communicator is declined.
  void NoteFailure(const Status& error) { broken_ = error; }

  // Returns null if the topic belongs to another communicator.
  Agreement* AgreementFor(const Topic& topic);

 private:
  Topic NextTopic(const Reconfiguration& reconfiguration);
  Agreement::Options OptionsFor(const Topic& topic);
  std::string ReportState(const Topic& topic, const Reconfiguration& asked, int rank);
  bool IsLeftOut(const Topic& topic, const Reconfiguration& asked);
  Agreement::Participants ListParticipants(const Reconfiguration& reconfiguration) const;
  void OnOutcome(const Topic& topic, const std::string& outcome);
  void Finish(const StatusOr<Membership>& membership);
  void Watch(size_t rank);

  EventLoop& loop_;
  const Peers& peers_;
  const std::chrono::milliseconds link_timeout_;
  const Handlers handlers_;
  std::map<Topic, std::shared_ptr<Agreement>> agreements_;
  std::map<uint64_t, uint32_t> attempts_;
  std::optional<std::string> final_outcome_;
  Status broken_;
  std::map<Topic, EventLoop::Clock::time_point> first_asked_;
  std::set<Topic> yielded_;

  Done done_;
  JoinRequest request_;
  std::optional<Topic> offered_;

  bool is_spare_ = false;
  Membership watched_;
  // A spare stays connected to one rank of `watched_`. When none is left, the job has ended.
  Connection::Ptr watch_connection_;
};

}  // namespace hccl
