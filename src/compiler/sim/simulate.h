// Predicts a call on a fabric, in as much detail as can be afforded.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "compiler/cost_model.h"
#include "compiler/sim/replay.h"

namespace hccl {

enum class Method : uint8_t {
  kPlans,         // Every frame of every rank's compiled plan.
  kExtrapolated,  // The same for two shorter runs, and a straight line through them.
  kCostModel,     // The cost model's formula, without any plan.
};
inline constexpr std::array kMethodNames = {"plans", "extrapolated", "model"};

struct Forecast {
  const Algorithm* algorithm;
  Method method;
  double time_ps;
  Load load;
  double codec_ps = 0;  // Of the busiest rank. The call takes at least as long.
};

// What a simulation may spend, in frames times the links that they cross. The cost model answers if
// even a short run needs more than `most`.
struct Effort {
  uint64_t usual = 6'000'000;
  uint64_t most = 60'000'000;
};

struct Replayed {
  Method method;
  Wide time_ps;
  Load load;
};

// Compiles and runs all ranks' plans, unless that would take more than `effort`.
StatusOr<std::optional<Replayed>> ReplayCall(const Algorithm& algorithm, const Collective& call,
                                             const Routes& routes, const Target& target,
                                             const Effort& effort);

// Sendrecv goes to the next rank. Alltoallv cannot be simulated, since it has no size.
StatusOr<Forecast> Simulate(const Algorithm& algorithm, const Collective& call,
                            const Profile& profile, const Effort& effort = {},
                            int64_t codec_speed = kCodecSpeed);

// The bytes a second from which the exact call's busiest link would carry its bytes as fast as the
// encoded call's codec works. There is none if the format takes no bytes off that link's tier.
std::optional<double> BreakEvenRate(const Collective& call, const Forecast& encoded,
                                    const Forecast& exact, const Routes& routes);

// A time that no algorithm can beat, since so many bytes must cross some cut of the links.
double LowerBoundPs(const Collective& call, const Routes& routes);

// Bytes of the larger buffer, times the factor that nccl-tests uses for bus bandwidth.
double BusBytes(const Collective& call, int ranks);

}  // namespace hccl
