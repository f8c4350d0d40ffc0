// Gives libfabric a setting that it reads only from the environment, and takes it back, so that
// neither the application nor its children inherit it.
#pragma once

#include <string>

#include "transport/ofi/process_guard.h"

namespace hccl::ofi {

class ScopedVariable {
 public:
  // `entry` is a literal such as "NAME=1". A value that the user has set stays. The guard ensures
  // that there is one at a time.
  ScopedVariable(const ProcessGuard& guard, const char* entry);
  ScopedVariable(const ScopedVariable&) = delete;
  ~ScopedVariable();

 private:
  const std::string name_;
  char** added_ = nullptr;  // The environment, with the entry first.
};

}  // namespace hccl::ofi
