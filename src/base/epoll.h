// An owned epoll set.
#pragma once

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <span>

#include "base/fd.h"

namespace hccl {

class Epoll {
 public:
  using Events = std::array<epoll_event, 64>;

  Status Open() {
    HCCL_ASSIGN_OR_RETURN(
        set_, Fd::Open("cannot create an epoll set", [] { return epoll_create1(EPOLL_CLOEXEC); }));
    return OkStatus();
  }
  int fd() const { return set_.get(); }

  // With EPOLL_CTL_MOD, it changes the events of a descriptor that is in the set.
  Status Watch(int fd, epoll_data_t data, uint32_t events = EPOLLIN,
               int operation = EPOLL_CTL_ADD) {
    epoll_event event = {.events = events, .data = data};
    if (epoll_ctl(set_.get(), operation, fd, &event) == 0) return OkStatus();
    return SystemError("cannot watch a descriptor");
  }
  // Closing alone would leave a socket in the set while a child that is being spawned has a copy.
  void Unwatch(int fd) {
    if (fd >= 0) epoll_ctl(set_.get(), EPOLL_CTL_DEL, fd, nullptr);
  }

  // Returns the part of `events` that it has filled.
  std::span<const epoll_event> Wait(Events& events, int timeout_ms = 0) {
    const int ready = epoll_wait(set_.get(), events.data(), std::ssize(events), timeout_ms);
    return std::span(events).first(std::max(ready, 0));
  }

 private:
  Fd set_;
};

}  // namespace hccl
