// What is chosen on a host's memory, and what the compiled plans then move, on synthetic machines.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <string>
#include <vector>

#include "compiler/sim/simulate.h"
#include "compiler/verify/verify.h"
#include "topology/description.h"
#include "topology/synthetic_machine.h"

namespace hccl {
namespace {

constexpr std::array kKinds = {Kind::kAllReduce, Kind::kReduceScatter, Kind::kAllGather,
                               Kind::kBroadcast};

const Algorithm& Named(Kind kind, std::string_view name) {
  return *std::ranges::find_if(Algorithms(), [&](const Algorithm& algorithm) {
    return algorithm.kind == kind && algorithm.name == name;
  });
}

// A rank on each core, which may run on the `width` cores around it. Ranks take the hosts and the
// packages in turn, as launchers that map by socket number them.
std::vector<Location> Ranks(int packages, int caches, int cores, int width = 1, int hosts = 1) {
  const Machine machine = test::SyntheticMachine(
      absl::StrFormat("package:%d l3:%d core:%d pu:1", packages, caches, cores).c_str());
  std::vector<Location> locations;
  for (int rank = 0; rank < hosts * packages * caches * cores; ++rank) {
    const int local = rank / hosts;
    const int core = local % packages * caches * cores + local / packages;
    locations.push_back({static_cast<uint64_t>(rank % hosts),
                         machine.AffinityOf(~(~CpuSet() << width) << (core / width * width))});
  }
  return locations;
}

Profile ProfileOf(const std::vector<Location>& job, const Settings& settings = {},
                  TransportKind transport = TransportKind::kShm) {
  return MakeProfile(Place({}, job).value(), job[0].host == job[1].host, transport,
                     /*crowded=*/false, settings)
      .value();
}

std::string LevelsOf(const Fabric& fabric) {
  std::string text;
  for (const HostLevel& level : fabric.host_levels()) {
    text += absl::StrFormat("%s:%d ", level.name, level.groups.size());
  }
  return text;
}

TEST(HostLevels, AreThoseThatRanksAreBoundInside) {
  const auto levels = [](const std::vector<Location>& job) { return LevelsOf(*Place({}, job)); };
  EXPECT_EQ(levels(Ranks(2, 2, 2)), "cache:4 package:2 ");
  EXPECT_EQ(levels(Ranks(2, 2, 2, /*width=*/4)), "package:2 ");
  EXPECT_EQ(levels(Ranks(2, 2, 2, /*width=*/8)), "");
  EXPECT_EQ(levels(Ranks(1, 2, 2)), "cache:2 ");
  EXPECT_EQ(levels(Ranks(2, 2, 1)), "package:2 ");
  EXPECT_EQ(levels(Ranks(2, 1, 1)), "");
  EXPECT_EQ(levels(Ranks(2, 2, 2, 1, /*hosts=*/3)), "package:6 ");
  // A description that knows nothing of hosts is taken at its word.
  EXPECT_EQ(LevelsOf(*Place(*ReadDescription("flat:8"), Ranks(2, 2, 2))), "");

  std::vector<Location> job = Ranks(2, 2, 2);
  job[7] = Ranks(2, 2, 2, /*width=*/8)[7];
  const Fabric whole = Place({}, job).value();
  EXPECT_EQ(LevelsOf(whole), "");
  EXPECT_EQ(LevelsOf(whole.Part(std::array{3, 2, 1, 0})), "package:2 ");
}

// The bytes that all ranks' plans send to a host's other packages, and to other caches, in blocks.
struct Crossings {
  double packages = 0;
  double caches = 0;
};

Crossings Count(const Algorithm& algorithm, const Collective& call, const Profile& profile,
                const std::vector<Location>& job) {
  const Fabric& fabric = profile.links->fabric();
  int64_t packages = 0;
  int64_t caches = 0;
  for (int rank = 0; rank < fabric.ranks(); ++rank) {
    const Group group = {fabric.order(), fabric.PositionOf(rank), &fabric};
    const Plan plan = Compile(algorithm, call, group, profile.target).value();
    for (const Wqe& entry : plan.entries) {
      int64_t elements = 0;
      for (uint64_t i = 0; i < plan.slicing.iterations; ++i) {
        elements += plan.slicing.ExtentOf(entry, i, call.count).length * entry.blocks;
      }
      for (const Operand& operand : plan.Destinations(entry)) {
        if (!IsLane(operand) || job[operand.index].host != job[rank].host) continue;
        const Affinity& theirs = job[operand.index].affinity;
        if (theirs.package != job[rank].affinity.package) packages += elements;
        if (theirs.cache != job[rank].affinity.cache) caches += elements;
      }
    }
  }
  const auto count = static_cast<double>(call.count);
  return {static_cast<double>(packages) / count, static_cast<double>(caches) / count};
}

// Each block must enter, or leave, all groups but one. In an allreduce it must do both.
double Least(Kind kind, int ranks, int groups) {
  return (groups - 1) * (kind == Kind::kAllReduce ? 2 : kind == Kind::kBroadcast ? 1 : ranks);
}

TEST(HostLevels, LetLargeCallsCrossBetweenPackagesAndCachesOnce) {
  for (const auto [packages, caches, cores] :
       {std::array{2, 4, 8}, {2, 1, 2}, {2, 1, 20}, {4, 1, 3}, {2, 3, 3}, {1, 4, 4}}) {
    const std::vector<Location> job = Ranks(packages, caches, cores);
    const Profile profile = ProfileOf(job);
    for (const Kind kind : kKinds) {
      SCOPED_TRACE(absl::StrFormat("%s on %dx%dx%d", Name(kind), packages, caches, cores));
      const bool has_blocks = kind == Kind::kAllGather || kind == Kind::kReduceScatter;
      const Collective call = {.count = has_blocks ? 1U << 17 : 1U << 22,
                               .root = HasRoot(kind) ? profile.ranks - 2 : 0,
                               .kind = kind};
      const Crossings crossings = Count(Select(call, profile), call, profile, job);
      EXPECT_EQ(crossings.packages, Least(kind, profile.ranks, packages));
      EXPECT_EQ(crossings.caches, Least(kind, profile.ranks, packages * caches));
    }
  }
}

TEST(HostLevels, SaveWhatDirectSendsToEachRankOfAnotherPackage) {
  const std::vector<Location> job = Ranks(2, 2, 2);
  for (const Kind kind : kKinds) {
    const Collective call = {.count = 1 << 16, .kind = kind};
    EXPECT_EQ(Count(Named(kind, "direct"), call, ProfileOf(job), job).packages,
              4 * Least(kind, 8, 2));
  }
}

TEST(HostLevels, ServeEachOfSeveralHostsWithoutFurtherChannels) {
  const std::vector<Location> job = Ranks(2, 2, 2, 1, /*hosts=*/3);
  const Profile profile = ProfileOf(job, {}, TransportKind::kVerbs);
  EXPECT_EQ(profile.links->fabric().tiers().size(), 2);
  for (const Kind kind : kKinds) {
    const Collective call = {.count = 1 << 18, .kind = kind};
    const Algorithm& algorithm = Named(kind, "hierarchical");
    EXPECT_EQ(Count(algorithm, call, profile, job).packages, 3 * Least(kind, 24, 2)) << Name(kind);
    EXPECT_EQ(profile.links->CostOf(algorithm, call).division.channels, 2);
  }
}

TEST(HostLevels, LeaveTheOtherRulesInForce) {
  const std::vector<Location> job = Ranks(2, 2, 4);
  const Collective large = {.count = 1 << 24};
  EXPECT_STREQ(Select(large, ProfileOf(job)).name, "hierarchical");
  EXPECT_STREQ(Select(large, ProfileOf(job, {.reproducible = true})).name, "direct");
  EXPECT_STREQ(Select({.count = 1 << 24, .type = DataType::kFloat16}, ProfileOf(job)).name,
               "direct");
  EXPECT_STREQ(Select(large, ProfileOf(Ranks(2, 2, 8, /*width=*/32))).name, "direct");
  EXPECT_NE(Objection(Named(Kind::kAllReduce, "hierarchical"), large,
                      ProfileOf(job, {}, TransportKind::kTcp)),
            nullptr);
}

TEST(HostLevels, DoNotChangeTheChoiceForSmallCalls) {
  for (const auto [packages, caches, cores] : {std::array{2, 2, 4}, {1, 8, 8}, {2, 4, 8}}) {
    const Profile bound = ProfileOf(Ranks(packages, caches, cores));
    const Profile unbound = ProfileOf(Ranks(packages, caches, cores, /*width=*/bound.ranks));
    for (const Kind kind : kKinds) {
      const Collective call = {.count = 2, .kind = kind};
      EXPECT_STREQ(Select(call, bound).name, Select(call, unbound).name) << Name(kind);
    }
  }
}

TEST(HostLevels, AddARoundEachWayToABroadcast) {
  const Collective call = {.count = 2, .kind = Kind::kBroadcast};
  const Profile profile = ProfileOf(Ranks(2, 2, 4));
  // The root's package has its share already, so the outermost level takes one round.
  EXPECT_EQ(profile.links->CostOf(Named(call.kind, "hierarchical"), call).critical_path.rounds, 5);
}

TEST(HostLevels, HavePlansThatAreProved) {
  std::vector<std::vector<Location>> jobs = {Ranks(2, 2, 2), Ranks(2, 1, 2, 1, /*hosts=*/2)};
  // Uneven groups, from some of the ranks of one host and of three.
  std::minstd_rand random(1);
  for (int i = 0; i < 2; ++i) {
    std::vector<Location>& job = jobs.emplace_back(Ranks(2, 2, 3, 1, 1 + 2 * i));
    while (std::ssize(job) > 9 + i) job.erase(job.begin() + random() % job.size());
  }
  for (const std::vector<Location>& job : jobs) {
    const Fabric fabric = Place({}, job).value();
    ASSERT_FALSE(fabric.host_levels().empty());
    for (const Kind kind : kKinds) {
      const StatusOr<Proof> proved =
          VerifyAlgorithm(Named(kind, "hierarchical"), fabric.ranks(), {.fabric = &fabric});
      ASSERT_TRUE(proved.ok()) << proved.status().message();
    }
  }
}

TEST(Multicast, MakesDirectTheChoiceForLargeCallsOnOneHost) {
  for (const int ranks : {3, 4, 5, 8, 16, 17, 32, 48, 64}) {
    for (const bool crowded : {false, true}) {
      const Profile profile = MakeProfile(ranks, true, TransportKind::kShm, crowded, {}).value();
      for (const Kind kind : {Kind::kAllGather, Kind::kBroadcast, Kind::kAllReduce}) {
        for (const uint64_t count : {1 << 17, 1 << 26}) {
          EXPECT_STREQ(Select({.count = count, .kind = kind}, profile).name, "direct")
              << Name(kind) << " of " << count << " on " << ranks;
        }
      }
    }
  }
}

// In blocks, by the cost model and by the simulator.
using Loads = std::pair<int, int>;

Loads OnBusiestLink(Kind kind, uint64_t count, const Profile& profile) {
  const Collective call = {.count = count, .kind = kind};
  const Algorithm& direct = Named(kind, "direct");
  const Wide block_ps =
      Picoseconds(WireTime(4, profile.links->fabric().tiers()[0].link.bandwidth), count);
  const auto blocks = [&](Wide ps) { return static_cast<int>((ps + block_ps / 2) / block_ps); };
  return {blocks(Picoseconds(profile.links->CostOf(direct, call).busiest_wire_time, count)),
          blocks(Simulate(direct, call, profile).value().load.busiest_ps)};
}

TEST(Multicast, IsWrittenOnceFromOneKibibyteOnSharedMemory) {
  const Profile host = ProfileOf(Ranks(1, 1, 8));
  EXPECT_EQ(OnBusiestLink(Kind::kBroadcast, 256, host), Loads(1, 1));
  EXPECT_EQ(OnBusiestLink(Kind::kBroadcast, 255, host), Loads(7, 7));
  EXPECT_EQ(OnBusiestLink(Kind::kScatter, 256, host), Loads(7, 7));
  EXPECT_EQ(OnBusiestLink(Kind::kAllGather, 256, host), Loads(7, 7));
  EXPECT_EQ(
      OnBusiestLink(Kind::kBroadcast, 256, ProfileOf(Ranks(1, 1, 8), {}, TransportKind::kTcp)),
      Loads(7, 7));
  // A reader in the other package takes four times as long.
  EXPECT_EQ(OnBusiestLink(Kind::kBroadcast, 256, ProfileOf(Ranks(2, 1, 4))), Loads(4, 4));

  const auto time_ps = [&](Kind kind) {
    return Simulate(Named(kind, "direct"), {.count = 1 << 20, .kind = kind}, host).value().time_ps;
  };
  EXPECT_NEAR(time_ps(Kind::kScatter) / time_ps(Kind::kBroadcast), 7, 0.5);
}

}  // namespace
}  // namespace hccl
