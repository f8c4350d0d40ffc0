// What the links of one TCP transport share.
#pragma once

#include <array>
#include <vector>

#include "base/epoll.h"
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
  Status Watch(const Fd& fd, EventHandler* handler) {
    return epoll.Watch(fd.get(), {.ptr = handler});
  }
  Status SetEvents(const Fd& fd, EventHandler* handler, uint32_t events) {
    return epoll.Watch(fd.get(), {.ptr = handler}, events, EPOLL_CTL_MOD);
  }

  LinkShape shape;
  int streams = 1;
  rails::BondContext bonding;
  Epoll epoll;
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
