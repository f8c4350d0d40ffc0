// Choosing a port and its address.
#include "transport/verbs/port.h"

#include "gmock/gmock.h"
#include "transport/verbs/mock.h"

namespace hccl::verbs {
namespace {

using mock::DeviceSpec;
using mock::InfinibandDevice;
using mock::RoceDevice;
using testing::HasSubstr;

// The ports found, a line each, or the error.
std::string Found(std::vector<DeviceSpec> devices, const Settings& settings = {}) {
  mock::Install(std::move(devices));
  const StatusOr<std::vector<Port>> ports = FindPorts(mock::TheLibrary(), settings);
  if (!ports.ok()) return std::string(ports.status().message());
  std::string lines;
  for (const Port& port : *ports) lines += Describe(port) + "\n";
  return lines;
}

TEST(Ports, EachHasItsOwnAddress) {
  EXPECT_EQ(Found({RoceDevice("a", 1), RoceDevice("b", 2), InfinibandDevice("c", 7)}),
            "a:1 RoCE v2, GID 5 (192.0.2.1), MTU 4096\n"
            "b:1 RoCE v2, GID 6 (192.0.2.2), MTU 4096\n"
            "c:1 InfiniBand, LID 7, MTU 4096\n");
}

TEST(Ports, TheGidThatReachesFurthestIsChosen) {
  DeviceSpec device = RoceDevice("a", 1);
  std::map<int, mock::Gid>& gids = device.ports[0].gids;
  gids = {{0, {"::ffff:192.0.2.9", IBV_GID_TYPE_ROCE_V1}}};
  EXPECT_THAT(Found({device}), HasSubstr("a:1 has no RoCE v2 GID"));
  for (const auto& [index, address] : {std::pair{2, "fe80::1"},
                                       {4, "::ffff:169.254.0.1"},
                                       {9, "2001:db8::1"},
                                       {15, "::ffff:192.0.2.1"}}) {
    gids[index] = {address};
    EXPECT_THAT(Found({device}), HasSubstr("GID " + std::to_string(index) + " "));
  }
}

TEST(Ports, TheGidFollowsARangeAndAFamily) {
  DeviceSpec device = RoceDevice("a", 1);
  device.ports[0].gids = {{1, {"fe80::1"}},
                          {3, {"::ffff:192.0.2.1"}},
                          {5, {"2001:db8::1"}},
                          {7, {"::ffff:198.51.100.130"}},
                          {9, {"2001:db8:1::1"}}};
  const auto within = [&](const char* range) {
    return Found({device}, {.ib_address_range = IpRange::Parse(range).value()});
  };
  EXPECT_THAT(Found({device}, {.ib_address_family = AF_INET6}), HasSubstr("GID 5 "));
  EXPECT_THAT(Found({RoceDevice("a", 1)}, {.ib_address_family = AF_INET6}), HasSubstr("192.0.2.1"));
  EXPECT_THAT(within("198.51.100.128/25"), HasSubstr("GID 7 "));
  EXPECT_THAT(within("2001:DB8:1:: / 48"), HasSubstr("GID 9 "));
  EXPECT_THAT(within("::/0"), HasSubstr("GID 5 "));
  EXPECT_THAT(within("198.51.100.0/25"), HasSubstr("no RoCE v2 GID within HCCL_IB_ADDR_RANGE"));
  for (const char* bad : {"10.0.0.0", "10.0.0.0/33", "10.0.0/8", "eth0/8", "::/129", "::/8/8"}) {
    EXPECT_FALSE(IpRange::Parse(bad).ok()) << bad;
  }
}

TEST(Ports, TheSettingOverridesThePartitionOnInfinibandAlone) {
  DeviceSpec device = InfinibandDevice("a", 1);
  device.ports[0].partition_keys = {0x7fff, 0x8012, 0, 0x8034};
  EXPECT_THAT(Found({device}), HasSubstr("partition key 0x8012"));
  EXPECT_THAT(Found({device}, {.ib_pkey_index = 3}), HasSubstr("partition key 0x8034"));
  for (const int index : {2, 4}) {
    EXPECT_THAT(Found({device}, {.ib_pkey_index = index}), HasSubstr("no partition key at index"));
  }
  EXPECT_THAT(Found({RoceDevice("a", 1)}, {.ib_pkey_index = 3}), HasSubstr("a:1 RoCE v2"));
}

TEST(Ports, ReadTheSpeedsBeyondNdr) {
  DeviceSpec device = InfinibandDevice("a", 1);
  device.ports[0].speed = 256;
  mock::Install({device});
  EXPECT_EQ(ListPorts(mock::TheLibrary(), {})->at(0).megabits, 800'000);
}

TEST(Ports, TheSettingOverridesTheGidUnlessItIsAHole) {
  EXPECT_THAT(Found({RoceDevice("a", 1)}, {.ib_gid_index = 0}), HasSubstr("v1, GID 0 (fe80::1)"));
  EXPECT_THAT(Found({RoceDevice("a", 1)}, {.ib_gid_index = 2}), HasSubstr("no GID at index 2"));
  EXPECT_THAT(Found({RoceDevice("a", 1)}, {.ib_gid_index = 99}), HasSubstr("no GID at index 99"));
}

TEST(Ports, InfinibandIgnoresTheGidSetting) {
  EXPECT_EQ(Found({InfinibandDevice("a", 7)}, {.ib_gid_index = 3}),
            "a:1 InfiniBand, LID 7, MTU 4096\n");
}

TEST(Ports, TheFilterChoosesDevicesAndPorts) {
  DeviceSpec two_ports = InfinibandDevice("mlx5_1", 1);
  two_ports.ports.push_back(InfinibandDevice("", 2).ports[0]);
  const std::vector devices{InfinibandDevice("mlx5_10", 3), two_ports};
  EXPECT_EQ(Found(devices, {.ib_hca = "=mlx5_1:2"}), "mlx5_1:2 InfiniBand, LID 2, MTU 4096\n");
  EXPECT_EQ(Found(devices, {.ib_hca = "^=mlx5_1"}), "mlx5_10:1 InfiniBand, LID 3, MTU 4096\n");
  EXPECT_THAT(Found(devices, {.ib_hca = "rxe"}),
              HasSubstr("mlx5_10 is left out by HCCL_IB_HCA=rxe"));
  EXPECT_EQ(mock::CountersOf(0).opens, 0U);
}

TEST(Ports, FollowNcclsVariablesAndNameThem) {
  const std::vector devices{InfinibandDevice("mlx5_0", 3)};
  Settings settings = {.ib_hca = "=mlx5_0:1:0:0",
                       .inherited_from = {{"HCCL_IB_HCA", "NCCL_IB_HCA"}}};
  EXPECT_THAT(Found(devices, settings), HasSubstr("mlx5_0:1 InfiniBand"));
  settings.ib_hca = "rxe";
  EXPECT_THAT(Found(devices, settings), HasSubstr("left out by NCCL_IB_HCA=rxe"));
  settings.forbidden_by[static_cast<size_t>(TransportKind::kVerbs)] = "NCCL_IB_DISABLE=1";
  EXPECT_EQ(Found(devices, settings), "NCCL_IB_DISABLE=1 forbids it");
}

TEST(Ports, UnusableOnesArePassedOverAndExplained) {
  EXPECT_EQ(Found({}), "found no RDMA device");
  std::vector devices{RoceDevice("down", 1), RoceDevice("iwarp", 2)};
  devices[0].ports[0].state = IBV_PORT_DOWN;
  devices[1].transport = IBV_TRANSPORT_IWARP;
  EXPECT_EQ(Found(devices),
            "found no usable RDMA port: down:1 is not active; iwarp is neither InfiniBand nor "
            "RoCE");
  devices.push_back(InfinibandDevice("good", 4));
  EXPECT_EQ(Found(devices), "good:1 InfiniBand, LID 4, MTU 4096\n");
  EXPECT_EQ(mock::OpenDevices(), 0);
}

TEST(Ports, TheListHasThoseThatAreDownButNotThoseLeftOut) {
  std::vector devices{RoceDevice("a", 1), RoceDevice("b", 2), RoceDevice("c", 3),
                      InfinibandDevice("d", 4), RoceDevice("e", 5)};
  devices[1].ports[0].state = IBV_PORT_DOWN;
  devices[1].ports[0].gids.clear();
  devices[3].ports[0].speed = 32;
  devices[4].transport = IBV_TRANSPORT_IWARP;
  mock::Install(devices);
  const std::vector<RdmaPort> ports = *ListPorts(mock::TheLibrary(), {.ib_hca = "^c"});
  std::string lines;
  for (const RdmaPort& port : ports) {
    lines += absl::StrFormat("%s:%d %s %s %d %d %d %s|%s\n", port.device, port.port, port.state,
                             port.link_layer, port.megabits, port.mtu, port.gid_index, port.gid,
                             port.fault);
  }
  EXPECT_EQ(lines,
            "a:1 active Ethernet 400000 4096 5 192.0.2.1|\n"
            "b:1 down Ethernet 400000 4096 -1 |is not active\n"
            "d:1 active InfiniBand 100000 4096 0 fe80::4|\n"
            "e:0   0 0 -1 |is neither InfiniBand nor RoCE\n");
}

}  // namespace
}  // namespace hccl::verbs
