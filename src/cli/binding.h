// Shares the cores that this process may use among the ranks that it starts.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "base/status.h"

namespace hccl {

enum class Binding : uint8_t {
  kAuto,  // Ranks share the cores equally, or stay unbound if there are too few.
  kCore,  // Each rank gets one core, wrapping around.
  kNone,
};
inline constexpr std::array kBindingNames = {"auto", "core", "none"};

// CPUs, as the kernel numbers them.
using Cpus = std::vector<int>;

// Returns the CPUs of each rank. A rank that is left unbound has none.
StatusOr<std::vector<Cpus>> AssignCpus(Binding binding, int ranks);

// Confines the calling thread, unless `cpus` is empty.
Status BindTo(const Cpus& cpus);

}  // namespace hccl
