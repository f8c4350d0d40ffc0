// Chooses an algorithm. It uses integers, and only what all ranks know, so all choose alike.
#pragma once

#include <cstdint>

#include "algos/algorithm.h"
#include "compiler/profile.h"

namespace hccl {

int64_t PredictNanoseconds(const Algorithm& algorithm, const Collective& call,
                           const Profile& profile);

// Why the selector passes an algorithm over whatever its time, or null.
const char* Objection(const Algorithm& algorithm, const Collective& call, const Profile& profile);

const Algorithm& Select(Collective call, const Profile& profile);

}  // namespace hccl
