// The one executor. It binds a plan, and runs its subgraphs on lanes as far as they can go without
// waiting.
//
// Each step has a handler that was chosen when the run was set up, so a plain run never tests for
// zero copy, a device's memory or tracing. Entries are complete as soon as they are issued, except
// a SEND whose source a link still reads. So flow control only ever has to wait for those.
#pragma once

#include <optional>
#include <vector>

#include "offload/bound_plan_cache.h"
#include "offload/local_lane.h"
#include "offload/shared_run.h"
#include "transport/link_set.h"

namespace hccl {

class Executor {
 public:
  // This frame belongs to another call. It stays unread, and its subgraph stays blocked.
  struct UnexpectedFrame {
    int peer;
    Label expected;
    Label found;
  };

  // With `sharers`, it runs only its worker's share of a large call.
  Executor(LinkSet& links, Recorder& recorder, Sharers* sharers = nullptr, size_t plans_kept = 2)
      : links_(links), recorder_(recorder), sharers_(sharers), bound_plans_(plans_kept) {}

  // Returns the bound plan that serves such a call, or null. Loading a launch may evict it.
  BoundPlan* FindBound(const OpDescriptor& op) { return bound_plans_.Find(op); }

  // These two make a call the current run. Nothing moves until Advance. The buffers and the gate
  // must last until the run is done. All messages of one executor must have one peer.
  void Load(const Launch& launch);
  void Load(BoundPlan& bound, const Call& call, const BlockLayout* blocks, Gate* gate = nullptr) {
    bound_ = &bound;
    buffers_[static_cast<size_t>(Space::kInput)] = const_cast<std::byte*>(call.input);
    buffers_[static_cast<size_t>(Space::kOutput)] = call.output;
    label_.number = call.op.number;
    label_.signature = call.op.signature;
    if (!bound.is_ready || bound.count != call.op.count || gate != nullptr) [[unlikely]]
      SetUp(call, blocks, gate);
    end_iteration_ = bound.iterations;
    unfinished_ = bound.first_cursor;
  }

  // Marks the run as a later part of one operation, so that it is not counted again.
  void CountAsContinuation() { extras_.any = extras_.continues = true; }

  // Runs each subgraph for at most one batch, and returns kBlocked, kMoved or kDone. If it
  // `busy_polls`, it looks for a missing frame many times over, and so is already at the entry when
  // the frame comes.
  Progress Advance(bool busy_polls) {
    busy_polls_ = busy_polls;
    bool moved = false;
    for (Cursor** place = &unfinished_; *place != nullptr;) {
      Cursor& cursor = **place;
      if (!RunBatch(cursor, moved)) [[unlikely]] {
        place = &cursor.next_unfinished;
      } else if (const uint64_t next = cursor.batch + bound_->slicing.window;
                 next < end_iteration_) {
        cursor.batch = next;
        place = &cursor.next_unfinished;
      } else {
        cursor.batch = 0;
        *place = std::exchange(cursor.next_unfinished, cursor.following);
      }
    }
    if (unfinished_ != nullptr) return Unfinished(moved);
    if (extras_.any) [[unlikely]]
      return TearDown(moved);
    CountOperation();
    return Progress::kDone;
  }

  const std::optional<UnexpectedFrame>& unexpected() const { return unexpected_; }
  // Null unless this is the first of several workers that run the call.
  SharedRun* shared_run() const { return extras_.shared_run; }
  // The peers that the last Advance was held up by.
  std::vector<int> AwaitedPeers() const;
  bool HasMovedData() const;
  // "entry #2 RECV_REDUCE, iteration 5 of 32", of a subgraph that is held up.
  std::string Position() const;

 private:
  using Step = BoundPlan::Step;
  using Shape = BoundPlan::Shape;
  using Cursor = BoundPlan::Cursor;
  using BoundOperand = BoundPlan::BoundOperand;
  using BoundLane = BoundPlan::BoundLane;

  // How a table's handlers treat lanes and the user's buffers. The first two copy, and
  // kSharedMemory knows the type of its lanes. The last two fall back to copying.
  enum class Handling : uint8_t { kSharedMemory, kCopy, kZeroCopy, kDeviceMemory };
  // Each handler of a table moves one piece of a step of its shape.
  using Handlers = std::array<BoundPlan::Handler, BoundPlan::kShapes>;
  static const Handlers kSharedMemoryHandlers;
  static const Handlers kCopyHandlers;
  static const Handlers kZeroCopyHandlers;
  static const Handlers kDeviceHandlers;

  // What only some runs have. SetUp fills it in, and TearDown clears it.
  struct Extras {
    bool any = false;
    bool continues = false;
    bool links_wanted = false;
    bool zero_copy = false;
    uint64_t multicast_run = 0;  // For Multicast::Key. It is 0 if the run makes no multicast.
    bool has_posted = false;     // Some SEND has left its source with a link.
    bool segment_passed = false;
    int incomplete_peer = kNoRank;
    Gate* gate = nullptr;
    SharedRun* shared_run = nullptr;
  };

  void SetUp(const Call& call, const BlockLayout* blocks, Gate* gate);
  void StartOtherShares(const Call& call, const BlockLayout* blocks);
  void SetUpState();
  void OpenLanes();
  void OpenLane(size_t index);
  void ChooseHandlers();
  const Handlers& HandlersOfRun() const;
  Progress Unfinished(bool moved) const {
    if (extras_.shared_run != nullptr) moved |= extras_.shared_run->AdvanceGate();
    return moved ? Progress::kMoved : Progress::kBlocked;
  }
  Progress TearDown(bool moved);
  Lane* AwaitLink(const BoundLane& lane);
  void CountOperation() {
    for (Counters* peer : bound_->peers) ++peer->operations;
  }
  uint32_t IndexOf(const Step& step) const {
    return static_cast<uint32_t>(&step - bound_->steps.data());
  }

  // Returns whether the batch has ended, and sets `moved` if any of it has run.
  bool RunBatch(Cursor& cursor, bool& moved) {
    Step* step = cursor.step;
    do {
      if (!step->run(*this, *step, cursor)) [[unlikely]] {
        cursor.awaited_peer = std::exchange(awaited_peer_, kNoRank);
        moved |= std::exchange(turn_moved_, false);
        moved |= std::exchange(cursor.step, step) != step;
        return false;
      }
    } while (++step != cursor.end);
    cursor.step = cursor.begin;
    cursor.awaited_peer = kNoRank;
    return moved = true;
  }
  // Seeks to each remaining piece of the batch, and calls the step's handler for it. A step that
  // has only one piece, and nothing to wait for but its lanes, is given that handler directly.
  static bool RunTurns(Executor& self, Step& step, Cursor& cursor);
  // It wraps RunTurns, and is in executor_reports.cc.
  static bool RunTraced(Executor& self, Step& step, Cursor& cursor);

  // The handlers, in executor_steps.h. MovePiece calls Transfer, which calls Produce.

  template <Handling kHandling>
  static constexpr Handlers HandlersFor();
  template <Handling kHandling, Shape kShape>
  static bool MovePiece(Executor& self, Step& step, Cursor& cursor);
  template <Handling kHandling, Shape kShape>
  bool Transfer(Step& step, const Cursor& cursor);
  template <Shape kShape>
  static void Produce(Step& step, std::byte* const* addresses);
  static void CopyLarge(const Step& step, size_t operand, std::byte* to, const std::byte* from);
  void ProduceFurtherBlocks(Step& step, std::byte** addresses) const;
  std::byte* AddressOf(const BoundOperand& operand) const {
    return buffers_[static_cast<size_t>(operand.space)] + operand.offset;
  }
  std::span<std::byte> BytesOf(const BoundOperand& operand) const {
    return {AddressOf(operand), operand.bytes};
  }
  // Null until the frame that is expected is there.
  template <typename LaneType>
  const Frame* Receive(const BoundLane& from, size_t bytes);
  const Frame* BusyPoll(Lane& lane);
  // Notes the peer that the step waits for, and returns false.
  bool WaitFor(const BoundOperand& lane) {
    awaited_peer_ = lane.lane->peer;
    return false;
  }

  // Zero copy, in executor_zero_copy.cc.

  bool FlowAllows(const Step& step, const Cursor& cursor);
  bool SendCompleted(const Step& step);
  bool AllCompleted();
  std::optional<bool> IssueWithoutSlot(Step& step, Cursor& cursor);
  void PostReceives(Step& step, Cursor& cursor);
  std::optional<uint64_t> ProduceWithZeroCopy(Step& step, const Cursor& cursor,
                                              std::byte** addresses, uint64_t zero_copy);
  bool SendsInPlace(const Step& step, ZeroCopy& to, std::span<const std::byte> bytes) const;
  // These two point destinations at memory that is written anyway, and return a bit for each.
  uint64_t OfferResult(const Step& step, std::byte** addresses) const;
  uint64_t ShareBuffer(const Step& step, const Cursor& cursor, std::byte** addresses,
                       uint64_t offered, bool& is_filled) const;

  // A device's stream and memory, in executor_device.cc.

  void EnterSegment(uint64_t segment);
  Progress AwaitNextSegment(bool moved);
  std::optional<bool> IssueOnDevice(Step& step, Cursor& cursor);
  bool LandBatch(Step& step, Cursor& cursor);

  LinkSet& links_;
  Recorder& recorder_;
  Sharers* const sharers_;
  BoundPlanCache bound_plans_;

  // The run.
  BoundPlan* bound_ = nullptr;
  Cursor* unfinished_ = nullptr;         // The first of a list.
  std::array<std::byte*, 3> buffers_{};  // By Space.
  Label label_;                          // Its count is that of the step in hand.
  uint64_t end_iteration_ = 0;           // Of the run, or of its segment.
  // A handler that has to wait says here for whom, and whether it has first moved some pieces.
  int awaited_peer_ = kNoRank;
  bool turn_moved_ = false;
  bool busy_polls_ = false;
  std::optional<UnexpectedFrame> unexpected_;
  Extras extras_;
  Scalar scalar_;
  uint64_t segment_ = 0;
  std::array<std::byte*, 2> first_slot_{};  // Of the staging buffer.

  // These keep their room from one run to the next.
  std::vector<uint64_t> send_sequences_;  // For each SEND, ZeroCopy::sent after it last posted.
  std::vector<LocalLane> local_lanes_;
  std::vector<uint64_t> signals_;  // Iterations for which each has been raised.
  struct alignas(64) CacheLine {
    std::array<std::byte, 64> bytes;
  };
  std::vector<CacheLine> scratch_;
};

}  // namespace hccl
