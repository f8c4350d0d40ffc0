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

constexpr int kMaxLanes = 1024;
constexpr int kMaxSlots = 16;
constexpr size_t kMaxSlotBytes = size_t{1} << 30;

class TcpTransport final : public Transport {
 public:
  TcpTransport(const LinkShape& shape, const Settings& settings, const RailPlan& plan)
      : common_{{{.name = "TCP", .eager_bytes = shape.slot_bytes, .is_stream = true},
                 shape,
                 settings,
                 plan,
                 /*registrar=*/nullptr}},
        manager_(common_),
        streams_(std::max(settings.socket_streams, 1)) {
    for (const TcpInterface& each : plan.interfaces) {
      nics_.push_back({.device = each.name,
                       .address = each.address,
                       .megabits = each.megabits,
                       .only_for_tiers = each.only_for_tiers});
    }
  }

  Status Start() { return common_.context.Start(); }

  StatusOr<std::unique_ptr<Link>> Open(int peer, bool dialer) override {
    HCCL_ASSIGN_OR_RETURN(rails::Choice choice,
                          rails::ChooseRails(nics_, common_.context.bonding.plan, peer));
    Label secret;
    if (getentropy(&secret, sizeof secret) != 0) return SystemError("getentropy");
    return std::unique_ptr<Link>(std::make_unique<TcpLink>(common_, manager_, peer, dialer,
                                                           std::move(choice), streams_, secret));
  }

  void Flush() override { common_.context.Flush(); }

  bool Poll() override {
    // The first Poll after PrepareToSleep may be part of the caller's last check.
    common_.sleeping &= std::exchange(has_just_prepared_, false);
    if (std::exchange(common_.lane_has_read, false) && ++skipped_polls_ < kPollsPerEpoll)
      return std::exchange(common_.has_unreported_progress, false);
    return ServeSockets();
  }

  bool PrepareToSleep() override {
    common_.lane_has_read = false;
    Flush();
    common_.sleeping = has_just_prepared_ = !ServeSockets();
    return common_.sleeping;
  }

  int wake_fd() const override { return common_.context.epoll.fd(); }
  MemoryRegistry* registry() override { return nullptr; }

 private:
  // What a new path lets through goes out at once, because a peer may need only this end's Poll.
  bool ServeSockets() {
    skipped_polls_ = 0;
    const bool moved = common_.context.ServeEvents();
    if (moved) Flush();
    return std::exchange(common_.has_unreported_progress, false) || moved;
  }

  CommonState common_;
  ConnectionManager manager_;
  const int streams_;
  std::vector<rails::Nic> nics_;
  int skipped_polls_ = 0;
  bool has_just_prepared_ = false;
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
