// Proves all ranks' compiled plans right, race-free and deadlock-free, without running them.
#pragma once

#include <algorithm>
#include <optional>

#include "algos/algorithm.h"
#include "base/status.h"
#include "compiler/verify/fault.h"
#include "compiler/verify/job.h"

namespace hccl {

// Returns the most casts on the way of any value to an output. The message of a failure is a
// counterexample, whose first words name the property.
StatusOr<int> Verify(const Job& job);

struct Trial {
  std::optional<Fault> fault;      // To inject first.
  const Fabric* fabric = nullptr;  // Without one, scenarios have networks of their own.
  WireFormat wire = WireFormat::kExact;
  std::optional<uint8_t> wire_tier;  // Without one, each tier in turn.
};

struct Proof {
  int calls = 0;
  int most_casts = 0;

  void Add(const Proof& other) {
    calls += other.calls;
    most_casts = std::max(most_casts, other.most_casts);
  }
};

// Compiles and verifies an algorithm in every scenario. A counterexample comes with its
// circumstances.
StatusOr<Proof> VerifyAlgorithm(const Algorithm& algorithm, int ranks, const Trial& trial = {});

}  // namespace hccl
