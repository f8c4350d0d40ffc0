// The calls on which an algorithm is verified: a small set that covers each thing that shapes a
// plan, in place of their full product.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "algos/algorithm.h"
#include "base/status.h"
#include "compiler/verify/job.h"

namespace hccl {

// A proof's time and memory grow with the square of the ranks, and for some algorithms the cube.
inline constexpr int kMaxVerifiedRanks = 256;

// Counts, by what they do to the slicing. W is the window.
enum class Length : uint8_t {
  kEmpty,
  kTiny,          // Fewer elements than ranks.
  kOneIteration,  // A full one.
  kOneBatch,      // W full iterations.
  kShortTail,     // 2W full iterations and a short one.
};

enum class Placement : uint8_t { kApart, kInPlace, kOddRanksInPlace };

struct Scenario {
  Length length = Length::kOneIteration;
  Placement placement = Placement::kApart;
  DataType type = DataType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
  bool shuffled = false;  // The group's order is not the ranks'.
  Target target;
  int layout = 0;             // Which of the networks, for an algorithm that follows one.
  CollectiveOptions options;  // Resolved for the network.
};

// With a lossy format, they have its types and operations. Their options are left to WiresOn.
std::vector<Scenario> ScenariosFor(Kind kind, int ranks, WireFormat wire = WireFormat::kExact);

Fabric NetworkOf(const Algorithm& algorithm, int ranks, const Scenario& scenario);

// The distinct options that `wire` resolves to, from one tier or else from each. A lossy format has
// none that would leave all hops exact.
std::vector<CollectiveOptions> WiresOn(const Fabric& fabric, WireFormat wire,
                                       std::optional<uint8_t> tier);

// On `fabric`, if there is one, and otherwise on the scenario's own.
StatusOr<Job> CompileJob(const Algorithm& algorithm, int ranks, const Scenario& scenario,
                         const Fabric* fabric = nullptr);

// The circumstances of a counterexample, on a few lines.
std::string Describe(const Scenario& scenario, const Job& job);

}  // namespace hccl
