#include "sequencer.h"

#include <algorithm>

namespace hccl::pytorch {

Sequencer::Turn::Turn(Sequencer& sequencer, Position position)
    : sequencer_(sequencer), position_(position), outer_(std::exchange(turns_, this)) {}

Sequencer::Turn::~Turn() {
  turns_ = outer_;
  if (!given_up_) sequencer_.Remove(position_);
}

Position Sequencer::NextPosition() {
  static std::atomic<Position> last = 0;
  return ++last;
}

void Sequencer::Submit(Position position, c10::intrusive_ptr<Work> work) {
  if (MayPass()) return work->Start();
  Add(position, {std::move(work)});
  if (open_) Open();  // It may have been opened just before the call was added.
}

Position Sequencer::AddDelivery() {
  const Position position = NextPosition();
  Add(position, {Delivery()});
  return position;
}

void Sequencer::AddCallback(Position position, Future parent, Future gate) {
  if (open_) return parent->addCallback([gate](auto&) { gate->markCompleted(); });
  ++pending_callbacks_;
  Add(position, {Callback{parent, std::move(gate)}});
  parent->addCallback([self = shared_from_this()](auto&) { self->PostStep(); });
}

void Sequencer::Add(Position position, Entry entry) {
  const bool is_call = std::holds_alternative<Call>(entry.what);
  std::unique_lock lock(mutex_);
  const auto added = entries_.emplace(position, std::move(entry)).first;
  size_ = entries_.size();
  // What the call was to wait for may have gone meanwhile.
  const bool may_start = is_call && added == entries_.begin();
  lock.unlock();
  if (may_start) PostStep();
}

void Sequencer::Remove(Position position) {
  // Freeing a future can take the GIL, so the entry outlives the lock.
  decltype(entries_)::node_type entry;
  std::unique_lock lock(mutex_);
  entry = entries_.extract(position);
  size_ = entries_.size();
  lock.unlock();
  if (std::holds_alternative<Callback>(entry.mapped().what)) --pending_callbacks_;
  removed_.notify_all();
  if (size_ > 0) PostStep();
}

void Sequencer::PostStep() {
  completer_->Post([self = shared_from_this()] { self->Step(); });
}

// A callback passes the deliveries before it, since it may have nothing to do with their futures.
void Sequencer::Step() {
  std::unique_lock lock(mutex_);
  const auto next = std::find_if(entries_.begin(), entries_.end(), [](const auto& each) {
    return !std::holds_alternative<Delivery>(each.second.what);
  });
  if (next == entries_.end() || next->second.running) return;
  const Call* const call = std::get_if<Call>(&next->second.what);
  const Callback* const callback = std::get_if<Callback>(&next->second.what);
  if (call != nullptr ? next != entries_.begin() : !callback->parent->completed()) return;
  next->second.running = true;
  const Position position = next->first;
  const Call work = call != nullptr ? *call : Call();
  const Future gate = callback != nullptr ? callback->gate : Future();
  lock.unlock();
  const Turn turn(*this, position);
  work ? work->StartOrFail() : gate->markCompleted();
}

bool Sequencer::HasTurn() const {
  for (const Turn* turn = turns_; turn != nullptr; turn = turn->outer_) {
    if (&turn->sequencer_ == this && !turn->given_up_) return true;
  }
  return false;
}

void Sequencer::AwaitTurn(Position position) {
  if (MayPass()) return;
  const auto is_next = [&] {
    return open_ || entries_.empty() || entries_.begin()->first >= position;
  };
  std::unique_lock lock(mutex_);
  if (is_next()) return;
  Completer::ReplaceThisThread();
  ++waiting_threads_;
  removed_.wait(lock, is_next);
  --waiting_threads_;
}

bool Sequencer::GiveUpTurnsBefore(Position position) {
  bool any = false;
  for (Turn* turn = turns_; turn != nullptr; turn = turn->outer_) {
    if (&turn->sequencer_ != this || turn->given_up_ || turn->position_ >= position) continue;
    any = turn->given_up_ = true;
    Remove(turn->position_);
  }
  return any;
}

void Sequencer::Drain() {
  const Position end = NextPosition();
  GiveUpTurnsBefore(end);
  AwaitTurn(end);
}

bool Sequencer::HasCallsOrCallbacks() {
  const std::lock_guard lock(mutex_);
  return !open_ && std::any_of(entries_.begin(), entries_.end(), [](const auto& each) {
    return !std::holds_alternative<Delivery>(each.second.what);
  });
}

bool Sequencer::HoldsCalls() {
  const std::lock_guard lock(mutex_);
  return waiting_threads_ > 0 ||
         std::any_of(entries_.begin(), entries_.end(), [](const auto& each) {
           return std::holds_alternative<Call>(each.second.what);
         });
}

void Sequencer::Open() {
  std::map<Position, Call> calls;
  {
    const std::lock_guard lock(mutex_);
    open_ = true;
    for (auto& [position, entry] : entries_) {
      const Call* const call = std::get_if<Call>(&entry.what);
      if (call != nullptr && !std::exchange(entry.running, true)) calls.emplace(position, *call);
    }
  }
  removed_.notify_all();
  for (const auto& [position, work] : calls) {
    work->StartOrFail();
    Remove(position);
  }
}

}  // namespace hccl::pytorch
