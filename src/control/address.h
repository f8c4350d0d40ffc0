// Socket addresses.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "base/listening.h"
#include "base/settings.h"
#include "base/status.h"

namespace hccl {

// IPv4, IPv6, or a name in the abstract Unix namespace, with how to listen there. It can be sent as
// it is.
class Address {
 public:
  Address() = default;
  Address(const sockaddr* address, socklen_t length);

  // With an empty name, the kernel chooses one when the socket is bound.
  static Address Unix(absl::string_view name);
  // All of a host's addresses, the likeliest first, with no port.
  static StatusOr<std::vector<Address>> OfHost(const std::string& host, int family);
  static StatusOr<Address> OfSocket(int socket);
  static StatusOr<Address> OfPeer(int socket);

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(bytes_.data()); }
  socklen_t length() const { return std::min<socklen_t>(length_, bytes_.size()); }
  int family() const { return get()->sa_family; }
  uint16_t port() const;
  // The 4 or 16 bytes of an IP address.
  absl::string_view ip() const;
  bool IsLoopback() const;

  Address WithPort(uint16_t port) const;
  Address WithAnyPort() const { return WithPort(0); }
  // Restricts the ports that Listen may choose if the address has none.
  Address WithPortChoice(PortChoice ports) const;
  // Makes Listen use all interfaces of `family`, or of both families, because peers may know this
  // host by other addresses.
  Address OnAllInterfaces(int family) const;

  const PortChoice& port_choice() const { return ports_; }

  StatusOr<Fd> Listen() const;

  std::string Host() const;
  std::string ToString() const;

 private:
  enum class Breadth : uint16_t { kThisAddress, kThisFamily, kAllFamilies };

  alignas(8) std::array<char, 44> bytes_{};
  socklen_t length_ = 0;
  PortChoice ports_;
  Breadth breadth_ = Breadth::kThisAddress;
};

struct HostAndPort {
  std::string host;
  uint16_t port = 0;
};
StatusOr<HostAndPort> SplitHostAndPort(absl::string_view text);

}  // namespace hccl
