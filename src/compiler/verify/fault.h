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
};
inline constexpr std::array kFaultNames = {"dropped-dependency", "wrong-chunk", "cyclic-wait",
                                           "narrow-partials", "false-multicast"};

// Returns what was done, or nothing if these plans have no place for the fault.
std::optional<std::string> Inject(Fault fault, Job& job);

}  // namespace hccl
