// One rank's part in the councils that look at a communicator: the inquest into its failure, the
// warnings about its stalls, and requests for its status.
#pragma once

#include "control/council.h"
#include "control/diagnosis.h"
#include "control/peers.h"

namespace hccl {

class Inquiry {
 public:
  struct Handlers {
    std::function<void()> pause;
    // Without its cause. `call` is one that is in dispute, or null.
    std::function<Testimony(const Label* call)> testify;
    std::function<void(const Verdict&)> conclude;
  };

  Inquiry(EventLoop& loop, const Peers& peers, std::chrono::milliseconds link_timeout,
          Handlers handlers)
      : loop_(loop), peers_(peers), link_timeout_(link_timeout), handlers_(std::move(handlers)) {}

  // Pauses this rank's work. The verdict follows.
  void Open(Cause cause);
  // Only keeps the cause, to testify to it.
  void Note(const Cause& cause);
  bool opened() const { return cause_.kind != Cause::Kind::kNone; }
  // Has the stalled ranks log who holds them up, unless they have since this stall began.
  void Warn(const Cause& stall, EventLoop::Clock::duration stalled);
  void Survey(std::function<void(const Roll&)> done);

  Council& CouncilFor(const Topic& topic);
  Council& Inquest() { return CouncilFor({.generation = peers_.generation}); }

 private:
  Council::Agenda AgendaFor(const Topic& topic);
  Council::Summons Summon(const Cause& cause) const;
  std::string TestifyAtInquest(const Cause& cause);
  std::optional<std::string> Decide(const Topic& topic, const Cause& cause, const Roll& roll,
                                    std::chrono::milliseconds elapsed);
  void LogWarning(const Verdict& verdict);

  EventLoop& loop_;
  const Peers& peers_;
  const std::chrono::milliseconds link_timeout_;
  const Handlers handlers_;
  std::map<Topic, std::shared_ptr<Council>> councils_;

  Cause cause_;
  std::set<int> lost_;
  std::optional<Testimony> at_pause_;

  uint64_t warnings_ = 0;
  std::optional<EventLoop::Clock::time_point> warned_at_;
  std::vector<int32_t> silent_at_warning_;

  uint32_t surveys_ = 0;
  std::map<Topic, std::function<void(const Roll&)>> surveyors_;
};

}  // namespace hccl
