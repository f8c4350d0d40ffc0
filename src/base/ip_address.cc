#include "base/ip_address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/parse.h"

namespace hccl {
namespace {

constexpr size_t kIpv4Offset = 12;
constexpr IpAddress kIpv4Prefix = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

}  // namespace

bool IsIpv4(const IpAddress& address) {
  return std::memcmp(address.data(), kIpv4Prefix.data(), kIpv4Offset) == 0;
}

bool IsLinkLocal(const IpAddress& address) {
  return IsIpv4(address) ? address[12] == 169 && address[13] == 254
                         : address[0] == 0xfe && (address[1] & 0xc0) == 0x80;
}

std::optional<IpAddress> IpAddressOf(const sockaddr* address) {
  IpAddress bytes = kIpv4Prefix;
  if (address != nullptr && address->sa_family == AF_INET) {
    std::memcpy(&bytes[kIpv4Offset], &reinterpret_cast<const sockaddr_in*>(address)->sin_addr, 4);
    return bytes;
  }
  if (address == nullptr || address->sa_family != AF_INET6) return std::nullopt;
  const in6_addr& ipv6 = reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
  if (IN6_IS_ADDR_LINKLOCAL(&ipv6)) return std::nullopt;
  std::memcpy(bytes.data(), &ipv6, bytes.size());
  return bytes;
}

bool IsInThisNamespace(const IpAddress& address) {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return false;
  const ifaddrs* found = all;
  while (found != nullptr && IpAddressOf(found->ifa_addr) != address) found = found->ifa_next;
  const bool is_here = found != nullptr;
  freeifaddrs(all);
  return is_here;
}

std::string FormatIp(const IpAddress& address) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return IsIpv4(address) ? inet_ntop(AF_INET, &address[kIpv4Offset], text.data(), text.size())
                         : inet_ntop(AF_INET6, address.data(), text.data(), text.size());
}

StatusOr<IpRange> IpRange::Parse(absl::string_view text) {
  const std::vector<absl::string_view> parts = absl::StrSplit(text, '/');
  const std::string host(absl::StripAsciiWhitespace(parts[0]));
  IpRange range = {.base = kIpv4Prefix};
  const bool ipv4 = inet_pton(AF_INET, host.c_str(), &range.base[kIpv4Offset]) == 1;
  if (parts.size() != 2 || (!ipv4 && inet_pton(AF_INET6, host.c_str(), range.base.data()) != 1)) {
    return Error(hcclInvalidArgument, "\"%s\" is not a range such as 10.1.0.0/16", text);
  }
  HCCL_ASSIGN_OR_RETURN(const int64_t bits, ParseInteger(parts[1], 0, ipv4 ? 32 : 128));
  range.prefix_bits = static_cast<int>(bits + (ipv4 ? 8 * kIpv4Offset : 0));
  return range;
}

bool IpRange::Contains(const IpAddress& address) const {
  for (int byte = 0; byte < std::ssize(address); ++byte) {
    const int mask = 0xff00 >> std::clamp(prefix_bits - 8 * byte, 0, 8);
    if (((address[byte] ^ base[byte]) & mask) != 0) return false;
  }
  return IsIpv4(address) == IsIpv4(base);
}

}  // namespace hccl
