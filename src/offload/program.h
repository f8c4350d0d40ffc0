// A plan, decoded once into the form that is quickest to run on this machine.
#pragma once

#include <vector>

#include "ir/plan.h"
#include "offload/kernels/reduce.h"

namespace hccl {

struct Program {
  struct Port {
    // For memory, bytes from the start of its space to the first iteration's block. For a lane,
    // its index in `lanes`, which `local_lanes` continues.
    uint64_t place;
    uint32_t index;  // As in the operand.
    uint8_t element_bytes;
    Space space;
  };

  struct LaneUse {
    int peer;
    int channel;
    bool sends = false;
    bool receives = false;
    // What a run adds to the link's counters, if the plan has the call's count.
    uint64_t bytes_sent = 0;
    uint64_t bytes_received = 0;
    uint64_t operations = 0;  // 1 on a peer's first lane.
  };

  struct LocalLaneUse {
    size_t slots = 0;
    size_t slot_bytes = 0;
  };

  struct Instruction {
    Wqe entry;
    const Port* ports;    // The sources, then the destinations.
    Reduction reduction;  // All but the addresses and the count.
    // A peer may be left to read the memory that it sends: the source of a SEND, or else the
    // destination in memory.
    bool shares = false;
  };

  // Stores to the output bypass the cache if `streams_output`, where nothing reads them again.
  Program(Plan compiled, bool streams_output);
  Program(const Program&) = delete;

  // What a whole run of the entry moves through a port, for a block of `count` elements.
  uint64_t BytesThrough(const Port& port, const Wqe& entry, uint64_t count) const;

  const Plan plan;
  const ReduceKernel kernel;
  std::vector<LaneUse> lanes;
  std::vector<LocalLaneUse> local_lanes;
  // Whether a run needs scratch, signals or local lanes.
  bool has_state = false;
  bool has_large_frames = false;
  std::vector<Port> ports;                // One for each operand.
  std::vector<Instruction> instructions;  // One for each entry.
};

}  // namespace hccl
