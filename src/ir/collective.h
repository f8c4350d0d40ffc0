// A call as a value: everything that shapes its plan, and nothing about where its buffers are.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>

#include "base/data_type.h"
#include "base/label.h"
#include "base/wire_format.h"

namespace hccl {

enum class Kind : uint8_t {
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kAllToAllV,
  kBroadcast,
  kReduce,
  kGather,
  kScatter,
  kSendRecv,
  kBarrier,
};

inline constexpr std::array kKindNames = {"allreduce", "allgather", "reducescatter", "alltoall",
                                          "alltoallv", "broadcast", "reduce",        "gather",
                                          "scatter",   "sendrecv",  "barrier"};
constexpr const char* Name(Kind kind) { return kKindNames[static_cast<size_t>(kind)]; }

inline constexpr int kNoRank = -1;
// A root has to fit in a label.
inline constexpr int kMaxRanks = 1 << 19;

// What a caller may choose for one call. compiler/options.h makes and reads them.
struct CollectiveOptions {
  WireFormat wire = WireFormat::kExact;
  uint8_t wire_tier = 0;   // The hops within a group of the tier before this one stay exact.
  uint16_t algorithm = 0;  // One more than its place among the names, or 0 to select one.

  constexpr uint16_t Pack() const {
    return static_cast<uint16_t>(static_cast<int>(wire) | wire_tier << 3 | algorithm << 7);
  }
  static constexpr CollectiveOptions Unpack(uint16_t bits) {
    return {static_cast<WireFormat>(bits & 7), static_cast<uint8_t>(bits >> 3 & 15),
            static_cast<uint16_t>(bits >> 7)};
  }
  bool operator==(const CollectiveOptions&) const = default;
};

// A buffer is one block of `count` elements, or one such block for each rank.
struct Collective {
  // Elements in a block. It is 0 for a barrier, and for alltoallv, whose counts bind at launch.
  uint64_t count = 0;
  int32_t root = 0;
  int32_t to = kNoRank;    // For kSendRecv: who gets the input.
  int32_t from = kNoRank;  // For kSendRecv: who fills the output.
  Kind kind = Kind::kAllReduce;
  DataType type = DataType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  // The smaller buffer is this rank's block of the larger. Ranks may differ in this.
  bool in_place = false;
  CollectiveOptions options;

  bool operator==(const Collective&) const = default;
};

constexpr bool Encodes(const Collective& call) { return call.options.wire != WireFormat::kExact; }

constexpr bool Reduces(Kind kind) {
  return kind == Kind::kAllReduce || kind == Kind::kReduceScatter || kind == Kind::kReduce;
}

constexpr bool AllRanksGetTheSame(Kind kind) {
  return kind == Kind::kAllReduce || kind == Kind::kAllGather || kind == Kind::kBroadcast;
}

constexpr bool HasWireFormats(Kind kind) {
  return kind != Kind::kBarrier && kind != Kind::kSendRecv;
}

// The largest count of those that share a plan with `count`. There are eight classes to an octave.
constexpr uint64_t SizeClassOf(uint64_t count) {
  const uint64_t low_bits = (uint64_t{1} << std::bit_width(count >> 4)) - 1;
  return (count + low_bits) & ~low_bits;
}

constexpr bool HasRoot(Kind kind) { return kind >= Kind::kBroadcast && kind <= Kind::kScatter; }

// Blocks in a rank's buffers; 0 for a buffer that the rank does not use.
struct BlockCounts {
  int input;
  int output;
};

constexpr BlockCounts BlocksOf(const Collective& call, int rank, int ranks) {
  const int at_root = rank == call.root ? 1 : 0;
  switch (call.kind) {
    case Kind::kAllReduce:
    case Kind::kBarrier:
      return {1, 1};
    case Kind::kAllGather:
      return {1, ranks};
    case Kind::kReduceScatter:
      return {ranks, 1};
    case Kind::kAllToAll:
    case Kind::kAllToAllV:
      return {ranks, ranks};
    case Kind::kBroadcast:
      return {at_root, 1};
    case Kind::kReduce:
      return {1, at_root};
    case Kind::kGather:
      return {1, at_root * ranks};
    case Kind::kScatter:
      return {at_root * ranks, 1};
    case Kind::kSendRecv:
      return {call.to == kNoRank ? 0 : 1, call.from == kNoRank ? 0 : 1};
  }
  return {0, 0};
}

// In place, the block of the larger buffer at which each buffer starts.
struct Aliasing {
  int input_block = 0;
  int output_block = 0;
};

constexpr Aliasing AliasingOf(const BlockCounts& blocks, int rank) {
  return {blocks.input < blocks.output ? rank : 0, blocks.output < blocks.input ? rank : 0};
}

// The fields of Label::signature. The kind comes first.
inline constexpr int kTypeShift = 4;
inline constexpr int kPathShift = 8;
inline constexpr int kOpShift = 9;
inline constexpr int kRootShift = 13;
static_assert(uint64_t{kMaxRanks} << kRootShift == uint64_t{1} << 32);
// Alltoallv has no operation, and its field says that the counts are read when the call runs.
inline constexpr uint32_t kDynamicCounts = 1U << kOpShift;
// The data goes from GPU to GPU, and the frames only keep the ranks in step.
inline constexpr uint32_t kBetweenDevices = 1U << kPathShift;
static_assert(kDataTypeNames.size() <= 1U << (kPathShift - kTypeShift));

// Label::count holds the packed options above the count, which no buffer is large enough to reach.
inline constexpr int kOptionsShift = 48;
constexpr uint64_t LabelledCount(uint64_t count, uint16_t options) {
  return count | uint64_t{options} << kOptionsShift;
}
constexpr uint64_t CountOf(const Label& label) {
  return label.count % (uint64_t{1} << kOptionsShift);
}
constexpr CollectiveOptions OptionsOf(const Label& label) {
  return CollectiveOptions::Unpack(static_cast<uint16_t>(label.count >> kOptionsShift));
}

// A label holds all of a call on which ranks must agree, so a wrong frame shows the peer's call.
constexpr Label LabelOf(const Collective& call, uint32_t number) {
  return {.count = LabelledCount(call.count, call.options.Pack()),
          .number = number,
          .signature = static_cast<uint32_t>(call.kind) |
                       static_cast<uint32_t>(call.type) << kTypeShift |
                       static_cast<uint32_t>(call.op) << kOpShift |
                       static_cast<uint32_t>(call.root) << kRootShift};
}
constexpr Kind KindOf(const Label& label) {
  return static_cast<Kind>(label.signature % (1U << kTypeShift));
}

// The inverse of LabelOf. Alltoallv's flag for dynamic counts is no part of the result.
constexpr Collective CallOf(const Label& label) {
  const auto field = [&](int from, int to) { return (label.signature & ((1U << to) - 1)) >> from; };
  const Kind kind = KindOf(label);
  return {.count = CountOf(label),
          .root = static_cast<int32_t>(label.signature >> kRootShift),
          .kind = kind,
          .type = static_cast<DataType>(field(kTypeShift, kPathShift)),
          .op = static_cast<ReduceOp>(Reduces(kind) ? field(kOpShift, kRootShift) : 0),
          .options = OptionsOf(label)};
}

// "1024 float32".
std::string DescribeData(const Label& label);
// "allreduce(1024 float32, sum)".
std::string Describe(const Label& label);
inline std::string Describe(const Collective& call) { return Describe(LabelOf(call, 0)); }

}  // namespace hccl
