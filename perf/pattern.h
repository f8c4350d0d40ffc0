// Test values for one type and operation. They are small whole numbers, chosen so that every
// partial result is exact: any order of reduction must give the same bits. A lossy format
// gets random values instead.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "call.h"
#include "random_values.h"

namespace hccl::perf {

// Each rank has an endless sequence of values, and one more sequence is their reduction.
class Pattern {
 public:
  static constexpr int kReduced = -1;

  Pattern(const Case& c, int ranks);

  // `source` is a rank or kReduced. `position` and `count` are in elements.
  void Write(int source, size_t position, size_t count, std::byte* to) const;
  Deviation Compare(int source, size_t position, size_t count, const std::byte* actual) const;

 private:
  void Store(int source, size_t position, double value);
  void StoreWholeNumbers(const Op& op, int ranks);
  template <typename Visit>
  void ForEachRun(int source, size_t position, size_t count, Visit visit) const;

  Type type_;
  std::optional<RandomValues> random_;
  size_t period_;
  std::vector<std::byte> periods_;  // One period of each sequence, the reduced one first.
};

// The bits of the factor that `rank` gives to a premultiplied sum.
uint64_t PreMulScalar(const Type& type, int rank);

}  // namespace hccl::perf
