#include "transport/verbs/port.h"

#include <arpa/inet.h>
#include <net/if.h>

#include <bit>
#include <cstring>
#include <optional>
#include <span>

#include "absl/strings/str_join.h"
#include "base/name_filter.h"

namespace hccl::verbs {
namespace {

in6_addr AsAddress(const ibv_gid& gid) {
  in6_addr address{};
  std::memcpy(&address, gid.raw, sizeof address);
  return address;
}

// Empty at a hole in the table.
std::optional<ibv_gid_entry> ReadGid(const Library& library, const Port& port, int index) {
  ibv_gid_entry entry{};
  if (index >= port.attributes.gid_tbl_len ||
      library.query_gid_ex(port.context.get(), port.number, index, &entry, 0, sizeof entry) != 0) {
    return std::nullopt;
  }
  return entry;
}

// How likely an address is to reach other hosts. Every interface has a link-local address, so any
// other was configured on purpose, and is preferred.
int AddressScope(const ibv_gid& gid) {
  const in6_addr address = AsAddress(gid);
  if (IN6_IS_ADDR_V4MAPPED(&address)) return gid.raw[12] == 169 && gid.raw[13] == 254 ? 1 : 3;
  return IN6_IS_ADDR_LINKLOCAL(&address) ? 0 : 2;
}

StatusOr<ibv_gid_entry> ChooseGid(const Library& library, const Port& port,
                                  const Settings& settings) {
  // As in NCCL, the setting is for RoCE alone. Job scripts carry it to InfiniBand, which has one
  // GID.
  if (!port.roce()) {
    if (const auto entry = ReadGid(library, port, 0)) return *entry;
    return Error(hcclSystemError, "has no GID");
  }
  if (const std::optional<int> wanted = settings.ib_gid_index) {
    if (const auto entry = ReadGid(library, port, *wanted)) return *entry;
    return Error(hcclSystemError, "has no GID at index %d (see %s)", *wanted,
                 settings.VariableOf("HCCL_IB_GID_INDEX"));
  }
  std::optional<ibv_gid_entry> best;
  for (int index = 0; index < port.attributes.gid_tbl_len; ++index) {
    const auto entry = ReadGid(library, port, index);
    if (!entry || entry->gid_type != IBV_GID_TYPE_ROCE_V2) continue;
    if (!best || AddressScope(entry->gid) > AddressScope(best->gid)) best = entry;
  }
  if (!best) return Error(hcclSystemError, "has no RoCE v2 GID (give its interface an address)");
  return *best;
}

// Fills in the rest of a port whose device and number are known.
Status Examine(const Library& library, const Settings& settings, Port& port) {
  if (const int error = library.query_port(port.context.get(), port.number, &port.attributes)) {
    return SystemError("cannot be queried", error);
  }
  const StatusOr<ibv_gid_entry> gid = ChooseGid(library, port, settings);
  if (gid.ok()) port.gid = *gid;
  if (port.attributes.state != IBV_PORT_ACTIVE) return Error(hcclSystemError, "is not active");
  return gid.status();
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
  if (port.limits.max_srq == 0) return Error(hcclSystemError, "has no shared receive queues");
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

  std::vector<Finding> findings;
  for (ibv_device* device : std::span(devices.get(), count)) {
    for (int number = 1, ports = 1; number <= ports; ++number) {
      auto& [port, allowed, fault] = findings.emplace_back();
      port.name = port.device = device->name;
      allowed = FilterAdmits(settings.ib_hca, port.device, number);
      fault = OpenDevice(library, device, port);
      if (!fault.ok()) break;
      ports = port.limits.phys_port_cnt;
      port.name = FormatText("%s:%d", port.device, number);
      port.number = number;
      fault = allowed ? Examine(library, settings, port)
                      : Error(hcclSystemError, "is left out by %s=%s",
                              settings.VariableOf("HCCL_IB_HCA"), settings.ib_hca);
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
  // Each code is one bit: SDR to NDR, and the widths in the order in which they were defined.
  static constexpr int64_t kLaneMegabits[] = {2500,  5000,  10000, 10000,
                                              14000, 25000, 50000, 100000};
  static constexpr int64_t kLanes[] = {1, 4, 8, 12, 2};
  const size_t speed = std::countr_zero(attributes.active_speed);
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
  ibv_port_attr attributes{};
  if (const int error = library.query_port(port.context.get(), port.number, &attributes)) {
    return SystemError("the port cannot be queried", error);
  }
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

rails::Nic NicOf(const Port& port) {
  rails::Nic nic{.device = port.device,
                 .port = port.number,
                 .megabits = port.megabits(),
                 .network = port.roce()};
  std::memcpy(nic.address.data(), port.gid.gid.raw, nic.address.size());
  return nic;
}

std::string Describe(const Port& port) {
  const int mtu = 128 << port.attributes.active_mtu;
  if (!port.roce()) {
    return FormatText("%s InfiniBand, LID %d, MTU %d", port.name, port.attributes.lid, mtu);
  }
  return FormatText("%s RoCE v%d, GID %d (%s), MTU %d", port.name,
                    port.gid.gid_type == IBV_GID_TYPE_ROCE_V2 ? 2 : 1, port.gid.gid_index,
                    FormatGid(port.gid.gid), mtu);
}

std::string FormatGid(const ibv_gid& gid) {
  const in6_addr address = AsAddress(gid);
  char text[INET6_ADDRSTRLEN] = {};
  if (IN6_IS_ADDR_V4MAPPED(&address)) return inet_ntop(AF_INET, &gid.raw[12], text, sizeof text);
  return inet_ntop(AF_INET6, &address, text, sizeof text);
}

}  // namespace hccl::verbs
