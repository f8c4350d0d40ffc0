// The file of one rank's trace on one communicator: a header, the communicator's name, and then
// TraceEvents, of which each worker's are in the order of their ends. All lie as they do in memory.
#pragma once

#include <array>
#include <cstdint>

#include "offload/trace_buffer.h"

namespace hccl {

inline constexpr const char* kTraceExtension = ".hccltrace";

struct TraceHeader {
  static constexpr std::array<char, 12> kMagic = {"hccl trace\n"};
  static constexpr uint32_t kVersion = 1;
  static constexpr uint32_t kLongestName = 4096;

  std::array<char, 12> magic = kMagic;
  uint32_t version = kVersion;
  uint64_t communicator = 0;
  int32_t rank = 0;
  int32_t ranks = 0;
  int32_t process = 0;
  uint32_t name_bytes = 0;
  // One moment, in nanoseconds, on the clock of the events and on the wall clock.
  int64_t steady = 0;
  int64_t wall = 0;
  // Both are padded with zeros. `clock` is the same in processes whose steady clock is.
  std::array<char, 72> host{};
  std::array<char, 128> clock{};
};
static_assert(sizeof(TraceHeader) == 256);

}  // namespace hccl
