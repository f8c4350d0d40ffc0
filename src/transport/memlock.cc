#include "transport/memlock.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "base/parse.h"

namespace hccl {

namespace {

size_t SoftLimit() {
  rlimit limit{};
  const bool is_set = getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  return is_set ? limit.rlim_cur : SIZE_MAX;
}

}  // namespace

size_t MemlockLimit() {
  __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  const bool is_exempt = syscall(SYS_capget, &header, sets.data()) == 0 &&
                         (sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK)) != 0;
  return is_exempt ? SIZE_MAX : SoftLimit();
}

Status WithMemlockAdvice(Status error, int error_number) {
  const size_t limit = SoftLimit();
  // The kernel answers EPERM when the limit is zero.
  if ((error_number != ENOMEM && error_number != EPERM) || limit == SIZE_MAX) return error;
  return Error(hcclSystemError,
               "%s (the memlock limit is %s: raise it with `ulimit -l unlimited`, or in a "
               "container with `--ulimit memlock=-1`)",
               error.message(), FormatBytes(limit));
}

}  // namespace hccl
