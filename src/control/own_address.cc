#include "control/own_address.h"

#include <sys/stat.h>

#include <algorithm>
#include <fstream>

#include "control/interfaces.h"
#include "control/job_hosts.h"

namespace hccl {
namespace {

// The address from which this host sends to `destination`.
StatusOr<Address> RouteTo(const Address& destination) {
  // Connecting a datagram socket sends nothing, but picks the route.
  HCCL_ASSIGN_OR_RETURN(const Fd probe, Fd::Open("cannot open a socket", [&] {
                          return socket(destination.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0);
                        }));
  if (connect(probe.get(), destination.get(), destination.length()) != 0) {
    const int error_number = errno;
    return SystemError("no route to the rendezvous at " + destination.ToString(), error_number);
  }
  HCCL_ASSIGN_OR_RETURN(const Address route, Address::OfSocket(probe.get()));
  return route.WithAnyPort();
}

// The best of `interfaces` through which one of `destinations` is reached, or null.
const LocalInterface* LeadingTo(const std::vector<LocalInterface>& interfaces,
                                const std::vector<Address>& destinations) {
  auto best = interfaces.end();
  for (const Address& destination : destinations) {
    const StatusOr<Address> route = RouteTo(destination);
    if (!route.ok() || route->IsLoopback()) continue;
    best = std::find_if(interfaces.begin(), best, [&](const LocalInterface& each) {
      return each.address.ip() == route->ip();
    });
  }
  return best != interfaces.end() ? &*best : nullptr;
}

StatusOr<Address> ChooseListeningAddress(const Address& rendezvous, const Settings& settings) {
  const bool named = !settings.socket_ifname.empty();
  if (!named && rendezvous.family() != AF_UNIX) return RouteTo(rendezvous);
  HCCL_ASSIGN_OR_RETURN(
      const std::vector<LocalInterface> allowed,
      named ? AllowedInterfaces(settings) : AllowedInterfaces("=lo", settings.socket_family));
  if (rendezvous.family() == AF_UNIX) return allowed[0].address;
  if (const LocalInterface* leading = LeadingTo(allowed, {rendezvous})) return leading->address;
  if (allowed[0].address.IsLoopback() && !IsOwnAddress(rendezvous)) {
    return Error(hcclInvalidArgument,
                 "%s=%s leaves only loopback, but the rendezvous at %s is on "
                 "another host",
                 settings.VariableOf("HCCL_SOCKET_IFNAME"), settings.socket_ifname,
                 rendezvous.ToString());
  }
  return allowed[0].address;
}

}  // namespace

StatusOr<Address> InterfaceAddress(const Settings& settings) {
  HCCL_ASSIGN_OR_RETURN(const std::vector<LocalInterface> allowed, AllowedInterfaces(settings));
  // With only one choice, no names need be looked up.
  const auto outward =
      std::count_if(allowed.begin(), allowed.end(),
                    [](const LocalInterface& each) { return !each.address.IsLoopback(); });
  const LocalInterface* leading =
      outward > 1 ? LeadingTo(allowed, AddressesOnJobNetwork(settings.socket_family)) : nullptr;
  return (leading != nullptr ? *leading : allowed[0])
      .address.WithPortChoice({settings.first_port, settings.last_port});
}

StatusOr<Address> ListeningAddress(const Address& rendezvous, const Settings& settings) {
  HCCL_ASSIGN_OR_RETURN(const Address address, ChooseListeningAddress(rendezvous, settings));
  // Rank 0 may not have opened the job's rendezvous yet, or may open it again. A split's
  // rendezvous knows its port.
  const uint16_t inherited = rendezvous.port_choice().reserved;
  return address.WithPortChoice(
      {settings.first_port, settings.last_port, inherited != 0 ? inherited : rendezvous.port()});
}

uint64_t HostKey(const Address& address) {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  struct stat network_namespace {};
  stat("/proc/thread-self/ns/net", &network_namespace);
  // The address tells apart virtual machines that were cloned from one snapshot.
  return std::hash<std::string>()(
      FormatText("%s %d %s", boot_id, network_namespace.st_ino, address.Host()));
}

}  // namespace hccl
