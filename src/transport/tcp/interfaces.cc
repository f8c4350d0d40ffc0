// Finds the interfaces that TCP links may use.
#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "base/name_filter.h"
#include "transport/transports.h"

namespace hccl {
namespace {

// This asks the driver, because /sys may show another network namespace.
int64_t MegabitsOf(const std::string& name) {
  const Fd socket = Fd::Receive([] { return ::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0); });
  ethtool_cmd command{.cmd = ETHTOOL_GSET};
  ifreq request{};
  name.copy(request.ifr_name, sizeof request.ifr_name - 1);
  request.ifr_data = reinterpret_cast<char*>(&command);
  if (ioctl(socket.get(), SIOCETHTOOL, &request) != 0) return 0;
  return std::max(static_cast<int32_t>(ethtool_cmd_speed(&command)), 0);
}

}  // namespace

StatusOr<std::vector<TcpInterface>> FindInterfaces(const sockaddr* control,
                                                   const std::string& filter,
                                                   const std::string& tier_nics) {
  const std::optional<IpAddress> own = IpAddressOf(control);
  if (!own) return std::vector<TcpInterface>();
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return SystemError("cannot list the network interfaces");
  const absl::Cleanup free_all = [&] { freeifaddrs(all); };

  std::vector<TcpInterface> found = {{.name = "TCP", .address = *own, .control = true}};
  for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
    if (IpAddressOf(each->ifa_addr) != own) continue;
    found[0].name = each->ifa_name;
    if (FilterAdmits(filter, each->ifa_name)) break;
  }
  for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
    const std::optional<IpAddress> address = IpAddressOf(each->ifa_addr);
    const std::string name = each->ifa_name;
    if (!address || each->ifa_addr->sa_family != control->sa_family ||
        (each->ifa_flags & IFF_UP) == 0 ||
        std::any_of(found.begin(), found.end(), [&](const TcpInterface& known) {
          return known.name == name || known.address == *address;
        })) {
      continue;
    }
    // An exclusion list does not opt in to every other interface, such as bridges and tunnels.
    const bool named = !filter.empty() && filter.front() != '^' && FilterAdmits(filter, name) &&
                       (each->ifa_flags & IFF_LOOPBACK) == 0;
    if (named || (!tier_nics.empty() && FilterAdmits("=" + tier_nics, name))) {
      found.push_back({.name = name, .address = *address, .only_for_tiers = !named});
    }
  }
  if (found.size() > 1) {
    for (TcpInterface& each : found) each.megabits = MegabitsOf(each.name);
  }
  return found;
}

}  // namespace hccl
