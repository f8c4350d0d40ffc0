// The TCP transport: an epoll set over its links' sockets.
#include <unistd.h>

#include <memory>
#include <utility>
#include <vector>

#include "transport/tcp/tcp_link.h"
#include "transport/transports.h"

namespace hccl {
namespace tcp {
namespace {

// While lanes read their own sockets, epoll is only for the other links. Asking it on every spin
// would halve the rate at which the awaited socket is read.
constexpr int kPollsPerEpoll = 8;

class TcpTransport final : public Transport, public EventHandler {
 public:
  TcpTransport(const LinkShape& shape, const Settings& settings, const RailPlan& plan)
      : manager_(common_) {
    common_.shape = shape;
    common_.streams = std::max(settings.socket_streams, 1);
    common_.bonding.plan = plan;
    common_.bonding.link_timeout = settings.link_timeout;
    for (const TcpInterface& each : plan.interfaces) {
      nics_.push_back({.device = each.name,
                       .address = each.address,
                       .megabits = each.megabits,
                       .only_for_tiers = each.only_for_tiers});
    }
  }

  Status Start() {
    HCCL_RETURN_IF_ERROR(common_.epoll.Open());
    HCCL_RETURN_IF_ERROR(common_.bonding.timer.Open());
    return common_.epoll.Watch(common_.bonding.timer.fd(),
                               {.ptr = static_cast<EventHandler*>(this)});
  }

  StatusOr<std::unique_ptr<Link>> Open(int peer, bool dialer) override {
    const RailPlan& plan = common_.bonding.plan;
    HCCL_ASSIGN_OR_RETURN(rails::Choice choice, rails::ChooseRails(nics_, plan, peer));
    Label secret;
    if (getentropy(&secret, sizeof secret) != 0) return SystemError("getentropy");
    // A lane holds a window of frames each way, and the one that is being filled.
    const size_t buffers =
        2 * WindowFor(rails::SlotsOfLink(common_.shape, plan)) + 4 * common_.shape.lanes;
    HCCL_RETURN_IF_ERROR(common_.pool.Grow(buffers, common_.shape.slot_bytes));
    common_.to_flush.reserve(common_.links.size() + 1);
    return std::unique_ptr<Link>(
        std::make_unique<TcpLink>(common_, manager_, peer, dialer, std::move(choice), secret));
  }

  void Flush() override {
    size_t kept = 0;
    for (TcpLink* link : common_.to_flush) {
      if (link->Flush()) common_.to_flush[kept++] = link;
    }
    common_.to_flush.resize(kept);
  }

  bool Poll() override {
    common_.sleeping = false;
    const bool progressed = std::exchange(common_.lane_read_other_data, false);
    if (std::exchange(common_.lane_has_read, false) && ++skipped_polls_ < kPollsPerEpoll)
      return progressed;
    return ServeSockets() || progressed;
  }

  bool PrepareToSleep() override {
    common_.lane_has_read = false;
    common_.sleeping = !ServeSockets();
    return common_.sleeping;
  }

  int wake_fd() const override { return common_.epoll.fd(); }
  MemoryRegistry* registry() override { return nullptr; }

 private:
  // Handles the timer. Closing a path may read frames, so this always reports progress.
  bool OnEvents(uint32_t /*events*/) override {
    common_.bonding.timer.Reset();
    const rails::Clock::time_point now = rails::Clock::now();
    manager_.Tick(now);
    for (TcpLink* link : common_.links) link->Tick(now);
    return true;
  }

  bool ServeSockets() {
    skipped_polls_ = 0;
    Epoll::Events events;
    bool moved = false;
    for (const epoll_event& event : common_.epoll.Wait(events)) {
      moved |= static_cast<EventHandler*>(event.data.ptr)->OnEvents(event.events);
    }
    return moved;
  }

  CommonState common_;
  ConnectionManager manager_;
  std::vector<rails::Nic> nics_;
  int skipped_polls_ = 0;
};

}  // namespace
}  // namespace tcp

StatusOr<std::unique_ptr<Transport>> MakeTcpTransport(const LinkShape& shape,
                                                      const Settings& settings,
                                                      const RailPlan& plan) {
  if (shape.lanes < 1 || shape.lanes > tcp::kMaxLanes || shape.slots < 1 ||
      shape.slots > tcp::kMaxSlots || shape.slot_bytes > tcp::kMaxSlotBytes) {
    return Error(hcclInvalidArgument,
                 "a TCP link has 1 to %d lanes of 1 to %d slots of at most %d bytes, "
                 "not %d lanes of %d slots of %d bytes",
                 tcp::kMaxLanes, tcp::kMaxSlots, tcp::kMaxSlotBytes, shape.lanes, shape.slots,
                 shape.slot_bytes);
  }
  auto transport = std::make_unique<tcp::TcpTransport>(shape, settings, plan);
  HCCL_RETURN_IF_ERROR(transport->Start());
  return std::unique_ptr<Transport>(std::move(transport));
}

}  // namespace hccl
