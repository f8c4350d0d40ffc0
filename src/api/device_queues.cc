#include <map>

#include "api/submit.h"
#include "base/mutex.h"
#include "cuda/device_queue.h"

namespace hccl {
namespace {

// A ring's address is its handle.
struct DeviceQueues {
  Mutex mutex;
  std::map<const hcclDeviceQueue_t*, std::unique_ptr<DeviceQueue>> started ABSL_GUARDED_BY(mutex);
};

}  // namespace
}  // namespace hccl

using namespace hccl;

hcclResult_t hcclDeviceQueueStart(hcclDeviceQueue_t* queue, const void* source, size_t sourceBytes,
                                  hcclWindow_t win, hcclComm_t comm) {
  return Enter(__func__, [&] {
    Communicators::Pin communicator;
    HCCL_RETURN_IF_ERROR(RefuseInGroup());
    HCCL_RETURN_IF_ERROR(Use(comm, communicator));
    HCCL_RETURN_IF_ERROR(ReturnErrorOf(*communicator, communicator->error()));
    HCCL_RETURN_IF_ERROR(CheckWord(reinterpret_cast<const uint64_t*>(queue), "queue"));
    HCCL_RETURN_IF_ERROR(cuda::RequirePinned(queue, sizeof(*queue), "queue"));
    if (sourceBytes > 0) HCCL_RETURN_IF_ERROR(cuda::RequirePinned(source, sourceBytes, "source"));

    DeviceQueues& queues = PerProcess<DeviceQueues>();
    const MutexLock lock(queues.mutex);
    if (queues.started.contains(queue))
      return Error(hcclInvalidUsage, "the queue is started already");
    const std::span bytes(static_cast<const std::byte*>(source), sourceBytes);
    HCCL_ASSIGN_OR_RETURN(std::unique_ptr<DeviceQueue> started,
                          DeviceQueue::Start(*queue, bytes, ValueOf(win), *communicator));
    queues.started.emplace(queue, std::move(started));
    return OkStatus();
  });
}

hcclResult_t hcclDeviceQueueStop(hcclDeviceQueue_t* queue) {
  return Enter(__func__, [&] {
    DeviceQueues& queues = PerProcess<DeviceQueues>();
    MutexLock lock(queues.mutex);
    const auto stopped = queues.started.extract(queue);
    lock.Unlock();
    if (stopped.empty())
      return Error(hcclInvalidArgument, "the queue is not started in this process");
    return stopped.mapped()->Stop();
  });
}
