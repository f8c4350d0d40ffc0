// Checks a call's buffers, and finds out whether the call is in place.
#pragma once

#include <cstddef>

#include "base/status.h"
#include "offload/launch.h"

namespace hccl {

// No address space is larger, and sums of such sizes cannot overflow.
inline constexpr uint64_t kMostBytes = uint64_t{1} << 56;
// Of one block. A label has no room for more.
inline constexpr uint64_t kMostCount = uint64_t{1} << (kOptionsShift - 1);

[[gnu::cold, gnu::noinline]] Status TooManyBytes(uint64_t count);
[[gnu::cold, gnu::noinline]] Status UnusableBuffer(DataType type, const void* buffer,
                                                   const char* name);
[[gnu::cold, gnu::noinline]] Status NotInPlace(BlockCounts blocks);

inline bool IsUsable(const Collective& call, const void* buffer) {
  return buffer != nullptr && (!Reduces(call.kind) || (reinterpret_cast<uintptr_t>(buffer) &
                                                       (SizeOf(call.type) - 1)) == 0);
}

// Sets call.in_place.
// It is inline, since each entry point knows its collective, and most of it then compiles away.
inline Status CheckBuffers(Collective& call, const void* input, const void* output, int rank,
                           int ranks) {
  if (call.count == 0) return OkStatus();
  const BlockCounts blocks = BlocksOf(call, rank, ranks);
  // The first test spares all but huge calls the division.
  if (call.count > kMostBytes / sizeof(uint64_t) / kMaxRanks &&
      (call.count > kMostBytes / SizeOf(call.type) / ranks || call.count > kMostCount))
      [[unlikely]] {
    return TooManyBytes(call.count);
  }
  if (blocks.input > 0 && !IsUsable(call, input)) return UnusableBuffer(call.type, input, "send");
  if (blocks.output > 0 && !IsUsable(call, output)) {
    return UnusableBuffer(call.type, output, "receive");
  }

  const uint64_t block = call.count * SizeOf(call.type);
  const auto from = reinterpret_cast<uintptr_t>(input);
  const auto into = reinterpret_cast<uintptr_t>(output);
  if (blocks.input == 0 || blocks.output == 0 || from + blocks.input * block <= into ||
      into + blocks.output * block <= from) {
    return OkStatus();
  }
  const Aliasing aliasing = AliasingOf(blocks, rank);
  call.in_place = from + aliasing.output_block * block == into + aliasing.input_block * block;
  return call.in_place ? OkStatus() : NotInPlace(blocks);
}

// One side of an alltoallv, as the user gives it.
struct BlockArrays {
  const void* buffer;
  const size_t* counts;
  const size_t* offsets;
};

// Returns a copy for a launch to own. It reuses the memory of one that this thread made before.
std::shared_ptr<BlockLayout> CopyForLaunch(const BlockLayout& blocks);

// Sets call.in_place, and fills the table.
Status CheckBlocks(Collective& call, const BlockArrays& input, const BlockArrays& output, int rank,
                   int ranks, BlockLayout& table);

// For an alltoallv whose counts are read when it runs. It is never in place.
Status CheckDynamicBlocks(const Collective& call, const void* input, const void* output,
                          const BlockLayout::Dynamic& dynamic, int ranks);

}  // namespace hccl
