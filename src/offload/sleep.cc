#include "offload/sleep.h"

#include <sys/eventfd.h>

#include <algorithm>

#include "base/process.h"

namespace hccl {

void Event::WakeAll() {
  const MutexLock lock(mutex_);
  for (const Sleeper* sleeper : sleepers_) eventfd_write(sleeper->eventfd_.get(), 1);
  sleepers_.clear();
  watched_.store(false);
}

Sleeper& Sleeper::ForThisThread() {
  Sleeper& sleeper = PerThread<Sleeper>();
  if (!sleeper.eventfd_.valid()) {
    sleeper.eventfd_ =
        Fd::Open("eventfd", [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }).value_or(Fd());
  }
  return sleeper;
}

void Sleeper::Watch(Event& event) {
  if (std::find(events_.begin(), events_.end(), &event) != events_.end()) return;
  events_.push_back(&event);
  const MutexLock lock(event.mutex_);
  event.sleepers_.push_back(this);
  event.watched_.store(true);
}

void Sleeper::Sleep() {
  Watch(eventfd_.get());
  // A process that is out of descriptors has no eventfd to be woken by, and polls instead.
  if (!eventfd_.valid()) WakeWithin(std::chrono::milliseconds(1));
  const timespec longest = {longest_.count() / std::nano::den, longest_.count() % std::nano::den};
  ppoll(fds_.data(), fds_.size(), longest_ != kForever ? &longest : nullptr, nullptr);
  eventfd_t rings = 0;
  if (fds_.back().revents != 0) eventfd_read(eventfd_.get(), &rings);
}

void Sleeper::Reset() {
  for (Event* event : events_) {
    const MutexLock lock(event->mutex_);
    std::erase(event->sleepers_, this);
    event->watched_.store(!event->sleepers_.empty());
  }
  events_.clear();
  fds_.clear();
  longest_ = kForever;
}

}  // namespace hccl
