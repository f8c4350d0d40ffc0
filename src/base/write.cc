#include "base/write.h"

#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "base/process.h"

namespace hccl {

int WriteAll(int fd, absl::string_view bytes) {
  const SignalsBlocked blocked;
  while (!bytes.empty()) {
    const ssize_t written = write(fd, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (const int error_number = errno; error_number != EINTR) {
      // These two come with a signal for this thread, which is taken before it is unblocked.
      sigset_t raised;
      sigemptyset(&raised);
      if (error_number == EPIPE) sigaddset(&raised, SIGPIPE);
      if (error_number == EFBIG) sigaddset(&raised, SIGXFSZ);
      const timespec at_once{};
      sigtimedwait(&raised, nullptr, &at_once);
      return error_number;
    }
  }
  return 0;
}

}  // namespace hccl
