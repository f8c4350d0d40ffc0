// Lists the kernels' instruction sets. hwy::SetSupportedTargetsForTest selects one of them.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "hwy/targets.h"
#include "offload/kernels/reduce.h"

namespace hccl::kernel_test {

// The instruction sets that both this CPU and the library have, by name.
inline const std::map<std::string, int64_t>& InstructionSets() {
  static const auto sets = [] {
    std::map<std::string, int64_t> found;
    for (int64_t left = hwy::SupportedTargets() | HWY_SCALAR; left != 0; left &= left - 1) {
      hwy::SetSupportedTargetsForTest(left | HWY_SCALAR);
      found[KernelInstructionSet()] = left | HWY_SCALAR;
    }
    return found;
  }();
  return sets;
}

}  // namespace hccl::kernel_test
