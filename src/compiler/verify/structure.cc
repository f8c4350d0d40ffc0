// The rules that a plan can be held to without running it. A function that returns text returns the
// rule that is broken, or null.
#include <algorithm>

#include "compiler/verify/checks.h"
#include "compiler/verify/layout.h"

namespace hccl {
namespace {

const char* PlanFault(const Job& job, const Plan& plan) {
  const Slicing& slicing = plan.slicing;
  const Slicing& agreed = job.plans[0].slicing;
  if (slicing.slice == 0 || slicing.parts == 0 || slicing.window == 0) return "has empty slicing";
  if (slicing.slice != agreed.slice || slicing.parts != agreed.parts ||
      slicing.window != agreed.window) {
    return "slices differently from rank 0";
  }
  if (plan.call.kind != Kind::kAllToAllV &&
      slicing.iterations != slicing.IterationsFor(plan.call.count)) {
    return "has the wrong number of iterations for its count";
  }
  const uint64_t batch = plan.call.kind == Kind::kAllToAllV
                             ? slicing.window
                             : std::min<uint64_t>(slicing.window, slicing.iterations);
  if (plan.ScratchBytes() < batch * slicing.slice * plan.scratch_units) {
    return "has too little scratch for a batch";
  }
  uint32_t covered = 0;
  for (const Subgraph& subgraph : plan.subgraphs) {
    if (subgraph.begin != covered || subgraph.end < covered) return "has misplaced subgraphs";
    covered = subgraph.end;
  }
  if (covered != plan.entries.size()) return "has subgraphs that do not cover its entries";
  for (const Wqe& entry : plan.entries) {
    if (size_t{entry.first_operand} + entry.sources + entry.destinations > plan.operands.size()) {
      return "refers to operands that it does not have";
    }
  }
  return nullptr;
}

bool ChangesBytes(const Plan& plan, const Wqe& entry) {
  const Operand& source = plan.Sources(entry)[0];
  const std::span<const Operand> destinations = plan.Destinations(entry);
  return entry.sources > 1 || IsScaled(plan.call, source.space) || Divides(plan, entry) ||
         plan.UsesCodec(entry) ||
         std::any_of(destinations.begin(), destinations.end(), [&](const Operand& destination) {
           return destination.partial != source.partial;
         });
}

bool OpcodeFits(const Plan& plan, const Wqe& entry) {
  const std::span<const Operand> sources = plan.Sources(entry);
  const std::span<const Operand> destinations = plan.Destinations(entry);
  const bool receives = AnyLane(sources);
  const bool sends = AnyLane(destinations);
  if (entry.opcode == Opcode::kSend || entry.opcode == Opcode::kRecv) {
    return sources.size() == 1 && destinations.size() == 1 && receives != sends &&
           sends == (entry.opcode == Opcode::kSend) && !entry.computes;
  }
  static constexpr Opcode kOpcodes[2][2][2] = {
      {{Opcode::kCopy, Opcode::kCopySend}, {Opcode::kReduce, Opcode::kReduceSend}},
      {{Opcode::kRecvCopy, Opcode::kRecvSend}, {Opcode::kRecvReduce, Opcode::kRecvReduceSend}}};
  return entry.opcode == kOpcodes[receives][sources.size() > 1][sends];
}

// Checks one rank's entries in turn, and remembers which subgraph took each lane and scratch unit.
class PlanChecker {
 public:
  PlanChecker(const Job& job, const Plan& plan)
      : job_(job),
        plan_(plan),
        layout_(plan),
        lane_users_(size_t{2} * (kChannels * plan.ranks + kLocalChannels), kNoEntry),
        scratch_users_(plan.scratch_units, kNoEntry),
        setters_(plan.signals, kNoEntry) {}

  Status Check() {
    for (const Subgraph& subgraph : plan_.subgraphs) {
      begin_ = static_cast<int32_t>(subgraph.begin);
      for (index_ = begin_; index_ < static_cast<int32_t>(subgraph.end); ++index_) {
        if (const char* fault = EntryFault(plan_.entries[index_])) {
          return Counterexample("malformed plan: an entry %s\n  %s%s", fault, Show(index_),
                                rival_ == kNoEntry ? "" : "\n  " + Show(rival_));
        }
      }
    }
    return OkStatus();
  }

 private:
  std::string Show(int32_t index) const {
    return job_.Show({plan_.rank, static_cast<uint32_t>(index)});
  }

  const char* EntryFault(const Wqe& entry) {
    if (entry.wqe_sync != kNoEntry && (entry.wqe_sync < begin_ || entry.wqe_sync >= index_)) {
      return "waits for one that is not earlier in its subgraph";
    }
    if (IsSignal(entry)) return SignalFault(entry);
    if (entry.sources == 0 || entry.sources > kMaxOperands || entry.destinations == 0 ||
        entry.destinations > kMaxOperands) {
      return "has too few or too many operands";
    }
    if (entry.parts == 0 || uint64_t{entry.part} + entry.parts > plan_.slicing.parts ||
        entry.blocks == 0 || (spans_blocks_ && entry.parts > 1)) {
      return "names parts that are out of bounds";
    }
    if (!entry.computes && ChangesBytes(plan_, entry)) return "needs a kernel and does not say so";
    if (!OpcodeFits(plan_, entry)) return "has an opcode that does not describe it";

    for (const Operand& source : plan_.Sources(entry)) {
      if (const char* fault = OperandFault(entry, source, /*written=*/false)) return fault;
    }
    const std::span<const Operand> destinations = plan_.Destinations(entry);
    for (const Operand& destination : destinations) {
      if (const char* fault = OperandFault(entry, destination, /*written=*/true)) return fault;
    }
    for (const Operand& destination : destinations) {
      for (const Operand* other = destinations.data(); other != &destination; ++other) {
        if (IsLane(*other) && IsLane(destination) && other->index == destination.index) {
          return "sends on two channels of one peer";
        }
      }
    }
    if (!std::all_of(destinations.begin() + 1, destinations.end(), IsLane)) {
      return "has memory as a destination other than the first";
    }
    if (OffersResult(entry) && (destinations[0].space != Space::kOutput || entry.blocks > 1)) {
      return "lets a peer read what is not one range of the output";
    }
    if (entry.repeats && !MayRepeat(entry)) return "repeats what is not a multicast of its size";
    if (OverlapsInPart(entry)) return "writes over part of a source";
    return plan_.call.kind == Kind::kAllToAllV ? CountFault(entry) : nullptr;
  }

  bool MayRepeat(const Wqe& entry) const {
    if (entry.opcode != Opcode::kSend || !entry.multicast || index_ == begin_) return false;
    const Wqe& previous = plan_.entries[index_ - 1];
    return previous.multicast && !IsSignal(previous) && previous.part == entry.part &&
           previous.parts == entry.parts && previous.blocks == entry.blocks &&
           plan_.Destinations(previous)[0].partial == plan_.Destinations(entry)[0].partial;
  }

  const char* SignalFault(const Wqe& entry) {
    if (entry.signal >= plan_.signals) return "names a signal that is out of bounds";
    if (entry.sources != 0 || entry.destinations != 0) return "has operands beside its signal";
    if (entry.opcode == Opcode::kWait) return nullptr;
    rival_ = std::exchange(setters_[entry.signal], index_);
    return rival_ != kNoEntry ? "sets the same signal as another" : nullptr;
  }

  const char* OperandFault(const Wqe& entry, const Operand& operand, bool written) {
    const bool in_buffer = operand.space == Space::kInput || operand.space == Space::kOutput;
    if ((operand.partial && in_buffer) ||
        (written && operand.partial != plan_.Destinations(entry)[0].partial)) {
      return "has an operand of the wrong type";
    }
    if (operand.stride != 1 && (operand.stride == 0 || entry.blocks == 1 || IsLane(operand))) {
      return "has a stride that it cannot have";
    }
    if (IsLane(operand)) return LaneFault(operand, written);
    if (!in_buffer) return ScratchFault(entry, operand);

    const BlockCounts blocks = BlocksOf(plan_.call, plan_.rank, plan_.ranks);
    const bool input = operand.space == Space::kInput;
    if (std::cmp_greater(operand.index + ReachOf(entry, operand),
                         input ? blocks.input : blocks.output)) {
      return "goes out of bounds in the caller's buffer";
    }
    return input && written ? "writes to the input" : nullptr;
  }

  const char* LaneFault(const Operand& lane, bool written) {
    const bool local = plan_.IsLocal(lane);
    if (int64_t{lane.index} >= plan_.ranks || (lane.channel >= kChannels && !local)) {
      return "uses a lane that does not exist";
    }
    const size_t number = (local ? plan_.ranks : lane.index) * kChannels + lane.channel;
    int32_t& user = lane_users_[number * 2 + (written ? 1 : 0)];
    if (user == index_) return "uses one direction of a lane twice";
    return Take(user) ? nullptr : "shares one direction of a lane with another subgraph";
  }

  // A signal orders only one iteration, so it could not keep the next batch off shared scratch.
  const char* ScratchFault(const Wqe& entry, const Operand& scratch) {
    const uint64_t size = ElementBytes(plan_.call, scratch);
    const uint64_t alignment = std::min<uint64_t>(size, 8);
    const uint64_t end = scratch.index + size * ReachOf(entry, scratch) * entry.parts;
    if (end > plan_.scratch_units) return "goes out of bounds in scratch";
    const Slicing& slicing = plan_.slicing;
    if (scratch.index * slicing.slice % alignment != 0 ||
        (slicing.window > 1 && plan_.scratch_units * slicing.slice % alignment != 0)) {
      return "uses scratch that is not aligned to its type";
    }
    for (uint64_t unit = scratch.index; unit < end; ++unit) {
      if (!Take(scratch_users_[unit])) return "shares scratch with another subgraph";
    }
    return nullptr;
  }

  bool Take(int32_t& user) {
    if (user != kNoEntry && user < begin_) {
      rival_ = user;
      return false;
    }
    user = index_;
    return true;
  }

  bool OverlapsInPart(const Wqe& entry) const {
    const Operand& destination = plan_.Destinations(entry)[0];
    if (IsLane(destination)) return false;
    const Cells written = layout_.CellsOf(entry, destination);
    const std::span<const Operand> sources = plan_.Sources(entry);
    return std::any_of(sources.begin(), sources.end(), [&](const Operand& source) {
      if (IsLane(source)) return false;
      const Cells read = layout_.CellsOf(entry, source);
      return read != written && read.begin < written.end && written.begin < read.end;
    });
  }

  const char* CountFault(const Wqe& entry) const {
    const uint64_t count = job_.CountOf({plan_.rank, static_cast<uint32_t>(index_)});
    bool counted = false;
    for (const auto operands : {plan_.Sources(entry), plan_.Destinations(entry)}) {
      for (const Operand& operand : operands) {
        if (IsLane(operand) || operand.space == Space::kScratch) continue;
        counted = true;
        if (entry.blocks > 1 ||
            job_.BlockCount(plan_.rank, operand.space, operand.index) != count) {
          return "mixes blocks whose counts differ";
        }
      }
    }
    return counted ? nullptr : "has no block to take its count from";
  }

  const Job& job_;
  const Plan& plan_;
  const Layout layout_;
  const bool spans_blocks_ = plan_.SpansBlocks();
  // The latest entry to use each.
  std::vector<int32_t> lane_users_;
  std::vector<int32_t> scratch_users_;
  std::vector<int32_t> setters_;
  int32_t begin_ = 0;  // Of the current subgraph.
  int32_t index_ = 0;
  int32_t rival_ = kNoEntry;  // The other entry in a fault that takes two.
};

}  // namespace

Status CheckStructure(const Job& job) {
  for (int rank = 0; rank < job.ranks(); ++rank) {
    const Plan& plan = job.plans[rank];
    const char* fault = plan.rank != rank || plan.ranks != job.ranks()
                            ? "has the plan of another rank"
                            : PlanFault(job, plan);
    if (fault != nullptr) return Counterexample("malformed plan: rank %d %s", rank, fault);
    HCCL_RETURN_IF_ERROR(PlanChecker(job, plan).Check());
  }
  return OkStatus();
}

}  // namespace hccl
