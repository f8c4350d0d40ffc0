// The one executor. It binds a plan, and runs its subgraphs on lanes as far as they can go without
// waiting.
//
// Each step is run by a handler from the table that the run chose when it started, so a plain run
// never tests for zero copy, a device's memory or tracing. Entries are complete as soon as they are
// issued, except a SEND whose source a link still reads. So flow control only ever has to wait for
// those.
#pragma once

#include <optional>
#include <vector>

#include "offload/bound_plan.h"
#include "offload/local_lane.h"
#include "transport/link_set.h"

namespace hccl {

class Executor {
 public:
  enum class Outcome : uint8_t { kBlocked, kMoved, kDone };

  // This frame belongs to another call. It stays unread, and its subgraph stays blocked.
  struct UnexpectedFrame {
    int peer;
    Label expected;
    Label found;
  };

  // A plan with its arguments. What it points to must last until it is done.
  struct Arguments {
    const PreparedPlan* plan;
    const std::byte* input = nullptr;
    std::byte* output = nullptr;
    const BlockLayout* blocks = nullptr;
    Label label;  // It has the count.
    Route route;
    // For a message, it takes the place of the plan's peer. An executor only ever has one.
    int peer = kNoRank;
    Gate* gate = nullptr;  // If set, the run goes by its segments.
    const Scalar* scalar = nullptr;
  };
  static Arguments ArgumentsOf(const Launch& launch, const Label& label) {
    return {launch.plan.get(), launch.input, launch.output, launch.blocks.get(), label,
            launch.route,      kNoRank,      launch.gate};
  }

  // `plans_kept` is the number of bound plans that it keeps, and a power of two.
  Executor(LinkSet& links, Recorder& recorder, size_t plans_kept = 2)
      : links_(links), recorder_(recorder), slot_mask_(plans_kept - 1), slots_(plans_kept) {}

  // Makes this the current run. Nothing moves until Advance.
  void Load(const Arguments& run) {
    BoundPlan& bound = slots_[run.plan->id & slot_mask_];
    bound_ = &bound;
    buffers_ = {const_cast<std::byte*>(run.input), run.output};
    label_ = run.label;
    if (!bound.skips_set_up || bound.plan_id != run.plan->id || bound.count != run.label.count ||
        bound.route != run.route || run.gate != nullptr) [[unlikely]] {
      return SetUp(*run.plan, run.route, run.peer, run.blocks, run.gate, run.scalar);
    }
    end_iteration_ = bound.slicing.iterations;
    ResetCursors(0);
  }

  // The run that was just loaded, of a message or an alltoallv, is not its operation's first.
  void CountAsContinuation() { extras_.any = extras_.continues = true; }

  // Runs each subgraph for at most one batch. If it `busy_polls`, it looks for a missing frame many
  // times over, and so is already at the entry when the frame comes.
  Outcome Advance(bool busy_polls) {
    busy_polls_ = busy_polls;
    bool moved = false;
    for (Cursor* cursor = cursors_.data(); cursor != unfinished_end_;) {
      moved |= RunBatch(*cursor);
      if (cursor->batch < end_iteration_) {
        ++cursor;
      } else if (--unfinished_end_ != cursor) {
        *cursor = *unfinished_end_;
      }
    }
    if (!unfinished().empty()) return moved ? Outcome::kMoved : Outcome::kBlocked;
    if (extras_.any) [[unlikely]]
      return TearDown(moved);
    CountOperation();
    return Outcome::kDone;
  }

  const std::optional<UnexpectedFrame>& unexpected() const { return unexpected_; }
  // The peers that the last Advance was held up by.
  std::vector<int> AwaitedPeers() const;
  bool HasMovedData() const;
  // "entry #2 RECV_REDUCE, iteration 5 of 32", of a subgraph that is held up.
  std::string Position() const;

 private:
  using Step = BoundPlan::Step;
  using Shape = BoundPlan::Shape;
  using BoundOperand = BoundPlan::BoundOperand;
  using BoundLane = BoundPlan::BoundLane;

  // How far a subgraph has come. A plan is a loop over slices of the data. A subgraph takes a batch
  // of its iterations through each step in turn. A small call has one, so `batch` and `turn` are 0.
  struct Cursor {
    Step* begin;
    Step* end;
    Step* step;      // Where it goes on. It is out of date while handlers run.
    uint64_t batch;  // The batch's first iteration.
    uint32_t turn;   // The iteration within the batch.
    uint32_t turns;  // Iterations in the batch.
    int awaited_peer;
    uint8_t expected;  // Turns of this step whose destination its lane has been told.
    uint8_t landed;    // Turns that are on their way to a device. It is 0 between steps.
    bool has_posted;   // Some SEND of this subgraph has left its source with a link.
  };

  // Runs the rest of the cursor's batch through the step. Returns false if it has to wait.
  // Each is an instance of RunStep, which calls Issue, then Transfer, then Produce.
  using Handler = bool (*)(Executor&, Step&, Cursor&);
  using Handlers = std::array<Handler, BoundPlan::kShapes>;
  // How a table's handlers treat the user's buffers. Each kind falls back to those before it.
  enum class Handling : uint8_t { kCopy, kZeroCopy, kDeviceMemory };
  static const Handlers kCopyHandlers;
  static const Handlers kZeroCopyHandlers;
  static const Handlers kDeviceHandlers;
  static const Handlers kTracingHandlers;  // They wrap another table.

  // One iteration of a step.
  struct Piece {
    Step& step;
    uint32_t turn;
    Extent extent;
  };

  // What only some runs have. SetUp fills it in, and TearDown clears it.
  struct Extras {
    bool any = false;
    bool continues = false;
    bool links_wanted = false;
    bool zero_copy = false;
    bool segment_passed = false;
    int incomplete_peer = kNoRank;
    Gate* gate = nullptr;
    const Handlers* untraced = nullptr;
  };

  void SetUp(const PreparedPlan& plan, Route route, int peer, const BlockLayout* blocks, Gate* gate,
             const Scalar* scalar);
  void SetUpState(const Scalar* scalar);
  void OpenLane(size_t index);
  void ChooseHandlers();
  Outcome TearDown(bool moved);
  Lane* AwaitLink(const BoundLane& lane);
  void CountOperation() {
    for (Counters* peer : bound_->peers) ++peer->operations;
  }
  void ResetCursors(uint64_t first_iteration) {
    Step* const steps = bound_->steps.data();
    Cursor* cursor = cursors_.data();
    for (const Subgraph& subgraph : bound_->plan->subgraphs) {
      cursor->begin = cursor->step = steps + subgraph.begin;
      cursor->end = steps + subgraph.end;
      cursor->batch = first_iteration;
      cursor->turn = 0;
      cursor->awaited_peer = kNoRank;
      cursor->expected = cursor->landed = 0;
      cursor++->has_posted = false;
    }
    unfinished_end_ = cursor;
  }
  std::span<const Cursor> unfinished() const { return {cursors_.data(), unfinished_end_}; }
  uint32_t IndexOf(const Step& step) const {
    return static_cast<uint32_t>(&step - bound_->steps.data());
  }

  // Returns whether anything moved.
  bool RunBatch(Cursor& cursor) {
    cursor.turns = std::min<uint64_t>(bound_->slicing.window, end_iteration_ - cursor.batch);
    const uint32_t first_turn = cursor.turn;
    for (Step* step = cursor.step; step != cursor.end; ++step) {
      if (!(*handlers_)[static_cast<size_t>(step->shape)](*this, *step, cursor)) {
        return std::exchange(cursor.step, step) != step || cursor.turn != first_turn;
      }
    }
    cursor.step = cursor.begin;
    cursor.batch += cursor.turns;
    cursor.awaited_peer = kNoRank;
    return true;
  }

  // The handlers, in executor_steps.h.

  template <Handling kHandling>
  static constexpr Handlers HandlersFor();
  template <Handling kHandling, Shape kShape>
  static bool RunStep(Executor& self, Step& step, Cursor& cursor);
  template <Handling kHandling, Shape kShape>
  bool Issue(Step& step, Cursor& cursor);
  template <Handling kHandling, Shape kShape>
  bool Transfer(const Piece& piece, Cursor& cursor);
  template <Shape kShape>
  void Produce(const Piece& piece, std::byte* const* addresses, bool in_place = false) const;
  void ProduceFurtherBlocks(Piece piece, std::byte** addresses) const;
  Piece PieceOf(Step& step, uint64_t batch, uint32_t turn) const;
  std::byte* AddressOf(const Piece& piece, const BoundOperand& operand) const;
  std::span<std::byte> BytesOf(const Piece& piece, const BoundOperand& operand) const;
  // Null until the frame that is expected is there.
  const Frame* Receive(const BoundLane& from, size_t bytes);
  const Frame* BusyPoll(Lane& lane);
  // Notes the peer that the cursor waits for, and returns false.
  static bool WaitFor(const BoundOperand& lane, Cursor& cursor) {
    cursor.awaited_peer = lane.lane->peer;
    return false;
  }

  // Zero copy, in executor_zero_copy.cc.

  bool FlowAllows(const Step& step, Cursor& cursor);
  bool SendCompleted(const Step& step, Cursor& cursor);
  bool AllCompleted();
  std::optional<bool> IssueWithoutSlot(const Piece& piece, Cursor& cursor);
  std::optional<uint64_t> ProduceInPlace(Piece piece, std::byte** addresses, uint64_t in_place,
                                         Cursor& cursor);

  // A device's stream and memory, in executor_device.cc.

  void EnterSegment(uint64_t segment);
  Outcome AwaitNextSegment(bool moved);
  std::optional<bool> IssueOnDevice(const Piece& piece, Cursor& cursor);
  bool LandBatch(Step& step, Cursor& cursor);

  // Tracing, in executor_reports.cc.

  static bool RunTracedStep(Executor& self, Step& step, Cursor& cursor);

  LinkSet& links_;
  Recorder& recorder_;
  const size_t slot_mask_;
  std::vector<BoundPlan> slots_;  // By the plan's id.

  // The run.
  BoundPlan* bound_ = nullptr;
  const Handlers* handlers_ = &kCopyHandlers;
  std::array<std::byte*, 2> buffers_{};  // By Space.
  Label label_;                          // Its count is that of the step in hand.
  uint64_t end_iteration_ = 0;           // Of the run, or of its segment.
  bool busy_polls_ = false;
  Cursor* unfinished_end_ = nullptr;
  std::optional<UnexpectedFrame> unexpected_;
  Extras extras_;
  Scalar scalar_;
  uint64_t segment_ = 0;
  std::array<std::byte*, 2> first_slot_{};  // Of the staging buffer.

  // These keep their room from one run to the next.
  std::vector<Cursor> cursors_;           // The unfinished ones come first.
  std::vector<uint64_t> send_sequences_;  // For each SEND, ZeroCopy::sent after it last posted.
  std::vector<LocalLane> local_lanes_;
  std::vector<uint64_t> signals_;  // Iterations for which each has been raised.
  struct alignas(64) CacheLine {
    std::array<std::byte, 64> bytes;
  };
  std::vector<CacheLine> scratch_;
};

}  // namespace hccl
