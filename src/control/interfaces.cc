#include "control/interfaces.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <map>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/name_filter.h"

namespace hccl {
namespace {

LocalInterface InterfaceOf(const ifaddrs& entry) {
  const socklen_t length =
      entry.ifa_addr->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  LocalInterface interface = {{Address(entry.ifa_addr, length)}, entry.ifa_name};
  const Address mask =
      entry.ifa_netmask != nullptr ? Address(entry.ifa_netmask, length) : Address();
  for (const char byte : mask.ip()) {
    interface.prefix_length += std::popcount(static_cast<uint8_t>(byte));
  }
  return interface;
}

std::set<std::string> InterfacesOfDefaultRoutes() {
  std::set<std::string> names;
  const auto read = [&](const char* path, size_t name_column, size_t mask_column) {
    std::ifstream table(path);
    for (std::string line; std::getline(table, line);) {
      const std::vector<std::string> row =
          absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
      if (row.size() > std::max(name_column, mask_column) &&
          row[mask_column].find_first_not_of('0') == std::string::npos) {
        names.insert(row[name_column]);
      }
    }
  };
  read("/proc/thread-self/net/route", 0, 7);
  read("/proc/thread-self/net/ipv6_route", 9, 1);
  return names;
}

// The kernel is asked, since sysfs may show another network namespace.
bool IsBridgeOrTunnel(int socket, const std::string& name) {
  ethtool_drvinfo info = {.cmd = ETHTOOL_GDRVINFO};
  ifreq request{};
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_data = reinterpret_cast<char*>(&info);
  return ioctl(socket, SIOCETHTOOL, &request) == 0 &&
         FilterAdmits("=bridge,openvswitch,dummy,tun,wireguard", info.driver);
}

// Lower is better.
int Preference(const LocalInterface& interface, unsigned flags, bool has_default_route,
               int socket) {
  const int ipv6 = interface.address.family() == AF_INET6 ? 1 : 0;
  if (interface.address.IsLoopback()) return 8 + ipv6;
  // 169.254 is often the link to the management controller.
  if ((flags & IFF_RUNNING) == 0 || interface.address.Host().starts_with("169.254.")) {
    return 10 + ipv6;
  }
  if ((flags & IFF_LOOPBACK) != 0) return 6 + ipv6;
  if (has_default_route) return ipv6;
  if (FilterAdmits("docker,virbr,br-,veth", interface.name)) return 10 + ipv6;
  return (IsBridgeOrTunnel(socket, interface.name) ? 4 : 2) + ipv6;
}

// The address with the bits after the prefix cleared.
std::string PrefixOf(const Address& address, int64_t length) {
  std::string bytes(address.ip());
  for (char& byte : bytes) {
    byte = static_cast<char>(byte & (0xff00 >> std::clamp<int64_t>(length, 0, 8)));
    length -= 8;
  }
  return bytes;
}

}  // namespace

bool AddressInSubnet::SubnetHas(const Address& other) const {
  return PrefixOf(address, prefix_length) == PrefixOf(other, prefix_length);
}

std::string AddressInSubnet::Subnet() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(address.family(), PrefixOf(address, prefix_length).data(), text.data(), text.size());
  return FormatText("%s/%d", text.data(), prefix_length);
}

StatusOr<std::vector<LocalInterface>> AllowedInterfaces(const Settings& settings) {
  const std::string& filter = settings.socket_ifname;
  const int family = settings.socket_family;
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return SystemError("cannot list the network interfaces");
  const absl::Cleanup free_all = [&] { freeifaddrs(all); };
  const std::set<std::string> routed = InterfacesOfDefaultRoutes();
  const Fd asker = Fd::Receive([] { return socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0); });
  std::multimap<int, LocalInterface> ranked;
  std::set<std::string> names;
  for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
    if (!HasUsableAddress(*each, family)) continue;
    names.insert(each->ifa_name);
    if (!FilterAdmits(filter, each->ifa_name)) continue;
    const LocalInterface interface = InterfaceOf(*each);
    ranked.emplace(
        Preference(interface, each->ifa_flags, routed.contains(interface.name), asker.get()),
        interface);
  }
  if (ranked.empty()) {
    const std::string variable = settings.VariableOf("HCCL_SOCKET_IFNAME");
    return Error(hcclInvalidArgument,
                 "no interface that is up matches \"%s\"%s; %s can name any of: %s", filter,
                 family != AF_UNSPEC ? " and " + settings.VariableOf("HCCL_SOCKET_FAMILY") : "",
                 variable, absl::StrJoin(names, ", "));
  }
  std::vector<LocalInterface> interfaces;
  interfaces.reserve(ranked.size());
  for (const auto& [preference, interface] : ranked) interfaces.push_back(interface);
  return interfaces;
}

StatusOr<std::vector<LocalInterface>> AllowedInterfaces(const std::string& filter, int family) {
  return AllowedInterfaces({.socket_ifname = filter, .socket_family = family});
}

bool IsOwnAddress(const Address& address) {
  const std::vector<LocalInterface> all =
      AllowedInterfaces("", AF_UNSPEC).value_or(std::vector<LocalInterface>());
  return address.IsLoopback() ||
         std::any_of(all.begin(), all.end(),
                     [&](const LocalInterface& each) { return each.address.ip() == address.ip(); });
}

const Address* AddressToCall(std::span<const AddressInSubnet> host,
                             std::span<const AddressInSubnet> caller) {
  const Address* routed = nullptr;
  for (const AddressInSubnet& candidate : host) {
    const Address& address = candidate.address;
    bool same_family = false;
    bool near = false;
    bool own = address.IsLoopback();
    for (const AddressInSubnet& each : caller) {
      same_family |= each.address.family() == address.family() && !each.address.IsLoopback();
      near |= each.SubnetHas(address);
      own |= each.address.ip() == address.ip();
    }
    if (own || !same_family) continue;
    if (near) return &address;
    if (routed == nullptr) routed = &address;
  }
  return routed;
}

}  // namespace hccl
