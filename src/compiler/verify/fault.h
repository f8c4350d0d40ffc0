// Breaks compiled plans on purpose, to show what the verifier says of them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "compiler/verify/job.h"

namespace hccl {

enum class Fault : uint8_t {
  kDroppedDependency,  // One entry loses its flow control.
  kWrongChunk,         // One entry reads from the wrong place.
  kCyclicWait,         // Every rank receives before it sends.
  kNarrowPartials,     // Partial results are kept in the call's own type.
  kFalseMulticast,     // A send reuses the buffer of the one before it, whose data differs.
  // The rest need a wire format.
  kMismatchedFormat,   // One receiver takes an encoded frame for an exact one.
  kExactHops,          // No lane is encoded.
  kOversizedSlices,    // Slices are twice what fills a slot.
  kSplitGroups,        // Slices end within a group of values.
  kUnquantizedResult,  // One rank keeps the exact value that the others get quantized.
  kUnquantizedTerm,    // One rank adds an exact term that the others add quantized.
  kEncodedZeroCopy,    // A peer on an encoded lane is offered the stored result.
  kEncodedMulticast,   // Encoded lanes share a buffer with the entry's other destinations.
};
inline constexpr std::array kFaultNames = {
    "dropped-dependency", "wrong-chunk",        "cyclic-wait",      "narrow-partials",
    "false-multicast",    "mismatched-format",  "exact-hops",       "oversized-slices",
    "split-groups",       "unquantized-result", "unquantized-term", "encoded-zero-copy",
    "encoded-multicast"};

// Returns what was done, or nothing if these plans have no place for the fault.
std::optional<std::string> Inject(Fault fault, Job& job);

}  // namespace hccl
