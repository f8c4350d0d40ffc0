// A plan bound to one worker's lanes and to a count, as steps that hold all that their handlers
// need. An executor keeps several, so a call that it has seen before only has to supply its
// buffers. Binding again reuses the memory.
//
// A plan is a loop over slices of the data. What a step moves in one iteration is its piece.
#pragma once

#include <vector>

#include "ir/share.h"
#include "offload/launch.h"
#include "offload/recorder.h"
#include "transport/lane.h"

namespace hccl {

class Executor;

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
    // For memory, these are the bytes from the start of its space to the piece, and to its block.
    uint64_t offset = 0;
    uint64_t block_offset = 0;
    uint64_t bytes = 0;  // Of the piece, in one block.
    BoundLane* lane;     // Null for memory.
    uint32_t index;      // As in the plan's operand.
    uint8_t element_bytes;
    bool encoded;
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

  struct Step;
  struct Cursor;
  // It returns false if it has to wait.
  using Handler = bool (*)(Executor&, Step&, Cursor&);

  struct Step {
    // It runs the step for the rest of the batch. Executor::ChooseHandlers sets it, usually to an
    // instance of MovePiece.
    Handler run = nullptr;
    BoundOperand* operands;       // The sources, then the destinations.
    uint64_t count = 0;           // The elements in its block.
    uint64_t labelled_count = 0;  // The same, as its frames' labels have it.
    uint64_t iterations = 0;      // Fewer than the run's, for a short block of an alltoallv.
    // Its count is the piece's, whether or not the step computes. Each use fills in the addresses.
    WireReduction reduction;
    ReduceKernel kernel;  // It also serves `reduction` with one output and no streaming.
    Wqe entry;
    Shape shape;
    uint32_t original;                   // The entry whose bytes it repeats, or else its own.
    bool source_is_overwritten = false;  // It is a SEND, and a later step waits to write there.

    std::span<BoundOperand> all_operands() const {
      return {operands, size_t{entry.sources} + entry.destinations};
    }
  };

  // How far a subgraph has come. It takes a batch of iterations through each step in turn.
  struct Cursor {
    Step* begin;
    Step* end;
    Cursor* following;  // That of the next subgraph, or null.

    // These are back at their first values whenever the subgraph has finished.
    Step* step = begin;                   // It is out of date while handlers run.
    Cursor* next_unfinished = following;  // Null for the last.
    uint64_t batch = 0;                   // The batch's first iteration.
    uint32_t turn = 0;                    // The iteration within the batch.
    int awaited_peer = kNoRank;
    uint32_t turns = 0;   // How many iterations of this batch the step has.
    uint32_t posted = 0;  // Turns of this step whose receives its lane has been given.
    uint32_t landed = 0;  // Turns of this step that are on their way to a device.
  };

  // A message's own peer takes the place of its plan's. The lanes are left null, and the lengths
  // unbound.
  void Bind(const Launch& launch, Recorder& recorder);
  // Blocks lie `pitch` elements apart. With 0, `blocks` says where they lie. Each step is left at
  // its first piece.
  void BindLengths(uint64_t its_count, uint64_t its_pitch, const BlockLayout* blocks);
  // After BindLengths, it keeps only the iterations of one worker, and numbers them from 0.
  void KeepShare(const Sharing& sharing, uint32_t worker);
  // Moves the step to its piece in the cursor's batch and that turn.
  void Seek(Step& step, uint64_t batch, uint32_t turn) const {
    SeekIteration(step, share.IterationAt(batch + turn), turn);
  }
  void SeekIteration(Step& step, uint64_t iteration, uint32_t turn) const;

  uint64_t key = UINT64_MAX;  // OpDescriptor::PlanKey.
  uint64_t count = 0;
  // A run of `count` elements needs no set-up at all. It has no scratch or signals, and its lanes
  // need no opening or closing, and only copy.
  bool is_ready = false;
  Cursor* first_cursor = nullptr;
  Slicing slicing;
  uint64_t iterations = 0;  // Those of `slicing` that are this worker's.
  std::vector<Counters*> peers;

  std::shared_ptr<const PreparedPlan> plan;
  Share share;
  uint64_t size_class = 0;
  Route route = 0;
  uint16_t options = 0;  // As the caller gave them. The plan has them resolved.
  uint64_t pitch = 0;
  uint64_t largest_frame = 0;  // In bytes.
  // Its lanes are open for good, as a link's dedicated ones are, and all are on shared memory.
  bool lanes_stay_open = false;
  bool on_shared_memory = false;
  std::vector<BoundLane> lanes;
  std::vector<BoundOperand> operands;
  std::vector<Step> steps;
  std::vector<Cursor> cursors;
};

}  // namespace hccl
