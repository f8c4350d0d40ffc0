// What hccl-perf can run: collectives, types and operations under nccl-tests' names, and one call
// bound to its buffers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "hccl/hccl.h"
#include "ir/collective.h"

namespace hccl::perf {

// Whether the input, or the output, is one block for each rank.
constexpr bool ScattersInput(Kind c) {
  using enum Kind;
  return c == kReduceScatter || c == kScatter || c == kAllToAll || c == kAllToAllV;
}
constexpr bool GathersOutput(Kind c) {
  using enum Kind;
  return c == kAllGather || c == kGather || c == kAllToAll || c == kAllToAllV;
}
constexpr size_t Blocks(Kind c, int ranks) {
  return ScattersInput(c) || GathersOutput(c) ? ranks : 1;
}

// Returns the share of the size that crosses a rank's link, which is busbw divided by algbw.
constexpr double BusFactor(Kind c, int ranks) {
  const double to_others = (ranks - 1.0) / ranks;
  if (c == Kind::kAllReduce) return 2 * to_others;
  return ScattersInput(c) || GathersOutput(c) ? to_others : 1;
}

struct Type {
  const char* name;
  const char* alias;
  hcclDataType_t id;
  size_t size;
  bool is_signed;
  int mantissa_bits;  // 0 for an integer.
};

inline constexpr std::array<Type, 15> kTypes = {{
    {"int8", "char", hcclInt8, 1, true, 0},
    {"uint8", "byte", hcclUint8, 1, false, 0},
    {"int16", "short", hcclInt16, 2, true, 0},
    {"uint16", "ushort", hcclUint16, 2, false, 0},
    {"int32", "int", hcclInt32, 4, true, 0},
    {"uint32", "uint", hcclUint32, 4, false, 0},
    {"int64", "long", hcclInt64, 8, true, 0},
    {"uint64", "ulong", hcclUint64, 8, false, 0},
    {"half", "float16", hcclFloat16, 2, true, 10},
    {"float", "float32", hcclFloat32, 4, true, 23},
    {"double", "float64", hcclFloat64, 8, true, 52},
    {"bfloat16", "bf16", hcclBfloat16, 2, true, 7},
    {"f8e4m3", "float8e4m3", hcclFloat8e4m3, 1, true, 3},
    {"f8e5m2", "float8e5m2", hcclFloat8e5m2, 1, true, 2},
    {"bool", "boolean", hcclBool, 1, false, 0},
}};

struct Op {
  const char* name;
  const char* alias;
  hcclRedOp_t id;
};

// Stands for an operation that is made by hcclRedOpCreatePreMulSum when it is needed.
inline constexpr hcclRedOp_t kPreMulSum = hcclMaxRedOp;

inline constexpr int64_t kLargestPreMulFactor = 2;
constexpr int64_t PreMulFactor(int rank) {
  return kLargestPreMulFactor - rank % kLargestPreMulFactor;
}

inline constexpr std::array<Op, 9> kOps = {{
    {"sum", "add", hcclSum},
    {"prod", "product", hcclProd},
    {"max", "maximum", hcclMax},
    {"min", "minimum", hcclMin},
    {"avg", "average", hcclAvg},
    {"mulsum", "premulsum", kPreMulSum},
    {"band", "and", hcclBand},
    {"bor", "or", hcclBor},
    {"bxor", "xor", hcclBxor},
}};
// Collectives that only move data use this. It takes the test values of max, which span the type.
inline constexpr Op kNoOp = {"none", "none", hcclMax};

constexpr bool MakesSense(const Type& type, const Op& op) {
  if (op.id == hcclBand || op.id == hcclBor || op.id == hcclBxor) return type.mantissa_bits == 0;
  return type.id != hcclBool || (op.id != hcclAvg && op.id != kPreMulSum);
}

// The algorithm name that leaves the choice to the library.
inline constexpr const char* kLibraryChoice = "auto";
inline constexpr std::array kPlacementNames = {"out_of_place", "in_place"};

// The second is Student's t with three degrees of freedom.
enum class Distribution : uint8_t { kGaussian, kHeavyTailed };
inline constexpr std::array kDistributionNames = {"gaussian", "heavy-tailed"};

// How floats cross the network, and the test values that a lossy format gets.
struct Wire {
  WireFormat format = WireFormat::kExact;
  std::string tier;  // Empty for all tiers.
  Distribution values = Distribution::kGaussian;

  bool is_lossy() const { return format != WireFormat::kExact; }
};

// One row of the table.
struct Case {
  Kind collective;
  Type type;
  Op op;
  int root;                    // -1 where there is none.
  size_t count;                // Elements in a block.
  std::optional<double> skew;  // How much an alltoallv favours the first ranks.
  Wire wire;
};

constexpr bool HasInPlaceForm(const Case& c) { return c.collective < Kind::kSendRecv && !c.skew; }

// The size of a case is that of its larger buffer, or with a skew that of its input.
constexpr size_t Bytes(const Case& c, int ranks) {
  return c.count * c.type.size * Blocks(c.collective, ranks);
}

// Alltoallv's blocks, in elements.
struct Layout {
  std::vector<size_t> counts;
  std::vector<size_t> offsets;
};

struct Call : Case {
  bool in_place;
  std::byte* send;
  std::byte* recv;
  Layout send_layout;
  Layout recv_layout;
};

// How a call is started.
enum class Launch : uint8_t { kCall, kGraph, kTrigger };
inline constexpr std::array kLaunchNames = {"call", "graph", "trigger"};

// How a sendrecv moves its data.
enum class Via : uint8_t { kSend, kPut, kGet };
inline constexpr std::array kViaNames = {"send", "put", "get"};

// A library under test.
class Backend {
 public:
  virtual ~Backend() = default;
  // Does all that need not be timed. `call` must outlast the runs.
  virtual void Prepare(const Call& call) = 0;
  // Makes the call, and returns when its result is there.
  virtual void Run() = 0;
  // These two make the call in two parts. Only the library's own threads make progress in between.
  virtual void Submit() = 0;
  virtual void Wait() = 0;
  virtual const std::byte* Result() const = 0;
};

}  // namespace hccl::perf
