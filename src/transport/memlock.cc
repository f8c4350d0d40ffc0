#include "transport/memlock.h"

#include <sys/resource.h>

#include "base/parse.h"

namespace hccl {

size_t MemlockLimit() {
  rlimit limit{};
  return getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY ? limit.rlim_cur
                                                                                   : SIZE_MAX;
}

Status WithMemlockAdvice(Status error, int error_number) {
  const size_t limit = MemlockLimit();
  // The kernel answers EPERM when the limit is zero.
  if ((error_number != ENOMEM && error_number != EPERM) || limit == SIZE_MAX) return error;
  return Error(hcclSystemError,
               "%s (the memlock limit is %s: raise it with `ulimit -l unlimited`, or in a "
               "container with `--ulimit memlock=-1`)",
               error.message(), FormatBytes(limit));
}

}  // namespace hccl
