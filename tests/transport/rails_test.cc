// Choosing and pairing rails, and numbering frames.
#include "gmock/gmock.h"
#include "transport/network/message.h"
#include "transport/rails/rail.h"

namespace hccl::rails {
namespace {

Nic NicAt(std::string name, uint8_t subnet, uint8_t host = 1) {
  return {.device = std::move(name),
          .port = 1,
          .address = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 10, subnet, 0, host}};
}

// Rails that stand by are in brackets.
std::string Chosen(const std::vector<Nic>& nics, const RailPlan& plan, int peer = 1) {
  const StatusOr<Choice> choice = ChooseRails(nics, plan, peer);
  if (!choice.ok()) return std::string(choice.status().message());
  std::string names;
  for (const Rail& rail : choice->rails) {
    names += rail.standing != Standing::kNear ? absl::StrFormat("(%s) ", rail.name.data())
                                              : absl::StrFormat("%s ", rail.name.data());
  }
  return names;
}

std::string Matched(const std::vector<Nic>& own, const std::vector<Nic>& peer,
                    const RailPlan& plan = {}) {
  const std::vector<Rail> near = ChooseRails(own, plan, 0)->rails;
  const std::vector<Rail> far = ChooseRails(peer, plan, 0)->rails;
  std::string pairs;
  for (const Pair pair : MatchRails(near, far)) {
    pairs += {near[pair.own].name[0], far[pair.peer].name[0], ' '};
  }
  return pairs;
}

TEST(Rails, TheNearestAreUsedAndTheOthersStandBy) {
  const std::vector nics{NicAt("a", 0), NicAt("b", 1), NicAt("c", 2), NicAt("d", 3)};
  const auto at = [](std::array<int, 4> distances) {
    return RailPlan{.distance = [=](const std::string& nic) { return distances[nic[0] - 'a']; }};
  };
  EXPECT_EQ(Chosen(nics, at({2, 0, 1, 0})), "b:1 d:1 (c:1) (a:1) ");
  EXPECT_EQ(Chosen(nics, at({2, -1, 1, 2})), "b:1 c:1 (a:1) (d:1) ");
  EXPECT_EQ(Chosen(nics, at({-1, -1, -1, -1})), "a:1 b:1 c:1 d:1 ");
  EXPECT_EQ(Matched(nics, nics, at({2, 0, 1, 0})), "bb dd ");
}

TEST(Rails, BandwidthComesBeforeDistanceUnlessTheUserNamedThem) {
  std::vector nics{NicAt("a", 0), NicAt("b", 1), NicAt("c", 2)};
  nics[0].megabits = 25'000;
  nics[1].megabits = nics[2].megabits = 400'000;
  RailPlan plan{.distance = [](const std::string& nic) { return nic[0] - 'a'; }};
  EXPECT_EQ(Chosen(nics, plan), "a:1 (b:1) (c:1) ");
  for (Nic& nic : nics) nic.only_if_fastest = true;
  EXPECT_EQ(Chosen(nics, plan), "b:1 (c:1) (a:1) ");
  plan.nics_for = [](int /*peer*/) { return "a,b"; };
  EXPECT_EQ(Chosen(nics, plan), "a:1 (b:1) ");
}

TEST(Rails, AFarNicOnThePeersSubnetComesBeforeANearOneOnAnother) {
  // One end is near a and the other near y.
  const RailPlan plan{
      .distance = [](const std::string& nic) { return nic == "a" || nic == "y" ? 0 : 2; }};
  const std::vector own{NicAt("a", 1), NicAt("b", 2)};
  EXPECT_EQ(Matched(own, {NicAt("x", 1), NicAt("y", 2)}, plan), "ax by ");
  EXPECT_EQ(Matched(own, {NicAt("x", 2), NicAt("y", 1)}, plan), "ay ");
  EXPECT_EQ(Matched(own, {NicAt("x", 3), NicAt("y", 4)}, plan), "ay ");
}

TEST(Rails, AFasterNicOfALessLikelyKindDisplacesNone) {
  std::vector nics{NicAt("a", 0), NicAt("b", 1)};
  for (Nic& nic : nics) nic.only_if_fastest = true;
  nics[0].megabits = 100'000;
  nics[0].precedence = 2;
  nics[1].megabits = 200'000;
  EXPECT_EQ(Chosen(nics, {}), "a:1 b:1 ");
  nics[1].megabits = 25'000;
  EXPECT_EQ(Chosen(nics, {}), "a:1 (b:1) ");
}

TEST(Rails, ASlowNicIsUsedIfItIsOnTheSubnetOfThePeersBest) {
  std::vector own{NicAt("a", 1), NicAt("b", 2)};
  for (Nic& nic : own) nic.only_if_fastest = true;
  own[0].megabits = 100'000;
  own[1].megabits = 200'000;
  EXPECT_EQ(Matched(own, {NicAt("x", 1)}), "ax ");
}

TEST(Rails, WithNoPathLeftTheSecondTryAvoidsBothRails) {
  const std::vector<Rail> rails = ChooseRails(std::vector(8, NicAt("a", 0)), {}, 1)->rails;
  const std::vector<Pair> backups = BackupsFor({0, 0}, rails, rails, /*any=*/true);
  EXPECT_EQ(backups.size(), 63U);
  EXPECT_EQ(backups[0], (Pair{0, 1}));
  EXPECT_EQ(backups[1], (Pair{1, 1}));
}

TEST(Rails, ATierHasTheNicsThatItNamesExactly) {
  const std::vector nics{NicAt("mlx5_1", 0), NicAt("mlx5_10", 1), NicAt("mlx5_2", 2)};
  const RailPlan plan{.nics_for = [](int peer) {
    return std::array{"", "mlx5_1", "MLX5_2:1,mlx5_10", "eth0"}[peer];
  }};
  EXPECT_EQ(Chosen(nics, plan, 0), "mlx5_1:1 mlx5_10:1 mlx5_2:1 ");
  EXPECT_EQ(Chosen(nics, plan, 1), "mlx5_1:1 ");
  EXPECT_EQ(Chosen(nics, plan, 2), "mlx5_10:1 mlx5_2:1 ");
  EXPECT_EQ(
      Chosen(nics, plan, 3),
      "HCCL_TIER_NICS asks for eth0, but this rank can use only mlx5_1:1, mlx5_10:1, mlx5_2:1");
}

TEST(Rails, ALinkHasAtMostTwelve) {
  EXPECT_EQ(ChooseRails(std::vector(20, NicAt("a", 0)), {}, 1)->rails.size(), 12U);
}

TEST(Rails, ArePairedBySubnetThenNameThenPlace) {
  EXPECT_EQ(Matched({NicAt("a", 1), NicAt("b", 2)}, {NicAt("a", 2, 9), NicAt("b", 1, 9)}),
            "ab ba ");
  EXPECT_EQ(Matched({NicAt("a", 1), NicAt("b", 1)}, {NicAt("b", 1), NicAt("a", 1)}), "aa bb ");
  EXPECT_EQ(Matched({NicAt("a", 1), NicAt("b", 1)}, {NicAt("x", 1), NicAt("y", 1)}), "ax by ");
  EXPECT_EQ(Matched({NicAt("a", 1)}, {NicAt("x", 1), NicAt("y", 1)}), "ax ay ");
  Nic other = NicAt("x", 1);
  other.network = 1;
  EXPECT_EQ(Matched({NicAt("a", 1)}, {other, NicAt("y", 2)}), "ay ");
  EXPECT_EQ(Matched({NicAt("a", 1)}, {other}), "");
}

TEST(Numbering, CountsGoOnPastThirtyTwoBits) {
  using network::Widen;
  constexpr int64_t kWrap = int64_t{1} << 32;
  EXPECT_EQ(Widen(2, kWrap - 3), kWrap + 2);
  EXPECT_EQ(Widen(0xfffffffd, kWrap + 2), kWrap - 3);
  EXPECT_EQ(Widen(0xffffffff, 0), -1);
}

}  // namespace
}  // namespace hccl::rails
