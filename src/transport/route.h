// A route names a lane between two ranks. Frames keep their order on a route, and a route that is
// full never holds up another. The busiest few are lanes of the link. The rest are multiplexed.
#pragma once

#include <cstdint>

namespace hccl {

using Route = uint64_t;

// A link's lanes: one for each of the first routes, one for the frames of all others, and one for
// their credits.
inline constexpr int kDedicatedLanes = 3;
inline constexpr int kSharedLane = kDedicatedLanes;
inline constexpr int kCreditLane = kDedicatedLanes + 1;
inline constexpr int kLanesPerLink = kDedicatedLanes + 2;

// On the shared lane, the low bits of Label::route hold the frame's sequence number, and the bits
// above them hold the route.
inline constexpr int kSequenceBits = 8;

// Routes take 56 bits, of which the top two give the family. A collective's channel is added to its
// route.
inline constexpr Route kCollectiveRoute = 1;
inline constexpr int kRouteFamilyShift = 54;
inline constexpr uint64_t kMostCaptures = uint64_t{1} << 23;

constexpr Route MessageRoute(int tag) {
  return tag == 0 ? 0 : Route{1} << kRouteFamilyShift | static_cast<uint32_t>(tag);
}

// Each captured call has a route to itself, so that a graph's calls can overlap. Ranks find the
// same one by counting the calls that they have `captured` before.
constexpr Route CapturedCollectiveRoute(uint64_t captured) {
  return Route{2} << kRouteFamilyShift | captured << 8;
}
constexpr Route CapturedMessageRoute(int tag, uint64_t captured) {
  return Route{3} << kRouteFamilyShift | captured << 31 | static_cast<uint32_t>(tag);
}
constexpr Route WithoutChannel(Route captured_collective) { return captured_collective >> 8 << 8; }
constexpr bool IsOfCollective(Route route) {
  return route != MessageRoute(0) && (route >> kRouteFamilyShift) % 2 == 0;
}
constexpr bool IsCaptured(Route route) { return route >> kRouteFamilyShift >= 2; }
constexpr int TagOf(Route message_route) { return static_cast<int>(message_route % (1U << 31)); }

}  // namespace hccl
