#include "transport/link_probe.h"

#include <algorithm>
#include <cstring>

namespace hccl {
namespace {

constexpr int kProbeFrames = 3;
// A probe of this size fills a packet, and needs pinned memory at both ends.
constexpr size_t kProbeBytes = 8 << 10;
// The dialer may have confirmed, sent its data and closed the link. Its frames can arrive after the
// close is seen, so the answerer waits this long for them.
constexpr std::chrono::milliseconds kLateFrameWait{500};

}  // namespace

LinkProbe::LinkProbe(Link& link, Lane& lane, size_t slot_bytes, bool dialer,
                     RunningClock::duration timeout)
    : link_(link),
      lane_(lane),
      frame_bytes_(std::min(kProbeBytes, slot_bytes)),
      dialer_(dialer),
      timeout_(timeout) {
  if (dialer) deadline_ = RunningClock::now() + timeout;
  if (link.failover() != nullptr) link.failover()->SetProbing(true);
}

bool LinkProbe::Step() {
  if (const bool sends = (frames_ % 2 == 0) == dialer_; !sends) {
    if (lane_.Peek() == nullptr) return false;
    lane_.Release();
    return true;
  }
  const size_t bytes = frames_ + 1 < kProbeFrames ? frame_bytes_ : 0;
  std::byte* room = lane_.Reserve(bytes);
  if (room == nullptr) return false;
  std::memset(room, 0, bytes);
  lane_.Commit({}, bytes);
  return true;
}

StatusOr<bool> LinkProbe::Advance() {
  const Status health = link_.health();
  while (frames_ < kProbeFrames && Step()) ++frames_;
  if (frames_ == kProbeFrames) {
    if (link_.failover() != nullptr) link_.failover()->SetProbing(false);
    return true;
  }
  const RunningClock::time_point now = RunningClock::now();
  if (!health.ok()) {
    if (dialer_ || frames_ + 1 < kProbeFrames) return health;
    if (!deadline_) deadline_ = now + kLateFrameWait;
  }
  if (!deadline_ || now < *deadline_) return false;
  HCCL_RETURN_IF_ERROR(health);
  if (link_.failover() != nullptr) HCCL_RETURN_IF_ERROR(link_.failover()->outage());
  return Error(hcclRemoteError, "nothing answered its first message in %g s",
               std::chrono::duration<double>(timeout_).count());
}

}  // namespace hccl
