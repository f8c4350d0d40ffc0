// The address of a rendezvous and the secrets that admit ranks to it: the content of a unique id.
#pragma once

#include <array>
#include <cstdint>

#include "control/address.h"

namespace hccl {

// A caller proves that it belongs to the job by sending this first on every connection.
using Token = std::array<uint64_t, 4>;

// The key selects one of the rendezvous that share a listener, and admits a caller to it.
using RendezvousKey = std::array<uint64_t, 2>;

struct RendezvousId {
  Address address;
  Token token{};
  // One rank opens the rendezvous as it joins, so the others keep trying until it is there.
  bool opens_late = false;
  // Others could guess the token, so the key is random, and ranks get it from the rendezvous as a
  // SealedKey. A rank that has this set and no key yet tells the rendezvous nothing.
  bool sealed = false;
  RendezvousKey key{};
};

}  // namespace hccl
