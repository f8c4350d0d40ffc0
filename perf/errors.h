// Turns a failed Status into an exception, which is how hccl-perf reports its errors.
#pragma once

#include <stdexcept>
#include <string>

#include "base/status.h"

namespace hccl::perf {

// std::invalid_argument gives the exit status of a bad command line.
template <typename Exception = std::runtime_error>
void ThrowIfFailed(const Status& status) {
  if (!status.ok()) throw Exception(std::string(status.message()));
}

}  // namespace hccl::perf
