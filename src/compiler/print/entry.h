// How one entry of a plan is written, in listings, graphs and counterexamples alike. Offsets and
// lengths are those of the first iteration, in bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "ir/plan.h"

namespace hccl {

// `rows` runs of `length` bytes, `stride` apart.
struct ByteRange {
  uint64_t offset;
  uint64_t length;
  uint32_t rows;
  uint64_t stride;
};

// Where a memory operand lies in its buffer. Nothing in alltoallv, whose counts bind at launch.
std::optional<ByteRange> RangeOf(const Plan& plan, const Wqe& entry, const Operand& operand);

// The bytes of a lane's frame. Nothing in alltoallv either.
std::optional<uint64_t> FrameBytesOf(const Plan& plan, const Wqe& entry, const Operand& lane);

// "in[4096+1024]", "tmp[0+512 x4 every 2048]:float32", "peer3", "peer3.1" on channel 1, or
// "peer3:int8[272]" if it is encoded.
std::string FormatOperand(const Plan& plan, const Wqe& entry, const Operand& operand);
// One part of one block of the input or output, in the same way.
std::string FormatChunk(const Plan& plan, Space space, uint32_t block, uint32_t part);

// "in[0+1024], peer7 -> out[0+1024], peer1", or "signal 2". What is quantized and
// not encoded is in "q()".
std::string FormatAction(const Plan& plan, const Wqe& entry);
// "after #3, fence". Empty if the entry has no flow control.
std::string FormatFlowControl(const Wqe& entry);
// All of entry `index` on one line.
std::string FormatEntry(const Plan& plan, uint32_t index);

// "allreduce(1024 float32, sum), in place", with the peers of a sendrecv.
std::string FormatCall(const Collective& call);

}  // namespace hccl
