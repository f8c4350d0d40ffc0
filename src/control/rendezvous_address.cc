#include "control/rendezvous_address.h"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <thread>

#include "absl/strings/match.h"
#include "control/interfaces.h"
#include "control/job_hosts.h"
#include "control/own_address.h"

namespace hccl {
namespace {

constexpr std::chrono::milliseconds kFirstLookupDelay{50};
constexpr std::chrono::milliseconds kLongestLookupDelay{1000};
constexpr std::chrono::seconds kLongestLookup{10};
constexpr std::chrono::seconds kLookupWarningDelay{5};

bool IsNumericHost(const std::string& host) {
  return host.find_first_not_of("0123456789.") == std::string::npos || absl::StrContains(host, ":");
}

StatusOr<std::vector<Address>> LookUpUntilTimeout(const std::string& host,
                                                  const Settings& settings) {
  // The time is added up so that a stop of the process does not count. RunningClock cannot do that
  // here, since it would take a name server's silence for a stop.
  std::chrono::nanoseconds spent{0};
  bool warned = false;
  for (auto delay = kFirstLookupDelay;; delay = std::min(2 * delay, kLongestLookupDelay)) {
    std::this_thread::sleep_for(delay);
    spent += delay;
    const auto asked = std::chrono::steady_clock::now();
    StatusOr<std::vector<Address>> found = Address::OfHost(host, settings.socket_family);
    if (found.ok()) return found;
    spent += std::min<std::chrono::nanoseconds>(std::chrono::steady_clock::now() - asked,
                                                kLongestLookup);
    if (spent >= settings.timeout) {
      return Error(hcclTimeout, "%s, for %g s (HCCL_TIMEOUT)", found.status().message(),
                   std::chrono::duration<double>(settings.timeout).count());
    }
    if (spent >= kLookupWarningDelay && !std::exchange(warned, true)) {
      Log(LogLevel::kWarn, "%s; trying again until the timeout", found.status().message());
    }
  }
}

}  // namespace

bool IsOwnName(absl::string_view host) {
  std::array<char, HOST_NAME_MAX + 1> own{};
  gethostname(own.data(), own.size() - 1);
  const auto first_label = [](absl::string_view name) { return name.substr(0, name.find('.')); };
  return absl::EqualsIgnoreCase(first_label(host), first_label(own.data())) ||
         EnvironmentValue("SLURMD_NODENAME") == host;
}

bool IsLoopbackName(const std::string& host) {
  return absl::StartsWithIgnoreCase(host, "localhost") || host == "::1" ||
         (IsNumericHost(host) && host.starts_with("127."));
}

StatusOr<Address> RendezvousAddressOnThisHost(uint16_t port, const Settings& settings) {
  HCCL_ASSIGN_OR_RETURN(const Address address, InterfaceAddress(settings));
  return address.IsLoopback() ? address.WithPort(port)
                              : address.WithPort(port).OnAllInterfaces(settings.socket_family);
}

// A host may resolve its own name differently from other hosts: to 127.0.1.1, to nothing, or to all
// of its addresses.
StatusOr<Address> ResolveRendezvousAddress(const HostAndPort& place, bool opens,
                                           const Settings& settings) {
  const std::string& host = place.host;
  if (host == "0.0.0.0" || host == "::") return RendezvousAddressOnThisHost(place.port, settings);
  const bool literal = IsNumericHost(host) || IsLoopbackName(host);
  StatusOr<std::vector<Address>> found = Address::OfHost(host, settings.socket_family);
  if (!found.ok() && !literal) {
    if (opens || IsOwnName(host)) return RendezvousAddressOnThisHost(place.port, settings);
    found = LookUpUntilTimeout(AddressOfSlurmNode(host).value_or(host), settings);
  }
  HCCL_RETURN_IF_ERROR(found.status());
  const bool own = std::ranges::any_of(*found, IsOwnAddress);
  if (opens && !own) {
    // A Kubernetes service or a cloud's public address leads here without being this host's.
    Log(LogLevel::kWarn,
        "the ranks are to meet at %s, which is no address of rank 0's host; unless it is forwarded "
        "there, they will not",
        host);
    return RendezvousAddressOnThisHost(place.port, settings);
  }
  const bool in_doubt = found->size() > 1 ? own : found->front().IsLoopback();
  if (literal || !in_doubt) return found->front().WithPort(place.port);
  return RendezvousAddressOnThisHost(place.port, settings);
}

}  // namespace hccl
