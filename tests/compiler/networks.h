// Profiles of described networks, and algorithms by name.
#pragma once

#include <algorithm>
#include <utility>

#include "compiler/profile.h"
#include "topology/description.h"

namespace hccl {

inline Profile ProfileOf(Fabric fabric) {
  return MakeProfile(std::move(fabric), false, std::nullopt, false, {}).value();
}

inline Profile On(const char* topology, int ranks = 0) {
  const Description description = ReadDescription(topology).value();
  return ProfileOf(Place(description, SyntheticLocations(description, ranks, 0).value()).value());
}

inline const Algorithm& Named(Kind kind, absl::string_view name) {
  return *std::ranges::find_if(Algorithms(), [&](const Algorithm& algorithm) {
    return algorithm.kind == kind && algorithm.name == name;
  });
}

}  // namespace hccl
