// What peers can reach on this rank with one-sided operations: its windows and its signals.
#pragma once

#include <memory>
#include <span>

#include "base/hash_map.h"
#include "offload/launch.h"

namespace hccl {

// One-sided operations have links to themselves, so they are free to use the fastest routes.
inline constexpr Route kRequestRoute = 0;
inline constexpr Route kReplyRoute = 1;

// The lock of its worker guards it.
struct WindowTable {
  struct Window {
    std::span<std::byte> memory;
    bool open = true;
    int users = 0;  // Accesses in progress.
  };

  // Plans that send and receive bytes. A run gives them its own peer and count.
  std::shared_ptr<const PreparedPlan> send;
  std::shared_ptr<const PreparedPlan> receive;

  // This rank's puts to one peer: those that have started, and those known to be applied.
  struct Puts {
    uint64_t started = 0;
    uint64_t applied = 0;
  };

  HashMap<int, Puts> puts;
  HashMap<int, Window> windows;
  // By peer and index: those that were raised and not yet waited for.
  HashMap<std::pair<int, int>, uint64_t> signals;
};

}  // namespace hccl
