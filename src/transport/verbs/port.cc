#include "transport/verbs/port.h"

#include <net/if.h>

#include <bit>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <span>

#include "absl/strings/str_join.h"
#include "base/name_filter.h"
#include "transport/verbs/address.h"

namespace hccl::verbs {
namespace {

constexpr int kMostPorts = 255;

// The exported ibv_query_port stops short of the newer fields.
Status QueryAttributes(Port& port) {
  constexpr size_t kExtendedSpeedOffset = offsetof(ibv_port_attr, port_cap_flags2) + 4;
  struct {
    ibv_port_attr attributes;
    uint32_t later_field;
  } answer{};
  ibv_context* const context = port.context.get();
  const verbs_context* const extended = verbs_get_ctx_op(context, query_port);
  const int error = extended != nullptr ? extended->query_port(context, port.number,
                                                               &answer.attributes, sizeof answer)
                                        : ENOSYS;
  if (error != 0) return SystemError("cannot be queried", error);
  port.attributes = answer.attributes;
  std::memcpy(&port.extended_speed, reinterpret_cast<std::byte*>(&answer) + kExtendedSpeedOffset,
              sizeof port.extended_speed);
  return OkStatus();
}

// A bond shows as one RDMA port, and each queue pair uses only one of its members.
int BondMembersOf(const ibv_device& device) {
  std::error_code missing;
  const std::filesystem::directory_iterator interface(
      std::filesystem::path(device.ibdev_path) / "device/net", missing);
  if (interface == std::filesystem::directory_iterator()) return 1;
  std::ifstream names(interface->path() / "master/bonding/slaves");
  const auto count = std::distance(std::istream_iterator<std::string>(names), {});
  return std::max(static_cast<int>(count), 1);
}

// Fills in the rest of a port whose device and number are known.
Status Examine(const Library& library, const Settings& settings, Port& port) {
  HCCL_RETURN_IF_ERROR(QueryAttributes(port));
  const StatusOr<ibv_gid_entry> gid = ChooseGid(library, port, settings);
  if (gid.ok()) port.gid = *gid;
  if (port.attributes.state != IBV_PORT_ACTIVE) return Error(hcclSystemError, "is not active");
  HCCL_ASSIGN_OR_RETURN(port.partition, ChoosePartition(library, port, settings));
  port.bond_members = BondMembersOf(*port.context->device);
  return gid.status();
}

// It needs no open device, and opening one takes long.
bool AdmitsSomePort(const std::string& filter, const std::string& device) {
  for (int number = 1; number <= kMostPorts; ++number) {
    if (FilterAdmits(filter, device, number)) return true;
  }
  return false;
}

Status OpenDevice(const Library& library, ibv_device* device, Port& port) {
  if (device->transport_type != IBV_TRANSPORT_IB) {
    return Error(hcclSystemError, "is neither InfiniBand nor RoCE");
  }
  ibv_context* context = library.open_device(device);
  if (context == nullptr) return SystemError("cannot be opened");
  port.context = {context, library.close_device};
  if (const int error = library.query_device(context, &port.limits)) {
    return SystemError("cannot be queried", error);
  }
  return OkStatus();
}

struct Finding {
  Port port;
  bool allowed = true;
  Status fault;
};

// One for each port, or for a device that is of no use at all.
StatusOr<std::vector<Finding>> ExamineAll(const Library& library, const Settings& settings) {
  const std::string& forbidder = settings.forbidden_by[static_cast<size_t>(TransportKind::kVerbs)];
  if (!forbidder.empty()) return Error(hcclSystemError, "%s forbids it", forbidder);
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> devices(
      library.get_device_list(&count), library.free_device_list);
  if (devices == nullptr && errno != ENOSYS) return SystemError("cannot list RDMA devices");
  if (devices == nullptr || count == 0) return Error(hcclSystemError, "found no RDMA device");

  const Status left_out = Error(hcclSystemError, "is left out by %s=%s",
                                settings.VariableOf("HCCL_IB_HCA"), settings.ib_hca);
  std::vector<Finding> findings;
  for (ibv_device* device : std::span(devices.get(), count)) {
    for (int number = 1, ports = 1; number <= ports; ++number) {
      auto& [port, allowed, fault] = findings.emplace_back();
      port.name = port.device = device->name;
      allowed = FilterAdmits(settings.ib_hca, port.device, number);
      fault = AdmitsSomePort(settings.ib_hca, port.device) ? OpenDevice(library, device, port)
                                                           : left_out;
      if (!fault.ok()) break;
      ports = port.limits.phys_port_cnt;
      port.name = FormatText("%s:%d", port.device, number);
      port.number = number;
      fault = allowed ? Examine(library, settings, port) : left_out;
    }
  }
  return findings;
}

const char* StateName(ibv_port_state state) {
  if (state == IBV_PORT_ACTIVE) return "active";
  if (state == IBV_PORT_INIT) return "initializing";
  return state == IBV_PORT_ARMED ? "armed" : "down";
}

}  // namespace

int64_t Port::megabits() const {
  // Each code is one bit: SDR to XDR, and the widths in the order in which they were defined.
  static constexpr int64_t kLaneMegabits[] = {2500,  5000,  10000,  10000, 14000,
                                              25000, 50000, 100000, 200000};
  static constexpr int64_t kLanes[] = {1, 4, 8, 12, 2};
  const size_t speed =
      std::countr_zero(extended_speed != 0 ? extended_speed : uint32_t{attributes.active_speed});
  const size_t width = std::countr_zero(attributes.active_width);
  if (speed >= std::size(kLaneMegabits) || width >= std::size(kLanes)) return 0;
  return kLaneMegabits[speed] * kLanes[width];
}

StatusOr<std::vector<Port>> FindPorts(const Library& library, const Settings& settings) {
  HCCL_ASSIGN_OR_RETURN(std::vector<Finding> findings, ExamineAll(library, settings));
  std::vector<Port> ports;
  std::vector<std::string> faults;
  for (Finding& each : findings) {
    if (each.fault.ok()) {
      ports.push_back(std::move(each.port));
    } else {
      faults.push_back(FormatText("%s %s", each.port.name, each.fault.message()));
    }
  }
  if (ports.empty()) {
    return Error(hcclSystemError, "found no usable RDMA port: %s", absl::StrJoin(faults, "; "));
  }
  return ports;
}

StatusOr<std::vector<RdmaPort>> ListPorts(const Library& library, const Settings& settings) {
  HCCL_ASSIGN_OR_RETURN(const std::vector<Finding> findings, ExamineAll(library, settings));
  std::vector<RdmaPort> list;
  for (const auto& [port, allowed, fault] : findings) {
    if (!allowed) continue;
    RdmaPort& entry = list.emplace_back(RdmaPort{
        .device = port.device, .port = port.number, .fault = std::string(fault.message())});
    if (port.attributes.state == IBV_PORT_NOP) continue;
    entry.state = StateName(port.attributes.state);
    entry.link_layer = port.roce() ? "Ethernet" : "InfiniBand";
    entry.megabits = port.megabits();
    entry.mtu = 128 << port.attributes.active_mtu;
    entry.largest_mtu = 128 << port.attributes.max_mtu;
    entry.firmware = port.limits.fw_ver;
    if (port.gid.port_num == 0) continue;
    if (port.roce()) entry.roce_version = port.gid.gid_type == IBV_GID_TYPE_ROCE_V2 ? 2 : 1;
    std::array<char, IF_NAMESIZE> interface {};
    if (if_indextoname(port.gid.ndev_ifindex, interface.data())) entry.interface = interface.data();
    entry.gid_index = static_cast<int>(port.gid.gid_index);
    entry.gid = FormatGid(port.gid.gid);
  }
  return list;
}

Status Refresh(const Library& library, Port& port) {
  Port now = {.context = port.context, .number = port.number};
  HCCL_RETURN_IF_ERROR(WithContext(QueryAttributes(now), "the port"));
  const ibv_port_attr& attributes = now.attributes;
  if (attributes.state != IBV_PORT_ACTIVE) return Error(hcclSystemError, "the port is not active");
  port.attributes = attributes;
  for (int offset = 0; offset < attributes.gid_tbl_len; ++offset) {
    const auto entry = ReadGid(
        library, port, (static_cast<int>(port.gid.gid_index) + offset) % attributes.gid_tbl_len);
    if (entry && entry->gid_type == port.gid.gid_type &&
        (!port.roce() || std::memcmp(entry->gid.raw, port.gid.gid.raw, sizeof(ibv_gid)) == 0)) {
      port.gid = *entry;
      return OkStatus();
    }
  }
  return Error(hcclSystemError, "the port has lost its address %s", FormatGid(port.gid.gid));
}

rails::Nic NicOf(const Port& port, const Settings& settings) {
  const auto address = std::bit_cast<IpAddress>(port.gid.gid);
  const int on_ethernet = IsLinkLocal(address) ? 0 : 1;
  return {.device = port.device,
          .port = port.number,
          .address = address,
          .megabits = port.megabits(),
          .network = port.roce(),
          .only_if_fastest = !settings.ib_hca.starts_with('='),
          .precedence = port.roce() ? on_ethernet : 2};
}

std::string Describe(const Port& port) {
  const int mtu = 128 << port.attributes.active_mtu;
  if (!port.roce()) {
    const uint16_t key = port.partition.key;
    return FormatText("%s InfiniBand, LID %d, MTU %d%s", port.name, port.attributes.lid, mtu,
                      key != 0xffff ? FormatText(", partition key %#06x", key) : "");
  }
  return FormatText("%s RoCE v%d, GID %d (%s), MTU %d", port.name,
                    port.gid.gid_type == IBV_GID_TYPE_ROCE_V2 ? 2 : 1, port.gid.gid_index,
                    FormatGid(port.gid.gid), mtu);
}

std::string FormatGid(const ibv_gid& gid) { return FormatIp(std::bit_cast<IpAddress>(gid)); }

}  // namespace hccl::verbs
