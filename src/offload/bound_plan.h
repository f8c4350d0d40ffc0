// A plan bound to one worker's lanes and to a count, as steps that hold all that their handlers
// need. An executor keeps several, so a call that it has seen before only has to supply its
// buffers. Binding again reuses the memory.
#pragma once

#include <vector>

#include "offload/launch.h"
#include "offload/recorder.h"
#include "transport/lane.h"

namespace hccl {

struct BoundPlan {
  struct BoundLane {
    Lane* lane = nullptr;  // Null until its link has started.
    Counters* counters;    // The link's counters.
    int peer;              // kNoRank for a local lane.
    // The lane's capabilities.
    ZeroCopy* zero_copy = nullptr;
    DeviceAccess* device_access = nullptr;
  };

  struct BoundOperand {
    uint64_t offset = 0;  // For memory: bytes from the start of its space to its block.
    BoundLane* lane;      // Null for memory.
    uint32_t index;       // As in the operand.
    uint8_t element_bytes;
    Space space;
  };

  // What a handler knows of an entry at compile time. Only kAny may span blocks.
  enum class Shape : uint8_t {
    kSend,
    kReceive,
    kCopy,
    kReduceFrameFirst,   // A frame and memory, into memory.
    kReduceFrameSecond,  // Memory and a frame, into memory.
    kSignal,
    kAny,
  };
  static constexpr size_t kShapes = static_cast<size_t>(Shape::kAny) + 1;

  struct Step {
    BoundOperand* operands;  // The sources, then the destinations.
    // In elements: the length of its block, where its part begins, and the most that it moves.
    uint64_t count = 0;
    uint64_t first = 0;
    uint64_t width = 0;
    uint64_t iterations = 0;  // Fewer than the run's, for a short block of an alltoallv.
    Reduction reduction;      // Each use fills in the addresses and the count.
    Wqe entry;
    Shape shape;
  };

  // `message_peer`, unless it is kNoRank, takes the place of the plan's peer. The lanes are left
  // null, and the lengths unbound.
  void Bind(const PreparedPlan& prepared, Route its_route, int message_peer, Recorder& recorder);
  // Blocks lie `pitch` elements apart. With 0, `blocks` says where they lie.
  void BindLengths(uint64_t its_count, uint64_t its_pitch, const BlockLayout* blocks);

  uint64_t plan_id = 0;
  Route route = 0;
  uint64_t count = 0;
  // A run of this count needs no set-up at all: it has no scratch or signals, and its lanes are
  // dedicated ones, which need no opening or closing, and only copy.
  bool skips_set_up = false;

  const PreparedPlan* plan = nullptr;  // Only a launch keeps it alive.
  size_t subgraphs = 0;                // Reports need it when the plan may be gone.
  Slicing slicing;
  uint64_t pitch = 0;
  uint64_t iteration_elements = 0;  // Of each block.
  uint64_t largest_frame = 0;       // In bytes.
  std::vector<BoundLane> lanes;
  std::vector<Counters*> peers;
  std::vector<BoundOperand> operands;
  std::vector<Step> steps;
};

}  // namespace hccl
