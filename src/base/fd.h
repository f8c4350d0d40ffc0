// An owned file descriptor. A forked child closes all of them at once, so that its copies cannot
// hide the parent's death from peers.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <span>
#include <utility>

#include "absl/functional/function_ref.h"
#include "base/status.h"

namespace hccl {

class Fd {
 public:
  Fd() = default;
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), epoch_(other.epoch_) {}
  Fd& operator=(Fd&& other) noexcept;
  ~Fd() { Close(); }

  // Runs `open`, a non-blocking system call that returns a descriptor or -1, with forks held off.
  // On failure the error begins with `what`, and errno is as `open` left it.
  static StatusOr<Fd> Open(absl::string_view what, absl::FunctionRef<int()> open);
  // The same for a call that may well give no descriptor. The result is then not valid.
  static Fd Receive(absl::FunctionRef<int()> receive);

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }
  void Close();

 private:
  int fd_ = -1;
  uint32_t epoch_ = 0;
};

// These work like send and recv on a non-blocking stream socket, and also pass a descriptor if it
// is a Unix socket. The first passes none if `fd` is -1. The second sets `fd` only if one comes.
ssize_t SendWithFd(int socket, std::span<const char> bytes, int fd);
ssize_t ReceiveWithFd(int socket, std::span<char> bytes, Fd& fd);

}  // namespace hccl
