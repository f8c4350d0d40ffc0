#include "pattern.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace hccl::perf {
namespace {

static_assert(std::endian::native == std::endian::little, "an element is its bits' first bytes");

// Sequences repeat, so that writing and checking run at the speed of memory. The period is prime,
// so data that is misplaced by a slot or a slice does not land on equal values.
constexpr size_t kPeriod = 1021;
// Past this length memcpy may use string instructions, which leave the cache in another state than
// a program's ordinary stores do.
constexpr size_t kLongestRun = 2048;

uint64_t Hash(uint64_t a, uint64_t b) {
  uint64_t x = (a << 32 | b) + 1;
  for (int round = 0; round < 3; ++round) x = (x ^ x >> 31) * 0x9e3779b97f4a7c15;
  return x ^ x >> 31;
}

// Every whole number up to the result is exact in `type`, and in a double. It is all ones in
// binary.
int64_t ExactLimit(const Type& type) {
  if (type.id == hcclBool) return 1;
  const int integer_bits = static_cast<int>(type.size) * 8 - (type.is_signed ? 1 : 0);
  const int bits = type.mantissa_bits > 0 ? type.mantissa_bits + 1 : integer_bits;
  return (int64_t{1} << std::min(bits, 52)) - 1;
}

// Truncates for integers, and rounds to nearest even for floats. `value` is within range.
uint64_t Encode(const Type& type, double value) {
  if (type.mantissa_bits == 0 || value == 0) return static_cast<int64_t>(value);
  const int sign_bit = static_cast<int>(type.size) * 8 - 1;
  const int bias = (1 << (sign_bit - type.mantissa_bits - 1)) - 1;
  const int exponent = std::max(std::ilogb(value), 1 - bias);
  // The significand's leading one carries into the exponent field.
  const double significand = std::rint(std::ldexp(std::abs(value), type.mantissa_bits - exponent));
  return (static_cast<uint64_t>(value < 0) << sign_bit) +
         (static_cast<uint64_t>(exponent + bias - 1) << type.mantissa_bits) +
         static_cast<uint64_t>(significand);
}

// At each position some ranks draw a value from `low` to `high`, and the rest hold `neutral`. That
// keeps results in range, and varied, however many ranks there are.
struct Draw {
  int64_t drawing_ranks;
  int64_t low;
  int64_t high;
  int64_t neutral;
  bool random_sign;
};

Draw DrawFor(const Type& type, hcclRedOp_t op, int64_t ranks) {
  const int64_t limit = ExactLimit(type);
  switch (op) {
    case hcclSum:
    case hcclAvg:
    case kPreMulSum: {
      const int64_t total = op == kPreMulSum ? limit / kLargestPreMulFactor : limit;
      const int64_t drawing = std::min(ranks, total);
      return {drawing, 0, total / drawing, 0, type.is_signed};
    }
    case hcclProd:
      return {std::ilogb(limit) / 2, 2, 4, 1, type.is_signed};
    case hcclBand:
      return {2, 0, limit, limit, false};
    case hcclBor:
      return {2, 0, limit, 0, false};
    case hcclBxor:
      return {ranks, 0, limit, 0, false};
    default:
      return {ranks, 0, limit, 0, type.is_signed};
  }
}

int64_t ValueAt(const Draw& draw, int rank, int ranks, size_t position) {
  const auto turn = static_cast<int64_t>((Hash(ranks, position) % ranks + rank) % ranks);
  const uint64_t random = Hash(rank, position);
  const auto drawn = draw.low + static_cast<int64_t>(random / 2 % (draw.high - draw.low + 1));
  const int64_t value = turn < draw.drawing_ranks ? drawn : draw.neutral;
  return draw.random_sign && random % 2 == 1 ? -value : value;
}

int64_t Combine(hcclRedOp_t op, int64_t a, int64_t b) {
  switch (op) {
    case hcclProd:
      return a * b;
    case hcclMax:
      return std::max(a, b);
    case hcclMin:
      return std::min(a, b);
    case hcclBand:
      return a & b;
    case hcclBor:
      return a | b;
    case hcclBxor:
      return a ^ b;
    default:
      return a + b;
  }
}

hcclRedOp_t MeaningOf(const Op& op, const Type& type) {
  if (type.id != hcclBool) return op.id;
  if (op.id == hcclSum || op.id == hcclMax) return hcclBor;
  return op.id == hcclProd || op.id == hcclMin ? hcclBand : op.id;
}

}  // namespace

Pattern::Pattern(const Case& c, int ranks)
    : type_(c.type),
      random_(c.wire.is_lossy() ? std::optional(RandomValues(c, ranks)) : std::nullopt),
      period_(random_ ? random_->period() : kPeriod),
      periods_((ranks + 1) * period_ * type_.size) {
  if (!random_) {
    StoreWholeNumbers(c.op, ranks);
    return;
  }
  for (int rank = 0; rank < ranks; ++rank) {
    for (size_t position = 0; position < period_; ++position) {
      Store(rank, position, random_->At(rank, position));
    }
  }
}

void Pattern::Store(int source, size_t position, double value) {
  const uint64_t bits = Encode(type_, value);
  std::memcpy(&periods_[((source + 1) * period_ + position) * type_.size], &bits, type_.size);
}

void Pattern::StoreWholeNumbers(const Op& op, int ranks) {
  const hcclRedOp_t meaning = MeaningOf(op, type_);
  const Draw draw = DrawFor(type_, meaning, ranks);
  for (size_t position = 0; position < period_; ++position) {
    int64_t result = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const int64_t value = ValueAt(draw, rank, ranks, position);
      Store(rank, position, static_cast<double>(value));
      const int64_t term = meaning == kPreMulSum ? value * PreMulFactor(rank) : value;
      result = rank == 0 ? term : Combine(meaning, result, term);
    }
    Store(kReduced, position, static_cast<double>(result) / (meaning == hcclAvg ? ranks : 1));
  }
}

// Calls visit(offset, values, bytes) for consecutive pieces of the `count` elements.
template <typename Visit>
void Pattern::ForEachRun(int source, size_t position, size_t count, Visit visit) const {
  const size_t period_bytes = period_ * type_.size;
  const std::byte* period = &periods_[(source + 1) * period_bytes];
  size_t phase = position % period_ * type_.size;
  for (size_t offset = 0, end = count * type_.size; offset < end;) {
    const size_t bytes = std::min({end - offset, period_bytes - phase, kLongestRun});
    visit(offset, period + phase, bytes);
    offset += bytes;
    phase = phase + bytes == period_bytes ? 0 : phase + bytes;
  }
}

void Pattern::Write(int source, size_t position, size_t count, std::byte* to) const {
  ForEachRun(source, position, count, [to](size_t offset, const std::byte* values, size_t bytes) {
    // GCC would expand a memcpy of bounded length into a string instruction itself.
    std::memmove(to + offset, values, bytes);
  });
}

Deviation Pattern::Compare(int source, size_t position, size_t count,
                           const std::byte* actual) const {
  if (random_) return random_->Compare(source, position, count, actual);
  size_t wrong = 0;
  ForEachRun(source, position, count, [&](size_t offset, const std::byte* values, size_t bytes) {
    if (std::memcmp(actual + offset, values, bytes) == 0) return;
    for (size_t i = 0; i < bytes; i += type_.size) {
      if (std::memcmp(actual + offset + i, values + i, type_.size) != 0) ++wrong;
    }
  });
  return {wrong};
}

uint64_t PreMulScalar(const Type& type, int rank) {
  return Encode(type, static_cast<double>(PreMulFactor(rank)));
}

}  // namespace hccl::perf
