#include "transport/verbs/loopback.h"

#include <algorithm>

#include "base/log.h"
#include "transport/verbs/link.h"

namespace hccl::verbs {
namespace {

constexpr std::chrono::milliseconds kLoopbackRetryPeriod{250};

}  // namespace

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

// The sender is acked only after the flush, so a frame whose rail fails first can be read again.
void Loopback::FlushRead(const QueuePair::WrContext& read, int rail) {
  Add({BeginTransfer(*read.on_device), {read.last_byte, 1}, nullptr, read.request, rail});
}

// Copying lets the caller release the frame at once, be it in a slot or in an unexpected queue.
bool Loopback::Upload(const std::byte* data, std::span<std::byte> destination) {
  network::Context& network = common_.network;
  if (uploads_ >= network.shape.slots) return false;
  network::RegionUse target = network.regions.Use(destination, /*to_write=*/true);
  HCCL_CHECK(target != nullptr && destination.size() <= network.shape.slot_bytes);
  network::Buffer buffer = link_.AwaitBuffer(network.outgoing);
  if (buffer == nullptr) return false;
  std::copy_n(data, destination.size(), buffer->data);
  ++uploads_;
  Add({std::move(target), destination, std::move(buffer)});
  return true;
}

void Loopback::Add(Job job) {
  const auto vacant = std::ranges::find_if(jobs_, [](const Job& each) { return !each.target; });
  (vacant != jobs_.end() ? *vacant : jobs_.emplace_back()) = std::move(job);
  ++pending_;
  link_.ScheduleFlush();
}

bool Loopback::ChooseRail(Job& job) {
  if (job.upload == nullptr) return WorksOn(job.rail);
  for (job.rail = 0; job.rail < link_.rail_count(); ++job.rail) {
    if (WorksOn(job.rail)) return true;
  }
  common_.network.bonding.timer.FireBy(rails::Clock::now() + kLoopbackRetryPeriod);
  return false;
}

void Loopback::Transmit() {
  for (size_t place = 0; place < jobs_.size(); ++place) {
    Job& job = jobs_[place];
    if (job.target == nullptr || job.posted) continue;
    if (!ChooseRail(job)) {
      if (job.upload == nullptr) OnDone(place, /*succeeded=*/false);
      continue;
    }
    QueuePair& queue_pair = *loops_[job.rail].queue_pair;
    if (!queue_pair.has_room(2)) continue;
    const auto address = reinterpret_cast<uintptr_t>(job.destination.data());
    const size_t size = job.destination.size();
    const Device& device = queue_pair.device();
    const uint64_t key = job.target->registration.nics[device.index()].remote_key;
    if (job.upload != nullptr) {
      queue_pair.Write({{job.upload->data, size}, device.LocalKeyOf(*job.upload), address, key});
    }
    const network::BufferPool::Slot& sink = *common_.filler;
    queue_pair.Read(
        {{&sink.data[kMessageBytes - 1], 1}, device.LocalKeyOf(sink), address + size - 1, key},
        {QueuePair::WrContext::Kind::kLoopback, {.number = place}});
    job.posted = true;
  }
  for (const Loop& loop : loops_) {
    if (loop.queue_pair != nullptr) link_.Post(*loop.queue_pair);
  }
}

void Loopback::OnDone(uint64_t place, bool succeeded) {
  link_.ScheduleFlush();
  jobs_[place].posted = false;
  if (!succeeded && jobs_[place].upload != nullptr) return;
  const Job job = std::exchange(jobs_[place], {});
  --pending_;
  if (succeeded) loops_[job.rail].warned = false;
  if (job.upload == nullptr) return link_.OnCompleted(job.read, succeeded);
  --uploads_;
  link_.ScheduleFetch();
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
