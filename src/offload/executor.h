// The one executor. It runs a launch's subgraphs on lanes, as far as they can go without waiting.
//
// Entries run to completion as they are issued, except a SEND whose source a link has borrowed. So
// flow control only ever has to wait for those.
#pragma once

#include <optional>
#include <vector>

#include "base/shared_heap.h"
#include "offload/local_lane.h"
#include "offload/recorder.h"
#include "transport/link_set.h"

namespace hccl {

class Executor {
 public:
  enum class Outcome : uint8_t { kBlocked, kMoved, kDone };

  // A frame that belongs to another call. It stays unread, and its subgraph stays blocked.
  struct Stray {
    int peer;
    Label expected;
    Label found;
  };

  // A program, bound. What it points to must last until it is done.
  struct Run {
    const Program* program;
    const std::byte* input = nullptr;
    std::byte* output = nullptr;
    const BlockLayout* blocks = nullptr;
    Label label;
    Route route;
    // For a message: it takes the place of the plan's peer, and the label's count that of the
    // plan's.
    int peer = kNoRank;
    Gate* gate = nullptr;  // If set, the run goes by its segments.
  };
  static Run RunOf(const Launch& launch, const Label& label) {
    return {launch.program.get(), launch.input, launch.output, launch.blocks.get(), label,
            launch.route,         kNoRank,      launch.gate};
  }

  Executor(LinkSet& links, Recorder& recorder) : links_(links), recorder_(recorder) {}

  void Start(const Run& run, const Scalar& scalar = {}) {
    program_ = run.program;
    blocks_ = run.blocks;
    buffers_ = {const_cast<std::byte*>(run.input), run.output};
    label_ = run.label;
    route_ = run.route;
    peer_ = run.peer;
    gate_ = run.gate;
    pitch_ = 0;
    scalar_ = scalar;
    const Plan& plan = program_->plan;
    iterations_ = plan.slicing.iterations;
    links_wanted_ = false;
    unsettled_peer_ = kNoRank;
    unfinished_ = plan.subgraphs.size();
    may_lend_ = links_.has_network() || (program_->has_large_frames && SharedHeap::Get().in_use());
    if (blocks_ != nullptr || scalar_.address != nullptr || program_->has_state ||
        cursors_.size() < unfinished_ || lanes_.size() < program_->lanes.size() || may_lend_ ||
        peer_ != kNoRank) {
      Prepare();
    }
    for (size_t i = 0; i < program_->lanes.size(); ++i) OpenLane(i);
    for (size_t i = 0; i < unfinished_; ++i) {
      cursors_[i].Reset(plan.subgraphs[i]);
    }
    if (gate_ != nullptr) [[unlikely]]
      StartSegments();
  }

  // The run that was just started, of a message or an alltoallv, is not its operation's first.
  void CountAsContinuation() { continues_ = true; }

  // Runs each subgraph for at most one batch. If it `lingers`, it looks for a missing frame many
  // times over, and so is already at the entry when the frame comes.
  Outcome Advance(bool lingers) {
    looks_ = lingers && !links_.has_network() ? kLooks : 0;
    return recorder_.trace() == nullptr ? AdvanceUntraced() : AdvanceTraced();
  }

  const std::optional<Stray>& stray() const { return stray_; }
  // The peers that the last Advance was held up by.
  std::vector<int> AwaitedPeers() const;
  bool HasMovedData() const;
  // "entry #2 RECV_REDUCE, iteration 5 of 32", of a subgraph that is held up.
  std::string Position() const;

 private:
  using Instruction = Program::Instruction;
  using Port = Program::Port;

  // They take about as long as a cache line does between distant cores.
  static constexpr int kLooks = 24;

  struct Cursor {
    Subgraph subgraph;
    uint32_t entry = 0;
    uint32_t turn = 0;   // The iteration within the batch.
    uint64_t batch = 0;  // The batch's first iteration.
    int awaited_peer = kNoRank;
    uint16_t expected = 0;  // Turns of this entry whose destination its lane has been told.
    bool lent = false;
    uint8_t landed = 0;  // Turns that are on their way to a device. It is 0 between entries.

    // Field by field: a copy of a fresh temporary would stall on the stores that built it.
    void Reset(const Subgraph& whole) {
      subgraph = whole;
      entry = whole.begin;
      turn = 0;
      batch = 0;
      expected = 0;
      lent = false;
    }
  };

  // One iteration of an entry.
  struct Piece {
    const Instruction& instruction;
    uint32_t turn;
    Extent extent;
    Label label;
  };

  void Prepare();
  void StartSegments();
  void EnterSegment(uint64_t segment);
  Outcome AwaitNextSegment(bool moved);
  // kNoRank for a local lane.
  int PeerOf(size_t lane) const {
    return peer_ != kNoRank || lane >= program_->lanes.size() ? peer_ : program_->lanes[lane].peer;
  }
  void OpenLane(size_t lane) {
    const Program::LaneUse& use = program_->lanes[lane];
    lanes_[lane] = links_.OpenLane(PeerOf(lane), route_ + use.channel, use.sends, use.receives);
  }
  Lane* AwaitLink(size_t lane);
  void CloseLanes();
  void TallyBoundRun();
  Outcome AdvanceUntraced();
  Outcome AdvanceTraced();
  template <bool kTraced>
  Outcome RunSubgraphs();
  template <bool kTraced>
  bool RunBatch(Cursor& cursor);
  void TraceTurns(const Cursor& cursor, uint32_t first_turn);
  bool FlowAllows(Cursor& cursor);
  bool Settled(uint32_t entry, Cursor& cursor);
  bool AllSettled();
  bool Issue(const Instruction& instruction, Cursor& cursor, uint32_t turns);
  std::optional<bool> IssueWithoutSlot(const Piece& piece, Cursor& cursor, uint32_t turns);
  std::optional<bool> IssueOnDevice(const Piece& piece, Cursor& cursor, uint32_t turns);
  bool LandBatch(const Instruction& instruction, Cursor& cursor, uint32_t turns);
  bool Transfer(const Piece& piece, Cursor& cursor);
  std::byte* Receive(const Piece& piece, const Port& from, Lane& lane, size_t bytes,
                     uint32_t& borrowed);
  bool TransferShared(const Piece& piece, std::byte** addresses, uint32_t borrowed, Cursor& cursor);
  void Produce(const Piece& piece, std::byte* const* addresses, bool shared = false) const;
  void ProduceFurtherBlocks(const Piece& piece, std::byte** addresses) const;

  Piece PieceOf(const Instruction& instruction, uint64_t batch, uint32_t turn) const;
  bool IsBeyondItsBlock(const Piece& piece, uint64_t batch) const;
  std::byte* AddressOf(const Piece& piece, const Port& port) const;
  std::span<std::byte> BytesOf(const Piece& piece, const Port& port) const;

  LinkSet& links_;
  Recorder& recorder_;
  const Program* program_ = nullptr;
  const BlockLayout* blocks_ = nullptr;
  std::array<std::byte*, 2> buffers_{};  // By Space.
  Label label_;
  Route route_ = 0;
  int peer_ = kNoRank;
  Scalar scalar_;
  bool may_lend_ = false;
  int looks_ = 0;
  uint64_t iterations_ = 0;  // The end of the run, or of its segment.
  Gate* gate_ = nullptr;
  uint64_t pitch_ = 0;  // As in the gate's segments.
  bool links_wanted_ = false;
  bool continues_ = false;
  int unsettled_peer_ = kNoRank;
  int64_t traced_until_ = 0;  // Where the next entry begins on the timeline.
  std::optional<Stray> stray_;

  // For a run with a gate.
  uint64_t segment_ = 0;
  bool segment_passed_ = false;
  uint64_t segment_offset_ = 0;  // In elements of a block.
  uint64_t all_iterations_ = 0;
  std::array<std::byte*, 2> first_slot_{};

  // These keep their room from one run to the next.
  std::vector<Lane*> lanes_;     // As in the program. One is null until its link has started.
  std::vector<uint64_t> marks_;  // For each SEND, its lane's mark after its last loan.
  std::vector<LocalLane> local_lanes_;
  std::vector<Cursor> cursors_;
  size_t unfinished_ = 0;          // The cursors in front.
  std::vector<uint64_t> signals_;  // Iterations for which each has been raised.
  struct alignas(64) CacheLine {
    std::array<std::byte, 64> bytes;
  };
  std::vector<CacheLine> scratch_;
};

}  // namespace hccl
