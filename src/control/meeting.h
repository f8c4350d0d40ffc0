// Where a communicator's ranks meet, and the secret that admits them: the content of a unique id.
#pragma once

#include <array>
#include <cstdint>

#include "control/address.h"

namespace hccl {

// Every connection opens with it.
using Token = std::array<uint64_t, 4>;

// It tells apart the meetings that share a listener, and admits a caller to one of them.
using MeetingKey = std::array<uint64_t, 2>;

struct Meeting {
  Address address;
  Token token{};
  // One rank opens the rendezvous as it joins, so the others keep trying until it is there.
  bool opens_late = false;
  // Others could guess the token, so the key is random, and ranks get it from the rendezvous as a
  // SealedKey. A rank that has this set and no key yet tells the rendezvous nothing.
  bool sealed = false;
  MeetingKey key{};
};

}  // namespace hccl
