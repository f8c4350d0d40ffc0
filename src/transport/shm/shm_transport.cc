// Links between processes of one host. The dialer makes a memfd, which leaves nothing behind and
// does not depend on the size of /dev/shm. The link's Unix socket wakes a sleeping peer.
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <deque>
#include <vector>

#include "base/epoll.h"
#include "base/mapping.h"
#include "transport/shm/shm_lane.h"
#include "transport/transports.h"

namespace hccl {
namespace {

// A segment holds the DistancePage, these flags, each lane's state, and each lane's buffers.
//
// A sleeper sets its flag, fences, and looks at its lanes. A sender publishes, fences, and looks at
// the flag. So at least one of them sees the other.
struct EndFlags {
  alignas(ShmLaneState::kFalseSharingBytes) std::atomic<bool> asleep;
  std::atomic<bool> refuses_heap;
};
using LinkFlags = std::array<EndFlags, 2>;

// This is several times what reading a frame takes, so a peer that keeps up reads all in place.
constexpr std::chrono::microseconds kZeroCopyTimeout{20};

size_t BuffersOffset(const LinkShape& shape) {
  return sizeof(DistancePage) + sizeof(LinkFlags) + sizeof(ShmLaneState) * shape.lanes;
}

size_t SegmentBytes(const LinkShape& shape) {
  return BuffersOffset(shape) + ShmLane::BufferBytes(shape) * shape.lanes;
}

class ShmLink;

// What a transport and its links have in common.
struct CommonState {
  LinkShape shape;
  Epoll epoll;
  std::vector<ShmLink*> started;
  std::vector<ShmLane*> zero_copy_lanes;
  ShmLane::TransportActivity activity;
  MulticastPool pool{shape};
};

class ShmLink final : public Link, public ShmLane::LinkActivity, private ShmLane::Owner {
 public:
  ShmLink(CommonState& common, bool dialer)
      : LinkActivity{common.activity}, common_(common), side_(dialer ? 0 : 1) {}

  ~ShmLink() override {
    StopWatching();
    std::erase(common_.started, this);
    LinkActivity** place = &common_.activity.first_dirty;
    while (*place != nullptr && *place != this) place = &(*place)->next_dirty;
    if (*place != nullptr) *place = next_dirty;
    for (ShmLane& lane : lanes_) {
      std::erase(common_.zero_copy_lanes, &lane);
      common_.pool.Forget(lane);
    }
  }

  Status CreateSegment() {
    HCCL_ASSIGN_OR_RETURN(file_, CreateSharedFile(SegmentBytes(common_.shape)));
    return Map(file_.get());
  }

  Greeting greeting() const override { return {.fd = file_.get()}; }

  Status Accept(const Greeting& peer) override {
    if (side_ == 0) return OkStatus();
    struct stat file {};
    if (fstat(peer.fd, &file) != 0 ||
        static_cast<size_t>(file.st_size) != SegmentBytes(common_.shape)) {
      return Error(hcclSystemError,
                   "the peer's shared memory did not arrive (is `ulimit -n` too low?)");
    }
    return Map(peer.fd);
  }

  Status Start(Fd socket) override {
    file_.Close();
    socket_ = std::move(socket);
    HCCL_RETURN_IF_ERROR(common_.epoll.Watch(socket_.get(), {.ptr = this}));
    common_.started.push_back(this);
    common_.zero_copy_lanes.reserve(common_.started.size() * lanes_.size());
    common_.pool.Reserve(common_.started.size());
    access_.emplace(socket_.get(), (*flags_)[side_].refuses_heap,
                    (*flags_)[1 - side_].refuses_heap);
    return OkStatus();
  }

  Lane& lane(int index) override { return lanes_[index]; }

  Status health() override {
    pollfd end = {.fd = socket_.get(), .events = POLLRDHUP};
    if (poll(&end, 1, 0) == 1) return Error(hcclRemoteError, "the peer closed the link");
    return access_ ? access_->error() : OkStatus();
  }

  bool Delivered() override { return true; }

  void AnnounceSleep() { (*flags_)[side_].asleep.store(true, std::memory_order_relaxed); }

  void WakePeerIfAsleep() {
    dirty = false;
    if (peer_asleep_->load(std::memory_order_relaxed)) [[unlikely]]
      WakePeer();
  }

  void DiscardWakeUps() {
    const ssize_t got = access_->ReadSocket();
    if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR)) StopWatching();
  }

 private:
  [[gnu::noinline]] void WakePeer() {
    // It can only fail if the peer is gone, or has wake-ups waiting already.
    if (peer_asleep_->exchange(false)) send(socket_.get(), "", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
  }

  Status Map(int file) {
    const LinkShape& shape = common_.shape;
    HCCL_ASSIGN_OR_RETURN(segment_, Mapping::Shared(file, SegmentBytes(shape)));
    auto* page = reinterpret_cast<DistancePage*>(segment_.data());
    distance_.emplace(*page, side_);
    flags_ = reinterpret_cast<LinkFlags*>(page + 1);
    peer_asleep_ = &(*flags_)[1 - side_].asleep;
    auto* states = reinterpret_cast<ShmLaneState*>(flags_ + 1);
    std::byte* buffers = segment_.data() + BuffersOffset(shape);
    Owner* owner = this;
    for (int i = 0; i < shape.lanes; ++i) {
      lanes_.emplace_back(states[i], buffers + i * ShmLane::BufferBytes(shape), side_, 1 - side_,
                          shape, *this, owner);
    }
    return OkStatus();
  }

  MemoryAccess& access() override { return *access_; }
  MulticastPool& pool() override { return common_.pool; }
  PeerDistance& distance() override { return *distance_; }
  void OnZeroCopySend(ShmLane& lane) override {
    if (std::count(common_.zero_copy_lanes.begin(), common_.zero_copy_lanes.end(), &lane) == 0) {
      common_.zero_copy_lanes.push_back(&lane);
    }
  }
  void StopWatching() { common_.epoll.Unwatch(socket_.get()); }

  CommonState& common_;
  const int side_;
  Fd file_;
  Fd socket_;
  Mapping segment_;
  LinkFlags* flags_ = nullptr;
  std::atomic<bool>* peer_asleep_ = nullptr;
  std::optional<PeerDistance> distance_;  // Map sets this.
  std::optional<MemoryAccess> access_;    // Start sets this.
  std::deque<ShmLane> lanes_;
};

class ShmTransport final : public Transport {
 public:
  ShmTransport(const LinkShape& shape, Epoll epoll) : common_{shape, std::move(epoll)} {}

  StatusOr<std::unique_ptr<Link>> Open(int /*peer*/, bool dialer) override {
    auto link = std::make_unique<ShmLink>(common_, dialer);
    if (dialer) HCCL_RETURN_IF_ERROR(link->CreateSegment());
    return link;
  }

  void Flush() override {
    ShmLane::LinkActivity* link = std::exchange(common_.activity.first_dirty, nullptr);
    if (link == nullptr) return;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (; link != nullptr; link = link->next_dirty)
      static_cast<ShmLink*>(link)->WakePeerIfAsleep();
  }

  bool Poll() override {
    return !common_.zero_copy_lanes.empty() && FallBackToCopies(kZeroCopyTimeout);
  }

  bool PrepareToSleep() override {
    if (FallBackToCopies({})) return false;
    Epoll::Events events;
    const std::span ready = common_.epoll.Wait(events);
    for (const epoll_event& event : ready) static_cast<ShmLink*>(event.data.ptr)->DiscardWakeUps();
    for (ShmLink* link : common_.started) link->AnnounceSleep();
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return ready.size() < events.size();
  }

  int wake_fd() const override { return common_.epoll.fd(); }
  MemoryRegistry* registry() override { return nullptr; }

 private:
  [[gnu::noinline]] bool FallBackToCopies(ShmLane::Clock::duration timeout) {
    std::erase_if(common_.zero_copy_lanes,
                  [](const ShmLane* lane) { return !lane->has_zero_copy_sends(); });
    const ShmLane::Clock::time_point now = ShmLane::Clock::now();
    bool moved = false;
    for (ShmLane* lane : common_.zero_copy_lanes) moved |= lane->FallBackToCopy(now, timeout);
    return moved;
  }

  CommonState common_;
};

// A lane to the rank itself, which reads the same ring that it writes.
class SelfLane {
 public:
  SelfLane(Mapping memory, const LinkShape& shape)
      : memory_(std::move(memory)),
        lane_(*reinterpret_cast<ShmLaneState*>(memory_.data()),
              memory_.data() + sizeof(ShmLaneState), 0, 0, shape, link_, /*owner=*/nullptr) {}

  Lane& lane() { return lane_; }

 private:
  // Nobody has to be woken for what a rank sends itself, so no Flush looks at these.
  ShmLane::TransportActivity transport_;
  ShmLane::LinkActivity link_{transport_};
  Mapping memory_;
  ShmLane lane_;
};

}  // namespace

StatusOr<std::unique_ptr<Transport>> MakeShmTransport(const LinkShape& shape) {
  Epoll epoll;
  HCCL_RETURN_IF_ERROR(epoll.Open());
  return std::make_unique<ShmTransport>(shape, std::move(epoll));
}

StatusOr<std::shared_ptr<Lane>> MakeSelfLane(const LinkShape& shape) {
  HCCL_ASSIGN_OR_RETURN(Mapping memory,
                        Mapping::Private(sizeof(ShmLaneState) + ShmLane::BufferBytes(shape)));
  const auto self = std::make_shared<SelfLane>(std::move(memory), shape);
  return std::shared_ptr<Lane>(self, &self->lane());
}

}  // namespace hccl
