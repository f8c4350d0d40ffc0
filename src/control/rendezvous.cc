#include "control/rendezvous.h"

#include <sys/random.h>

#include <map>

#include "absl/strings/str_join.h"
#include "base/mutex.h"
#include "base/process.h"
#include "control/listener.h"

namespace hccl {
namespace {

constexpr std::chrono::milliseconds kWaitForNeighbours{450};

class Rendezvous;
class Dispatcher;

using RendezvousName = std::pair<Token, RendezvousKey>;

struct Directory {
  Mutex mutex;
  CondVar closed;
  std::map<RendezvousName, std::shared_ptr<Rendezvous>> open ABSL_GUARDED_BY(mutex);
  std::pair<Token, Status> last_to_give_up ABSL_GUARDED_BY(mutex);
  // By the address that was asked for. Only the control thread uses it.
  std::map<std::string, std::weak_ptr<Dispatcher>> shared_dispatchers;
};

std::shared_ptr<Rendezvous> FindRendezvous(const RendezvousName& id) {
  Directory& directory = PerProcess<Directory>();
  const MutexLock lock(directory.mutex);
  const auto found = directory.open.find(id);
  return found != directory.open.end() ? found->second : nullptr;
}

// Listens for as long as a rendezvous holds it, and hands each caller to the one whose key it has.
class Dispatcher : public std::enable_shared_from_this<Dispatcher> {
 public:
  Dispatcher(std::shared_ptr<EventLoop> loop, const Token& token, std::string sealed_key)
      : loop_(std::move(loop)), token_(token), sealed_key_(std::move(sealed_key)) {}

  Status Listen(const Address& address) {
    HCCL_ASSIGN_OR_RETURN(
        listener_, Listener::Open(*loop_, address, token_, IfAlive(this, &Dispatcher::OnArrival),
                                  IfAlive(this, &Dispatcher::GiveUp)));
    loop_->WhenOutOfMemory(weak_from_this(), [this] {
      shared_from_this()->GiveUp(Error(hcclSystemError, "its process is out of memory"));
    });
    return OkStatus();
  }

  const std::shared_ptr<EventLoop>& loop() const { return loop_; }
  const Token& token() const { return token_; }
  const Address& address() const { return listener_->address(); }

 private:
  void OnArrival(const Connection::Ptr& connection, Message& message);
  void GiveUp(const Status& why);

  const std::shared_ptr<EventLoop> loop_;
  const Token token_;
  const std::string sealed_key_;
  std::shared_ptr<Listener> listener_;
};

class Rendezvous : public std::enable_shared_from_this<Rendezvous> {
 public:
  Rendezvous(std::shared_ptr<Dispatcher> dispatcher, const RendezvousKey& key)
      : loop_(dispatcher->loop()),
        id_(dispatcher->token(), key),
        dispatcher_(std::move(dispatcher)) {}

  void Close() {
    dispatcher_.reset();
    Directory& directory = PerProcess<Directory>();
    const MutexLock lock(directory.mutex);
    directory.open.erase(id_);
    directory.closed.NotifyAll();
  }

  void GiveUp(const Status& error) {
    Fail(error);
    Close();
  }

  // The key has been taken from the front of the message.
  void OnArrival(const Connection::Ptr& connection, Message& message) {
    if (dispatcher_ == nullptr) return;  // All ranks have come, but the listener serves others.
    absl::string_view body = message.body;
    const Registration bootstrap = Take<Registration>(body).value_or(Registration{});
    clients_[connection] = bootstrap.contact;
    connection->SetHandlers(IfAlive(this, &Rendezvous::OnMessage),
                            IfAlive(this, &Rendezvous::OnEnd));
    if (!error_.ok()) connection->Send(MessageType::kFailure, EncodeError(error_));
    CountCaller(bootstrap);
    if (message.type == MessageType::kDecline) Fail(DecodeError(body));
    Fail(Check(bootstrap));
    if (!error_.ok()) return CloseIfAllWereTold();

    const size_t place = arrivals_.size();
    connection->Send(MessageType::kParent,
                     BytesOf(place == 0 ? Contact{} : arrivals_[(place - 1) / 2]));
    if (place == 0) top_ = connection;
    arrivals_.push_back(bootstrap.contact);
    rows_[bootstrap.contact.rank] = BytesOf(bootstrap.contact) + std::string(body);
  }

  void DeclineFromThisProcess(const Registration& caller, const Status& error) {
    CountCaller(caller);
    Fail(error);
    CloseIfAllWereTold();
  }

 private:
  void CountCaller(const Registration& caller) {
    most_ranks_ = std::max(most_ranks_, caller.ranks);
    if (callers_++ > 0) return;
    first_ = caller;
    loop_->After(std::chrono::milliseconds(caller.timeout_ms), IfAlive(this, &Rendezvous::Expire));
  }

  Status Check(const Registration& bootstrap) const {
    const int rank = bootstrap.contact.rank;
    if (bootstrap.version != HCCL_VERSION_CODE) {
      return Error(hcclInvalidUsage, "rank %d runs hccl version %d, but the unique id is from %d",
                   rank, bootstrap.version, HCCL_VERSION_CODE);
    }
    if (bootstrap.ranks != first_.ranks) {
      return Error(hcclInvalidUsage, "rank %d expects %d ranks, but rank %d expects %d", rank,
                   bootstrap.ranks, first_.contact.rank, first_.ranks);
    }
    if (rank < 0 || rank >= bootstrap.ranks) {
      return Error(hcclInvalidUsage, "there is no rank %d", rank);
    }
    if (rows_.contains(rank)) {
      return Error(hcclInvalidUsage, "two callers claim to be rank %d", rank);
    }
    return OkStatus();
  }

  void OnMessage(const Connection::Ptr& connection, Message& message) {
    if (message.type == MessageType::kFailure) return Fail(DecodeError(message.body));
    if (message.type != MessageType::kAttached || !error_.ok()) return;
    if (connection != top_) clients_.erase(connection);
    if (++attached_ < first_.ranks) return;

    // The listener closes before any rank succeeds, because the job's next rendezvous may use the
    // same address.
    dispatcher_.reset();
    std::string table = BytesOf<uint64_t>(rows_.begin()->second.size());
    for (const auto& [rank, row] : rows_) table += row;
    top_->Send(MessageType::kTable, table);
  }

  void OnEnd(const Connection::Ptr& connection, const Status& /*why*/) {
    const auto client = clients_.extract(connection);
    if (dispatcher_ == nullptr && connection == top_) return Close();
    if (!client) return;
    Fail(Error(hcclRemoteError, "rank %d died (%s) during start-up", client.mapped().rank,
               client.mapped().Whereabouts()));
  }

  void Expire() {
    std::vector<int> missing;
    for (int rank = 0; rank < first_.ranks && missing.size() < 8; ++rank) {
      if (!rows_.contains(rank)) missing.push_back(rank);
    }
    // If all ranks have registered, one must be frozen. Its neighbours in the tree are about to
    // name it.
    if (missing.empty() && !std::exchange(expired_, true)) {
      return loop_->After(kWaitForNeighbours, IfAlive(this, &Rendezvous::Expire));
    }
    Fail(Error(hcclTimeout, "only %d of %d ranks joined within %g s (HCCL_TIMEOUT)%s%s", attached_,
               first_.ranks, static_cast<double>(first_.timeout_ms) / 1000,
               missing.empty() ? "" : "; missing: rank ", absl::StrJoin(missing, ", rank ")));
    Close();
  }

  void Fail(const Status& error) {
    if (error.ok() || !error_.ok()) return;
    error_ = error;
    for (const auto& [connection, contact] : clients_) {
      connection->Send(MessageType::kFailure, EncodeError(error_));
    }
    CloseIfAllWereTold();
  }

  void CloseIfAllWereTold() {
    if (callers_ >= most_ranks_) Close();
  }

  const std::shared_ptr<EventLoop> loop_;
  const RendezvousName id_;
  std::shared_ptr<Dispatcher> dispatcher_;
  std::map<Connection::Ptr, Contact> clients_;
  Connection::Ptr top_;  // The first to arrive, which stays connected.
  Registration first_;
  int most_ranks_ = 0;  // Callers may disagree, and all should learn that they do.
  int callers_ = 0;
  int attached_ = 0;
  bool expired_ = false;
  std::vector<Contact> arrivals_;
  std::map<int, std::string> rows_;
  Status error_;
};

void Dispatcher::OnArrival(const Connection::Ptr& connection, Message& message) {
  const RendezvousKey key = Take<RendezvousKey>(message.body).value_or(RendezvousKey{});
  if (const auto rendezvous = FindRendezvous({token_, key})) {
    rendezvous->OnArrival(connection, message);
  } else if (!sealed_key_.empty()) {
    connection->Send(MessageType::kDecline, sealed_key_);
  }
}

// The listener cannot tell which rendezvous its rejected callers wanted, so all of them fail.
void Dispatcher::GiveUp(const Status& why) {
  const Status error = WithContext(why, "the rendezvous");
  Directory& directory = PerProcess<Directory>();
  MutexLock lock(directory.mutex);
  directory.last_to_give_up = {token_, error};
  for (;;) {
    const auto next = directory.open.lower_bound({token_, {}});
    if (next == directory.open.end() || next->first.first != token_) return;
    const std::shared_ptr<Rendezvous> rendezvous = next->second;
    lock.Unlock();
    rendezvous->GiveUp(error);
    lock.Lock();
  }
}

// On the loop.
void AddRendezvous(const std::shared_ptr<Dispatcher>& dispatcher, const RendezvousKey& key) {
  const auto rendezvous = std::make_shared<Rendezvous>(dispatcher, key);
  Directory& directory = PerProcess<Directory>();
  const MutexLock lock(directory.mutex);
  directory.open[{dispatcher->token(), key}] = rendezvous;
}

// On the loop.
StatusOr<std::shared_ptr<Dispatcher>> SharedDispatcher(const std::shared_ptr<EventLoop>& loop,
                                                       const Address& address) {
  auto& shared = PerProcess<Directory>().shared_dispatchers;
  std::erase_if(shared, [](const auto& each) { return each.second.expired(); });
  std::weak_ptr<Dispatcher>& place = shared[BytesOf(address)];
  if (std::shared_ptr<Dispatcher> existing = place.lock()) return existing;
  Token token;
  if (getentropy(token.data(), sizeof(token)) != 0) return SystemError("getentropy");
  auto dispatcher = std::make_shared<Dispatcher>(loop, token, "");
  HCCL_RETURN_IF_ERROR(dispatcher->Listen(address));
  place = dispatcher;
  return dispatcher;
}

}  // namespace

StatusOr<RendezvousId> OpenRendezvous(const Address& address) {
  RendezvousId rendezvous_id;
  if (getentropy(rendezvous_id.key.data(), sizeof(RendezvousKey)) != 0)
    return SystemError("getentropy");
  HCCL_ASSIGN_OR_RETURN(const std::shared_ptr<EventLoop> loop, EventLoop::Get());
  Status status;
  loop->Run([&] {
    const auto dispatcher = SharedDispatcher(loop, address.WithAnyPort());
    status = dispatcher.status();
    if (!status.ok()) return;
    rendezvous_id.address = (*dispatcher)->address();
    rendezvous_id.token = (*dispatcher)->token();
    AddRendezvous(*dispatcher, rendezvous_id.key);
  });
  HCCL_RETURN_IF_ERROR(status);
  return rendezvous_id;
}

Status OpenRendezvous(const RendezvousId& rendezvous_id, const std::string& sealed_key) {
  HCCL_ASSIGN_OR_RETURN(const std::shared_ptr<EventLoop> loop, EventLoop::Get());
  Status status;
  loop->Run([&] {
    const auto dispatcher = std::make_shared<Dispatcher>(loop, rendezvous_id.token, sealed_key);
    status = dispatcher->Listen(rendezvous_id.address);
    if (status.ok()) AddRendezvous(dispatcher, rendezvous_id.key);
  });
  return status;
}

void CloseRendezvous(const RendezvousId& rendezvous_id) {
  const StatusOr<std::shared_ptr<EventLoop>> loop = EventLoop::Get();
  if (!loop.ok()) return;  // An open rendezvous holds the loop.
  (*loop)->Run([&] {
    if (const auto rendezvous = FindRendezvous({rendezvous_id.token, rendezvous_id.key}))
      rendezvous->Close();
  });
}

void DeclineAtOwnRendezvous(const RendezvousId& rendezvous_id, const Registration& caller,
                            const Status& error) {
  if (const auto rendezvous = FindRendezvous({rendezvous_id.token, rendezvous_id.key})) {
    rendezvous->DeclineFromThisProcess(caller, error);
  }
}

Status FailureOfOwnRendezvous(const RendezvousId& rendezvous_id) {
  Directory& directory = PerProcess<Directory>();
  const MutexLock lock(directory.mutex);
  const auto& [token, error] = directory.last_to_give_up;
  return token == rendezvous_id.token ? error : OkStatus();
}

void LingerForRendezvous(const RendezvousId& rendezvous_id, std::chrono::milliseconds longest) {
  Directory& directory = PerProcess<Directory>();
  const RunningClock::time_point deadline = RunningClock::now() + longest;
  const MutexLock lock(directory.mutex);
  while (directory.open.contains({rendezvous_id.token, rendezvous_id.key})) {
    if (!directory.closed.WaitUntil(directory.mutex, deadline)) return;
  }
}

}  // namespace hccl
