#include "control/address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "base/parse.h"

namespace hccl {
namespace {

// Both IP families keep the port in the same place.
constexpr size_t kPortOffset = offsetof(sockaddr_in, sin_port);
static_assert(kPortOffset == offsetof(sockaddr_in6, sin6_port));
constexpr size_t kUnixNameOffset = offsetof(sockaddr_un, sun_path) + 1;

StatusOr<Address> EndOf(int socket, int (*query)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  socklen_t length = sizeof(storage);
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  if (query(socket, address, &length) != 0) return SystemError("cannot read a socket's address");
  return Address(address, length);
}

Address Wildcard(int family) {
  const sockaddr_in6 zeros = {.sin6_family = static_cast<sa_family_t>(family)};
  return {reinterpret_cast<const sockaddr*>(&zeros),
          static_cast<socklen_t>(family == AF_INET ? sizeof(sockaddr_in) : sizeof(zeros))};
}

}  // namespace

Address::Address(const sockaddr* address, socklen_t length) : length_(length) {
  HCCL_CHECK(length <= bytes_.size());
  std::memcpy(bytes_.data(), address, length);
}

Address Address::Unix(absl::string_view name) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  const size_t length = name.empty() ? sizeof(sa_family_t) : kUnixNameOffset + name.size();
  return {reinterpret_cast<const sockaddr*>(&address), static_cast<socklen_t>(length)};
}

StatusOr<std::vector<Address>> Address::OfHost(const std::string& host, int family) {
  const addrinfo hints = {.ai_family = family, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found);
  if (error != 0) {
    return Error(hcclInvalidArgument, "cannot resolve \"%s\": %s", host, gai_strerror(error));
  }
  std::vector<Address> addresses;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    addresses.emplace_back(each->ai_addr, each->ai_addrlen);
  }
  freeaddrinfo(found);
  return addresses;
}

StatusOr<Address> Address::OfSocket(int socket) { return EndOf(socket, getsockname); }
StatusOr<Address> Address::OfPeer(int socket) { return EndOf(socket, getpeername); }

uint16_t Address::port() const {
  return family() == AF_UNIX ? 0 : ntohs(reinterpret_cast<const sockaddr_in*>(get())->sin_port);
}

absl::string_view Address::ip() const {
  if (family() == AF_INET) return {&bytes_[offsetof(sockaddr_in, sin_addr)], sizeof(in_addr)};
  if (family() == AF_INET6) return {&bytes_[offsetof(sockaddr_in6, sin6_addr)], sizeof(in6_addr)};
  return "";
}

bool Address::IsLoopback() const {
  if (family() == AF_INET) return ip()[0] == IN_LOOPBACKNET;
  return family() == AF_INET6 && std::memcmp(ip().data(), &in6addr_loopback, ip().size()) == 0;
}

Address Address::WithPort(uint16_t port) const {
  Address address = *this;
  const in_port_t bytes = htons(port);
  if (family() != AF_UNIX) std::memcpy(&address.bytes_[kPortOffset], &bytes, sizeof(bytes));
  return address;
}

Address Address::WithPortChoice(PortChoice ports) const {
  Address address = *this;
  address.ports_ = ports;
  return address;
}

Address Address::OnAllInterfaces(int family) const {
  Address address = *this;
  address.breadth_ = family == AF_UNSPEC ? Breadth::kAllFamilies : Breadth::kThisFamily;
  return address;
}

StatusOr<Fd> Address::Listen() const {
  const auto listen_on = [&](const Address& place, bool dual_stack) {
    return ListenOn(place.get(), place.length(), ports_, dual_stack);
  };
  if (breadth_ == Breadth::kAllFamilies) {
    StatusOr<Fd> both = listen_on(Wildcard(AF_INET6).WithPort(port()), /*dual_stack=*/true);
    if (both.ok()) return both;  // The kernel may lack IPv6.
  }
  StatusOr<Fd> listener =
      breadth_ == Breadth::kThisAddress
          ? listen_on(*this, /*dual_stack=*/true)
          : listen_on(Wildcard(family()).WithPort(port()), /*dual_stack=*/false);
  if (!listener.ok()) return WithContext(listener.status(), "cannot listen on " + ToString());
  return listener;
}

std::string Address::Host() const {
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(get(), length(), host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return host.data();
}

std::string Address::ToString() const {
  if (family() == AF_UNIX) {
    const size_t end = std::max<size_t>(length(), kUnixNameOffset);
    return "@" + std::string(bytes_.begin() + kUnixNameOffset, bytes_.begin() + end);
  }
  return family() == AF_INET6 ? FormatText("[%s]:%d", Host(), port())
                              : FormatText("%s:%d", Host(), port());
}

StatusOr<HostAndPort> SplitHostAndPort(absl::string_view text) {
  const size_t colon = text.rfind(':');
  if (colon == absl::string_view::npos) {
    return Error(hcclInvalidArgument, "\"%s\" is not of the form host:port", text);
  }
  HCCL_ASSIGN_OR_RETURN(const int64_t port, ParseInteger(text.substr(colon + 1), 1, 65535));
  const absl::string_view host = absl::StripAsciiWhitespace(text.substr(0, colon));
  return HostAndPort{std::string(absl::StripSuffix(absl::StripPrefix(host, "["), "]")),
                     static_cast<uint16_t>(port)};
}

}  // namespace hccl
