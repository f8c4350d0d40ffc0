// This host's IP interfaces, ranked by how likely other hosts are to reach them.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "control/address.h"

namespace hccl {

// An address with the length of its network's prefix. It can be sent as it is.
struct AddressInSubnet {
  Address address;
  int64_t prefix_length = 0;

  bool SubnetHas(const Address& other) const;
  // "10.0.1.0/24".
  std::string Subnet() const;
};

// An interface is listed once for each of its addresses.
struct LocalInterface : AddressInSubnet {
  std::string name;
};

// Returns the interfaces that are up and pass the filter, the best first. It fails if there is
// none.
StatusOr<std::vector<LocalInterface>> AllowedInterfaces(const Settings& settings);
StatusOr<std::vector<LocalInterface>> AllowedInterfaces(const std::string& filter, int family);

bool IsOwnAddress(const Address& address);

// Which of a host's addresses, given the best first, another host should call: one in a subnet of
// the caller's, or else the first. Loopback and an address that both have, as docker0's, lead the
// caller back to itself. Null if there is no other.
const Address* AddressToCall(std::span<const AddressInSubnet> host,
                             std::span<const AddressInSubnet> caller);

}  // namespace hccl
