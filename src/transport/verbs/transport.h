// The verbs transport: reliable connections on RoCE v2 or InfiniBand ports. This part hands
// completions and events to their links, and arranges sleep.
#pragma once

#include <memory>
#include <vector>

#include "base/epoll.h"
#include "base/hash_map.h"
#include "base/settings.h"
#include "transport/link.h"
#include "transport/verbs/device.h"

namespace hccl::verbs {

class VerbsLink;

class VerbsTransport final : public Transport {
 public:
  static StatusOr<std::unique_ptr<Transport>> Make(const Library& library, const LinkShape& shape,
                                                   const Settings& settings,
                                                   const RailPlan& plan = {});

  StatusOr<std::unique_ptr<Link>> Open(int peer, bool dialer) override;
  void Flush() override;
  bool Poll() override;
  bool PrepareToSleep() override;
  int wake_fd() const override { return epoll_.fd(); }
  MemoryRegistry* registry() override { return &common_.regions; }

  // The rest is for links.
  CommonState& common() { return common_; }
  Device& device(int index) { return *devices_[index]; }
  void Remember(VerbsLink& link);
  void Forget(VerbsLink& link);
  void ScheduleFlush(VerbsLink& link) { to_flush_.push_back(&link); }
  void ScheduleFetch(VerbsLink& link) { to_fetch_.push_back(&link); }
  Status WatchSocket(const Fd& socket, VerbsLink& link);
  void StopWatching(const Fd& socket);
  // These return whether they found anything. With `only`, other links' completions are kept for a
  // later call. TakeEvents serves sockets, devices and the timer, and costs a system call.
  bool TakeCompletions(const VerbsLink* only = nullptr);
  bool TakeCompletions(Device& device, const VerbsLink* only = nullptr);
  bool TakeEvents();
  // Tells queue pairs of their last receives, and keeps all other events for TakeEvents.
  void ReadDeviceEvents();

 private:
  VerbsTransport(const Library& library, const LinkShape& shape, const Settings& settings,
                 const RailPlan& plan)
      : common_(library, shape, settings, plan) {}

  Status Start(std::vector<Port> ports);
  Status Watch(int fd) { return epoll_.Watch(fd, {.fd = fd}); }
  bool PollQueue(Device& device, ibv_cq* queue, const VerbsLink* only);
  bool EventsAreDue();
  void TakeChannelEvents(Device& device);
  void TakeDeviceEvents(Device& device);
  int ReadEvents(Device& device);
  void HandleEvent(Device& device, Device::Event event);
  void Fail(Device& device, const Status& cause);

  CommonState common_;
  std::vector<std::unique_ptr<Device>> devices_;
  std::vector<rails::Nic> nics_;  // By device.
  Epoll epoll_;
  std::vector<VerbsLink*> links_;
  HashMap<int, VerbsLink*> by_socket_;
  std::vector<VerbsLink*> to_flush_;
  std::vector<VerbsLink*> to_fetch_;
  int64_t events_due_ns_ = 0;
};

}  // namespace hccl::verbs
