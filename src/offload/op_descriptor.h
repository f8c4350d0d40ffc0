// What an operation is, apart from its buffers. A launch begins with one, the flight recorder keeps
// it, and trace files store it as it lies in memory.
#pragma once

#include <cstdint>
#include <string>

#include "ir/collective.h"
#include "transport/route.h"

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
    kService,  // A worker gives itself this, to answer the next one-sided operation of a peer.
    kCommand,  // It needs no link, and a scheduler runs it.
  };
  static constexpr int32_t kAnyPeer = kNoRank;
  static constexpr int32_t kNoSignal = -1;

  uint64_t count = 0;  // Elements, a put's or get's bytes, or signals.
  union {
    Route route = kCollectiveRoute;  // Of a collective or a message.
    uint64_t offset;                 // Of a put or a get, in its window.
  };
  uint32_t number =
      0;  // A collective's place in its communicator's order. A captured one has none.
  uint32_t signature = 0;
  int32_t peer = kNoRank;
  int32_t index = 0;  // A message's tag, or the signal that is raised or awaited.
  Type type = Type::kCollective;
  uint8_t captured = 0;
  uint8_t in_place = 0;
  union {
    int32_t window = 0;       // Of a one-sided operation.
    uint32_t packed_options;  // Of a collective, as its caller gave them. For a message it is 0.
  };

  uint16_t options() const { return static_cast<uint16_t>(packed_options); }
  Label label() const { return {LabelledCount(count, options()), number, signature}; }
  // Among the calls of one queue, those with equal results here and one size class share a plan.
  uint64_t PlanKey() const {
    return uint64_t{options()} << 40 | uint64_t{in_place} << 32 | signature;
  }
  bool IsCollective() const { return type == Type::kCollective; }
  bool IsMessage() const { return type == Type::kSend || type == Type::kReceive; }
  bool IsReceive() const { return type == Type::kReceive; }
  // Whether it acts on a peer's windows or signals.
  bool IsAccess() const { return type >= Type::kPut && type <= Type::kSignal; }
};

// "allreduce(1024 float32, sum)" or "put(64 bytes at 0, peer 2)".
std::string Describe(const OpDescriptor& op);
// The same, with " #17" after it or "captured " before it where they apply.
std::string DescribeInFull(const OpDescriptor& op);

}  // namespace hccl
