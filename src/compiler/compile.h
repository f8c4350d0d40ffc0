// Turns an algorithm into one rank's plan.
#pragma once

#include <cstddef>
#include <vector>

#include "algos/algorithm.h"
#include "base/status.h"
#include "ir/plan.h"

namespace hccl {

// What the compiler knows of the links. It is the same on all ranks.
struct Target {
  size_t slot_bytes = 32 << 10;  // The largest frame.
  int slots = 8;                 // Frames in flight in one direction of a lane; at least 2.
  // Lanes that it takes to keep the longest link full. A large plan runs that many times over.
  int stripes = 1;
  // Each rank moves its bytes with a core of its own. A plan that only copies waits for no answers,
  // so it then takes one slice at a time, which stays in that core's cache.
  bool copies_in_cache = false;
};

// The fewest elements that take a whole number of bytes on every hop.
constexpr uint32_t GrainOf(const Collective& call) { return Encodes(call) ? kWireGroup : 1; }

// How a call is cut, and into how many stripes. Both ends of a lane must cut alike, so these read
// nothing that differs between ranks. The slice is 0 if the widest message overflows a slot.
uint64_t LargestSlice(const Collective& call, const Division& division, const Target& target);
Slicing SlicingFor(const Collective& call, const Division& division, const Target& target);
int StripesFor(const Collective& call, const Division& division, const Target& target);

// Whether the call, whose options are resolved, sends its wire format between the two ranks.
bool IsEncodedBetween(const Collective& call, const Fabric* fabric, int rank, int peer);

// The calls that a rank makes when tools run `call` on all ranks. For sendrecv they are two, which
// run side by side: a send to the next rank, and a receive from the previous one.
std::vector<Collective> CallsOfRank(const Collective& call, int rank, int ranks);

// Fails if one element of each chunk in the algorithm's widest message overflows a slot.
StatusOr<Plan> Compile(const Algorithm& algorithm, const Collective& call, const Group& group,
                       const Target& target);

// The same from a schedule that is already built, for `rank` of `ranks`.
StatusOr<Plan> Compile(Schedule schedule, const Collective& call, int rank, int ranks,
                       const Target& target, const Fabric* fabric = nullptr);

}  // namespace hccl
