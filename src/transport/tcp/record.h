// What a TCP link writes to its sockets: a stream of records, in the hosts' common byte order. A
// record is a network::Header, which a frame's bytes follow. TCP adds two kinds of its own.
#pragma once

#include "transport/network/message.h"

namespace hccl::tcp {

using network::Header;

// Only the kernel's acknowledgement of this matters.
inline constexpr network::Kind kProbe = network::Kind::kFirstOfWire;
// The first record each way on a socket that a link has dialled. The label holds the reader's
// secret, `lane` the path, `attempt` its generation, `number` the writer's rail and `size` the
// reader's.
inline constexpr network::Kind kHello{static_cast<uint8_t>(kProbe) + 1};

// This many zeros follow the caller's hello. They fill a jumbo packet, because a switch with too
// small an MTU would pass the hello alone.
inline constexpr size_t kHelloPadding = 9216;

}  // namespace hccl::tcp
