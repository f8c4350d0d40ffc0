// Turns the name of the host at which a job meets into the address that this rank is to use.
#pragma once

#include "control/address.h"

namespace hccl {

// Whether `host` is this host's name, or its node's name in Slurm.
bool IsOwnName(absl::string_view host);
// Whether `host` can only mean the host that looks it up, as "localhost" and "127.0.0.1" do.
bool IsLoopbackName(const std::string& host);

// For the ranks on the rendezvous's host, where it is not known which address the others will call.
StatusOr<Address> RendezvousAddressOnThisHost(uint16_t port, const Settings& settings);

// A name that does not resolve is looked up again until the timeout, because Kubernetes publishes a
// pod's name some time after it has started. The rank that `opens` the rendezvous never waits.
StatusOr<Address> ResolveRendezvousAddress(const HostAndPort& place, bool opens,
                                           const Settings& settings);

}  // namespace hccl
