#include "compiler/verify/fault.h"

#include <algorithm>

namespace hccl {
namespace {

// Applies `change` to entries in turn, until it says that it has changed one.
template <typename Change>
std::optional<std::string> ChangeOneEntry(Job& job, Change change) {
  for (Plan& plan : job.plans) {
    for (uint32_t i = 0; i < plan.entries.size(); ++i) {
      const std::string original = job.Show({plan.rank, i});
      if (change(plan, plan.entries[i])) {
        return FormatText("%s\n  became %s", original, job.Show({plan.rank, i}));
      }
    }
  }
  return std::nullopt;
}

std::span<Operand> SourcesOf(Plan& plan, const Wqe& entry) {
  return std::span(plan.operands).subspan(entry.first_operand, entry.sources);
}

bool DropDependency(Plan& /*plan*/, Wqe& entry) {
  if (entry.wqe_sync == kNoEntry && !entry.rx_sync && !entry.sync && !entry.fence) return false;
  entry.wqe_sync = kNoEntry;
  entry.rx_sync = entry.sync = entry.fence = false;
  return true;
}

// Reads another block of the input, or else another part, or else the output, which a send lacks.
bool ReadWrongChunk(Plan& plan, Wqe& entry) {
  const std::span sources = SourcesOf(plan, entry);
  const auto source = std::find_if(sources.begin(), sources.end(), [](const Operand& operand) {
    return operand.space == Space::kInput;
  });
  if (source == sources.end()) return false;
  const BlockCounts blocks = BlocksOf(plan.call, plan.rank, plan.ranks);
  const auto block_choices = static_cast<uint32_t>(blocks.input - ReachOf(entry, *source) + 1);
  const uint32_t part_choices = plan.slicing.parts - entry.parts + 1;
  if (block_choices > 1) {
    source->index = (source->index + 1) % block_choices;
  } else if (part_choices > 1) {
    entry.part = (entry.part + 1) % part_choices;
  } else if ((blocks.output > 0 && !plan.call.in_place) || plan.call.kind == Kind::kSendRecv) {
    source->space = Space::kOutput;
  } else {
    return false;
  }
  return true;
}

bool RepeatOtherData(Plan& plan, Wqe& entry) {
  if (&entry == plan.entries.data() || entry.opcode != Opcode::kSend || entry.repeats) return false;
  Wqe& previous = *(&entry - 1);
  if (previous.opcode != Opcode::kSend ||
      (previous.part == entry.part &&
       plan.Sources(previous)[0].index == plan.Sources(entry)[0].index)) {
    return false;
  }
  previous.multicast = entry.multicast = entry.repeats = true;
  return true;
}

std::optional<std::string> ReceiveFirst(Job& job) {
  bool changed = false;
  for (Plan& plan : job.plans) {
    const auto receives = [&](const Wqe& entry) { return AnyLane(plan.Sources(entry)); };
    for (const Subgraph& subgraph : plan.subgraphs) {
      const auto begin = plan.entries.begin() + subgraph.begin;
      const auto end = plan.entries.begin() + subgraph.end;
      const auto send = std::find_if(
          begin, end, [&](const Wqe& entry) { return AnyLane(plan.Destinations(entry)); });
      if (send == end) continue;
      const auto receive = std::find_if(send + 1, end, receives);
      if (receive == end) continue;
      std::rotate(send, receive, receive + 1);
      // The entries have new indices, so those from here on simply run one at a time.
      std::for_each(send, end, [](Wqe& entry) {
        entry.wqe_sync = kNoEntry;
        entry.sync = true;
      });
      changed = true;
    }
  }
  if (!changed) return std::nullopt;
  return "in each subgraph, the receive after the first send now comes before it";
}

std::optional<std::string> NarrowPartials(Job& job) {
  const Collective& call = job.plans[0].call;
  bool changed = false;
  for (Plan& plan : job.plans) {
    for (Operand& operand : plan.operands) changed |= std::exchange(operand.partial, false);
  }
  if (!changed || PartialBytes(call) == SizeOf(call.type)) return std::nullopt;
  return FormatText("partial results are now kept in %s", Name(call.type));
}

bool ExpectExactFrame(Plan& plan, Wqe& entry) {
  for (Operand& source : SourcesOf(plan, entry)) {
    if (!source.encoded) continue;
    source.encoded = false;
    return true;
  }
  return false;
}

bool AddExactTerm(Plan& plan, Wqe& entry) {
  for (Operand& source : SourcesOf(plan, entry)) {
    if (!source.quantized) continue;
    source.quantized = false;
    return true;
  }
  return false;
}

bool KeepExactResult(Plan& /*plan*/, Wqe& entry) {
  if (!entry.quantizes) return false;
  entry.quantizes = false;
  return true;
}

bool OfferEncodedResult(Plan& plan, Wqe& entry) {
  if (!plan.SendsEncoded(entry) || plan.Destinations(entry)[0].space != Space::kOutput)
    return false;
  return entry.zero_copy = true;
}

bool MulticastEncoded(Plan& plan, Wqe& entry) {
  if (!plan.SendsEncoded(entry) || entry.destinations == 1) return false;
  return entry.multicast = true;
}

// Slices that are sized for encoded frames would overflow, so the slots grow too.
std::optional<std::string> MakeHopsExact(Job& job) {
  if (!Encodes(job.plans[0].call)) return std::nullopt;
  job.target.slot_bytes *= 8;
  for (Plan& plan : job.plans) {
    for (Operand& operand : plan.operands) operand.encoded = false;
  }
  return "no lane is encoded now";
}

std::optional<std::string> Reslice(Job& job, uint64_t slice) {
  if (!Encodes(job.plans[0].call)) return std::nullopt;
  for (Plan& plan : job.plans) {
    plan.slicing.slice = slice;
    plan.slicing.iterations = plan.slicing.IterationsFor(plan.call.count);
  }
  return FormatText("slices now have %d values", slice);
}

}  // namespace

std::optional<std::string> Inject(Fault fault, Job& job) {
  const Slicing& slicing = job.plans[0].slicing;
  switch (fault) {
    case Fault::kDroppedDependency:
      return ChangeOneEntry(job, DropDependency);
    case Fault::kWrongChunk:
      return ChangeOneEntry(job, ReadWrongChunk);
    case Fault::kCyclicWait:
      return ReceiveFirst(job);
    case Fault::kNarrowPartials:
      return NarrowPartials(job);
    case Fault::kFalseMulticast:
      return ChangeOneEntry(job, RepeatOtherData);
    case Fault::kMismatchedFormat:
      return ChangeOneEntry(job, ExpectExactFrame);
    case Fault::kExactHops:
      return MakeHopsExact(job);
    case Fault::kOversizedSlices:
      return Reslice(job, 2 * uint64_t{slicing.largest});
    case Fault::kSplitGroups:
      return Reslice(job, slicing.slice - kWireGroup / 2);
    case Fault::kUnquantizedResult:
      return ChangeOneEntry(job, KeepExactResult);
    case Fault::kUnquantizedTerm:
      return ChangeOneEntry(job, AddExactTerm);
    case Fault::kEncodedZeroCopy:
      return ChangeOneEntry(job, OfferEncodedResult);
    case Fault::kEncodedMulticast:
      return ChangeOneEntry(job, MulticastEncoded);
  }
  return std::nullopt;
}

}  // namespace hccl
