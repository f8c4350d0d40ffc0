#include "transport/multiplexer.h"

#include <algorithm>
#include <cstring>

namespace hccl {
namespace {

constexpr size_t kLanesKept = 1024;
constexpr size_t kSpareBuffers = 32;
// Routes with credits in one frame. Once so many are owed some, all are paid, so that the sender
// can forget routes that it used only once.
constexpr size_t kCreditsPerFrame = 32;
// A frame that its own lane leaves unread for this long holds up the peer's other routes.
constexpr int kPollsBeforeParking = 32;
// Among more runs, a frame's own is far off in the worker's pass. To wait for it would take a pass
// for each frame, and so quadratic time.
constexpr int kFewOpen = 64;
// What a frame costs of the budget besides its bytes, since it may need a lane of its own.
constexpr size_t kFrameOverhead = 256;
// The sender counts what is parked, on its way, or not yet credited. So with this much uncredited
// at most, a sender that waits for the budget always makes the receiver crowded.
constexpr size_t kMostOwedBytes = Multiplexer::kBudgetBytes / 256;
constexpr size_t kCrowdedBytes = Multiplexer::kBudgetBytes / 2;

}  // namespace

class Multiplexer::VirtualLane final : public Lane {
 public:
  VirtualLane(Multiplexer& owner, Route route)
      : owner_(owner), carrier_(owner.frames_), route_(route) {
    direct_threshold_ = carrier_.direct_threshold();
  }

  std::byte* Reserve(size_t size) override {
    return HasCredit() ? carrier_.Reserve(size) : nullptr;
  }
  void Commit(const Label& label, size_t size) override {
    carrier_.Commit(Routed(label, sent_), size);
    CountSent(size);
  }
  bool Shares(std::span<const std::byte> data) override { return carrier_.Shares(data); }
  bool Lend(const Label& label, std::span<const std::byte> data) override {
    if (!HasCredit() || !carrier_.Lend(Routed(label, sent_), data)) return false;
    CountSent(data.size());
    return true;
  }

  const Frame* Peek() override { return Front(/*may_read_link=*/true); }
  const Frame* Arrived() override { return Front(/*may_read_link=*/false); }
  bool Claim() override { return carrier_.Claim(); }
  bool Intact() override { return carrier_.Intact(); }
  void Release() override {
    if (parked_.empty()) {
      carrier_.Release();
    } else {
      Unpark();
    }
    ++released_;
    owner_.idle_polls_ = 0;
    owner_.Owe(*this, front_.size + kFrameOverhead);
  }

  // It guesses that no other route's frames come between. If some do, the label differs.
  void Expect(int ahead, const Label& label, std::span<std::byte> destination) override {
    const int behind_head = ahead - static_cast<int>(parked_.size());
    if (behind_head >= 0)
      carrier_.Expect(behind_head, Routed(label, released_ + ahead), destination);
  }

  bool Upload(const std::byte* data, std::span<std::byte> destination) override {
    return carrier_.Upload(data, destination);
  }
  bool uploading() const override { return carrier_.uploading(); }

  uint64_t Mark() const override { return mark_; }
  bool SettledUpTo(uint64_t mark) override { return carrier_.SettledUpTo(mark); }
  bool settled() override { return SettledUpTo(mark_) && !owes_receipts(); }
  bool owes_receipts() const override { return carrier_.owes_receipts(); }

 private:
  friend class Multiplexer;
  struct Parked {
    Label label;
    std::vector<std::byte> bytes;
  };

  Label Routed(Label label, uint64_t number) const {
    label.route = route_ << kSequenceBits | number % (1U << kSequenceBits);
    return label;
  }

  // The receiver may keep back half a window, so that most frames need no credit of their own.
  bool HasCredit() {
    const int limit = owner_.slots_ + owner_.slots_ / 2;
    const auto has_credit = [&] {
      return outstanding_ < limit && (owner_.outstanding_bytes_ < kBudgetBytes || peer_awaits_);
    };
    return has_credit() || (owner_.TakeCredits() && has_credit());
  }

  void CountSent(size_t size) {
    owner_.outstanding_bytes_ += size + kFrameOverhead;
    ++sent_;
    ++outstanding_;
    mark_ = carrier_.Mark();
  }

  const Frame* Front(bool may_read_link) {
    if (!parked_.empty()) {
      front_ = {parked_.front().label, parked_.front().bytes.data(), parked_.front().bytes.size()};
    } else if (const Frame* head = owner_.HeadFor(*this, may_read_link); head != nullptr) {
      front_ = *head;
    } else {
      return nullptr;
    }
    front_.label.route = 0;
    return &front_;
  }

  void Unpark() {
    owner_.parked_bytes_ -= parked_.front().bytes.size() + kFrameOverhead;
    if (owner_.parked_bytes_ < kCrowdedBytes / 2) owner_.crowded_ = false;
    if (owner_.spare_buffers_.size() < kSpareBuffers) {
      owner_.spare_buffers_.push_back(std::move(parked_.front().bytes));
    }
    parked_.erase(parked_.begin());
  }

  bool idle() const {
    return !sending_ && !receiving_ && outstanding_ == 0 && !peer_awaits_ && !awaited_ &&
           !credit_queued_ && parked_.empty();
  }

  Multiplexer& owner_;
  Lane& carrier_;
  const Route route_;

  bool sending_ = false;
  uint64_t sent_ = 0;  // In this run, as is released_.
  int outstanding_ = 0;
  bool peer_awaits_ = false;
  uint64_t mark_ = 0;

  bool receiving_ = false;
  uint64_t released_ = 0;
  int owed_ = 0;
  uint32_t owed_bytes_ = 0;
  bool awaited_ = false;        // As the peer has been told, or is about to be.
  bool credit_queued_ = false;  // It is in owing_.
  std::vector<Parked> parked_;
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
    if (crowded_) SetAwaited(lane, true);
  }
  ++open_;
  return lane;
}

void Multiplexer::Close(Lane& lane, bool sends, bool receives) {
  auto& closed = static_cast<VirtualLane&>(lane);
  closed.sending_ &= !sends;
  closed.receiving_ &= !receives;
  if (receives) SetAwaited(closed, false);
  --open_;
  // Credits that are left unread fill their lane, and keep the peer trying to send more.
  if (sends && credits_.Arrived() != nullptr) TakeCredits();
}

bool Multiplexer::HasFrame(Route route) {
  while (const Frame* head = frames_.Arrived()) {
    if (head->label.route >> kSequenceBits == route) return true;
    if (!Park(*head)) break;
  }
  const auto found = lanes_.find(route);
  if (found != lanes_.end() && !found->second->parked_.empty()) return true;
  // A receive from any peer opens the lane only once a frame has come.
  if (crowded_) SetAwaited(LaneOf(route), true);
  return false;
}

std::vector<Label> Multiplexer::Unread() {
  ParkAll();
  std::vector<Label> labels;
  for (const auto& [route, lane] : lanes_) {
    if (!lane->parked_.empty()) labels.emplace_back(lane->parked_.front().label).route = route;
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

// A frame that a run is about to read is left to it, which saves the copy.
const Frame* Multiplexer::HeadFor(const VirtualLane& lane, bool may_read_link) {
  while (const Frame* head = may_read_link ? frames_.Peek() : frames_.Arrived()) {
    const Route route = head->label.route >> kSequenceBits;
    if (route == lane.route_) return head;
    if ((LaneOf(route).receiving_ && open_ <= kFewOpen) || !Park(*head)) {
      starved_ = true;
      break;
    }
  }
  return nullptr;
}

bool Multiplexer::Park(const Frame& frame) {
  if (frame.on_device) return false;  // The run that expected it is about to release it.
  if (frame.borrowed && !frames_.Claim()) return false;
  std::vector<std::byte> bytes;
  if (!spare_buffers_.empty()) {
    bytes = std::move(spare_buffers_.back());
    spare_buffers_.pop_back();
  }
  // A large buffer under a small frame would escape the budget.
  if (bytes.capacity() > 2 * frame.size + kFrameOverhead) bytes = std::vector<std::byte>();
  bytes.assign(frame.data, frame.data + frame.size);
  if (frame.borrowed && !frames_.Intact()) return false;
  LaneOf(frame.label.route >> kSequenceBits).parked_.push_back({frame.label, std::move(bytes)});
  parked_bytes_ += frame.size + kFrameOverhead;
  frames_.Release();
  if (parked_bytes_ >= kCrowdedBytes && !std::exchange(crowded_, true)) {
    for (const auto& [route, lane] : lanes_) {
      if (lane->receiving_) SetAwaited(*lane, true);
    }
  }
  return true;
}

bool Multiplexer::ParkAll() {
  bool parked = false;
  for (const Frame* head; (head = frames_.Arrived()) != nullptr && Park(*head);) parked = true;
  return parked;
}

bool Multiplexer::Poll() {
  if (std::exchange(starved_, false)) {
    const Frame* head = frames_.Arrived();
    return head != nullptr && Park(*head);
  }
  if (++idle_polls_ < kPollsBeforeParking) return false;
  idle_polls_ = 0;
  return ParkAll();
}

void Multiplexer::Owe(VirtualLane& lane, size_t bytes) {
  QueueCredit(lane);
  ++lane.owed_;
  lane.owed_bytes_ += static_cast<uint32_t>(bytes);
  owed_bytes_ += bytes;
  credits_are_due_ |=
      lane.owed_ > slots_ / 2 || owing_.size() >= kCreditsPerFrame || owed_bytes_ >= kMostOwedBytes;
}

void Multiplexer::SetAwaited(VirtualLane& lane, bool awaited) {
  if (lane.awaited_ == awaited) return;
  QueueCredit(lane);
  lane.awaited_ = awaited;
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
                             static_cast<uint16_t>(std::exchange(lane.owed_, 0)), lane.awaited_};
      std::memcpy(into + i * sizeof credit, &credit, sizeof credit);
    }
    credits_.Commit({}, count * sizeof(Credit));
  }
  credits_are_due_ = false;
}

bool Multiplexer::TakeCredits() {
  bool took = false;
  for (; const Frame* frame = credits_.Arrived(); took = true) {
    for (size_t at = 0; at + sizeof(Credit) <= frame->size; at += sizeof(Credit)) {
      Credit credit{};
      std::memcpy(&credit, frame->data + at, sizeof credit);
      VirtualLane& lane = LaneOf(credit.route);
      lane.outstanding_ -= credit.frames;
      lane.peer_awaits_ = credit.awaited != 0;
      outstanding_bytes_ -= credit.bytes;
    }
    credits_.Release();
  }
  return took;
}

}  // namespace hccl
