// State that belongs to one process. A forked child starts afresh, since the parent's locks may
// have been held at the fork.
#pragma once

#include <unistd.h>

#include <atomic>

namespace hccl::pytorch {

// It is never destroyed, since threads may outlive static objects.
template <typename T>
T& PerProcess() {
  struct Instance {
    const pid_t process = getpid();
    T value;
  };
  static std::atomic<Instance*> current = nullptr;
  Instance* seen = current.load();
  if (seen != nullptr && seen->process == getpid()) return seen->value;
  auto* const fresh = new Instance;
  if (current.compare_exchange_strong(seen, fresh)) return fresh->value;
  delete fresh;
  return seen->value;
}

}  // namespace hccl::pytorch
