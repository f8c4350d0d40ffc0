// Divides ranks into groups that run side by side, by the rule of nccl-tests' NCCL_TESTS_SPLIT.
#pragma once

#include <cstdint>

#include "base/status.h"

namespace hccl::perf {

struct SplitRule {
  enum class Operation : uint8_t { kAnd, kOr, kModulo, kDivide };

  Operation operation = Operation::kAnd;
  int value = 0;

  int ColorOf(int rank) const;
};

// Parses "MOD 8", "/8", "and 0x7" or "|0b11".
StatusOr<SplitRule> ParseSplitRule(absl::string_view text);
// Parses "7" or "0x7". Both are hexadecimal.
StatusOr<SplitRule> ParseSplitMask(absl::string_view text);

}  // namespace hccl::perf
