// Listening stream sockets, for protocols in which the caller speaks first.
#pragma once

#include <sys/socket.h>

#include <cstdint>

#include "base/fd.h"

namespace hccl {

// Opens a non-blocking stream socket.
StatusOr<Fd> OpenSocket(int family);

// The range of ports that a listener may take. If `first` is 0, the kernel chooses.
struct PortChoice {
  uint16_t first = 0;
  uint16_t last = 0;
  uint16_t reserved = 0;  // This port is skipped, because the rendezvous needs it.
};

// A non-blocking socket that listens on `address`, or on one of `ports` if that has no port. Where
// the kernel can, it keeps a TCP caller out of the queue until it has sent something, so silent
// ones cost no descriptor and no time. A wildcard IPv6 address takes IPv4 too if `dual_stack`.
StatusOr<Fd> ListenOn(const sockaddr* address, socklen_t length, PortChoice ports = {},
                      bool dual_stack = false);

// The next caller of such a socket, non-blocking. On failure, errno is as accept4 left it.
StatusOr<Fd> AcceptCaller(int listener);

}  // namespace hccl
