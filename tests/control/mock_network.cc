#include "control/mock_network.h"

#include <algorithm>

namespace hccl {
namespace {

MockNetwork* network = nullptr;

}  // namespace

// The linker's --wrap sends calls of std::chrono::steady_clock::now here.
std::chrono::steady_clock::time_point MockNow() asm("__wrap__ZNSt6chrono3_V212steady_clock3nowEv");
std::chrono::steady_clock::time_point MockNow() {
  return std::chrono::steady_clock::time_point(network != nullptr ? network->now()
                                                                  : MockNetwork::Duration{});
}

MockNetwork::MockNetwork(int ranks, uint32_t seed, Duration longest_delay)
    : random_(seed), longest_delay_(longest_delay), loops_(ranks) {
  HCCL_CHECK(network == nullptr);
  network = this;
}

MockNetwork::~MockNetwork() { network = nullptr; }

Contact MockNetwork::ContactOf(int rank) {
  return {.rank = rank, .token = {static_cast<uint64_t>(rank)}};
}

void MockNetwork::After(Duration delay, std::function<void()> event) {
  events_.emplace(now_ + delay, std::move(event));
}

bool MockNetwork::RunNextEvent() {
  if (events_.empty()) return false;
  const auto event = events_.extract(events_.begin());
  now_ = event.key();
  event.mapped()();
  return true;
}

void MockNetwork::AfterEarlierMessages(Pipe& pipe, std::function<void()> event) {
  // A few messages are far slower than the rest, so that whole ballots can overtake them.
  const int64_t bound = longest_delay_.count() / (Random(8) == 0 ? 1 : 16);
  pipe.last_arrival = std::max(pipe.last_arrival, now_ + Duration(Random(bound)));
  events_.emplace(pipe.last_arrival, std::move(event));
}

EventLoop::~EventLoop() = default;

// NOLINTNEXTLINE(performance-unnecessary-value-param): the header fixes the signature.
void EventLoop::AddTimer(Clock::duration delay, std::weak_ptr<void> /*owner*/, Task task) {
  network->After(delay, std::move(task));
}

void Connection::KeepAlive(std::chrono::milliseconds /*longest_silence*/) {}

Connection::Ptr Connection::Dial(EventLoop& loop, const Address& /*address*/, const Token& token) {
  using Pipe = MockNetwork::Pipe;
  using Endpoint = std::shared_ptr<std::weak_ptr<Connection>>;
  const auto callee = static_cast<int>(token[0]);
  const auto forward = std::make_shared<Pipe>();
  const auto backward = std::make_shared<Pipe>(Pipe{.sender = callee});
  while (&network->loop(++forward->sender) != &loop) {
  }
  const Endpoint dialler = std::make_shared<std::weak_ptr<Connection>>();
  const Endpoint answerer = std::make_shared<std::weak_ptr<Connection>>();

  const auto end = [](const Endpoint& which, EndReason reason) {
    const Ptr connection = which->lock();
    if (connection == nullptr || !connection->on_end_) return;
    connection->end_reason_ = reason;
    std::exchange(connection->on_end_, nullptr)(connection, Error(hcclRemoteError, "closed"));
  };
  const auto receive = [](const Endpoint& which, MessageType type, const std::string& body) {
    const Ptr connection = which->lock();
    if (connection == nullptr) return;
    Message message = {type, body, Fd()};
    // A copy, since the handler may replace itself.
    if (const MessageHandler handler = connection->on_message_) handler(connection, message);
  };
  // Destroying a connection closes it, which the other end sees after the messages in flight.
  const auto open = [end](const std::shared_ptr<Pipe>& pipe, const Endpoint& own,
                          const Endpoint& other) {
    Ptr connection(new Connection(network->loop(pipe->sender)),
                   [end, far = other](Connection* closed) mutable {
                     network->AfterEarlierMessages(
                         *network->outgoing_.extract(closed).mapped(),
                         [end, gone = std::move(far)] { end(gone, EndReason::kClosed); });
                     std::default_delete<Connection>()(closed);
                   });
    network->outgoing_[connection.get()] = pipe;
    *own = connection;
    return connection;
  };

  backward->deliver = [=](MessageType type, const std::string& body) {
    receive(dialler, type, body);
  };
  forward->deliver = [=, is_first = true](MessageType type, const std::string& body) mutable {
    if (!std::exchange(is_first, false)) return receive(answerer, type, body);
    const auto listener = network->listeners_.find(callee);
    if (listener == network->listeners_.end()) return end(dialler, EndReason::kRefused);
    Message message = {type, body, Fd()};
    listener->second(open(backward, answerer, dialler), message);
  };
  return open(forward, dialler, answerer);
}

void Connection::SetHandlers(MessageHandler on_message, EndHandler on_end) {
  on_message_ = std::move(on_message);
  on_end_ = std::move(on_end);
}

void Connection::Send(MessageType type, absl::string_view body, int /*fd*/) {
  const std::shared_ptr<MockNetwork::Pipe> pipe = network->outgoing_.at(this);
  network->AfterEarlierMessages(*pipe, [pipe, type, bytes = std::string(body)] {
    pipe->truncated |= !network->listeners_.contains(pipe->sender) && network->Random(4) != 0;
    if (!pipe->truncated) pipe->deliver(type, bytes);
  });
}

Fd Connection::Detach() {
  SetHandlers(nullptr, nullptr);
  return {};
}

}  // namespace hccl
