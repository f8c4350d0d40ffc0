// Finds where in this process's ancestry some environment variables were set. That tells the
// innermost of several launchers, and names a launcher whatever wrappers lie in between.
#pragma once

#include <sys/types.h>

#include <vector>

namespace hccl {

struct VariablesOrigin {
  int wrappers = 0;  // The ancestors in a row that began with the same values as this process has.
  // The next ancestor, or 0 if it is outside this PID namespace.
  pid_t process = 0;
};

// An ancestor that cannot be read, such as root's slurmstepd, counts as the origin.
VariablesOrigin OriginOf(const std::vector<const char*>& variables);

}  // namespace hccl
