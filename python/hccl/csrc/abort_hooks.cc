#include "abort_hooks.h"

#include <c10/util/Exception.h>

#include <utility>

#include "exit.h"

namespace hccl::pytorch {

void AbortHooks::Add(int64_t id, std::function<void()> hook) {
  const std::lock_guard lock(mutex_);
  hooks_[id].swap(hook);
}

void AbortHooks::Remove(int64_t id) {
  decltype(hooks_)::node_type removed;
  const std::lock_guard lock(mutex_);
  removed = hooks_.extract(id);
}

void AbortHooks::Run() {
  const InterpreterUse interpreter;
  if (!interpreter) return;
  const std::lock_guard running(running_);
  decltype(hooks_) due;
  if (const std::lock_guard lock(mutex_); !hooks_.empty()) due.swap(hooks_);
  for (const auto& [id, hook] : due) {
    try {
      hook();
    } catch (const std::exception& error) {
      TORCH_WARN("hccl: abort hook ", id, " failed: ", error.what());
    }
  }
}

}  // namespace hccl::pytorch
