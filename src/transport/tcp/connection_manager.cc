#include "transport/tcp/connection_manager.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "transport/tcp/tcp_link.h"

namespace hccl::tcp {
namespace {

constexpr int kLeastPortsToSpare = 100;
constexpr std::chrono::seconds kHelloTime{10};
constexpr std::chrono::milliseconds kShortageTime{100};
// Unauthenticated connections may hold at most this many descriptors.
constexpr size_t kMaxPendingConnections = 128;

class SocketAddress {
 public:
  SocketAddress(const IpAddress& address, uint16_t port) {
    std::memcpy(&ipv6_.sin6_addr, address.data(), address.size());
    std::memcpy(&ipv4_.sin_addr, &address[12], sizeof ipv4_.sin_addr);
    ipv4_.sin_port = ipv6_.sin6_port = htons(port);
  }

  bool is_ipv4() const { return IN6_IS_ADDR_V4MAPPED(&ipv6_.sin6_addr); }
  sockaddr* get() {
    return is_ipv4() ? reinterpret_cast<sockaddr*>(&ipv4_) : reinterpret_cast<sockaddr*>(&ipv6_);
  }
  socklen_t length() const { return is_ipv4() ? sizeof ipv4_ : sizeof ipv6_; }
  uint16_t port() const { return ntohs(is_ipv4() ? ipv4_.sin_port : ipv6_.sin6_port); }

 private:
  sockaddr_in ipv4_{.sin_family = AF_INET};
  sockaddr_in6 ipv6_{.sin6_family = AF_INET6};
};

// Binding an address does not restrict packets to its interface, because the routing table decides.
// The control interface is left to the routing table, which is known to work for it.
void BindToInterface(const TcpInterface& interface, const Fd& socket) {
  if (interface.control) return;
  // Before Linux 5.7 this needs a privilege, and without it the routes decide.
  const std::string device = interface.name.substr(0, interface.name.find(':'));
  setsockopt(socket.get(), SOL_SOCKET, SO_BINDTODEVICE, device.c_str(), device.size());
}

}  // namespace

StatusOr<uint16_t> ConnectionManager::Listen(int interface, bool is_optional) {
  const RailPlan& plan = common_.context.bonding.plan;
  listeners_.resize(plan.interfaces.size());
  Listener& listener = listeners_[interface];
  if (listener.socket.valid()) return listener.port;
  SocketAddress address(plan.interfaces[interface].address, 0);
  socklen_t length = address.length();
  PortChoice ports = plan.ports;
  if (is_optional && ports.first != 0) {
    const int size = ports.last - ports.first + 1;
    if (size < kLeastPortsToSpare) {
      return Error(hcclSystemError, "HCCL_PORT_RANGE has fewer than %d ports", kLeastPortsToSpare);
    }
    ports.first = static_cast<uint16_t>(ports.last + 1 - size / 4);
  }
  HCCL_ASSIGN_OR_RETURN(Fd socket, ListenOn(address.get(), length, ports));
  BindToInterface(plan.interfaces[interface], socket);
  if (getsockname(socket.get(), address.get(), &length) != 0) return SystemError("getsockname");
  HCCL_RETURN_IF_ERROR(common_.context.Watch(socket.get(), this));
  listener = {std::move(socket), address.port()};
  return listener.port;
}

StatusOr<Fd> ConnectionManager::Connect(std::optional<int> interface, const rails::Rail& to) {
  if (to.port == 0) return Error(hcclRemoteError, "the peer cannot listen there");
  SocketAddress peer(to.address, to.port);
  HCCL_ASSIGN_OR_RETURN(Fd socket, OpenSocket(peer.get()->sa_family));
  if (interface) {
    const TcpInterface& from = common_.context.bonding.plan.interfaces[*interface];
    SocketAddress own(from.address, 0);
    BindToInterface(from, socket);
    // Without this, bind reserves a port for each socket, whatever its destination.
    const int on = 1;
    setsockopt(socket.get(), IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &on, sizeof on);
    if (bind(socket.get(), own.get(), own.length()) != 0) return SystemError("cannot connect");
  }
  if (connect(socket.get(), peer.get(), peer.length()) != 0 && errno != EINPROGRESS) {
    return SystemError("cannot connect");
  }
  return socket;
}

bool ConnectionManager::OnEvents(uint32_t /*events*/) {
  for (PendingConnection& pending : pending_) ReadHello(pending);
  std::erase_if(pending_, [](const PendingConnection& pending) { return !pending.socket.valid(); });
  for (Listener& listener : listeners_) {
    if (listener.socket.valid() && !listener.paused) AcceptAll(listener);
  }
  return true;
}

void ConnectionManager::AcceptAll(Listener& listener) {
  for (size_t round = 0; round < kMaxPendingConnections; ++round) {
    const rails::Clock::time_point now = rails::Clock::now();
    StatusOr<Fd> socket = AcceptCaller(listener.socket.get());
    if (!socket.ok()) {
      // The listener would stay readable, and keep the thread awake.
      listener.paused = errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS;
      if (!listener.paused) return;
      common_.SetEvents(listener.socket, this, 0).IgnoreError();
      return common_.context.bonding.timer.FireBy(now + kShortageTime);
    }
    PendingConnection pending{*std::move(socket), now + kHelloTime};
    ReadHello(pending);
    if (!pending.socket.valid() || !common_.context.Watch(pending.socket.get(), this).ok())
      continue;
    if (pending_.size() == kMaxPendingConnections) {
      Reset(pending_.front());
      pending_.pop_front();
    }
    common_.context.bonding.timer.FireBy(pending.deadline);
    pending_.push_back(std::move(pending));
  }
}

void ConnectionManager::ReadHello(PendingConnection& pending) {
  std::array<char, sizeof(Header) + kHelloPadding> bytes;
  const ssize_t count =
      recv(pending.socket.get(), &bytes[pending.received], bytes.size() - pending.received, 0);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (count <= 0) return Reset(pending);
  if (pending.received < sizeof pending.hello) {
    std::memcpy(reinterpret_cast<char*>(&pending.hello) + pending.received,
                &bytes[pending.received],
                std::min<size_t>(count, sizeof pending.hello - pending.received));
  }
  pending.received += count;
  if (pending.received < sizeof pending.hello) return;
  const std::vector<network::NetworkLink*>& links = common_.context.links();
  const auto link = std::ranges::find_if(links, [&](const network::NetworkLink* each) {
    return static_cast<const TcpLink*>(each)->MatchesHello(pending.hello);
  });
  if (pending.hello.kind != kHello || link == links.end()) return Refuse(pending);
  if (pending.received < bytes.size()) return;
  common_.context.epoll.Unwatch(pending.socket.get());
  static_cast<TcpLink*>(*link)->AcceptPath(std::exchange(pending.socket, {}), pending.hello);
}

// With some of the hello unread, close alone would send only an RST.
void ConnectionManager::Refuse(PendingConnection& pending) {
  common_.context.epoll.Unwatch(pending.socket.get());
  shutdown(pending.socket.get(), SHUT_WR);
  pending.socket.Close();
}

void ConnectionManager::Reset(PendingConnection& pending) {
  common_.context.epoll.Unwatch(pending.socket.get());
  ResetSocket(pending.socket);
}

void ConnectionManager::Tick(rails::Clock::time_point now) {
  for (; !pending_.empty() && pending_.front().deadline <= now; pending_.pop_front()) {
    Reset(pending_.front());
  }
  if (!pending_.empty()) common_.context.bonding.timer.FireBy(pending_.front().deadline);
  for (Listener& listener : listeners_) {
    if (std::exchange(listener.paused, false))
      common_.SetEvents(listener.socket, this, EPOLLIN).IgnoreError();
  }
}

}  // namespace hccl::tcp
