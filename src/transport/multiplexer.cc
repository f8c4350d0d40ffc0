#include "transport/multiplexer.h"

#include <algorithm>
#include <cstring>

namespace hccl {
namespace {

constexpr size_t kLanesKept = 1024;
constexpr size_t kSpareBuffers = 32;
// One frame carries credits for this many routes. Once that many routes have credits pending, all
// are sent, so that the sender can forget routes that it used only once.
constexpr size_t kCreditsPerFrame = 32;
// A frame that stays unread for this many polls is buffered, because it blocks the other routes.
constexpr int kPollsBeforeBuffering = 32;
// With more open lanes than this, a frame's reader may come late in the worker's pass. Waiting for
// it would take one pass per frame, which is quadratic time, so the frame is buffered instead.
constexpr int kFewOpen = 64;
// Each frame costs this much of the budget beyond its bytes, since it may need a lane of its own.
constexpr size_t kFrameOverhead = 256;
// The sender counts bytes that are buffered, in flight or not yet credited. Bounding the last kind
// ensures that a sender that has spent the budget always puts the receiver under pressure.
constexpr size_t kMostOwedBytes = Multiplexer::kBudgetBytes / 256;
constexpr size_t kPressureBytes = Multiplexer::kBudgetBytes / 2;

}  // namespace

// It has the capabilities of the physical lane.
class Multiplexer::VirtualLane final : public Lane, private ZeroCopy, private PostedReceives {
 public:
  VirtualLane(Multiplexer& owner, Route route)
      : owner_(owner), physical_(owner.frames_), route_(route) {
    device_access_ = physical_.device_access();
    if (physical_.zero_copy() == nullptr) return;
    zero_copy_ = this;
    peer_memory_ = physical_.zero_copy()->peer_memory();
    multicast_ = physical_.zero_copy()->multicast();
    if (physical_.zero_copy()->receives() != nullptr) receives_ = this;
  }

  std::byte* Reserve(size_t size) override {
    return HasCredit() ? physical_.Reserve(size) : nullptr;
  }
  void Commit(const Label& label, size_t size) override {
    physical_.Commit(Routed(label, sent_), size);
    CountSent(size);
  }

  const Frame* Peek(PeekMode mode) override {
    if (!unexpected_.empty()) {
      front_ = unexpected_.front().frame;
    } else if (const Frame* head = owner_.HeadFor(*this, mode); head != nullptr) {
      front_ = *head;
    } else {
      return nullptr;
    }
    front_.label.route = 0;
    return &front_;
  }
  void Release() override {
    if (unexpected_.empty()) {
      physical_.Release();
    } else {
      PopUnexpected();
    }
    ++released_;
    owner_.idle_polls_ = 0;
    owner_.AddCredit(*this, front_.size + kFrameOverhead);
  }

  bool SavesCopy(std::span<const std::byte> buffer) override {
    return physical_.zero_copy()->SavesCopy(buffer);
  }
  bool PostSend(const Label& label, std::span<const std::byte> data) override {
    if (!HasCredit() || !physical_.zero_copy()->PostSend(Routed(label, sent_), data)) return false;
    CountSent(data.size());
    return true;
  }
  // Both counts are those of the physical lane, but sent() leaves out other routes' later frames.
  uint64_t sent() const override { return physical_sent_; }
  uint64_t completed() override { return physical_.zero_copy()->completed(); }

  // The physical lane finds the frame by its route and its number, at this place or a later one.
  void PostRecv(int ahead, const Label& label, std::span<std::byte> destination) override {
    const int behind_head = ahead - static_cast<int>(unexpected_.size());
    if (behind_head < 0) return;
    physical_.zero_copy()->receives()->PostRecv(behind_head, Routed(label, released_ + ahead),
                                                destination);
  }
  bool owes_acks() const override { return physical_.zero_copy()->OwesAcks(); }
  bool BeatsCopying(uint64_t block_bytes) override {
    return physical_.zero_copy()->receives()->BeatsCopying(block_bytes);
  }

 private:
  friend class Multiplexer;
  struct UnexpectedFrame {
    Frame frame;
    std::vector<std::byte> bytes;  // It is unused if the frame is in its posted buffer.
  };

  Label Routed(Label label, uint64_t number) const {
    label.route = route_ << kSequenceBits | number % (1U << kSequenceBits);
    return label;
  }

  // The receiver may keep back half a window, so that most frames need no credit of their own.
  bool HasCredit() {
    const int limit = owner_.slots_ + owner_.slots_ / 2;
    const auto has_credit = [&] {
      return outstanding_ < limit &&
             (owner_.outstanding_bytes_ < kBudgetBytes || peer_recv_posted_);
    };
    return has_credit() || (owner_.TakeCredits() && has_credit());
  }

  void CountSent(size_t size) {
    owner_.outstanding_bytes_ += size + kFrameOverhead;
    ++sent_;
    ++outstanding_;
    if (zero_copy_ != nullptr) physical_sent_ = physical_.zero_copy()->sent();
  }

  void PopUnexpected() {
    owner_.unexpected_bytes_ -= unexpected_.front().frame.size + kFrameOverhead;
    if (owner_.unexpected_bytes_ < kPressureBytes / 2) owner_.under_pressure_ = false;
    if (owner_.spare_buffers_.size() < kSpareBuffers) {
      owner_.spare_buffers_.push_back(std::move(unexpected_.front().bytes));
    }
    unexpected_.erase(unexpected_.begin());
  }

  bool idle() const {
    return !sending_ && !receiving_ && outstanding_ == 0 && !peer_recv_posted_ && !recv_posted_ &&
           !credit_queued_ && unexpected_.empty();
  }

  Multiplexer& owner_;
  Lane& physical_;
  const Route route_;

  bool sending_ = false;
  uint64_t sent_ = 0;  // This and released_ count the frames of the current run.
  int outstanding_ = 0;
  bool peer_recv_posted_ = false;
  uint64_t physical_sent_ = 0;

  bool receiving_ = false;
  uint64_t released_ = 0;
  int owed_ = 0;
  uint32_t owed_bytes_ = 0;
  bool recv_posted_ = false;    // The value that the peer has been sent, or is about to be.
  bool credit_queued_ = false;  // It is in owing_.
  std::vector<UnexpectedFrame> unexpected_;
  Frame front_;
};

Multiplexer::Multiplexer(Lane& frames, Lane& credits, int slots)
    : frames_(frames), credits_(credits), slots_(slots), forget_at_(kLanesKept) {
  owing_.reserve(kCreditsPerFrame);
}

Multiplexer::~Multiplexer() = default;

Lane& Multiplexer::Open(Route route, bool sends, bool receives) {
  if (lanes_.size() >= forget_at_) ForgetIdleLanes();
  VirtualLane& lane = LaneOf(route);
  if (sends) {
    lane.sending_ = true;
    lane.sent_ = 0;
  }
  if (receives) {
    lane.receiving_ = true;
    lane.released_ = 0;
    if (under_pressure_) SetRecvPosted(lane, true);
  }
  ++open_;
  return lane;
}

void Multiplexer::Close(Lane& lane, bool sends, bool receives) {
  auto& closed = static_cast<VirtualLane&>(lane);
  closed.sending_ &= !sends;
  closed.receiving_ &= !receives;
  if (receives) SetRecvPosted(closed, false);
  --open_;
  // Credits that are left unread fill their lane, and keep the peer trying to send more.
  if (sends && credits_.Peek(PeekMode::kNoSystemCall) != nullptr) TakeCredits();
}

bool Multiplexer::HasFrame(Route route) {
  while (const Frame* head = frames_.Peek(PeekMode::kNoSystemCall)) {
    if (head->label.route >> kSequenceBits == route) return true;
    if (!BufferUnexpected(*head)) break;
  }
  const auto found = lanes_.find(route);
  if (found != lanes_.end() && !found->second->unexpected_.empty()) return true;
  // A receive from any peer opens the lane only once a frame has come.
  if (under_pressure_) SetRecvPosted(LaneOf(route), true);
  return false;
}

std::vector<Label> Multiplexer::Unread() {
  BufferAllUnexpected();
  std::vector<Label> labels;
  for (const auto& [route, lane] : lanes_) {
    if (!lane->unexpected_.empty())
      labels.emplace_back(lane->unexpected_.front().frame.label).route = route;
  }
  return labels;
}

Multiplexer::VirtualLane& Multiplexer::LaneOf(Route route) {
  if (const auto found = lanes_.find(route); found != lanes_.end()) return *found->second;
  return *lanes_.emplace(route, std::make_unique<VirtualLane>(*this, route)).first->second;
}

void Multiplexer::ForgetIdleLanes() {
  std::erase_if(lanes_, [](const auto& entry) { return entry.second->idle(); });
  forget_at_ = std::max(kLanesKept, 2 * lanes_.size());
}

// A frame that another open lane is about to read stays in place, which saves the copy.
const Frame* Multiplexer::HeadFor(const VirtualLane& lane, PeekMode mode) {
  while (const Frame* head = frames_.Peek(mode)) {
    const Route route = head->label.route >> kSequenceBits;
    if (route == lane.route_) return head;
    if ((LaneOf(route).receiving_ && open_ <= kFewOpen) || !BufferUnexpected(*head)) {
      head_blocked_ = true;
      break;
    }
  }
  return nullptr;
}

bool Multiplexer::BufferUnexpected(const Frame& frame) {
  PeerMemory* peer_memory = frame.in_peer_memory ? frames_.zero_copy()->peer_memory() : nullptr;
  if (peer_memory != nullptr && !peer_memory->BeginRead()) return false;
  std::vector<std::byte> bytes;
  if (!spare_buffers_.empty()) {
    bytes = std::move(spare_buffers_.back());
    spare_buffers_.pop_back();
  }
  // A large buffer under a small frame would escape the budget.
  if (bytes.capacity() > 2 * frame.size + kFrameOverhead) bytes = std::vector<std::byte>();
  Frame kept = frame;
  if (!frame.in_posted_buffer) {
    bytes.assign(frame.data, frame.data + frame.size);
    kept = {frame.label, bytes.data(), bytes.size()};
  }
  if (peer_memory != nullptr && !peer_memory->ValidateRead()) return false;
  LaneOf(frame.label.route >> kSequenceBits).unexpected_.push_back({kept, std::move(bytes)});
  unexpected_bytes_ += frame.size + kFrameOverhead;
  frames_.Release();
  if (unexpected_bytes_ >= kPressureBytes && !std::exchange(under_pressure_, true)) {
    for (const auto& [route, lane] : lanes_) {
      if (lane->receiving_) SetRecvPosted(*lane, true);
    }
  }
  return true;
}

bool Multiplexer::BufferAllUnexpected() {
  bool buffered = false;
  for (const Frame* head;
       (head = frames_.Peek(PeekMode::kNoSystemCall)) != nullptr && BufferUnexpected(*head);)
    buffered = true;
  return buffered;
}

bool Multiplexer::Poll() {
  if (std::exchange(head_blocked_, false)) {
    const Frame* head = frames_.Peek(PeekMode::kNoSystemCall);
    return head != nullptr && BufferUnexpected(*head);
  }
  if (++idle_polls_ < kPollsBeforeBuffering) return false;
  idle_polls_ = 0;
  return BufferAllUnexpected();
}

void Multiplexer::AddCredit(VirtualLane& lane, size_t bytes) {
  QueueCredit(lane);
  ++lane.owed_;
  lane.owed_bytes_ += static_cast<uint32_t>(bytes);
  owed_bytes_ += bytes;
  credits_are_due_ |=
      lane.owed_ > slots_ / 2 || owing_.size() >= kCreditsPerFrame || owed_bytes_ >= kMostOwedBytes;
}

void Multiplexer::SetRecvPosted(VirtualLane& lane, bool recv_posted) {
  if (lane.recv_posted_ == recv_posted) return;
  QueueCredit(lane);
  lane.recv_posted_ = recv_posted;
  credits_are_due_ = true;
}

void Multiplexer::QueueCredit(VirtualLane& lane) {
  if (!lane.credit_queued_) owing_.push_back(&lane);
  lane.credit_queued_ = true;
}

void Multiplexer::SendCredits() {
  while (!owing_.empty()) {
    const size_t count = std::min(owing_.size(), kCreditsPerFrame);
    std::byte* into = credits_.Reserve(count * sizeof(Credit));
    if (into == nullptr) return;
    for (size_t i = 0; i < count; ++i) {
      VirtualLane& lane = *owing_.back();
      owing_.pop_back();
      lane.credit_queued_ = false;
      owed_bytes_ -= lane.owed_bytes_;
      const Credit credit = {lane.route_, std::exchange(lane.owed_bytes_, 0),
                             static_cast<uint16_t>(std::exchange(lane.owed_, 0)),
                             lane.recv_posted_};
      std::memcpy(into + i * sizeof credit, &credit, sizeof credit);
    }
    credits_.Commit({}, count * sizeof(Credit));
  }
  credits_are_due_ = false;
}

bool Multiplexer::TakeCredits() {
  bool took = false;
  for (; const Frame* frame = credits_.Peek(PeekMode::kNoSystemCall); took = true) {
    for (size_t at = 0; at + sizeof(Credit) <= frame->size; at += sizeof(Credit)) {
      Credit credit{};
      std::memcpy(&credit, frame->data + at, sizeof credit);
      VirtualLane& lane = LaneOf(credit.route);
      lane.outstanding_ -= credit.frames;
      lane.peer_recv_posted_ = credit.recv_posted != 0;
      outstanding_bytes_ -= credit.bytes;
    }
    credits_.Release();
  }
  return took;
}

}  // namespace hccl
