// When libfabric is wanted, and which of its providers and domains is chosen.
#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "gmock/gmock.h"
#include "transport/ofi/mock.h"
#include "transport/ofi/provider.h"

namespace hccl::ofi {
namespace {

std::string Choice(const mock::Traits& traits, const Settings& settings = {},
                   const ProviderFilter& filter = {}, const RailPlan& plan = {}) {
  mock::Reset(traits);
  const auto chosen = ChooseNics(mock::TheLibrary(), settings, filter, plan);
  if (!chosen.ok()) return std::string(chosen.status().message());
  std::vector<rails::Nic> nics;
  for (const ChosenNic& each : *chosen) nics.push_back(each.nic);
  const fi_info& first = *chosen->front().info;
  return Describe(first, nics) + " in " + first.fabric_attr->name;
}

TEST(OfiChoice, PassesOverEfaDirectAndHonoursTheDeviceFilter) {
  const mock::Traits efa = {.offers = {{"efa", "efa-direct", "rdmap0s6-rdm"},
                                       {"efa", "efa", "rdmap0s6-rdm"},
                                       {"efa", "efa", "rdmap1s6-rdm"}}};
  EXPECT_EQ(Choice(efa), "efa on rdmap0s6,rdmap1s6 in efa");
  EXPECT_EQ(Choice(efa, {.ib_hca = "=rdmap1s6:1"}), "efa on rdmap1s6 in efa");
  EXPECT_EQ(Choice(efa, {.ib_hca = "^rdmap0"}), "efa on rdmap1s6 in efa");
  EXPECT_THAT(Choice(efa, {.ib_hca = "mlx5"}), testing::HasSubstr("HCCL_IB_HCA leaves it out"));
}

// The NICs are a0 to a7, which are far, and b0 to b7.
TEST(OfiChoice, AHostsProcessesTakeTurnsAtTheNearestNicsWhereAllReachEachOther) {
  const auto chosen = [](const char* provider, int local_rank, const Settings& settings = {}) {
    mock::Traits traits = {.offers = {}};
    for (const char* fabric : {"f", "again"}) {
      for (int i = 0; i < 16; ++i) {
        traits.offers.push_back({provider, fabric, FormatText("%c%d-rdm", "ab"[i / 8], i % 8)});
      }
    }
    return Choice(traits, settings, {},
                  {.local_rank = local_rank,
                   .distance = [](const std::string& nic) { return nic[0] == 'a' ? 2 : 0; }});
  };
  EXPECT_EQ(chosen("efa", 8), "efa on b0,b1,b2,b3 in f");
  EXPECT_EQ(chosen("efa", 9), "efa on b4,b5,b6,b7 in f");
  EXPECT_EQ(chosen("efa", 10), "efa on b4,b5,b6,b7 in f");  // It may be the next on 8's socket.
  EXPECT_EQ(chosen("efa", 8, {.tier_nics = "rack=a5:1;zone=b0"}), "efa on a5,b0,b1,b2,b3 in f");
  EXPECT_EQ(chosen("efa", 9, {.ib_hca = "=a1,a2,a3,b1,b2"}), "efa on a1,a2,a3,b1,b2 in f");
  EXPECT_EQ(chosen("efa", 9, {.ib_hca = "a,b3"}), "efa on a0,b3 in f");  // One stands by.
  EXPECT_EQ(chosen("verbs;ofi_rxm", 9), "verbs;ofi_rxm on a0,b0,b1,b2,b3,b4,b5,b6,b7 in f");
  EXPECT_EQ(chosen("psm3", 9), "psm3 on a0 in f");
  EXPECT_EQ(chosen("psm3", 9, {.ib_hca = "b1,b2"}), "psm3 on b1,b2 in f");
}

TEST(OfiChoice, TakesAFastNicThatIsFarBeforeASlowOneThatIsNear) {
  const auto chosen = [](size_t far_gigabits) {
    return Choice({.offers = {{"efa", "f", "near", "", 25},
                              {"efa", "f", "farthest", "", far_gigabits},
                              {"efa", "f", "far0", "", far_gigabits},
                              {"efa", "f", "far1", "", far_gigabits}}},
                  {}, {}, {.distance = [](const std::string& nic) {
                    return nic == "near" ? 0 : nic == "farthest" ? 3 : 2;
                  }});
  };
  EXPECT_EQ(chosen(400), "efa on far0,far1 in f");
  EXPECT_EQ(chosen(25), "efa on near,farthest in f");
  EXPECT_EQ(chosen(0), "efa on near,farthest in f");
}

TEST(OfiChoice, ASocketProviderTakesSeveralInterfacesOnlyIfTheyAreNamed) {
  const mock::Traits tcp = {.offers = {{"tcp", "f", "lo"},
                                       {"tcp", "f", "eth0"},
                                       {"tcp", "f", "eth1"},
                                       {"tcp", "f", "eth2", "2001:db8::1"}}};
  EXPECT_EQ(Choice(tcp), "tcp on eth0 in f");
  EXPECT_EQ(Choice(tcp, {.socket_ifname = "^lo"}), "tcp on eth0 in f");
  EXPECT_EQ(Choice(tcp, {.socket_ifname = "eth,lo"}), "tcp on eth0,eth1 in f");
}

TEST(OfiChoice, AsksForTheApiWithDeviceReadsIfTheLibraryHasIt) {
  const auto asked = [](uint32_t loaded) {
    EXPECT_EQ(Choice(mock::Efa(loaded)), "efa on rdmap0s6 in efa");
    return mock::counts().api_version;
  };
  EXPECT_EQ(asked(FI_VERSION(1, 17)), FI_VERSION(1, 17));
  EXPECT_EQ(asked(FI_VERSION(1, 18)), FI_VERSION(1, 18));
  // A later API may have larger structures than this build's.
  EXPECT_EQ(asked(FI_VERSION(9, 0)),
            std::max(FI_VERSION(1, 18), FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)));
}

TEST(OfiChoice, PrefersAnInterfaceThatOtherHostsCanReach) {
  const mock::Traits tcp = {.offers = {{"tcp", "a", "docker0"},
                                       {"tcp", "b", "lo"},
                                       {"tcp", "c", "eth0", "fe80::1"},
                                       {"tcp", "d", "eth0", "2001:db8::1"},
                                       {"tcp", "e", "eth0"},
                                       {"sockets", "f", "eth1"}}};
  EXPECT_EQ(Choice(tcp), "tcp on eth0 in e");
  EXPECT_EQ(Choice(tcp, {.socket_family = AF_INET6}), "tcp on eth0 in d");
  EXPECT_EQ(Choice(tcp, {.socket_ifname = "^eth"}), "tcp on lo in b");
  EXPECT_THAT(Choice(tcp, {.socket_ifname = "ib"}), testing::HasSubstr("HCCL_SOCKET_IFNAME"));
}

TEST(OfiChoice, SaysWhyNoneWillDo) {
  const mock::Traits shm = {.offers = {{"shm", "shm", "shm"}}};
  EXPECT_EQ(Choice(shm), "shm on shm in shm");
  EXPECT_THAT(Choice(shm, {}, {.other_hosts = true}),
              testing::HasSubstr("cannot reach other hosts"));
  EXPECT_THAT(Choice(shm, {}, {.provider = "efa"}),
              testing::HasSubstr("no usable provider of efa"));
  EXPECT_THAT(Choice({.mode = FI_MSG_PREFIX}), testing::HasSubstr("no usable provider"));
  EXPECT_THAT(Choice({.version = FI_VERSION(1, 6)}), testing::HasSubstr("version 1.6"));
  EXPECT_EQ(Choice({.version = FI_VERSION(1, 12)}), "mock on nic0 in mock");
}

TEST(OfiChoice, ObeysAVariableThatForbidsRdmaNics) {
  Settings settings;
  settings.forbidden_by[static_cast<size_t>(TransportKind::kVerbs)] = "NCCL_IB_DISABLE=1";
  EXPECT_THAT(Choice({.offers = {{"verbs;ofi_rxm", "f", "mlx5_0"}}}, settings),
              testing::HasSubstr("NCCL_IB_DISABLE=1 forbids it"));
}

TEST(OfiChoice, IsWantedOnlyWhenAskedForOrOnItsOwnHardware) {
  std::string sysfs = testing::TempDir() + "hccl-sysfs-XXXXXX";
  ASSERT_NE(mkdtemp(sysfs.data()), nullptr);
  const std::string before = EnvironmentValue("FI_PROVIDER").value_or("");
  const auto wanted = [&](const char* providers, uint8_t transports = 0) -> std::string {
    setenv("FI_PROVIDER", providers, 1);
    const StatusOr<ProviderFilter> filter = RequestedProviders({.transports = transports}, sysfs);
    if (!filter.ok()) return "no";
    return (filter->provider.empty() ? "any" : filter->provider) +
           (filter->other_hosts ? " network" : "");
  };
  std::filesystem::create_directories(sysfs + "/bus/pci/drivers/efa/module");
  EXPECT_EQ(wanted(""), "no");
  EXPECT_EQ(wanted("^psm3"), "no");
  EXPECT_EQ(wanted("tcp"), "any network");
  EXPECT_EQ(wanted("", Bit(TransportKind::kOfi)), "any");
  std::filesystem::create_directories(sysfs + "/class/cxi/cxi0");
  EXPECT_EQ(wanted(""), "cxi network");
  std::filesystem::create_directories(sysfs + "/bus/pci/drivers/efa/0000:00:06.0");
  EXPECT_EQ(wanted("^psm3"), "efa network");
  setenv("FI_PROVIDER", before.c_str(), 1);
  std::filesystem::remove_all(sysfs);
}

}  // namespace
}  // namespace hccl::ofi
