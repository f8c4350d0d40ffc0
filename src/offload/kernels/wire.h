// Sums and copies whose operands may be in a lossy wire format. They decode, add in float32 and
// encode in one pass over memory. All instruction sets give the same bits.
#pragma once

#include "base/wire_format.h"
#include "offload/kernels/reduce.h"

namespace hccl {

// To quantize values is to encode and decode them. Every format is idempotent: values of a type
// that have been quantized, and then stored in that type, do not change if that is done again in
// the same groups. So a rank may forward a result from its output, and all ranks still get the same
// bits.
//
// The fields of Reduction keep their meaning, and a partial result is a float32. One input and a
// divisor of 1 make a copy. Encoded operands have any alignment, and overlap nothing.
struct WireReduction : Reduction {
  // These hold EncodedBytes(format, count) bytes. The masks have a bit for each operand.
  uint32_t encoded_inputs = 0;
  uint32_t encoded_outputs = 0;
  // These inputs are not encoded, and are quantized (after `scalar`) before they are added. They
  // are not rounded to the type, and from there on count as encoded inputs.
  uint32_t quantized_inputs = 0;
  // Whether the outputs that are not encoded get the values that the receiver of an encoded one
  // would store. There need not be an encoded one.
  bool quantize_outputs = false;
};

// A result that is not partial is rounded to the type before it is encoded, so it overflows as in
// an exact call. A decoded value that is copied into the type stays finite if it was finite.
using WireKernel = void (*)(const WireReduction&);

// The format is lossy, and the type is float32, bfloat16 or float16.
WireKernel FindWireKernel(WireFormat format, DataType type);

}  // namespace hccl
