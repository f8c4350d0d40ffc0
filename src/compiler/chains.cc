#include "compiler/chains.h"

#include <iterator>
#include <map>
#include <queue>
#include <tuple>

namespace hccl::chains {

void Raise(Chain& longest, const Chain& other) {
  Raise(longest.rounds, other.rounds);
  Raise(longest.messages, other.messages);
  Raise(longest.wire_time, other.wire_time);
  Raise(longest.unicast_wire_time, other.unicast_wire_time);
  Raise(longest.rounds_wire_time, other.rounds_wire_time);
  if (other.empty_ps() <= longest.empty_ps()) return;
  longest.latency_ps = other.latency_ps;
  longest.message_ps = other.message_ps;
}

void FindCounterparts(std::vector<Message>& messages) {
  std::map<std::tuple<int, int64_t, int>, std::queue<const Message*>> sends;
  const auto key = [](const Message& message) {
    return std::tuple(message.channel, message.hop.latency_ps, message.read_cost);
  };
  for (const Message& each : messages) {
    if (each.sends) sends[key(each)].push(&each);
  }
  for (Message& each : messages) {
    std::queue<const Message*>& alike = sends[key(each)];
    if (each.sends || alike.empty()) continue;
    each.counterpart = alike.front();
    alike.pop();
  }
}

void Causes::Add(Message& message, const Chunks& data) {
  if (data.space != Space::kOutput) return;
  if (!message.sends) {
    output_[{data.block, data.part}] = {&message, data.part + data.parts};
    return;
  }
  const auto after = output_.lower_bound({data.block, data.part + data.parts});
  if (after == output_.begin()) return;
  const auto& [start, received] = *std::prev(after);
  if (start.first == data.block && received.end > data.part &&
      received.message->subgraph < message.subgraph) {
    message.cause = received.message;
  }
}

// A rank issues its messages one at a time, but those on different links travel together.
void PassSend(Progress& subgraph, Message& send) {
  if (std::exchange(subgraph.is_receiving, false)) {
    subgraph.first_arrival_ps = kNeverPs;
    subgraph.receiving_ps = 0;
  }
  if (send.cause != nullptr) Raise(subgraph.received, send.cause->chain);
  auto& links = subgraph.links;
  auto link = std::ranges::find(links, send.slowest_link, &LinkProgress::link);
  if (link == links.end()) link = links.insert(link, {send.slowest_link});
  Raise(link->wire_time, subgraph.received.wire_time);
  if (!send.repeats) link->wire_time += send.hop.wire_time;
  Raise(link->unicast_wire_time, subgraph.received.unicast_wire_time);
  link->unicast_wire_time += send.hop.wire_time;

  send.chain = subgraph.sent;
  Raise(send.chain, subgraph.received);
  ++send.chain.messages;
  send.chain.message_ps += send.hop.message_ps;
  send.chain.wire_time = link->wire_time;
  send.chain.unicast_wire_time = link->unicast_wire_time;
  Raise(subgraph.sent, send.chain);
  // If the peers do as this rank does, their first message arrives when its own first does.
  subgraph.first_arrival_ps =
      std::min(subgraph.first_arrival_ps, send.chain.empty_ps() + send.hop.latency_ps);
  subgraph.last_send = &send;
  ++subgraph.next;
}

void PassReceive(Progress& subgraph, Message& receive, Chain chain) {
  const Hop& hop = receive.hop;
  ++chain.rounds;
  chain.latency_ps += hop.latency_ps;
  chain.rounds_wire_time += hop.wire_time;
  Raise(chain, {1, 1, hop.latency_ps, hop.message_ps, hop.wire_time, hop.wire_time});
  // A rank also takes its messages one at a time, from when the first arrives. One that has sent
  // nothing knows their real times, and starts again after a gap.
  if (subgraph.last_send == nullptr &&
      chain.empty_ps() > subgraph.first_arrival_ps + subgraph.receiving_ps) {
    subgraph.first_arrival_ps = kNeverPs;
    subgraph.receiving_ps = 0;
  }
  subgraph.first_arrival_ps = std::min(subgraph.first_arrival_ps, chain.empty_ps());
  chain.message_ps +=
      std::max<Wide>(subgraph.first_arrival_ps + subgraph.receiving_ps - chain.empty_ps(), 0);
  subgraph.receiving_ps += hop.message_ps;
  subgraph.is_receiving = true;
  Raise(subgraph.received, chain);
  receive.chain = chain;
  ++subgraph.next;
}

}  // namespace hccl::chains
