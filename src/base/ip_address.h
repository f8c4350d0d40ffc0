// IP addresses of either family in one form, which is also that of a RoCE v2 GID.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "base/status.h"

struct sockaddr;

namespace hccl {

// IPv6, or IPv4 mapped into it.
using IpAddress = std::array<uint8_t, 16>;

bool IsIpv4(const IpAddress& address);
// Every interface has a link-local address, so any other was configured on purpose.
bool IsLinkLocal(const IpAddress& address);
// Empty for other families, and for link-local IPv6, which means something else on each host.
std::optional<IpAddress> IpAddressOf(const sockaddr* address);
// Whether an interface in this network namespace has the address.
bool IsInThisNamespace(const IpAddress& address);
std::string FormatIp(const IpAddress& address);

struct IpRange {
  // Takes CIDR notation, such as "10.1.0.0/16".
  static StatusOr<IpRange> Parse(absl::string_view text);
  bool Contains(const IpAddress& address) const;

  IpAddress base{};
  int prefix_bits = 0;  // Of all 128.
};

}  // namespace hccl
