#include "compiler/cost_model.h"

#include <gtest/gtest.h>

namespace hccl {
namespace {

Profile OneHost(int ranks, const Settings& settings = {}) {
  return MakeProfile(ranks, true, TransportKind::kShm, false, settings).value();
}

Profile Cluster(int ranks, const Settings& settings = {}) {
  return MakeProfile(ranks, false, TransportKind::kVerbs, false, settings).value();
}

// Of the algorithm that is chosen for a count. The mebibytes are those for a block of one, rounded.
struct Figures {
  int64_t rounds;
  int64_t messages;
  int64_t mebibytes;
};

Figures FiguresOfChoice(Kind kind, uint64_t count, const Profile& profile) {
  const Collective call = {.count = count, .kind = kind};
  const Cost& cost = profile.links->CostOf(Select(call, profile), call);
  const LinkSpec& link = profile.links->fabric().tiers()[0].link;
  const Wide bytes = Picoseconds(cost.busiest_wire_time, 1 << 18) * link.bandwidth / kSecondPs;
  return {cost.critical_path.rounds,
          static_cast<int64_t>(cost.busiest_message_ps / link.message_ps),
          static_cast<int64_t>((bytes + (1 << 19)) >> 20)};
}

TEST(CostModel, IgnoresWhatMayDifferBetweenRanks) {
  const std::array clusters = {Cluster(12), Cluster(12)};
  const std::array hosts = {OneHost(12), OneHost(12)};
  for (const Algorithm& algorithm : Algorithms()) {
    for (uint64_t count = 1; count < 1 << 30; count *= 32) {
      const Collective call = {.count = count, .kind = algorithm.kind};
      Collective other = call;
      other.in_place = true;
      other.to = 3;
      EXPECT_EQ(PredictNanoseconds(algorithm, call, clusters[0]),
                PredictNanoseconds(algorithm, other, clusters[1]));
      EXPECT_EQ(&Select(call, hosts[0]), &Select(other, hosts[1]));
    }
  }
}

TEST(CostModel, SavesRoundsAndMessagesOnSmallCalls) {
  EXPECT_EQ(FiguresOfChoice(Kind::kAllReduce, 2, OneHost(2)).rounds, 1);
  const Profile cluster = Cluster(1024);
  for (const Kind kind : {Kind::kAllReduce, Kind::kAllGather, Kind::kAllToAll, Kind::kBroadcast,
                          Kind::kReduce, Kind::kBarrier}) {
    const Figures cost = FiguresOfChoice(kind, 2, cluster);
    EXPECT_LE(cost.rounds, 10) << Name(kind);
    EXPECT_LE(cost.messages, 64) << Name(kind);
  }
}

TEST(CostModel, SavesBytesOnLargeCalls) {
  for (const Profile& profile : {OneHost(7), OneHost(8), Cluster(48)}) {
    EXPECT_LE(FiguresOfChoice(Kind::kAllReduce, 1 << 28, profile).mebibytes, 2);
    EXPECT_LE(FiguresOfChoice(Kind::kBroadcast, 1 << 28, profile).mebibytes, 1);
    EXPECT_EQ(FiguresOfChoice(Kind::kAllToAll, 1 << 28, profile).mebibytes, profile.ranks - 1);
  }
}

TEST(CostModel, KeepsRankOrderForReproducibleSumsAndForNarrowFloatsOnOneHost) {
  const Profile reproducible = Cluster(100, {.reproducible = true});
  std::vector<Profile> hosts;
  for (int ranks = 1; ranks <= 16; ++ranks) hosts.push_back(OneHost(ranks));
  for (const Kind kind : {Kind::kAllReduce, Kind::kReduceScatter, Kind::kReduce}) {
    for (uint64_t count = 1; count < uint64_t{1} << 36; count *= 4) {
      const Collective call = {.count = count, .kind = kind};
      EXPECT_TRUE(Select(call, reproducible).folds_in_rank_order);
      const Collective narrow = {.count = count, .kind = kind, .type = DataType::kBfloat16};
      for (const Profile& host : hosts) EXPECT_TRUE(Select(narrow, host).folds_in_rank_order);
    }
  }
  EXPECT_FALSE(Select({.count = 1, .type = DataType::kFloat16}, Cluster(100)).folds_in_rank_order);
}

TEST(CostModel, ForcesAnAlgorithmOnlyWhereItAppliesAndMayBeUsed) {
  const Profile profile = OneHost(4, {.algorithm = "Tree"});
  EXPECT_STREQ(Select({.count = 1, .type = DataType::kFloat16}, profile).name, "tree");
  EXPECT_STREQ(Select({.count = 1, .kind = Kind::kGather}, profile).name, "direct");
  const auto allows = [](const char* name) {
    return MakeProfile(4, true, {}, false, {.algorithm = name, .reproducible = true}).ok();
  };
  EXPECT_TRUE(allows("oneshot"));
  EXPECT_TRUE(allows("bruck"));
  EXPECT_FALSE(allows("tree"));
  EXPECT_FALSE(allows("unknown"));
}

TEST(CostModel, NeverPredictsLessForMoreUpToTheLargestCalls) {
  for (const int ranks : {2, 3, 1000}) {
    const Profile profile = MakeProfile(ranks, false, TransportKind::kTcp, true, {}).value();
    for (const Algorithm& algorithm : Algorithms()) {
      int64_t before = 1;
      for (uint64_t count = 1; count <= (uint64_t{1} << 54) / ranks; count *= 2) {
        const int64_t ns =
            PredictNanoseconds(algorithm, {.count = count, .kind = algorithm.kind}, profile);
        ASSERT_GE(ns, before) << algorithm.name << " of " << count << " on " << ranks;
        before = ns;
      }
    }
  }
}

TEST(CostModel, ChoosesNothingWhoseWidestMessageOverflowsASlot) {
  Profile profile = Cluster(1024);
  const Collective call = {.count = 1, .kind = Kind::kAllGather};
  profile.algorithm = "bruck";
  const Algorithm& bruck = Select(call, profile);
  profile.algorithm.clear();
  EXPECT_EQ(Objection(bruck, call, profile), nullptr);
  profile.target.slot_bytes = 1024;
  EXPECT_STREQ(Objection(bruck, call, profile), "its widest message overflows a slot");
  EXPECT_NE(&Select(call, profile), &bruck);
}

// Each algorithm with the bytes of a block from which it is chosen.
std::string ChoicesOf(Kind kind, DataType type, const Profile& profile) {
  std::string choices;
  const Algorithm* last = nullptr;
  for (uint64_t count = 1; count <= 1 << 28; count = SizeClassOf(count + 1)) {
    const Algorithm* chosen = &Select({.count = count, .kind = kind, .type = type}, profile);
    if (chosen == last) continue;
    if (last != nullptr) choices += " " + std::to_string(count * SizeOf(type)) + " ";
    choices += (last = chosen)->name;
  }
  return choices;
}

// The figures for shared memory were tuned by measurement to give these, except where they follow
// from multicast: on 8 ranks, for oneshot and for a direct broadcast from 1 KiB.
TEST(CostModel, KeepsItsMeasuredChoicesOnOneHost) {
  struct Row {
    int ranks;
    bool crowded;
    std::array<const char*, 4> choices;  // Allreduce, the same of bfloat16, broadcast and reduce.
  };
  for (const auto& [ranks, crowded, choices] :
       {Row{2, false, {"oneshot 45056 direct", "oneshot 14336 direct", "direct", "direct"}},
        Row{2, true, {"oneshot 589824 direct", "oneshot 196608 direct", "direct", "direct"}},
        Row{8,
            false,
            {"oneshot 512 recursive-doubling 1024 oneshot 1536 recursive-doubling 2304 direct",
             "oneshot 768 direct 1024 oneshot 1280 direct", "direct 576 binomial 1024 direct",
             "direct 512 binomial 180224 ring"}},
        Row{8,
            true,
            {"oneshot 12288 direct", "oneshot 8192 direct", "direct",
             "direct 15360 binomial 245760 ring"}}}) {
    const Profile profile = MakeProfile(ranks, true, TransportKind::kShm, crowded, {}).value();
    EXPECT_EQ(ChoicesOf(Kind::kAllReduce, DataType::kFloat32, profile), choices[0]);
    EXPECT_EQ(ChoicesOf(Kind::kAllReduce, DataType::kBfloat16, profile), choices[1]);
    EXPECT_EQ(ChoicesOf(Kind::kBroadcast, DataType::kFloat32, profile), choices[2]);
    EXPECT_EQ(ChoicesOf(Kind::kReduce, DataType::kFloat32, profile), choices[3]);
    for (const Kind kind : {Kind::kAllGather, Kind::kReduceScatter, Kind::kAllToAll}) {
      EXPECT_EQ(ChoicesOf(kind, DataType::kFloat32, profile), "direct") << Name(kind);
    }
  }
}

// A put or a get runs the plans for one byte to the rank itself, with its own length and peer.
TEST(Messages, HaveTheSameEntryForAnySizeAndPeer) {
  for (const Profile& profile : {OneHost(4), Cluster(4)}) {
    const Group group = {profile.links->fabric().order(), 1};
    for (const auto peer : {&Collective::to, &Collective::from}) {
      const auto plan_for = [&](uint64_t count, int rank) {
        Collective call = {.count = count, .kind = Kind::kSendRecv, .type = DataType::kUint8};
        call.*peer = rank;
        return Compile(Select(call, profile), call, group, profile.target).value();
      };
      const auto shape_of = [](const Plan& plan) {
        const Wqe& entry = plan.entries.at(0);
        const Slicing slicing = plan.SlicingFor(1 << 30);
        return std::tuple(plan.entries.size(), entry.opcode, bool{entry.zero_copy}, entry.fence,
                          slicing.slice, slicing.window);
      };
      EXPECT_EQ(plan_for(1, 1).entries.size(), 1);
      EXPECT_EQ(shape_of(plan_for(1, 1)), shape_of(plan_for(1 << 30, 2)));
    }
  }
}

}  // namespace
}  // namespace hccl
