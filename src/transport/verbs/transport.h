// The verbs transport: reliable connections on RoCE v2 or InfiniBand ports. This part hands
// completions and events to their links, and arranges sleep.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "base/settings.h"
#include "transport/link.h"
#include "transport/verbs/device.h"

namespace hccl::verbs {

class VerbsLink;

class VerbsTransport final : public Transport, private DeviceRegistry {
 public:
  static StatusOr<std::unique_ptr<Transport>> Make(const Library& library, const LinkShape& shape,
                                                   const Settings& settings,
                                                   const RailPlan& plan = {});

  StatusOr<std::unique_ptr<Link>> Open(int peer, bool dialer) override;
  void Flush() override;
  bool Poll() override;
  bool PrepareToSleep() override;
  int wake_fd() const override { return common_.network.epoll.fd(); }
  MemoryRegistry* registry() override { return &common_.network.regions; }

  // The rest is for links.
  CommonState& common() { return common_; }
  Device& device(int index) { return *devices_[index]; }
  // These return whether they found anything. With `only`, other links' completions are kept for a
  // later call. TakeEvents serves sockets, devices and the timer, and costs a system call.
  bool TakeCompletions(const VerbsLink* only = nullptr);
  bool TakeCompletions(Device& device, const VerbsLink* only = nullptr);
  bool TakeEvents();
  // Tells queue pairs of their last receives, and keeps all other events for TakeEvents.
  void ReadDeviceEvents();

 private:
  struct AsyncEvents final : network::EventHandler {
    AsyncEvents(VerbsTransport& owner, Device& source) : transport(owner), device(source) {}
    bool OnEvents(uint32_t events) override;

    VerbsTransport& transport;
    Device& device;
  };

  VerbsTransport(const Library& library, const LinkShape& shape, const Settings& settings,
                 const RailPlan& plan)
      : common_(library, shape, settings, plan) {}

  Status Start(std::vector<Port> ports);
  Status RegisterOnDevice(uint64_t id, const DeviceRegion& region) override;
  bool PollQueue(Device& device, ibv_cq* queue, const VerbsLink* only);
  void HandleCompletion(Device& device, QueuePair* queue_pair, const ibv_wc& completion);
  bool TakeUnhandledEvents();
  void TakeChannelEvents(Device& device);
  void TakeDeviceEvents(Device& device);
  int ReadEvents(Device& device);
  void HandleEvent(Device& device, Device::Event event);
  void Fail(Device& device, const Status& cause);

  CommonState common_;
  std::vector<std::unique_ptr<Device>> devices_;
  std::vector<rails::Nic> nics_;  // By device.
  std::deque<AsyncEvents> async_events_;
  bool has_unhandled_events_ = false;
};

}  // namespace hccl::verbs
