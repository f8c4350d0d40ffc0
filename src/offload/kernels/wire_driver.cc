#include "offload/kernels/wire_driver.h"

#include <algorithm>
#include <cstring>

#include "offload/kernels/float_mode.h"

namespace hccl {
namespace {

bool Has(uint32_t mask, int operand) { return (mask >> operand & 1) != 0; }

class Driver {
 public:
  Driver(const WireLoops& loops, const WireReduction& r)
      : loops_(loops),
        format_(loops.format),
        output_type_(r.partial_outputs ? loops.float32 : loops.type),
        r_(r),
        quantized_inputs_(r.quantized_inputs & ~r.encoded_inputs) {
    if (r.scaled_inputs != 0) {
      loops.type.decode(Padded(r.scalar, loops.type.group_bytes / kWireGroup), kWireGroup, term_);
      scalar_ = term_[0];
    }
  }

  void Run() {
    const size_t whole = r_.count / kWireGroup * kWireGroup;
    for (size_t index = 0; index < whole; index += kWireTile) {
      Tile(index, std::min(kWireTile, whole - index));
    }
    if (whole < r_.count) Tile(whole, r_.count - whole);
  }

 private:
  // A tile is either whole groups, or the part of one with which the operands end.
  void Tile(size_t index, size_t count) {
    group_ = index / kWireGroup;
    count_ = count;
    padded_ = std::max(count, kWireGroup);
    if (r_.num_inputs == 1 && r_.divisor == 1) {
      if (Has(quantized_inputs_, 0)) return Deliver(Quantize(0));
      if (Has(r_.encoded_inputs & ~r_.scaled_inputs, 0)) return Deliver(Input(0));
    }
    const float* values = Sum();
    if (r_.divisor != 1) {
      loops_.divide(values, padded_, r_.divisor, sum_);
      values = sum_;
    }
    if (r_.encoded_outputs != 0 || r_.quantize_outputs) {
      const std::byte* encoded = Encode(values);
      if (r_.quantize_outputs) return Deliver(encoded);
      CopyToEncodedOutputs(encoded);
    }
    for (int output = 0; output < r_.num_outputs; ++output) {
      if (!Has(r_.encoded_outputs, output)) Store(output_type_.store, values, output);
    }
  }

  const float* Sum() {
    // Addition commutes, so either of the first two inputs can be read where it lies.
    const int first = r_.num_inputs > 1 && IsFloat32(1) ? 1 : 0;
    const float* sum = Term(first, sum_);
    for (int input = 0; input < r_.num_inputs; ++input) {
      if (input == first) continue;
      if (Has(quantized_inputs_, input)) {
        format_.decode_and_add(Quantize(input), padded_, sum, sum_);
      } else if (Has(r_.scaled_inputs, input)) {
        const auto* term = reinterpret_cast<const std::byte*>(Scaled(input, term_));
        loops_.float32.decode_and_add(term, padded_, sum, sum_);
      } else {
        LoopsOf(input).decode_and_add(Input(input), padded_, sum, sum_);
      }
      sum = sum_;
    }
    return sum;
  }

  // These two return either `room` or the input itself.
  const float* Term(int input, float* room) {
    if (!Has(quantized_inputs_, input)) return Scaled(input, room);
    format_.decode(Quantize(input), padded_, room);
    return room;
  }

  const float* Scaled(int input, float* room) {
    const float* values = room;
    if (IsFloat32(input) && count_ == padded_) {
      values = reinterpret_cast<const float*>(Input(input));
    } else {
      LoopsOf(input).decode(Input(input), padded_, room);
    }
    if (!Has(r_.scaled_inputs, input)) return values;
    loops_.multiply(values, padded_, scalar_, room);
    return room;
  }

  const std::byte* Quantize(int input) {
    EncodeTo(Scaled(input, term_), encoded_);
    return encoded_;
  }

  const std::byte* Encode(const float* values) {
    const bool computed = r_.num_inputs > 1 || r_.divisor != 1 || r_.scaled_inputs != 0;
    if (&output_type_ != &loops_.float32 && (computed || r_.partial_inputs != 0)) {
      output_type_.round(values, padded_, sum_);
      values = sum_;
    }
    std::byte* encoded = encoded_;
    for (int output = 0; output < r_.num_outputs; ++output) {
      if (Has(r_.encoded_outputs, output)) encoded = Output(output, format_);
    }
    EncodeTo(values, encoded);
    return encoded;
  }

  // The values of a last, partial group are never those of an input itself. What arithmetic has
  // made of their padding must not reach the scales.
  void EncodeTo(const float* values, std::byte* encoded) {
    if (count_ < padded_) {
      float* padded = values == term_ ? term_ : sum_;
      std::fill(padded + count_, padded + padded_, 0.0F);
    }
    format_.encode(values, padded_, encoded);
  }

  // Gives all outputs the values that are encoded here.
  void Deliver(const std::byte* encoded) {
    CopyToEncodedOutputs(encoded);
    for (int output = 0; output < r_.num_outputs; ++output) {
      if (Has(r_.encoded_outputs, output)) continue;
      if (&output_type_ == &loops_.float32 && count_ == padded_) {
        format_.decode(encoded, padded_, reinterpret_cast<float*>(Output(output, output_type_)));
      } else {
        format_.decode(encoded, padded_, sum_);
        Store(output_type_.encode, sum_, output);
      }
    }
  }

  void CopyToEncodedOutputs(const std::byte* encoded) const {
    for (int output = 0; output < r_.num_outputs; ++output) {
      if (!Has(r_.encoded_outputs, output) || Output(output, format_) == encoded) continue;
      std::memcpy(Output(output, format_), encoded, padded_ / kWireGroup * format_.group_bytes);
    }
  }

  void Store(decltype(TypeLoops::store) store, const float* values, int output) {
    std::byte* to = Output(output, output_type_);
    if (count_ == padded_) return store(values, padded_, to);
    store(values, padded_, last_group_);
    std::memcpy(to, last_group_, count_ * output_type_.group_bytes / kWireGroup);
  }

  const TileLoops& LoopsOf(int input) const {
    if (Has(r_.encoded_inputs, input)) return format_;
    return Has(r_.partial_inputs, input) ? loops_.float32 : loops_.type;
  }

  bool IsFloat32(int input) const { return &LoopsOf(input) == &loops_.float32; }

  const std::byte* Input(int input) {
    const size_t group_bytes = LoopsOf(input).group_bytes;
    const std::byte* from = r_.inputs[input] + group_ * group_bytes;
    if (count_ == padded_ || Has(r_.encoded_inputs, input)) return from;
    return Padded(from, count_ * group_bytes / kWireGroup);
  }

  std::byte* Output(int output, const TileLoops& loops) const {
    return r_.outputs[output] + group_ * loops.group_bytes;
  }

  const std::byte* Padded(const std::byte* from, size_t bytes) {
    std::memset(last_group_, 0, sizeof(last_group_));
    std::memcpy(last_group_, from, bytes);
    return last_group_;
  }

  alignas(64) float sum_[kWireTile];
  alignas(64) float term_[kWireTile];
  alignas(64) std::byte encoded_[EncodedBytes(WireFormat::kBfloat16, kWireTile)];
  alignas(64) std::byte last_group_[kWireGroup * sizeof(float)];

  const WireLoops& loops_;
  const TileLoops& format_;
  const TypeLoops& output_type_;
  const WireReduction& r_;
  const uint32_t quantized_inputs_;
  float scalar_ = 1;

  // The tile's first group, and its number of values without and with padding.
  size_t group_ = 0;
  size_t count_ = 0;
  size_t padded_ = 0;
};

}  // namespace

void RunWireReduction(const WireLoops& loops, const WireReduction& r) {
  if (InDefaultFloatMode()) return Driver(loops, r).Run();
  const uint64_t mode = GetFloatMode();
  SetFloatMode(kDefaultFloatMode);
  RunWireReduction(loops, r);
  SetFloatMode(mode);
}

}  // namespace hccl
