// Faults are planted in the facts of a healthy cluster, and in real processes on loopback.
// scripts/test-cluster plants those that need a network.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/str_cat.h"
#include "cli/doctor/diagnose.h"
#include "cli/doctor/pairs.h"
#include "cli/shell.h"

namespace hccl::doctor {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::StartsWith;

// A rank on each host, with two RoCE ports and an interface.
Observations HealthyCluster(int hosts = 4) {
  Observations cluster;
  for (int host = 0; host < hosts; ++host) {
    Facts facts = {.host = absl::StrCat("n", host),
                   .host_key = static_cast<uint64_t>(host),
                   .descriptors = 1024,
                   .versions = {{"hccl", "1.0.0"}, {"libibverbs", "1.14"}},
                   .settings = {{"HCCL_ALGO", ""}, {"HCCL_IB_TC", "0"}, {"HCCL_TIMEOUT", "10min"}}};
    for (int port = 0; port < 2; ++port) {
      facts.rails.push_back({.kind = TransportKind::kVerbs,
                             .name = absl::StrCat("mlx5_", port, ":1"),
                             .interface = absl::StrCat("ens", port),
                             .address = absl::StrCat("10.0.", port, ".", host),
                             .subnet = absl::StrCat("10.0.", port, ".0/24"),
                             .firmware = "28.1",
                             .speed = 50'000'000'000,
                             .mtu = 4096,
                             .largest_mtu = 4096,
                             .gid_index = 3 + host,
                             .roce_version = 2});
    }
    facts.rails.push_back({.name = "eth0", .interface = "eth0", .mtu = 1500});
    cluster.ranks.push_back(facts);
  }
  for (const Round& round : PlanRounds(cluster.ranks, /*all_pairs=*/false)) {
    for (Measurement each : round) {
      each.bandwidth = each.a.rail < 2 ? 40e9 + 1e9 * (each.a.rank % 4) : 1e8;
      cluster.measurements.push_back(each);
    }
  }
  return cluster;
}

class DoctorDiagnoses : public testing::Test {
 protected:
  std::vector<std::string> Findings(double min_bandwidth = 0) const {
    std::vector<std::string> lines;
    for (const Finding& each : Diagnose(cluster_, min_bandwidth)) {
      lines.push_back(absl::StrCat(each.error ? "error " : "warning ", each.check, " ",
                                   each.problem, " => ", each.remedy));
    }
    return lines;
  }
  void ExpectOnly(const std::string& start, const std::string& remedy) const {
    EXPECT_THAT(Findings(), ElementsAre(AllOf(StartsWith(start), ContainsRegex("=> .*" + remedy))));
  }
  // In the measurements of rail 1 between `rank` and `other`, or any other.
  void Spoil(int rank, Measurement::Outcome outcome, double bandwidth = 0, int other = -1) {
    const auto has = [](const Measurement& each, int one) {
      return one < 0 || each.a == End{one, 1} || each.b == End{one, 1};
    };
    for (Measurement& each : cluster_.measurements) {
      if (has(each, rank) && has(each, other))
        each = {each.a, each.b, outcome, bandwidth, 0, "why"};
    }
  }

  Observations cluster_ = HealthyCluster();
  Facts& odd_ = cluster_.ranks[2];
  Rail& rail_ = odd_.rails[1];
};

TEST_F(DoctorDiagnoses, AHealthyCluster) {
  odd_.settings["HCCL_TIMEOUT"] = "600s";
  odd_.settings["HCCL_IB_HCA"] = "mlx5";
  std::swap(odd_.rails[0].name, odd_.rails[1].name);
  EXPECT_THAT(Findings(), IsEmpty());
}

TEST_F(DoctorDiagnoses, APortThatIsDown) {
  rail_.up = false;
  ExpectOnly("error port n2 (rank 2): mlx5_1:1 is down", "ip link set ens1 up");
  for (Facts& facts : cluster_.ranks) facts.rails[1].up = false;
  ExpectOnly("warning port all ranks: mlx5_1:1 is down", "HCCL_IB_HCA");
  for (Facts& facts : cluster_.ranks) facts.settings["HCCL_IB_HCA"] = "=mlx5_0,mlx5_1";
  ExpectOnly("error port all ranks: mlx5_1:1 is down", "cable");
}

TEST_F(DoctorDiagnoses, MissingDevices) {
  cluster_.measurements.clear();
  odd_.rails.erase(odd_.rails.begin());
  ExpectOnly("error device n2 (rank 2): the number of RDMA ports is 1, but 2 on n0", "lspci");
  odd_.rails.erase(odd_.rails.begin());
  odd_.no_rdma = "found no RDMA device";
  ExpectOnly("error device n2 (rank 2): there is no RDMA port: found no", "driver");
  cluster_.ranks = {odd_};
  EXPECT_THAT(Findings(), IsEmpty());
  cluster_.ranks[0].wants_rdma = true;
  ExpectOnly("error device n2 (rank 0): there is no RDMA port", "driver");
}

TEST_F(DoctorDiagnoses, ANameThatNoHostHas) {
  for (Facts& facts : cluster_.ranks) facts.settings["HCCL_IB_HCA"] = "=mlx5_0:1, MLX5_1,mlx5_9";
  ExpectOnly("warning device all ranks: HCCL_IB_HCA names mlx5_9, which no host", "ibv_devinfo");
  for (Facts& facts : cluster_.ranks) {
    facts.settings["HCCL_IB_HCA"] = "=mlx5_0:1:0:0,mlx5_1:2:1:0";
    facts.inherited_from["HCCL_IB_HCA"] = "NCCL_IB_HCA";
  }
  ExpectOnly("warning device all ranks: NCCL_IB_HCA names mlx5_1:2:1:0, which", "ibv_devinfo");
  for (Facts& facts : cluster_.ranks) facts.settings["HCCL_IB_HCA"] = "^mlx5_9";
  odd_.settings["HCCL_SOCKET_IFNAME"] = "eth,lo,eht1";
  ExpectOnly("warning device n2 (rank 2): HCCL_SOCKET_IFNAME names eht1", "ip link");
}

TEST_F(DoctorDiagnoses, Gids) {
  rail_.address = "fd00::2";
  ExpectOnly("error gid n2 (rank 2): mlx5_1:1 uses RoCE v2 over IPv6, but it is RoCE v2 over IPv4",
             "HCCL_IB_GID_INDEX");
  rail_.fault = "has no GID at index 3";
  ExpectOnly("error gid n2 (rank 2): mlx5_1:1 has no GID at index 3", "HCCL_IB_GID_INDEX");
  rail_.fault.clear();
  for (Facts& facts : cluster_.ranks) facts.rails[1].address = "fe80::1";
  ExpectOnly("warning gid all ranks: mlx5_1:1 uses a link-local GID", "IP address");
  for (Facts& facts : cluster_.ranks) facts.rails[1].roce_version = 1;
  ExpectOnly("warning gid all ranks: mlx5_1:1 uses a RoCE v1 GID", "HCCL_IB_GID_INDEX");
}

TEST_F(DoctorDiagnoses, OfTwoHostsTheOneWithNoAddress) {
  cluster_ = HealthyCluster(2);
  cluster_.ranks[1].rails[1].address = "fe80::1";
  EXPECT_THAT(Findings(), ElementsAre(StartsWith("error gid n1"), StartsWith("warning gid n1")));
}

TEST_F(DoctorDiagnoses, Mtus) {
  odd_.rails[2].mtu = 9000;
  ExpectOnly("error mtu n2 (rank 2): eth0 has an MTU of 9000, but it is 1500 on", "set eth0 mtu");
  odd_.rails[2].mtu = 1500;
  for (Facts& facts : cluster_.ranks) facts.rails[1].mtu = 1024;
  ExpectOnly("warning mtu all ranks: mlx5_1:1 has an RDMA MTU of 1024", "set ens1 mtu 4200");
}

TEST_F(DoctorDiagnoses, ALinkThatCameUpSlow) {
  rail_.speed /= 4;
  Spoil(2, Measurement::Outcome::kWorks, 11e9);
  ExpectOnly("error speed n2 (rank 2): mlx5_1:1 runs at 100 Gb/s, but at 400 Gb/s on", "cable");
}

TEST_F(DoctorDiagnoses, Limits) {
  odd_.memlock = 64 << 10;
  ExpectOnly("error memlock n2 (rank 2): the memlock limit is 64 KiB", "ulimit -l unlimited");
  odd_.memlock = 1 << 30;
  ExpectOnly("warning memlock n2 (rank 2)", "ulimit -l unlimited");
  cluster_ = HealthyCluster(1100);
  ExpectOnly("error descriptors all ranks: the limit is 1024", "ulimit -n");
}

TEST_F(DoctorDiagnoses, Versions) {
  odd_.versions.erase("libibverbs");
  ExpectOnly("warning version n2 (rank 2): libibverbs is missing, but 1.14 on", "same libibverbs");
  odd_.versions = {{"hccl", "1.1.0"}, {"libibverbs", "1.14"}};
  ExpectOnly("error version n2 (rank 2): hccl is 1.1.0, but 1.0.0 on", "same hccl");
  odd_.versions["hccl"] = "1.0.0";
  rail_.firmware = "26.0";
  ExpectOnly("warning version n2 (rank 2): mlx5_1:1 has firmware 26.0", "same firmware");
}

TEST_F(DoctorDiagnoses, SettingsAndBlamesTheMinority) {
  cluster_.ranks[0].settings["HCCL_IB_TC"] = "106";
  odd_.settings["HCCL_ALGO"] = "ring";
  EXPECT_THAT(
      Findings(),
      ElementsAre(StartsWith("error setting n2 (rank 2): HCCL_ALGO is \"ring\", but not set on n0"),
                  StartsWith("warning setting n0 (rank 0): HCCL_IB_TC is \"106\", but \"0\"")));
}

TEST_F(DoctorDiagnoses, SpellingsOfOneSettingAsEqual) {
  for (Facts& facts : cluster_.ranks) {
    facts.settings["HCCL_ALGO"] = &facts == &odd_ ? "Halving_Doubling" : "halving-doubling";
    facts.settings["HCCL_TRANSPORT"] = &facts == &odd_ ? "shm, verbs" : "shm,verbs";
  }
  EXPECT_THAT(Findings(), IsEmpty());
}

TEST_F(DoctorDiagnoses, WhichEndIsAtFault) {
  Spoil(2, Measurement::Outcome::kWorks, 10e9);
  ExpectOnly("error slow mlx5_1:1 of n2 (rank 2) is slow: 10 GB/s", "PFC");
  Spoil(2, Measurement::Outcome::kUnreachable);
  ExpectOnly("error broken mlx5_1:1 of n2 (rank 2) is broken: why", "4791");
  Spoil(2, Measurement::Outcome::kLosesLargeMessages);
  ExpectOnly("error mtu mlx5_1:1 of n2 (rank 2) carries small messages but not", "switch ports");
  Spoil(2, Measurement::Outcome::kCorrupts);
  ExpectOnly("error corrupt mlx5_1:1 of n2 (rank 2) delivers wrong bytes", "out of service");
}

TEST_F(DoctorDiagnoses, APathBetweenGoodEnds) {
  Spoil(1, Measurement::Outcome::kUnreachable, 0, 2);
  ExpectOnly("error broken the path between mlx5_1:1 of n1 (rank 1) and mlx5_1:1 of n2",
             "switches between them");
}

TEST_F(DoctorDiagnoses, AMinimumOnlyOnTheRailsThatCarryData) {
  EXPECT_THAT(Findings(39e9), IsEmpty());
  EXPECT_THAT(Findings(49e9), AllOf(testing::SizeIs(8), testing::Each(StartsWith("error slow"))));
}

TEST(DoctorPlans, RoundsInWhichNobodyIsTwice) {
  for (int hosts = 2; hosts <= 9; ++hosts) {
    for (const bool all_pairs : {false, true}) {
      std::set<std::pair<End, End>> pairs;
      const std::vector<Round> rounds = PlanRounds(HealthyCluster(hosts).ranks, all_pairs);
      for (const Round& round : rounds) {
        std::set<int> busy;
        for (const Measurement& each : round) {
          EXPECT_TRUE(busy.insert(each.a.rank).second && busy.insert(each.b.rank).second);
          EXPECT_TRUE(pairs.emplace(each.a, each.b).second);
        }
      }
      EXPECT_EQ(pairs.size(), 3 * (all_pairs || hosts == 2 ? hosts * (hosts - 1) / 2 : hosts));
      EXPECT_LE(rounds.size(), 3 * (all_pairs ? hosts : 3));
    }
  }
}

// Three ranks on loopback, of which rank 1 first runs `fault`.
hccl::Outcome DoctorWith(const std::string& fault, const std::string& options = "") {
  return Shell(
      "unset HCCL_COMMAND; HCCL_TRANSPORT=shm,tcp $hccl run -n 3 sh -c '"
      "if [ $HCCL_RANK = 1 ]; then " +
      fault + "; fi; exec $0 doctor --timeout 1min " + options + "' $hccl");
}

TEST(Doctor, PassesAHealthyJobAndKeepsItsToken) {
  const auto [status, output] = DoctorWith("echo $HCCL_TOKEN", "--json");
  EXPECT_EQ(status, 0) << output;
  const nlohmann::json report = nlohmann::json::parse(output.substr(output.find('\n')));
  const nlohmann::json& measurement = report.at("measurements").at(0);
  EXPECT_EQ(measurement.at("ranks").dump(), "[0,1]");
  EXPECT_EQ(measurement.at("rails").dump(), R"(["lo","lo"])");
  EXPECT_EQ(measurement.at("outcome"), "works");
  EXPECT_GT(measurement.at("bytes_per_second"), 0);
  for (const auto& finding : report.at("findings")) EXPECT_EQ(finding.at("severity"), "warning");
  EXPECT_THAT(output.substr(output.find('\n')),
              Not(HasSubstr(output.substr(0, output.find('\n')))));
}

TEST(Doctor, ReportsAllOfARanksFaultsAtOnce) {
  const auto [status, output] = DoctorWith(
      "ulimit -n 100; export HCCL_ALGO=ring HCCL_ENGINES=many HCCL_IB_HAC=x HCCL_TRACE=/dev/null/x",
      "--no-measure");
  EXPECT_EQ(status, 1);
  for (const char* finding : {"error .setting. .* .rank 1.: HCCL_ALGO is \"ring\", but not set",
                              "error .setting. .* .rank 1.: HCCL_ENGINES: ",
                              "error .setting. .* .rank 1.: HCCL_TRACE: cannot write",
                              "warning .setting. .* .rank 1.: HCCL_IB_HAC is set",
                              "warning .descriptors. .* .rank 1.: the limit is 100"}) {
    EXPECT_THAT(output, ContainsRegex(finding));
  }
}

TEST(Doctor, ReportsASettingThatIsNotUtf8) {
  const std::string fault = "export HCCL_ENGINES=caf\xe9";
  EXPECT_THAT(DoctorWith(fault, "--no-measure").output, HasSubstr(R"(HCCL_ENGINES is "caf\351")"));
  EXPECT_THAT(DoctorWith(fault, "--no-measure --json").output, HasSubstr("caf\uFFFD"));
}

TEST(Doctor, TriesTheJobAsItIsSetUp) {
  const auto [status, output] = DoctorWith("export HCCL_TOPOLOGY=torus:3");
  EXPECT_EQ(status, 1);
  EXPECT_THAT(output, ContainsRegex("error .job. the job fails: .*HCCL_TOPOLOGY"));
}

TEST(Doctor, StillChecksThisHostWhenTheRanksCannotMeet) {
  const auto [status, output] = Shell(
      "HCCL_SOCKET_IFNAME=lo HCCL_RANK=0 HCCL_NRANKS=2 HCCL_LOCAL_NRANKS=2 HCCL_TIMEOUT=100ms "
      "HCCL_IB_TC=999 $hccl doctor");
  EXPECT_EQ(status, 1);
  EXPECT_THAT(output, AllOf(ContainsRegex("error .setting. .*HCCL_IB_TC"),
                            ContainsRegex("error .job. .*only this host was examined")));
}

TEST(Doctor, AloneDoesNotMindTheTopologyOfTheCluster) {
  const auto [status, output] =
      Shell("HCCL_SOCKET_IFNAME=lo HCCL_TRANSPORT=shm,tcp HCCL_TOPOLOGY=torus:4x4 $hccl doctor");
  EXPECT_EQ(status, 0) << output;
}

TEST(Doctor, AloneChecksThisHost) {
  const auto [status, output] = Shell("HCCL_SOCKET_IFNAME=lo HCCL_IB_HCA==nowhere $hccl doctor");
  EXPECT_EQ(status, 1);
  EXPECT_THAT(output, ContainsRegex("error .device. .*there is no RDMA port"));
  for (const std::string option : {"--timeout", "--min-bandwidth"}) {
    const hccl::Outcome refused = Shell("$hccl doctor " + option + " soon");
    EXPECT_EQ(refused.status, 2);
    EXPECT_THAT(refused.output, HasSubstr(option));
  }
  EXPECT_EQ(Shell("$hccl doctor --no-measure --min-bandwidth 1Gb/s").status, 2);
  EXPECT_EQ(Shell("$hccl doctor --timeout 8760h").status, 2);
}

}  // namespace
}  // namespace hccl::doctor
