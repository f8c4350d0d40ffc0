// Decides whether libfabric is wanted at all, and chooses a provider and a domain.
#pragma once

#include <functional>
#include <string>

#include "base/settings.h"
#include "transport/ofi/library.h"

namespace hccl::ofi {

// Limits the providers that may be chosen. libfabric applies FI_PROVIDER on top of this.
struct ProviderFilter {
  std::string provider;      // Empty for any.
  bool other_hosts = false;  // The provider must reach other hosts.
  // These choose among a host's NICs, as in RailPlan.
  int local_rank = 0;
  std::function<int(const std::string& nic)> distance;
};

// Fails, without loading libfabric, unless the user asks for it or the host has a NIC that needs
// it.
StatusOr<ProviderFilter> RequestedProviders(const Settings& settings,
                                            const std::string& sysfs = "/sys");

StatusOr<Info> ChooseProvider(const Library& library, const Settings& settings,
                              const ProviderFilter& filter);

// Such as "tcp;ofi_rxm on eth0".
std::string Describe(const fi_info& info);

}  // namespace hccl::ofi
