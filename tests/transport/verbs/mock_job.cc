#include "transport/verbs/mock_job.h"

#include <sys/socket.h>

#include <numeric>
#include <set>

#include "transport/verbs/transport.h"

namespace hccl::verbs {
namespace {

void Must(const Status& status) {
  if (!status.ok()) absl::FPrintF(stderr, "%s\n", status.message());
  HCCL_CHECK(status.ok());
}

LinkShape ShapeOf(const Profile& profile) {
  return {kLanesPerLink, profile.target.slots, profile.target.slot_bytes};
}

std::array<Fd, 2> SocketPair() {
  std::array<int, 2> raw{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, raw.data()) != 0) {
    Must(SystemError("socketpair"));
  }
  return {Fd::Receive([&] { return raw[0]; }), Fd::Receive([&] { return raw[1]; })};
}

constexpr std::array kChannelLanes = {kCollectiveRoute, kCollectiveRoute + 1};

}  // namespace

void InstallRanks(int ranks, const MockRails& rails) {
  std::vector<mock::DeviceSpec> devices;
  for (int i = 0; i < ranks * rails.ports; ++i) {
    mock::DeviceSpec& device = devices.emplace_back(
        mock::RoceDevice(absl::StrFormat("rank%d_%d", i / rails.ports, i % rails.ports), 1));
    device.ports[0].gids = {{3, {absl::StrFormat("::ffff:192.0.2.%d", i + 1)}}};
    device.has_implicit_odp = rails.has_odp;
    device.max_completions = 4 << 20;
    device.pinnable_bytes = size_t{64} << 30;
  }
  mock::Install(devices);
}

std::unique_ptr<Transport> TransportOfRank(int rank, const Profile& profile,
                                           const MockRails& rails) {
  Settings settings = DefaultSettings();
  settings.ib_hca = absl::StrFormat("rank%d_", rank);
  settings.ib_queue_pairs = rails.queue_pairs;
  auto transport =
      VerbsTransport::Make(mock::TheLibrary(), ShapeOf(profile), settings,
                           {.rank = rank,
                            .shared_windows = profile.target.stripes,
                            .workers = rails.workers,
                            .simulated_ns = [] { return static_cast<int64_t>(mock::NowNs()); }});
  Must(transport.status());
  return *std::move(transport);
}

Profile ProfileOnVerbs(int ranks) {
  return *MakeProfile(ranks, false, TransportKind::kVerbs, false, {});
}

std::shared_ptr<const PreparedPlan> PlanOfRank(const Collective& call, int rank,
                                               const Profile& profile,
                                               absl::string_view algorithm) {
  std::vector<int> order(profile.ranks);
  std::iota(order.begin(), order.end(), 0);
  const auto named = std::ranges::find_if(Algorithms(), [&](const Algorithm& each) {
    return each.kind == call.kind && each.name == algorithm;
  });
  StatusOr<Plan> plan = Compile(algorithm.empty() ? Select(call, profile) : *named, call,
                                {order, rank}, profile.target);
  Must(plan.status());
  return std::make_shared<PreparedPlan>(*std::move(plan), /*streams=*/false);
}

size_t PeersAtAnySize(Kind kind, const Profile& profile) {
  std::set<int> peers;
  for (uint64_t count = 2; count <= 1 << 28; count *= 2) {
    const auto plan = PlanOfRank({.count = count, .kind = kind}, 0, profile);
    for (const PreparedPlan::LaneUse& lane : plan->lanes) peers.insert(lane.peer);
  }
  return peers.size();
}

MockHub::MockHub(const Profile& profile, size_t peers, const MockRails& rails)
    : batch_(profile.target.slots / 2), memory_(profile.target.slot_bytes) {
  InstallRanks(2, rails);
  mock::CompleteAtOnce();
  transports_ = {TransportOfRank(0, profile, rails), TransportOfRank(1, profile, rails)};
  Must(transports_[1]->registry()->Register(1, memory_));
  while (links_.size() < peers) {
    auto& ends = links_.emplace_back(std::array{*transports_[0]->Open(1, /*dialer=*/true),
                                                *transports_[1]->Open(0, /*dialer=*/false)});
    Must(ends[1]->Accept(ends[0]->greeting()));
    Must(ends[0]->Accept(ends[1]->greeting()));
    std::array<Fd, 2> sockets = SocketPair();
    for (const int side : {0, 1}) Must(ends[side]->Start(std::move(sockets[side])));
  }
  for (int port = 0; port < rails.ports; ++port) {
    while (mock::CountersOf(port).queue_pairs < peers * rails.queue_pairs) {
      for (const auto& transport : transports_) transport->Poll();
    }
  }
}

void MockHub::SendToHub(size_t bytes) {
  const std::span memory = std::span(memory_).first(bytes);
  for (const auto& ends : links_) {
    for (const int index : kChannelLanes) {
      ZeroCopy& lane = *ends[1]->lane(index).zero_copy();
      for (int i = 0; i < batch_; ++i) {
        lane.receives()->PostRecv(i, {}, memory);
        HCCL_CHECK(lane.PostSend({}, memory));
      }
    }
    transports_[1]->Poll();
  }
}

void MockHub::Exchange(size_t bytes) {
  const auto poll_until = [&](const auto& done) {
    while (!done()) {
      for (const auto& transport : transports_) transport->Poll();
    }
  };
  for (const auto& ends : links_) {
    for (const auto& end : ends) {
      HCCL_CHECK(end->lane(kCollectiveRoute).Reserve(bytes) != nullptr);
      end->lane(kCollectiveRoute).Commit({}, bytes);
    }
  }
  for (const auto& ends : links_) {
    for (const auto& end : ends) poll_until([&] { return end->lane(kCollectiveRoute).Peek(); });
  }
  for (const auto& ends : links_) {
    for (const auto& end : ends) end->lane(kCollectiveRoute).Release();
  }
}

MockJob::MockJob(const Profile& profile, const Options& options)
    : call_(options.call), has_one_path_(options.rails.ports * options.rails.queue_pairs == 1) {
  const BlockCounts blocks = BlocksOf(call_, 0, profile.ranks);
  bytes_ = call_.count * SizeOf(call_.type) * std::max(blocks.input, blocks.output);
  std::set<std::pair<int, int>> pairs;
  for (int index = 0; index < profile.ranks; ++index) {
    Rank& rank = ranks_.emplace_back(profile.ranks);
    rank.memory = *Mapping::Private(bytes_);
    rank.links =
        std::make_unique<LinkSet>(index, profile.ranks, ShapeOf(profile), [](int /*peer*/) {});
    Must(rank.links->Prepare({[](int /*peer*/) { return uint8_t{0}; }}));
    rank.links->Adopt(TransportKind::kVerbs, TransportOfRank(index, profile, options.rails));
    if (options.registered) Must(rank.links->Register(1, memory(index)));
    rank.plan = PlanOfRank(call_, index, profile, options.algorithm);
    rank.executor = std::make_unique<Executor>(*rank.links, rank.recorder);
    for (const PreparedPlan::LaneUse& lane : rank.plan->lanes)
      pairs.insert(std::minmax(index, lane.peer));
  }
  for (const auto& [dialer, answerer] : pairs) Connect(dialer, answerer);
}

void MockJob::Connect(int dialer, int answerer) {
  LinkSet& first = *ranks_[dialer].links;
  LinkSet& second = *ranks_[answerer].links;
  const Greeting offer = *first.Open(answerer, TransportKind::kVerbs, true);
  Must(second.Open(dialer, TransportKind::kVerbs, false).status());
  Must(first.Accept(answerer, *second.Accept(dialer, offer)).status());
  // With one path, a link needs no side channel, so a large job needs few descriptors.
  std::array<Fd, 2> sockets = has_one_path_ ? std::array<Fd, 2>() : SocketPair();
  Must(first.Start(answerer, std::move(sockets[0])));
  Must(second.Start(dialer, std::move(sockets[1])));
}

void MockJob::Start() {
  for (int index = 0; index < ranks(); ++index) {
    Rank& rank = ranks_[index];
    std::byte* const output = rank.memory.data();
    const size_t own = call_.kind == Kind::kAllGather ? index * (bytes_ / ranks()) : 0;
    const OpDescriptor op = {.count = call_.count, .signature = rank.plan->signature};
    rank.executor->Load({{op, output + own, output}, rank.plan});
    rank.done = false;
  }
}

bool MockJob::IsDone() const { return std::ranges::all_of(ranks_, &Rank::done); }

bool MockJob::Advance(int index) {
  Rank& rank = ranks_[index];
  const Progress outcome = rank.done ? Progress::kBlocked : rank.executor->Advance(false);
  rank.done |= outcome == Progress::kDone;
  const bool moved = outcome != Progress::kBlocked || rank.links->Poll();
  rank.links->Flush();
  return moved;
}

double MockJob::RunOnClock(const mock::Timing& timing, double late_ns) {
  mock::StartClock(timing);
  mock::PauseClockAt(late_ns);
  Start();
  std::vector<size_t> seen(ranks(), SIZE_MAX);
  do {
    for (int rank = mock::NowNs() < late_ns ? 1 : 0; rank < ranks(); ++rank) {
      // Only a completion can give a blocked rank more to do.
      const size_t completions = mock::CountersOf(rank).completions;
      if (std::exchange(seen[rank], completions) == completions) continue;
      if (!ranks_[rank].done) ranks_[rank].done_at_ns = mock::NowNs();
      while (Advance(rank)) continue;
    }
  } while (mock::AdvanceClock());
  mock::StopClock();
  HCCL_CHECK(IsDone());
  return std::ranges::max_element(ranks_, {}, &Rank::done_at_ns)->done_at_ns;
}

}  // namespace hccl::verbs
