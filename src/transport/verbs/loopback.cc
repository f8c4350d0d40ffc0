#include "transport/verbs/loopback.h"

#include <algorithm>

#include "base/log.h"
#include "transport/verbs/link.h"

namespace hccl::verbs {
namespace {

constexpr std::chrono::milliseconds kLoopbackRetryPeriod{250};

}  // namespace

Loopback::~Loopback() {
  for (const Job& job : jobs_) {
    if (job.lane != nullptr && !job.frame) common_.send_pool.GiveBack(job.buffer);
  }
}

bool Loopback::WorksOn(int rail) {
  loops_.resize(link_.rail_count());
  const Loop& loop = loops_[rail];
  if (loop.queue_pair == nullptr && rails::Clock::now() >= loop.retry_at) {
    if (const Status connected = Connect(rail); !connected.ok()) FailRail(rail, connected);
  }
  return loop.queue_pair != nullptr;
}

// The address is the port's own, so the kernel has no need to ask the network for it.
Status Loopback::Connect(int rail) {
  Device& device = link_.DeviceOn(rail);
  HCCL_RETURN_IF_ERROR(device.failure());
  HCCL_RETURN_IF_ERROR(Refresh(common_.library, device.port()));
  std::unique_ptr<QueuePair>& queue_pair = loops_[rail].queue_pair;
  HCCL_ASSIGN_OR_RETURN(queue_pair, link_.CreateQueuePair(rail, QueuePair::kLoopback));
  return queue_pair->Connect(queue_pair->endpoint());
}

void Loopback::Add(Job job) {
  const auto vacant = std::ranges::find(jobs_, nullptr, &Job::lane);
  (vacant != jobs_.end() ? *vacant : jobs_.emplace_back()) = std::move(job);
  ++pending_;
  link_.ScheduleFlush();
}

bool Loopback::ChooseRail(Job& job) {
  if (job.frame) return WorksOn(job.rail);
  for (job.rail = 0; job.rail < link_.rail_count(); ++job.rail) {
    if (WorksOn(job.rail)) return true;
  }
  common_.bonding.timer.FireBy(rails::Clock::now() + kLoopbackRetryPeriod);
  return false;
}

void Loopback::Transmit() {
  for (size_t place = 0; place < jobs_.size(); ++place) {
    Job& job = jobs_[place];
    if (job.lane == nullptr || job.posted) continue;
    if (!ChooseRail(job)) {
      if (job.frame) OnDone(place, /*succeeded=*/false);
      continue;
    }
    QueuePair& queue_pair = *loops_[job.rail].queue_pair;
    if (!queue_pair.has_room(2)) continue;
    const auto address = reinterpret_cast<uintptr_t>(job.destination.data());
    const size_t size = job.destination.size();
    const uint32_t key = job.target->pinned.remote_key(queue_pair.device().index());
    if (!job.frame) queue_pair.Write({job.buffer->body(), size}, *job.buffer->pinned, address, key);
    queue_pair.Read(address + size - 1, key, {job.buffer->message, 1}, *job.buffer->pinned,
                    {.kind = QueuePair::WrContext::Kind::kLoopback, .number = place});
    job.posted = true;
  }
  for (const Loop& loop : loops_) {
    if (loop.queue_pair != nullptr) link_.Post(*loop.queue_pair);
  }
}

void Loopback::OnDone(uint64_t place, bool succeeded) {
  link_.ScheduleFlush();
  jobs_[place].posted = false;
  if (!succeeded && !jobs_[place].frame) return;
  const Job job = std::exchange(jobs_[place], {});
  --pending_;
  if (succeeded) loops_[job.rail].warned = false;
  if (job.frame) return job.lane->EndFetch(*job.frame, succeeded);
  common_.send_pool.GiveBack(job.buffer);
  job.lane->OnUploaded();
}

void Loopback::OnFailure(const QueuePair& queue_pair, const Status& cause) {
  for (int rail = 0; rail < std::ssize(loops_); ++rail) {
    if (loops_[rail].queue_pair.get() == &queue_pair) return FailRail(rail, cause);
  }
}

void Loopback::FailRail(int rail, const Status& cause) {
  if (loops_.empty()) return;
  Loop& loop = loops_[rail];
  if (!std::exchange(loop.warned, true)) {
    Log(LogLevel::kWarn, "%s cannot deliver to GPU memory for now: %s",
        link_.DeviceOn(rail).port().name, cause.message());
  }
  loop.retry_at = rails::Clock::now() + kLoopbackRetryPeriod;
  if (loop.queue_pair != nullptr) link_.Retire(std::move(loop.queue_pair));
}

void Loopback::Close() {
  for (Loop& loop : loops_) {
    if (loop.queue_pair != nullptr) link_.Retire(std::move(loop.queue_pair));
  }
}

}  // namespace hccl::verbs
