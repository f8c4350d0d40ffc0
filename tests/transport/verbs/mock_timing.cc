// The mock on a virtual clock: a discrete-event simulation of ports on one switch.
//
// A port sends one packet at a time, and takes turns among its queue pairs' requests and READ
// responses. The switch queues without limit, and loses nothing. Acks take no bandwidth, and a
// message that meets an RNR NAK waits for the timer without being sent again.
#include <algorithm>

#include "transport/verbs/mock_state.h"

namespace hccl::verbs::mock {
namespace {

// Ethernet with its preamble and gap, IPv4, UDP, the transport header and its checksum.
constexpr double kPacketOverheadBytes = 82;

struct Message {
  size_t bytes_left;
  size_t packet_bytes;
  Device* to;
  std::function<void()> on_arrival;
};

struct Wire {
  // By queue pair, and by whether they are READ responses.
  std::map<std::pair<uint32_t, bool>, std::deque<Message>> flows;
  std::pair<uint32_t, bool> last_flow;
  bool is_sending = false;
  double receives_until = 0;
};

struct Simulation {
  Timing timing;
  double now = 0;
  std::multimap<double, std::function<void()>> events;
  std::map<const Device*, Wire> wires;
  // By sender, the requests that have reached the peer and have yet to be carried out.
  std::map<const QueuePair*, std::deque<Request*>> arrived;
};

Simulation& TheSimulation() {
  static Simulation simulation;
  return simulation;
}

void After(double ns, std::function<void()> event) {
  TheSimulation().events.emplace(TheSimulation().now + ns, std::move(event));
}

void SendNextPacket(Wire& wire) {
  Simulation& simulation = TheSimulation();
  wire.is_sending = !wire.flows.empty();
  if (!wire.is_sending) return;
  auto flow = wire.flows.upper_bound(wire.last_flow);
  if (flow == wire.flows.end()) flow = wire.flows.begin();
  wire.last_flow = flow->first;

  Message& message = flow->second.front();
  const size_t bytes = std::min(message.bytes_left, message.packet_bytes);
  const double ns =
      (static_cast<double>(bytes) + kPacketOverheadBytes) * 8 / simulation.timing.gigabits;
  double& arrival = simulation.wires[message.to].receives_until;
  arrival = std::max(arrival, simulation.now + simulation.timing.one_way_ns) + ns;
  message.bytes_left -= bytes;
  if (message.bytes_left == 0) {
    simulation.events.emplace(arrival, std::move(message.on_arrival));
    flow->second.pop_front();
    if (flow->second.empty()) wire.flows.erase(flow);
  }
  After(ns, [&wire] { SendNextPacket(wire); });
}

void Transmit(QueuePair& from, bool is_response, size_t bytes, std::function<void()> on_arrival) {
  Wire& wire = TheSimulation().wires[&from.owner()];
  wire.flows[{from.qp_num, is_response}].push_back({bytes, size_t{128} << from.receiving.path_mtu,
                                                    &PeerOf(from)->owner(), std::move(on_arrival)});
  if (!wire.is_sending) SendNextPacket(wire);
}

// Requests complete in the order in which they were posted.
void Acknowledge(QueuePair& queue_pair, Request& request, ibv_wc_status status) {
  request.outcome = status;
  while (!queue_pair.requests.empty() && queue_pair.requests.front().outcome) {
    FinishRequest(queue_pair, *queue_pair.requests.front().outcome);
  }
}

// The steps of the InfiniBand specification's table grow by a half and a third in turn.
double RnrTimerNs(int code) {
  if (code <= 1) return code == 1 ? 10'000 : 655'360'000;
  return (code % 2 == 0 ? 10'000 : 15'000) * static_cast<double>(1 << (code / 2));
}

void Respond(QueuePair& sender) {
  const double one_way_ns = TheSimulation().timing.one_way_ns;
  QueuePair& peer = *PeerOf(sender);
  for (auto& arrived = TheSimulation().arrived[&sender]; !arrived.empty(); arrived.pop_front()) {
    Request& request = *arrived.front();
    if (request.work.opcode == IBV_WR_RDMA_READ) {
      Transmit(peer, /*is_response=*/true, request.piece.length,
               [&] { Acknowledge(sender, request, CarryOut(sender, peer, request)); });
    } else if (request.work.opcode == IBV_WR_RDMA_WRITE || TakeReceive(sender, peer)) {
      After(one_way_ns, [&, status = CarryOut(sender, peer, request)] {
        Acknowledge(sender, request, status);
      });
    } else {
      return After(2 * one_way_ns + RnrTimerNs(peer.receiving.min_rnr_timer),
                   [&] { Respond(sender); });
    }
  }
}

}  // namespace

void TransmitInTime(QueuePair& queue_pair, Request& request) {
  const size_t bytes = request.work.opcode == IBV_WR_RDMA_READ ? 0 : request.piece.length;
  Transmit(queue_pair, /*is_response=*/false, bytes, [&] {
    std::deque<Request*>& arrived = TheSimulation().arrived[&queue_pair];
    arrived.push_back(&request);
    if (arrived.size() == 1) Respond(queue_pair);
  });
}

void StartClock(const Timing& timing) {
  RunAllRequests();
  const auto lock = Lock();
  TheSimulation() = {.timing = timing};
  TheFabric().timed = true;
}

void StopClock() {
  const auto lock = Lock();
  TheFabric().timed = false;
  HCCL_CHECK(TheSimulation().events.empty());
}

bool AdvanceClock() {
  const auto lock = Lock();
  Simulation& simulation = TheSimulation();
  if (simulation.events.empty()) return false;
  const uint64_t before = TheFabric().completions;
  while (!simulation.events.empty() && TheFabric().completions == before) {
    const auto event = simulation.events.extract(simulation.events.begin());
    simulation.now = event.key();
    event.mapped()();
  }
  return true;
}

void PauseClockAt(double ns) {
  const auto lock = Lock();
  TheSimulation().events.emplace(ns, [] { ++TheFabric().completions; });
}

double NowNs() {
  const auto lock = Lock();
  return TheSimulation().now;
}

}  // namespace hccl::verbs::mock
