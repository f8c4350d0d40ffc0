// What the links of one TCP transport share.
#pragma once

#include <sys/epoll.h>

#include <array>
#include <vector>

#include "transport/rails/bond.h"
#include "transport/tcp/buffer_pool.h"

namespace hccl::tcp {

class TcpLink;

// What a descriptor in the epoll set belongs to.
class EventHandler {
 public:
  // Returns whether anything happened. The descriptor may have been closed since epoll_wait
  // returned.
  virtual bool OnEvents(uint32_t events) = 0;

 protected:
  ~EventHandler() = default;
};

struct CommonState {
  int Watch(int operation, const Fd& fd, uint32_t events, EventHandler* handler) const {
    epoll_event event{.events = events, .data = {.ptr = handler}};
    return epoll_ctl(epoll.get(), operation, fd.get(), &event);
  }
  // Closing alone would leave a socket in the set while a child that is being spawned has a copy.
  void Unwatch(const Fd& fd) const {
    if (fd.valid()) Watch(EPOLL_CTL_DEL, fd, 0, nullptr);
  }

  LinkShape shape;
  int streams = 1;
  rails::BondContext bonding;
  Fd epoll;
  BufferPool pool;
  std::vector<TcpLink*> links;
  std::vector<TcpLink*> to_flush;
  // One read into this takes a header with its small frame, or several. It is empty between calls.
  std::array<std::byte, (16 << 10) + 256> staging;
  // These record, since the last Poll, that a lane has read its own socket, and that such a read
  // brought only data that the lane was not waiting for.
  bool lane_has_read = false;
  bool lane_read_other_data = false;
  // From PrepareToSleep to the next Poll, only epoll reads sockets. Otherwise the last check of one
  // lane could read a frame for a lane that was already checked, and nothing would wake the caller.
  bool sleeping = false;
};

}  // namespace hccl::tcp
