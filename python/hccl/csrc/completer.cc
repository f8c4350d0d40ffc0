#include "completer.h"

#include <ATen/Parallel.h>
#include <pthread.h>

namespace hccl::pytorch {

void Completer::Prepare() {
  const std::lock_guard lock(mutex_);
  if (thread_ == std::thread::id()) StartThread();
}

void Completer::StartThread() {
  if (stopped_) return;
  std::thread thread([self = shared_from_this()] { self->Run(); });
  thread_ = thread.get_id();
  ++threads_;
  thread.detach();
}

void Completer::Post(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  if (thread_ == std::thread::id()) StartThread();
  wake_.notify_one();
}

void Completer::ReplaceThisThread() {
  if (running_ == nullptr) return;
  const std::lock_guard lock(running_->mutex_);
  if (running_->thread_ == std::this_thread::get_id()) running_->StartThread();
}

uint64_t Completer::Add(c10::intrusive_ptr<Work> work, std::optional<Timeout> timeout) {
  const std::lock_guard lock(mutex_);
  const uint64_t ticket = next_ticket_++;
  Entry& entry = pending_[ticket] = {std::move(work)};
  if (timeout) {
    entry.deadline = After(*timeout);
    deadlines_.emplace(*entry.deadline, ticket);
    wake_.notify_one();
  }
  return ticket;
}

void Completer::Remove(uint64_t ticket) {
  // Freeing a tensor can take the GIL, so the entry outlives the lock.
  decltype(pending_)::node_type entry;
  const std::lock_guard lock(mutex_);
  entry = pending_.extract(ticket);
  if (entry.mapped().deadline) deadlines_.erase({*entry.mapped().deadline, ticket});
  if (retiring_) wake_.notify_one();
}

void Completer::Watch(uint64_t ticket, hcclStream_t stream) {
  // The callback gets the ticket and not the work, so that the library's thread never frees a
  // tensor.
  using Notice = std::pair<std::shared_ptr<Completer>, uint64_t>;
  const auto announce = [](hcclResult_t, void* given) {
    const std::unique_ptr<Notice> notice(static_cast<Notice*>(given));
    notice->first->Announce(notice->second);
  };
  auto* notice = new Notice(shared_from_this(), ticket);
  // If the library cannot call back, the thread waits on the stream instead.
  const hcclResult_t result = hcclStreamAddCallback(stream, announce, notice);
  if (result != hcclSuccess) announce(result, notice);
}

void Completer::Announce(uint64_t ticket) {
  std::unique_lock lock(mutex_);
  const auto found = pending_.find(ticket);
  if (found == pending_.end() || found->second.left_to_caller) return;
  ended_.push_back(ticket);
  lock.unlock();
  wake_.notify_one();
}

void Completer::Leave(uint64_t ticket) {
  const std::lock_guard lock(mutex_);
  if (const auto found = pending_.find(ticket); found != pending_.end()) {
    found->second.left_to_caller = true;
  }
}

std::vector<c10::intrusive_ptr<Work>> Completer::Pending() {
  std::vector<c10::intrusive_ptr<Work>> works;
  const std::lock_guard lock(mutex_);
  for (const auto& [ticket, entry] : pending_) works.push_back(entry.work);
  return works;
}

bool Completer::HasManyPending() {
  const std::lock_guard lock(mutex_);
  return pending_.size() > 4;
}

void Completer::Retire() {
  const std::lock_guard lock(mutex_);
  retiring_ = true;
  wake_.notify_one();
}

bool Completer::Stop(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  wake_.notify_one();
  return Clock::WaitUntil(thread_ended_, lock, deadline, [&] { return threads_ == 0; });
}

void Completer::Run() {
  running_ = this;
  pthread_setname_np(pthread_self(), "hccl-torch");
  at::init_num_threads();
  std::unique_lock lock(mutex_);
  const auto call = [&](uint64_t ticket, void (Work::*method)()) {
    c10::intrusive_ptr<Work> work = pending_.at(ticket).work;
    lock.unlock();
    std::invoke(method, *work);
    work.reset();
    lock.lock();
  };
  const std::thread::id self = std::this_thread::get_id();
  while (thread_ == self && !stopped_ && (!retiring_ || !pending_.empty() || !tasks_.empty())) {
    if (!tasks_.empty()) {
      std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      std::exchange(task, nullptr)();
      lock.lock();
    } else if (!ended_.empty()) {
      const auto found = pending_.find(ended_.front());
      ended_.pop_front();
      if (found != pending_.end() && !found->second.left_to_caller) {
        call(found->first, &Work::RoundEnded);
      }
    } else if (deadlines_.empty()) {
      wake_.wait(lock);
    } else if (const auto [deadline, ticket] = *deadlines_.begin(); Clock::now() < deadline) {
      wake_.wait_for(lock, Clock::SleepFor(deadline));
    } else {
      deadlines_.erase(deadlines_.begin());
      call(ticket, &Work::Expire);
    }
  }
  if (thread_ == self) thread_ = {};
  --threads_;
  thread_ended_.notify_all();
}

}  // namespace hccl::pytorch
