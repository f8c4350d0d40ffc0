#include "gpu_work.h"

#include <c10/core/StreamGuard.h>

#include <thread>

#include "error.h"

namespace hccl::pytorch {

GpuWork::GpuWork(int rank, uint64_t number, std::shared_ptr<GpuQueue> queue, c10::Stream stream,
                 Operation operation)
    : c10d::Work(rank, operation.type, operation.title, std::move(operation.inputs)),
      number_(number),
      title_(operation.title),
      source_(operation.type == c10d::OpType::RECV ? operation.peer : -1),
      queue_(std::move(queue)),
      stream_(stream),
      origin_(CurrentStream(stream.device())),
      future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                       std::vector{stream.device()})) {
  Add(operation);
}

// If nobody has made the caller's stream wait for this work, the allocator must wait before it
// reuses the memory. That is needless for work on the caller's own stream.
GpuWork::~GpuWork() {
  if (stream_ == origin_ || queue_->communicator().inherited()) return;
  try {
    for (const Operation& operation : operations_) operation.buffers.RecordUse(stream_);
  } catch (const c10::Error&) {
    // Some allocators refuse memory that is not theirs.
  }
}

bool GpuWork::Add(Operation& operation) {
  const std::lock_guard lock(launch_mutex_);
  if (launched_) return false;
  const c10::Device where = operation.buffers.device();
  HCCL_REQUIRE(where == device(), "a batch cannot have tensors on both ", device(), " and ", where);
  if (const c10::Stream current = CurrentStream(where); current != stream_) Order(current, stream_);
  results_.insert(results_.end(), operation.results.begin(), operation.results.end());
  operations_.push_back(std::move(operation));
  return true;
}

void GpuWork::Launch() {
  std::unique_lock lock(launch_mutex_);
  if (std::exchange(launched_, true)) return;
  std::exception_ptr error;
  try {
    end_ = queue_->Submit(operations_, stream_);
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  finish(error);
  lock.unlock();
  if (error) {
    future_->setError(error);
    std::rethrow_exception(error);
  }
  // The future takes its event from the current stream.
  const c10::StreamGuard guard(stream_);
  future_->markCompleted(results_);
}

bool GpuWork::isCompleted() {
  const std::lock_guard lock(launch_mutex_);
  if (!launched_) return false;
  const bool ended = end_ == nullptr || end_->query();
  // The stream of work that has failed may be held, and never reach the event.
  const bool failed = queue_->communicator().state() != hcclSuccess;
  succeeded_ = succeeded_ || (ended && !failed);
  return ended || failed;
}

// A stream cannot say which of its operations failed, so work that was not seen to succeed reports
// its group's error.
std::exception_ptr GpuWork::exception() const {
  const std::lock_guard lock(launch_mutex_);
  if (const std::exception_ptr refusal = c10d::Work::exception()) return refusal;
  return succeeded_ ? nullptr : queue_->communicator().Failure();
}

bool GpuWork::wait(Timeout timeout) {
  Launch();
  if (timeout != kNoTimeout) {
    for (const auto deadline = After(timeout); !isCompleted();) {
      HCCL_REQUIRE(Clock::now() < deadline, "the wait for ", title_, " on rank ", rank_,
                   " timed out after ", timeout.count(), " ms; the operation is still pending");
      std::this_thread::sleep_for(kGpuPollPeriod);
    }
  }
  synchronize();
  if (const std::exception_ptr error = exception()) std::rethrow_exception(error);
  return true;
}

void GpuWork::synchronize() {
  Launch();
  const c10::Stream current = CurrentStream(device());
  std::vector<Operation> done;  // Freeing a tensor can take the GIL, so it outlives the lock.
  {
    const std::lock_guard lock(launch_mutex_);
    if (end_ != nullptr) end_->block(current);
    // The allocator gives freed memory to later work of the stream that it came from.
    if (current == origin_) done.swap(operations_);
  }
  // The base takes the work off the functional collectives' list.
  c10d::Work::synchronize();
}

int GpuWork::sourceRank() const {
  HCCL_REQUIRE(source_ >= 0, title_, " has no source rank");
  return source_;
}

std::vector<at::Tensor> GpuWork::result() {
  if (const std::exception_ptr error = exception()) std::rethrow_exception(error);
  const std::lock_guard lock(launch_mutex_);
  return results_;
}

void GpuWork::abort() {
  if (!isCompleted()) queue_->communicator().Abort(c10::str(title_, " was aborted"));
}

}  // namespace hccl::pytorch
