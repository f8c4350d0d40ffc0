// What an algorithm asks of a fabric, derived from its schedules, in a form that does not depend on
// the size of the call. It is all integers, so that every rank gets the same.
#pragma once

#include <cstdint>

#include "algos/algorithm.h"
#include "compiler/casts.h"
#include "compiler/compile.h"
#include "topology/routes.h"

namespace hccl {

using Wide = __int128;

inline constexpr Wide kSecondPs = 1'000'000'000'000;
inline constexpr Wide kNeverPs = kSecondPs << 32;

// A wire time is what a link takes for each element of a call, in picoseconds with this many binary
// places.
inline constexpr int kWireTimePlaces = 20;
inline Wide WireTime(int64_t bytes_per_element, Wide bytes_per_second) {
  return (bytes_per_element * kSecondPs << kWireTimePlaces) / bytes_per_second;
}
inline Wide Picoseconds(Wide wire_time, Wide elements) {
  return (wire_time * elements + (1 << (kWireTimePlaces - 1))) >> kWireTimePlaces;
}

// Messages that must follow one another. Each either needs the data of the one before, or leaves
// the same rank after it.
struct Chain {
  int64_t rounds = 0;  // The messages that carry the data from the first rank to the last.
  int64_t messages = 0;
  Wide latency_ps = 0;
  Wide message_ps = 0;
  Wide wire_time = 0;
  Wide unicast_wire_time = 0;  // If each peer of a multicast were sent a copy of its own.
  Wide rounds_wire_time = 0;   // Without the messages that the rounds queue behind.

  // Its time for a call of no elements.
  Wide empty_ps() const { return latency_ps + message_ps; }
};

// The figures are for one iteration of the plans, and for each element that it takes of a block.
struct Cost {
  Division division;
  int64_t steps = 0;    // In all ranks' schedules.
  Chain critical_path;  // The longest in each respect.
  // Some subgraph waits for a message after it has sent one. So it cannot begin a batch of
  // iterations before the previous batch has been along the critical path.
  bool waits_for_replies = false;

  int busiest_link = -1;
  Wide busiest_wire_time = 0;
  // If cores move the bytes, the wire time of the busiest one's writes and reads together.
  Wide core_wire_time = 0;
  Wide busiest_message_ps = 0;  // What any rank spends on sending messages, or on receiving them.
  Wide least_latency_ps = kNeverPs;
  // The lane that needs the most credits for its latency.
  int64_t lane_frames = 0;
  int64_t lane_latency_ps = 0;

  // The most that any rank has.
  int64_t peers = 0;
  int64_t reduced_chunks = 0;
  int64_t copied_chunks = 0;
  int64_t coded_chunks = 0;  // Those that it encodes, and those that it decodes.

  Casts casts;
};

// The bytes of float32 that a core is assumed to encode, or to decode and add, in a second. The
// formats were measured at 11 to 22 GB/s, with their data in memory and not in the cache.
inline constexpr int64_t kCodecSpeed = 16'000'000'000;

// What the busiest rank spends on the wire format, for blocks of `count` elements.
inline Wide CodecPs(const Cost& cost, uint64_t count, int64_t codec_speed = kCodecSpeed) {
  return Picoseconds(WireTime(sizeof(float), codec_speed),
                     Wide{count} * cost.coded_chunks / cost.division.parts);
}

// Small frames are not multicast, so an algorithm has two costs. They differ only in wire times.
struct Costs {
  Cost multicast;
  Cost unicast;
  int64_t multicast_bytes = 0;  // Of the widest multicast, for an element in each of its chunks.

  // A call of several iterations has frames of at least half a slot, which is large enough.
  const Cost& For(uint64_t count) const {
    const bool is_large =
        Wide{count} * multicast_bytes >= Wide{kMinMulticastBytes} * multicast.division.parts;
    return is_large ? multicast : unicast;
  }
};

// The call without its count, and without what may differ between ranks or between calls that are
// priced alike. Its root is the first rank in the fabric's order.
inline Collective CommonPartOf(const Collective& call, const Fabric& fabric) {
  return {.root = fabric.order()[0],
          .kind = call.kind,
          .type = call.type,
          .op = call.op,
          .options = {call.options.wire, call.options.wire_tier}};
}

// Of the call's common part. It takes time in proportion to the ranks, which must be at least two.
Costs DeriveCosts(const Algorithm& algorithm, const Collective& call, const Routes& routes);

// The steps of the rank at `position` for all of CallsOfRank.
Schedule ScheduleAt(const Algorithm& algorithm, const Collective& call, const Fabric& fabric,
                    int position);

// Calls visit(step, lane, sends, route) for each message that `rank` sends or receives over links.
template <typename Visit>
void ForEachMessage(const Schedule& schedule, int rank, const Routes& routes, const Visit& visit) {
  for (const Step& step : schedule.steps()) {
    const bool sends = step.destinations[0].space == Space::kLane;
    const Chunks& lane = sends ? step.destinations[0] : step.sources[0];
    if (lane.space != Space::kLane || lane.id == kThisRank) continue;
    visit(step, lane, sends, sends ? routes.Between(rank, lane.id) : routes.Between(lane.id, rank));
  }
}

// Of a message of `rank`, for GrainOf(call) elements in each chunk.
inline int64_t BytesOf(const Chunks& lane, const Collective& call, const Fabric& fabric, int rank) {
  const Operand operand = {.partial = IsPartial(call, lane.content),
                           .encoded = IsEncodedBetween(call, &fabric, rank, lane.id)};
  return static_cast<int64_t>(lane.size() * BytesOf(call, operand, GrainOf(call)));
}

}  // namespace hccl
