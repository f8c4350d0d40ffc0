#include "base/name_filter.h"

#include <net/if.h>
#include <netinet/in.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace hccl {

bool FilterAdmits(absl::string_view filter, absl::string_view name, std::optional<int> port) {
  filter = absl::StripAsciiWhitespace(filter);
  const bool exclude = absl::ConsumePrefix(&filter, "^");
  const bool exact = absl::ConsumePrefix(&filter, "=");
  if (filter.empty()) return true;
  for (absl::string_view item :
       absl::StrSplit(filter, absl::ByAnyChar(", "), absl::SkipWhitespace())) {
    if (port) {
      const std::pair<absl::string_view, absl::string_view> fields = absl::StrSplit(item, ':');
      int wanted = -1;
      const bool legible = fields.second.empty() || absl::SimpleAtoi(fields.second, &wanted);
      if (!legible || (wanted != -1 && wanted != *port)) continue;
      item = fields.first;
    }
    if (exact ? absl::EqualsIgnoreCase(name, item) : absl::StartsWithIgnoreCase(name, item)) {
      return !exclude;
    }
  }
  return exclude;
}

bool HasUsableAddress(const ifaddrs& interface, int family) {
  if (interface.ifa_addr == nullptr || (interface.ifa_flags & IFF_UP) == 0) return false;
  if (family != AF_UNSPEC && family != interface.ifa_addr->sa_family) return false;
  // A link-local IPv6 address means something else on another host.
  const auto* ipv6 = reinterpret_cast<const sockaddr_in6*>(interface.ifa_addr);
  return interface.ifa_addr->sa_family == AF_INET ||
         (ipv6->sin6_family == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&ipv6->sin6_addr));
}

}  // namespace hccl
