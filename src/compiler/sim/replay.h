// Runs all ranks' compiled plans, frame by frame, against a fabric's links.
//
// A subgraph blocks on each entry as it does in the executor: until its frames have arrived and its
// lanes have credit. A frame costs its sender and its receiver the route's time for a message. It
// queues at each link of its route, first come first served, and cuts through to the next. Its
// credit comes back after the route's latency. On shared memory, the frames of a multicast cross
// their sender's link once. Copying and reducing take no time. Times are integers, so that all
// ranks get the same.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "base/hash_map.h"
#include "base/status.h"
#include "compiler/cost.h"
#include "ir/plan.h"
#include "topology/routes.h"

namespace hccl {

// What a call puts on the links.
struct Load {
  std::vector<double> bytes;  // By class of link.
  int busiest_link = -1;
  Wide busiest_ps = 0;  // How long that one is in use.
};

class Replay {
 public:
  // The plans are all ranks', and not of alltoallv. They and the routes must outlive this.
  Replay(std::span<const Plan> plans, const Routes& routes, int slots);

  // Of the whole call.
  Load load() const;

  // Picoseconds until the last rank has finished, if the first `skipped` iterations were not there.
  // Fails if the plans deadlock.
  StatusOr<Wide> Run(uint64_t skipped = 0) const;

 private:
  class Running;

  // One direction of one.
  struct Lane {
    int from;
    int to;
    int sender = -1;  // Runners.
    int receiver = -1;
    uint32_t first_link = 0;  // In links_.
    uint32_t links = 0;
    int64_t latency_ps = 0;
    int64_t message_ps = 0;
    bool is_memory = false;
    int read_cost = 1;

    // What a frame puts on the link at this place along the route.
    int64_t BytesAt(uint32_t stage, int64_t bytes, bool repeats) const {
      if (stage > 0) return bytes * read_cost;
      return repeats && std::cmp_greater_equal(bytes, kMinMulticastBytes) ? 0 : bytes;
    }
  };
  // What an operand is to the replay.
  struct LaneUse {
    int lane = -1;
    bool repeats = false;  // An earlier operand has put the same data in shared memory.
  };
  struct Runner {
    int plan;  // In plans_.
    Subgraph subgraph;
  };

  // `is_written` says whether the data that the entry sends is in shared memory, before and after.
  void AddEntry(const Plan& plan, const Wqe& entry, bool& is_written);
  int LaneFor(int from, int to, int channel);

  const std::span<const Plan> plans_;
  const Routes& routes_;
  const int slots_;
  std::vector<Runner> runners_;
  std::vector<Lane> lanes_;
  HashMap<uint64_t, int> lane_numbers_;
  std::vector<std::vector<LaneUse>> uses_;  // By plan and operand.
  std::vector<int> links_;                  // The lanes' routes, one after another.
  std::vector<Wide> bytes_;                 // By link.
  std::vector<Wide> delivered_;  // By class of link. A multicast counts for each receiver.
};

}  // namespace hccl
