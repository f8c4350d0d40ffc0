// Writing diagnostics, whose failure must not end the process.
#pragma once

#include "absl/strings/string_view.h"

namespace hccl {

// Returns 0, or the error number. A closed pipe or `ulimit -f` raises no signal.
int WriteAll(int fd, absl::string_view bytes);

}  // namespace hccl
