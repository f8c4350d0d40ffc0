// Decides whether libfabric is wanted at all, and chooses a provider and its NICs.
#pragma once

#include <string>
#include <vector>

#include "base/settings.h"
#include "transport/ofi/library.h"
#include "transport/rails/rail.h"

namespace hccl::ofi {

// Limits the providers that may be chosen. libfabric applies FI_PROVIDER on top of this.
struct ProviderFilter {
  std::string provider;      // Empty for any.
  bool other_hosts = false;  // The provider must reach other hosts.
};

// Fails, without loading libfabric, unless the user asks for it or the host has a NIC that needs
// it.
StatusOr<ProviderFilter> RequestedProviders(const Settings& settings,
                                            const std::string& sysfs = "/sys");

struct ChosenNic {
  Info info;
  rails::Nic nic;
};
// Returns the NICs on which this rank opens an endpoint. There is at least one, and all have the
// same provider and kind of address.
StatusOr<std::vector<ChosenNic>> ChooseNics(const Library& library, const Settings& settings,
                                            const ProviderFilter& filter, const RailPlan& plan);

bool UsesSockets(const fi_info& info);
// Such as "tcp;ofi_rxm on eth0,eth1".
std::string Describe(const fi_info& info, std::span<const rails::Nic> nics = {});

}  // namespace hccl::ofi
