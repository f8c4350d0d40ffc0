// What the links of one TCP transport share.
#pragma once

#include <array>

#include "transport/network/context.h"

namespace hccl::tcp {

struct CommonState {
  Status SetEvents(const Fd& fd, network::EventHandler* handler, uint32_t events) {
    return context.epoll.Watch(fd.get(), {.ptr = handler}, events, EPOLL_CTL_MOD);
  }

  network::Context context;
  // One read into this takes a header with its small frame, or several. It is empty between calls.
  std::array<std::byte, (16 << 10) + 256> staging{};
  // A lane has read its own socket since the last Poll.
  bool lane_has_read = false;
  // Something has moved that no caller has been told of, so the next Poll reports progress.
  bool has_unreported_progress = false;
  // From PrepareToSleep until the caller has woken, only epoll serves sockets. Otherwise the last
  // check of one lane could read a frame for a lane that was already checked, and nothing would
  // wake the caller.
  bool sleeping = false;
};

}  // namespace hccl::tcp
