#include "transport/network/context.h"

#include <algorithm>
#include <bit>
#include <ctime>

#include "transport/network/link.h"

namespace hccl::network {
namespace {

constexpr int64_t kEventPeriodNs = 4'000'000;
// A stream's frames are all eager, and those up to this size would waste a whole slot.
constexpr size_t kSmallBytesOfStream = 4 << 10;
constexpr size_t kLeastPoolBudget = 8 << 20;

}  // namespace

Context::Context(const WireTraits& wire, const LinkShape& links, const Settings& settings,
                 const RailPlan& plan, Registrar* registrar)
    : traits(wire),
      shape(links),
      bonding{plan, settings.link_timeout},
      regions(registrar, wire.can_write),
      small(wire.is_stream ? kSmallBytesOfStream : wire.eager_bytes),
      outgoing(shape.slot_bytes, registrar, {.remote_read = true}),
      incoming(shape.slot_bytes, registrar, {.local_write = true, .remote_write = wire.can_write}),
      overflow(shape.slot_bytes) {
  HCCL_CHECK(wire.is_stream || small.buffer_bytes() == wire.eager_bytes);
}

Status Context::Start() {
  HCCL_RETURN_IF_ERROR(epoll.Open());
  HCCL_RETURN_IF_ERROR(bonding.timer.Open());
  HCCL_RETURN_IF_ERROR(Watch(bonding.timer.fd(), this));
  HCCL_RETURN_IF_ERROR(incoming.GrowTo(shape.slots));
  return outgoing.GrowTo(shape.slots);
}

// Registering memory is slow, so it is done as links start, and not when frames need it. The budget
// lets one peer have its slots in flight on every channel. The pools leave half of the memlock
// limit to queues and to the user.
void Context::GrowPools() {
  if (traits.is_stream) {
    // Its pools take only address space until they are used, so they cover every credit.
    const size_t frames =
        links_.size() * (WindowFor(rails::SlotsOfLink(shape, bonding.plan)) + 2 * shape.lanes);
    small.GrowTo(2 * frames).IgnoreError();
    incoming.GrowTo(frames).IgnoreError();
    return outgoing.GrowTo(frames).IgnoreError();
  }
  const RailPlan& plan = bonding.plan;
  const size_t channels = std::max(plan.shared_windows, 2);
  const size_t one_peers = channels * shape.slots * outgoing.buffer_bytes();
  const size_t budget = std::min(std::max(kLeastPoolBudget / plan.workers, one_peers),
                                 plan.pinnable_bytes / 4 / plan.workers);
  const size_t most = budget / outgoing.buffer_bytes();
  const size_t in_flight = links_.size() * channels * WindowFor(shape.slots);
  incoming.GrowTo(std::min(most, shape.slots + in_flight)).IgnoreError();
  outgoing.GrowTo(std::min(most, in_flight)).IgnoreError();
}

void Context::Add(NetworkLink& link) {
  // A link whose path fails during Flush is in that list twice.
  to_flush_.reserve(2 * std::bit_ceil(links_.size() + 1));
  to_fetch_.reserve(std::bit_ceil(links_.size() + 1));
  links_.push_back(&link);
}

void Context::Remove(NetworkLink& link) {
  for (std::vector<NetworkLink*>* list : {&links_, &to_flush_, &to_fetch_})
    std::erase(*list, &link);
}

void Context::FlushLinks() {
  size_t kept = 0;
  for (size_t i = 0; i < to_flush_.size(); ++i) {
    NetworkLink* link = to_flush_[i];
    if (link->FlushScheduled()) to_flush_[kept++] = link;
  }
  to_flush_.resize(kept);
}

bool Context::FetchOverdue() {
  if (to_fetch_.empty()) return false;
  for (NetworkLink* link : to_fetch_) link->FetchOverdue();
  to_fetch_.clear();
  return true;
}

bool Context::ServeEvents() {
  Epoll::Events events;
  bool any = false;
  for (const epoll_event& event : epoll.Wait(events)) {
    auto* const handler = static_cast<EventHandler*>(event.data.ptr);
    any |= handler != nullptr && handler->OnEvents(event.events);
  }
  return any;
}

// The coarse clock costs a few nanoseconds.
bool Context::ServeEventsIfDue() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  const int64_t now = time.tv_sec * 1'000'000'000 + time.tv_nsec;
  if (now < events_due_ns_) return false;
  events_due_ns_ = now + kEventPeriodNs;
  return ServeEvents();
}

// Closing a path may deliver frames, so this always reports progress.
bool Context::OnEvents(uint32_t /*events*/) {
  bonding.timer.Reset();
  const rails::Clock::time_point now = rails::Clock::now();
  for (NetworkLink* link : links_) link->Tick(now);
  return true;
}

}  // namespace hccl::network
