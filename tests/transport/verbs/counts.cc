// Counts what the verbs transport asks of a device, and times how fast one thread can ask, on a
// mock that completes at once. These are the figures of docs/performance.md.
#include <sys/resource.h>
#include <sys/socket.h>

#include <chrono>
#include <cstdio>
#include <numeric>
#include <set>

#include "base/mapping.h"
#include "compiler/cost_model.h"
#include "offload/executor.h"
#include "transport/verbs/mock.h"
#include "transport/verbs/transport.h"

namespace hccl::verbs {
namespace {

constexpr double kMiB = 1 << 20;

void Must(const Status& status) {
  if (status.ok()) return;
  absl::FPrintF(stderr, "%s\n", status.message());
  std::exit(1);
}

// Side 0 has the first devices, and side 1 as many more.
void InstallRails(int count) {
  std::vector<mock::DeviceSpec> devices;
  for (int i = 0; i < 2 * count; ++i) {
    devices.push_back(mock::RoceDevice(absl::StrFormat("side%d_%d", i / count, i % count), 1));
    devices.back().ports[0].gids = {{3, {absl::StrFormat("::ffff:192.0.2.%d", i + 1)}}};
    devices.back().max_completions = 4 << 20;
    devices.back().pinnable_bytes = size_t{64} << 30;
  }
  mock::Install(devices);
  mock::CompleteAtOnce();
}

std::unique_ptr<Transport> TransportOf(int side, const LinkShape& shape, int queue_pairs) {
  Settings settings = DefaultSettings();
  settings.ib_hca = absl::StrFormat("side%d", side);
  settings.ib_queue_pairs = queue_pairs;
  auto transport = VerbsTransport::Make(mock::TheLibrary(), shape, settings, {.rank = side});
  Must(transport.status());
  return *std::move(transport);
}

std::array<Fd, 2> SocketPair() {
  int raw[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, raw) != 0)
    Must(SystemError("socketpair"));
  return {Fd::Receive([&] { return raw[0]; }), Fd::Receive([&] { return raw[1]; })};
}

// Of side 0.
double Total(int count, std::atomic<size_t> mock::Counters::*counter) {
  size_t total = 0;
  for (int i = 0; i < count; ++i) total += mock::CountersOf(i).*counter;
  return static_cast<double>(total);
}

std::unique_ptr<PreparedPlan> PlanOf(const Collective& call, int rank, const Profile& profile) {
  std::vector<int> ranks(profile.ranks);
  std::iota(ranks.begin(), ranks.end(), 0);
  StatusOr<Plan> plan = Compile(Select(call, profile), call, {ranks, rank}, profile.target);
  Must(plan.status());
  return std::make_unique<PreparedPlan>(*std::move(plan), false);
}

Profile ProfileOf(int ranks) {
  return *MakeProfile(ranks, false, TransportKind::kVerbs, false, {});
}

// One thread runs both ranks' executors by turns, as a worker's passes would.
void CountTraffic(Kind kind, bool registered, int count, int queue_pairs) {
  constexpr size_t kBytes = 64 << 20;
  InstallRails(count);
  const Profile profile = ProfileOf(2);
  const LinkShape shape{kLanesPerLink, profile.target.slots, profile.target.slot_bytes};
  const Collective call{
      .count = kBytes / (kind == Kind::kAllGather ? 8 : 4), .kind = kind, .in_place = true};
  struct Rank {
    Mapping memory;
    Recorder recorder{2};
    std::chrono::duration<double> busy{};  // In its own passes, the mock's work included.
    std::unique_ptr<LinkSet> links;
    std::shared_ptr<const PreparedPlan> plan;
    std::unique_ptr<Executor> executor;
  };
  std::array<Rank, 2> ranks;
  for (const int side : {0, 1}) {
    Rank& rank = ranks[side];
    rank.memory = *Mapping::Private(kBytes);
    rank.links = std::make_unique<LinkSet>(side, 2, shape, [](int) {});
    rank.links->Adopt(TransportKind::kVerbs, TransportOf(side, shape, queue_pairs));
    if (registered) Must(rank.links->Register(1, {rank.memory.data(), kBytes}));
    rank.plan = PlanOf(call, side, profile);
    rank.executor = std::make_unique<Executor>(*rank.links, rank.recorder);
  }
  const Greeting offer = *ranks[0].links->Open(1, TransportKind::kVerbs, true);
  Must(ranks[1].links->Open(0, TransportKind::kVerbs, false).status());
  Must(ranks[0].links->Accept(1, *ranks[1].links->Accept(0, offer)).status());
  std::array<Fd, 2> sockets = SocketPair();
  for (const int side : {0, 1}) Must(ranks[side].links->Start(1 - side, std::move(sockets[side])));

  // Returns the MiB that each rank has sent.
  const auto run_for = [&](std::chrono::milliseconds time) {
    double sent = 0;
    for (const auto end = rails::Clock::now() + time; rails::Clock::now() < end;) {
      for (const int side : {0, 1}) {
        std::byte* memory = ranks[side].memory.data();
        const OpDescriptor op = {.count = call.count, .signature = ranks[side].plan->signature};
        const std::byte* input = memory + (kind == Kind::kAllGather ? side * kBytes / 2 : 0);
        ranks[side].executor->Load({{op, input, memory}, ranks[side].plan});
      }
      for (std::array done{false, false}; !done[0] || !done[1];) {
        for (const int side : {0, 1}) {
          const auto began = rails::Clock::now();
          const auto outcome =
              done[side] ? Progress::kBlocked : ranks[side].executor->Advance(false);
          done[side] |= outcome == Progress::kDone;
          if (outcome == Progress::kBlocked) ranks[side].links->Poll();
          ranks[side].links->Flush();
          ranks[side].busy += rails::Clock::now() - began;
        }
      }
      sent += (kind == Kind::kAllGather ? kBytes / 2 : kBytes) / kMiB;
    }
    return sent;
  };
  run_for(std::chrono::milliseconds(300));

  using C = mock::Counters;
  const auto snapshot = [count] {
    const auto of = [count](auto counter) { return Total(count, counter); };
    // A byte that is sent is copied at both ends, and one that is read aside at one.
    return std::array{
        of(&C::sends) + of(&C::reads), of(&C::posts), of(&C::receive_posts), of(&C::completions),
        (2 * of(&C::sent_bytes) + of(&C::read_bytes) - of(&C::user_read_bytes)) / kMiB};
  };
  const auto before = snapshot();
  for (Rank& rank : ranks) rank.busy = {};
  const double sent = run_for(std::chrono::milliseconds(700));
  const std::chrono::duration<double> time = std::max(ranks[0].busy, ranks[1].busy);
  const auto after = snapshot();
  absl::PrintF("%-10s %-10s %2dx%d", Name(kind), registered ? "registered" : "plain", count,
               queue_pairs);
  for (size_t i = 0; i < after.size(); ++i) absl::PrintF(" %11.2f", (after[i] - before[i]) / sent);
  absl::PrintF(" %11.1f\n", sent * kMiB / time.count() / 1e9);
}

// Rank 0 is linked to the peers that its plan names. One transport stands in for all of them.
void CountResources(Kind kind, int ranks, int count, int queue_pairs) {
  InstallRails(count);
  const Profile profile = ProfileOf(ranks);
  const LinkShape shape{kLanesPerLink, profile.target.slots, profile.target.slot_bytes};
  const uint64_t elements = (256 << 20) / 4 / (kind == Kind::kAllToAll ? ranks : 1);
  const auto plan = PlanOf({.count = elements, .kind = kind}, 0, profile);
  std::set<int> peers;
  for (const PreparedPlan::LaneUse& lane : plan->lanes) peers.insert(lane.peer);

  const std::array transports{TransportOf(0, shape, queue_pairs),
                              TransportOf(1, shape, queue_pairs)};
  std::vector<std::array<std::unique_ptr<Link>, 2>> links;
  const auto pump_until = [&](const auto& done) {
    while (!done()) {
      for (const auto& transport : transports) transport->Poll();
    }
  };
  for (size_t i = 0; i < peers.size(); ++i) {
    auto& ends = links.emplace_back(std::array{*transports[0]->Open(/*peer=*/1, /*dialer=*/true),
                                               *transports[1]->Open(/*peer=*/0, /*dialer=*/false)});
    Must(ends[1]->Accept(ends[0]->greeting()));
    Must(ends[0]->Accept(ends[1]->greeting()));
    std::array<Fd, 2> sockets = SocketPair();
    for (const int side : {0, 1}) Must(ends[side]->Start(std::move(sockets[side])));
  }
  const auto pinned = [] { return static_cast<double>(mock::CountersOf(0).pinned_bytes) / kMiB; };
  const double linked = pinned();
  for (const auto& ends : links) {
    for (const auto& end : ends) {
      pump_until([&] { return end->lane(1).Reserve(shape.slot_bytes) != nullptr; });
      end->lane(1).Commit({}, shape.slot_bytes);
    }
  }
  for (const auto& ends : links) pump_until([&] { return ends[0]->lane(1).Peek() != nullptr; });
  absl::PrintF("%-10s %5d %2dx%d %7d %11.0f %11.1f %11.1f\n", Name(kind), ranks, count, queue_pairs,
               peers.size(), Total(count, &mock::Counters::queue_pairs), linked, pinned());
}

}  // namespace
}  // namespace hccl::verbs

int main() {
  using hccl::Kind;
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  std::puts(
      "For each MiB that a rank sends and receives\n"
      "call       memory    rails    requests   doorbells   SRQ posts completions      copies      "
      "  GB/s");
  for (const Kind kind : {Kind::kAllGather, Kind::kAllReduce}) {
    for (const bool registered : {true, false}) hccl::verbs::CountTraffic(kind, registered, 1, 1);
  }
  hccl::verbs::CountTraffic(Kind::kAllGather, true, 4, 2);
  hccl::verbs::CountTraffic(Kind::kAllGather, true, 12, 1);
  std::puts(
      "\nFor each rank: MiB pinned when linked, and with a frame to and from every peer at once\n"
      "call       ranks rails  peers queue pairs      linked        busy");
  for (const Kind kind : {Kind::kAllReduce, Kind::kAllToAll}) {
    for (const int ranks : {8, 64, 1024}) hccl::verbs::CountResources(kind, ranks, 1, 1);
  }
  for (const int ranks : {8, 64, 1024}) hccl::verbs::CountResources(Kind::kAllReduce, ranks, 4, 2);
}
