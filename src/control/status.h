// Lets a job's own user ask what its ranks are doing. Each rank listens on a Unix socket of its
// host, and asks the others on the user's behalf.
#pragma once

#include <set>

#include "control/diagnoser.h"
#include "control/listener.h"

namespace hccl {

struct RankStatus {
  Answer::State state = Answer::State::kSilent;
  std::string host;
  int32_t pid = 0;
  RankReport rank_report;

  auto Fields() { return std::tie(state, host, pid, rank_report); }
};

struct CommunicatorStatus {
  uint64_t id = 0;
  std::string name;
  std::vector<RankStatus> ranks;
  std::string problem;  // Why no rank could be asked.

  auto Fields() { return std::tie(id, name, ranks, problem); }
};

class StatusServer : public std::enable_shared_from_this<StatusServer> {
 public:
  // A job can run without a status server, so a failure to listen is only logged.
  static std::shared_ptr<StatusServer> Open(EventLoop& loop, uint64_t id, const std::string& name,
                                            const Peers& peers, Diagnoser& diagnoser);
  StatusServer(uint64_t id, std::string name, const Peers& peers, Diagnoser& diagnoser)
      : id_(id), name_(std::move(name)), peers_(peers), diagnoser_(diagnoser) {}

 private:
  void OnClient(const Connection::Ptr& connection, Message& message);
  void Reply(const Connection::Ptr& connection, const Answers& answers) const;

  const uint64_t id_;
  const std::string name_;
  const Peers& peers_;
  Diagnoser& diagnoser_;
  std::shared_ptr<Listener> listener_;
  std::set<Connection::Ptr> clients_;
};

// Asks each of this user's communicators that has a rank on this host, or in that process.
StatusOr<std::vector<CommunicatorStatus>> AskForStatus(std::optional<int> pid);

}  // namespace hccl
