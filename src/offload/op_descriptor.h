// Describes an operation well enough to name it once its launch is gone. Trace files store it.
#pragma once

#include <cstdint>
#include <string>

#include "offload/launch.h"

namespace hccl {

struct OpDescriptor {
  enum class Type : uint16_t {
    kCollective,
    kSend,
    kReceive,
    kPut,
    kGet,
    kFlush,
    kSignal,
    kSignalWait,
    kService
  };

  uint64_t count = 0;  // Elements, a put's or get's bytes, or signals.
  uint64_t place = 0;  // The offset in a window, or the route of a captured collective.
  uint32_t number = 0;
  uint32_t signature = 0;
  int32_t peer = kNoRank;
  int32_t index = 0;  // A tag or a signal.
  Type type = Type::kCollective;
  uint16_t captured = 0;
  uint32_t unused = 0;

  Label label() const { return {count, number, signature}; }
};

inline OpDescriptor DescriptorOf(const Label& collective) {
  return {
      .count = collective.count, .number = collective.number, .signature = collective.signature};
}
// The launch must be one that runs on links, and not on a sequencer.
OpDescriptor DescriptorOf(const Launch& launch, uint32_t number);

// "allreduce(1024 float32, sum)" or "put(64 bytes at 0, peer 2)".
std::string Describe(const OpDescriptor& descriptor);
// The same, with " #17" after it or "captured " before it where they apply.
std::string DescribeInFull(const OpDescriptor& descriptor);

}  // namespace hccl
