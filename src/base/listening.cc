#include "base/listening.h"

#include <linux/filter.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <fstream>

namespace hccl {
namespace {

constexpr int kDeferSeconds = 30;

void SetOption(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof(value));
}

// Keeps connections that have sent nothing half-open. If they fill the SYN queue, other callers
// still get in by SYN cookies, so this does nothing where cookies are disabled.
void HoldBackSilentCallers(int socket) {
  int cookies = 0;
  std::ifstream("/proc/sys/net/ipv4/tcp_syncookies") >> cookies;
  if (cookies == 0) return;
  SetOption(socket, IPPROTO_TCP, TCP_DEFER_ACCEPT, kDeferSeconds);
  // That option lapses, and does not apply to cookies. This filter drops the bare ACK that would
  // end a handshake, so the first data ends it. It sees a packet from its TCP header on.
  std::array<sock_filter, 10> code = {{
      BPF_STMT(BPF_LD | BPF_B | BPF_ABS, 13),
      BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, TH_SYN | TH_FIN | TH_RST, 7, 0),
      BPF_STMT(BPF_LD | BPF_B | BPF_ABS, 12),
      BPF_STMT(BPF_ALU | BPF_RSH | BPF_K, 4),
      BPF_STMT(BPF_ALU | BPF_LSH | BPF_K, 2),  // The header's length.
      BPF_STMT(BPF_MISC | BPF_TAX, 0),
      BPF_STMT(BPF_LD | BPF_W | BPF_LEN, 0),
      BPF_JUMP(BPF_JMP | BPF_JGT | BPF_X, 0, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, 0),
      BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
  }};
  const sock_fprog program = {code.size(), code.data()};
  setsockopt(socket, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof(program));
}

// Two sockets can be bound to one port until one listens, so each attempt takes a new socket.
StatusOr<Fd> ListenExactly(const sockaddr* address, socklen_t length, bool dual_stack,
                           int& error_number) {
  error_number = 0;
  HCCL_ASSIGN_OR_RETURN(Fd listener, OpenSocket(address->sa_family));
  if (address->sa_family != AF_UNIX) {
    SetOption(listener.get(), SOL_SOCKET, SO_REUSEADDR, 1);
    HoldBackSilentCallers(listener.get());
  }
  if (address->sa_family == AF_INET6) {
    SetOption(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, dual_stack ? 0 : 1);
  }
  if (bind(listener.get(), address, length) == 0 && listen(listener.get(), SOMAXCONN) == 0) {
    return listener;
  }
  error_number = errno;
  return SystemError("bind", error_number);
}

}  // namespace

StatusOr<Fd> OpenSocket(int family) {
  return Fd::Open("cannot open a socket",
                  [&] { return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

StatusOr<Fd> ListenOn(const sockaddr* address, socklen_t length, PortChoice ports,
                      bool dual_stack) {
  sockaddr_storage storage{};
  HCCL_CHECK(length <= sizeof(storage));
  std::memcpy(&storage, address, length);
  // Both IP families keep the port in the same place.
  in_port_t& port = reinterpret_cast<sockaddr_in*>(&storage)->sin_port;
  int error_number = 0;
  if (address->sa_family == AF_UNIX || port != 0 || ports.first == 0) {
    return ListenExactly(address, length, dual_stack, error_number);
  }
  // From a random start, so that a host's ranks do not all try the same ports.
  uint16_t start = 0;
  if (getentropy(&start, sizeof(start)) != 0) return SystemError("getentropy");
  const int count = ports.last - ports.first + 1;
  for (int i = 0; i < count; ++i) {
    const auto number = static_cast<uint16_t>(ports.first + (start + i) % count);
    if (number == ports.reserved) continue;
    port = htons(number);
    StatusOr<Fd> listener =
        ListenExactly(reinterpret_cast<sockaddr*>(&storage), length, dual_stack, error_number);
    if (listener.ok() || (error_number != EADDRINUSE && error_number != EACCES)) return listener;
  }
  return Error(hcclSystemError,
               "no port of HCCL_PORT_RANGE=%d-%d is free; a host needs one for each rank of each "
               "communicator, one for each interface and engine of a rank with TCP links, and one "
               "to meet on",
               ports.first, ports.last);
}

StatusOr<Fd> AcceptCaller(int listener) {
  StatusOr<Fd> caller = Fd::Open("cannot accept a connection", [&] {
    return accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  });
  // The socket has inherited the listener's filter, which would drop the ACKs that it now needs.
  if (caller.ok()) SetOption(caller->get(), SOL_SOCKET, SO_DETACH_FILTER, 0);
  return caller;
}

}  // namespace hccl
