#include "control/status.h"

#include <unistd.h>

#include <cinttypes>
#include <fstream>
#include <future>

#include "base/log.h"

namespace hccl {
namespace {

// The kernel checks the user at both ends, so this token need not be secret.
constexpr Token kPublicToken = {0x737574617473};  // "status"
// A rank that is frozen does not even acknowledge.
constexpr std::chrono::milliseconds kWaitForAck{500};
constexpr std::chrono::seconds kWaitForReport{10};

std::string ServerName(uint64_t id, int pid, int rank) {
  return FormatText("hccl-status-%x-%x-%x", id, pid, rank);
}

// The servers that listen on this host, by communicator.
StatusOr<std::map<uint64_t, std::set<std::string>>> FindServers(std::optional<int> wanted) {
  std::ifstream sockets("/proc/net/unix");
  if (!sockets) return SystemError("cannot read /proc/net/unix");
  std::map<uint64_t, std::set<std::string>> servers;
  for (std::string line; std::getline(sockets, line);) {
    uint32_t id = 0;
    unsigned pid = 0;
    unsigned rank = 0;
    const char* name = line.c_str() + line.rfind(' ') + 1;
    if (std::sscanf(name, "@hccl-status-%8" SCNx32 "-%8x-%8x", &id, &pid, &rank) == 3 &&
        (!wanted || static_cast<unsigned>(*wanted) == pid)) {
      servers[id].insert(ServerName(id, static_cast<int>(pid), static_cast<int>(rank)));
    }
  }
  return servers;
}

StatusOr<CommunicatorStatus> AskServer(EventLoop& loop, const std::string& name) {
  std::promise<void> ack;
  std::promise<StatusOr<CommunicatorStatus>> report;
  bool has_ack = false;
  const auto acknowledge = [&] {
    if (!std::exchange(has_ack, true)) ack.set_value();
  };
  const auto finish = [&](const Connection::Ptr& ended,
                          const StatusOr<CommunicatorStatus>& result) {
    ended->Detach();
    acknowledge();
    report.set_value(result);
  };
  const auto hear = [&](const Connection::Ptr& from, Message& message) {
    if (message.type == MessageType::kAlive) return acknowledge();
    if (message.type == MessageType::kFailure) return finish(from, DecodeError(message.body));
    const auto status = Unpack<CommunicatorStatus>(message.body);
    status ? finish(from, *status) : finish(from, Error(hcclRemoteError, "its reply is garbled"));
  };
  std::future<void> acked = ack.get_future();
  std::future<StatusOr<CommunicatorStatus>> reported = report.get_future();
  Connection::Ptr connection;
  loop.Run([&] {
    connection = Connection::Dial(loop, Address::Unix(name), kPublicToken);
    connection->SetHandlers(hear, finish);
    connection->Send(MessageType::kStatus, BytesOf<int32_t>(HCCL_VERSION_CODE));
  });
  const bool answered = acked.wait_for(kWaitForAck) == std::future_status::ready &&
                        reported.wait_for(kWaitForReport) == std::future_status::ready;
  loop.Run([&] { connection.reset(); });
  if (answered) return reported.get();
  return Error(hcclTimeout, "none of its ranks on this host answers; they may be frozen");
}

}  // namespace

std::shared_ptr<StatusServer> StatusServer::Open(EventLoop& loop, uint64_t id,
                                                 const std::string& name, const Peers& peers,
                                                 Diagnoser& diagnoser) {
  auto server = std::make_shared<StatusServer>(id, name, peers, diagnoser);
  const auto listener =
      Listener::Open(loop, Address::Unix(ServerName(id, getpid(), peers.rank)), kPublicToken,
                     IfAlive(server.get(), &StatusServer::OnClient), [](const Status& /*why*/) {});
  if (!listener.ok()) Log(LogLevel::kInfo, "no status server: %s", listener.status().message());
  server->listener_ = listener.value_or(nullptr);
  return server;
}

void StatusServer::OnClient(const Connection::Ptr& connection, Message& message) {
  if (message.type != MessageType::kStatus) return;
  if (Take<int32_t>(message.body) != HCCL_VERSION_CODE) {
    return connection->Send(
        MessageType::kFailure,
        EncodeError(
            Error(hcclInvalidUsage, "it runs another version of hccl, %d", HCCL_VERSION_CODE)));
  }
  clients_.insert(connection);
  connection->SetHandlers(nullptr,
                          IfAlive(this, [](StatusServer& self, const Connection::Ptr& ended,
                                           const Status& /*why*/) { self.clients_.erase(ended); }));
  connection->Send(MessageType::kAlive);
  diagnoser_.GatherStatus(IfAlive(
      this, [client = std::weak_ptr(connection)](StatusServer& self, const Answers& answers) {
        if (const Connection::Ptr waiting = client.lock()) self.Reply(waiting, answers);
      }));
}

void StatusServer::Reply(const Connection::Ptr& connection, const Answers& answers) const {
  CommunicatorStatus status = {id_, name_};
  for (const Contact& each : peers_.contacts) {
    const Answer& answer = answers[each.rank];
    status.ranks.push_back({answer.state, each.Host(), each.pid,
                            Unpack<RankReport>(answer.statement).value_or(RankReport{})});
  }
  connection->Send(MessageType::kStatus, Pack(status));
}

StatusOr<std::vector<CommunicatorStatus>> AskForStatus(std::optional<int> pid) {
  HCCL_ASSIGN_OR_RETURN(const auto servers, FindServers(pid));
  HCCL_ASSIGN_OR_RETURN(const std::shared_ptr<EventLoop> loop, EventLoop::Get());
  std::vector<CommunicatorStatus> all;
  for (const auto& [id, names] : servers) {
    StatusOr<CommunicatorStatus> status;
    for (auto name = names.begin(); name != names.end() && !status.ok(); ++name) {
      status = AskServer(*loop, *name);
    }
    if (status.ok()) {
      all.push_back(*std::move(status));
    } else if (ResultOf(status.status()) != hcclSystemError) {  // Else it is another user's.
      all.push_back({.id = id, .problem = std::string(status.status().message())});
    }
  }
  return all;
}

}  // namespace hccl
