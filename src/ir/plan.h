// The compiled form of one rank's part in a collective: subgraphs of work-queue entries. It is what
// the executor runs, the verifier proves and `hccl plan` shows.
//
// A subgraph's entries are the body of a loop over slices. It runs in batches of `window`
// iterations: the first entry for each iteration of the batch, then the second, and so on. That
// order is fixed, so both ends of a lane agree on the order of its frames. Subgraphs interleave
// freely, and no two of them use the same direction of a lane.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/partial_type.h"
#include "ir/collective.h"

namespace hccl {

// Lanes that a collective may use to one peer. The first two are the fastest.
inline constexpr int kChannels = 32;
// A lane to the plan's own rank is local: it takes frames from one subgraph to another, and uses no
// link. Such lanes have channels of their own.
inline constexpr int kLocalChannels = 256;
// Sources, and destinations, of one entry.
inline constexpr int kMaxOperands = 16;
// A multicast's frames share a buffer from this size on. Below it, a copy for each peer costs less
// than keeping track of one buffer's readers.
inline constexpr size_t kMinMulticastBytes = 1 << 10;

// Every opcode but SET and WAIT folds its sources from left to right and stores the result in each
// destination. The opcode names the combination.
enum class Opcode : uint8_t {
  kSend,            // Memory to one lane, unchanged.
  kRecv,            // One lane to memory, unchanged.
  kCopy,            // One source in memory to memory.
  kReduce,          // Several sources in memory to memory.
  kCopySend,        // As kCopy, with lanes among the destinations.
  kReduceSend,      // As kReduce, with lanes among the destinations.
  kRecvCopy,        // One lane to memory, changing the type.
  kRecvSend,        // One lane to lanes, and perhaps to memory.
  kRecvReduce,      // Several sources, lanes among them, to memory.
  kRecvReduceSend,  // The same, with lanes among the destinations.
  kSet,             // Raises `signal` for this iteration.
  kWait,            // Completes once another subgraph has raised `signal` for this iteration.
};

inline constexpr std::array kOpcodeNames = {
    "SEND",      "RECV",      "COPY",        "REDUCE",           "COPY_SEND", "REDUCE_SEND",
    "RECV_COPY", "RECV_SEND", "RECV_REDUCE", "RECV_REDUCE_SEND", "SET",       "WAIT"};
constexpr const char* Name(Opcode opcode) { return kOpcodeNames[static_cast<size_t>(opcode)]; }

enum class Space : uint8_t { kInput, kOutput, kScratch, kLane };

struct Operand {
  // For kInput and kOutput, the first block. For kLane, the peer's rank. For kScratch, the offset
  // in this iteration's scratch, in units of Slicing::slice bytes.
  uint32_t index = 0;
  Space space = Space::kInput;
  // It holds partial results of a reduction, in their own type. The user's buffers never do.
  bool partial = false;
  uint8_t channel = 0;  // For kLane.
  // For kOutput as a destination: the plan does not read it again, so it may bypass the cache.
  bool last_use : 1 = false;
  // For kLane: its frames are in the call's wire format. Each block of one is encoded by itself.
  bool encoded : 1 = false;
  // For a source that is not encoded: it gets the value that it would have had if it were.
  bool quantized : 1 = false;
  // For memory, from one of the entry's blocks to the next. A frame has no gaps.
  uint32_t stride = 1;
};

constexpr bool IsLane(const Operand& operand) { return operand.space == Space::kLane; }

constexpr size_t PartialBytes(const Collective& call) {
  return Reduces(call.kind) ? PartialTypeOf(call.type, call.op).size : SizeOf(call.type);
}

constexpr size_t ElementBytes(const Collective& call, const Operand& operand) {
  return operand.partial ? PartialBytes(call) : SizeOf(call.type);
}
// Of so many elements in one block of the operand.
constexpr uint64_t BytesOf(const Collective& call, const Operand& operand, uint64_t elements) {
  return operand.encoded ? EncodedBytes(call.options.wire, elements)
                         : elements * ElementBytes(call, operand);
}
constexpr const char* TypeName(const Collective& call, const Operand& operand) {
  return operand.partial ? PartialTypeOf(call.type, call.op).name : Name(call.type);
}

// Reading the input of a premultiplied sum changes it, so that is never a plain move.
constexpr bool IsScaled(const Collective& call, Space space) {
  return call.op == ReduceOp::kPreMulSum && space == Space::kInput;
}

inline constexpr int32_t kNoEntry = -1;

struct Wqe {
  Opcode opcode = Opcode::kCopy;

  // Flow control, within one iteration. An entry may otherwise start as soon as the one before it
  // has started. Frames keep their order on a lane regardless.
  bool fence = false;           // Nothing later starts until this is complete.
  bool rx_sync = false;         // Start once all earlier entries that receive are complete.
  bool sync = false;            // Start once all earlier entries are complete.
  int32_t wqe_sync = kNoEntry;  // Start once this entry, an index in Plan::entries, is complete.

  // The entry moves parts [part, part + parts) of `blocks` blocks, as one frame on each
  // of its lanes. `blocks` exceeds 1 only in plans whose entries all move one part.
  uint32_t part = 0;
  uint32_t parts = 1;
  uint32_t blocks = 1;

  // In Plan::operands: the sources, then the destinations. At most one destination is memory, and
  // it comes first. All destinations are partial, or none. A kInput source of premulsum is
  // multiplied by the rank's scalar.
  uint32_t first_operand = 0;
  uint8_t sources = 0;
  uint8_t destinations = 0;
  // The fold includes every rank, so an average divides it now.
  bool completes : 1 = false;
  // It takes a reduce kernel. Other entries move their bytes unchanged.
  bool computes : 1 = false;
  // A peer on the same host may read what it sends where that lies: the source of a SEND, or else
  // the destination in the output. The latter may last until the run ends.
  bool zero_copy : 1 = false;
  // Several peers get the same bytes, so those on this host read them from one buffer.
  bool multicast : 1 = false;
  // A multicast SEND of the bytes that the entry before it has sent, which need not be written
  // again.
  bool repeats : 1 = false;
  // The destinations that are not encoded get the values that the receiver of an encoded one gets.
  bool quantizes : 1 = false;

  uint32_t signal = 0;  // For kSet and kWait.
};
static_assert(std::is_trivially_copyable_v<Wqe> && sizeof(Wqe) == 32);

// Whether peers may read the entry's stored result in place.
constexpr bool OffersResult(const Wqe& entry) {
  return entry.zero_copy && entry.opcode != Opcode::kSend;
}

// The blocks from an operand's first to its last, with those in between that it skips.
constexpr uint64_t ReachOf(const Wqe& entry, const Operand& operand) {
  return uint64_t{entry.blocks - 1} * operand.stride + 1;
}

// Entries [begin, end) of the plan.
struct Subgraph {
  uint32_t begin = 0;
  uint32_t end = 0;
};

// Elements of a block.
struct Extent {
  uint64_t offset;
  uint64_t length;

  bool operator==(const Extent&) const = default;
};

// How blocks are cut. Each iteration takes the next `parts` slices of every block, so the last one
// may have short or empty parts; their frames are sent all the same.
//
// In alltoallv each block has its own count: an entry takes that of its input or output block, and
// skips the iterations beyond IterationsFor(count).
struct Slicing {
  uint64_t slice = 1;  // Elements in one part in one iteration. With 0, all frames are empty.
  uint32_t parts = 1;
  uint32_t window = 1;  // Iterations in a batch.
  uint64_t iterations = 1;
  // The limits within which `For` chooses a slice: what fills a slot, and what fills a cache line.
  uint32_t largest = 1;
  uint32_t line = 1;
  // A slice is a multiple of this, so that a wire format groups the same values on every hop.
  uint32_t grain = 1;

  // Equal slices, of whole cache lines where that leaves no part without work. Both ends of a lane
  // call it with the same count. The tests for 1 spare a small call its divisions.
  Slicing For(uint64_t count) const {
    Slicing cut = *this;
    cut.slice = largest;
    cut.iterations = cut.IterationsFor(count);
    const uint64_t slices = cut.iterations * parts;
    uint64_t even = std::max<uint64_t>(slices == 1 ? count : (count + slices - 1) / slices, 1);
    if (even > uint64_t{line} * parts) even = (even + line - 1) & ~uint64_t{line - 1};
    cut.slice = std::min<uint64_t>((even + grain - 1) & ~uint64_t{grain - 1}, largest);
    if (cut.iterations > 1) cut.iterations = cut.IterationsFor(count);
    return cut;
  }

  uint64_t IterationsFor(uint64_t count) const {
    // The first test spares a small call the division.
    return count <= slice * parts || slice == 0 ? 1 : (count - 1) / (slice * parts) + 1;
  }

  Extent ExtentOf(const Wqe& entry, uint64_t iteration, uint64_t count) const {
    const uint64_t offset = std::min((iteration * parts + entry.part) * slice, count);
    return {offset, std::min(entry.parts * slice, count - offset)};
  }
};

struct Plan {
  Collective call;  // In a cached plan, the count is that of the size class, and not a call's own.
  int rank = 0;
  int ranks = 1;
  const char* algorithm = "";

  std::vector<Wqe> entries;
  std::vector<Operand> operands;
  std::vector<Subgraph> subgraphs;
  Slicing slicing;
  // Scratch for one iteration, in units of `slicing.slice` bytes. A chunk takes SizeOf(type) units.
  // Each iteration of a batch has its own, and is done with it before the next batch starts.
  uint32_t scratch_units = 0;
  uint32_t signals = 0;
  uint32_t local_slots = 0;  // Frames that each local lane holds.

  // A message to oneself goes from one plan to another, and so takes a link.
  bool IsLocal(const Operand& operand) const {
    return IsLane(operand) && std::cmp_equal(operand.index, rank) && call.kind != Kind::kSendRecv;
  }
  std::span<const Operand> Sources(const Wqe& entry) const {
    return {operands.data() + entry.first_operand, entry.sources};
  }
  std::span<const Operand> Destinations(const Wqe& entry) const {
    return {operands.data() + entry.first_operand + entry.sources, entry.destinations};
  }
  // Whether the entry takes a kernel of the wire format.
  bool UsesCodec(const Wqe& entry) const {
    const auto uses = [](const Operand& operand) { return operand.encoded || operand.quantized; };
    return entry.quantizes || std::ranges::any_of(Sources(entry), uses) ||
           std::ranges::any_of(Destinations(entry), uses);
  }
  bool SendsEncoded(const Wqe& entry) const {
    return std::ranges::any_of(Destinations(entry), [](const Operand& to) { return to.encoded; });
  }
  // It is not for alltoallv, whose blocks have counts of their own.
  uint64_t FrameBytes(const Wqe& entry, const Operand& lane, uint64_t iteration) const {
    return entry.blocks *
           BytesOf(call, lane, slicing.ExtentOf(entry, iteration, call.count).length);
  }
  bool SpansBlocks() const {
    return std::any_of(entries.begin(), entries.end(),
                       [](const Wqe& entry) { return entry.blocks > 1; });
  }
  uint64_t ScratchBytes(const Slicing& cut) const {
    const bool fixed = call.kind != Kind::kAllToAllV;
    return cut.slice * scratch_units *
           (fixed ? std::min<uint64_t>(cut.window, cut.iterations) : cut.window);
  }
  uint64_t ScratchBytes() const { return ScratchBytes(slicing); }

  // A plan serves every count of its size class. Only the slicing differs between them.
  Slicing SlicingFor(uint64_t count) const {
    return call.kind == Kind::kAllToAllV ? slicing : slicing.For(count);
  }
  void SetCount(uint64_t count) {
    slicing = SlicingFor(count);
    call.count = count;
  }
};

}  // namespace hccl
