// Streams and events: which operation follows which.
#include <algorithm>
#include <utility>

#include "cuda/mock/state.h"

namespace cuda_mock {
namespace {

struct Event {
  const Context* context = nullptr;
  // What it last recorded: an operation, or a place in a capture.
  OperationPtr operation;
  std::shared_ptr<Capture> capture;
  std::set<size_t> frontier;
};

bool IsDone(const OperationPtr& operation) { return operation == nullptr || operation->done; }

StreamPtr NewStream(Context& context, bool blocking) {
  std::erase_if(context.streams,
                [](const StreamPtr& s) { return s->destroyed && IsDone(s->last); });
  auto stream = std::make_shared<Stream>();
  stream->context = &context;
  stream->blocking = blocking;
  stream->lane = NewLane(context);
  return context.streams.emplace_back(std::move(stream));
}

// The legacy stream follows all blocking streams, and each of those follows it.
std::vector<OperationPtr> Predecessors(const Stream& stream) {
  const Context& context = *stream.context;
  std::vector<OperationPtr> operations = {stream.last};
  if (&stream == context.legacy.get()) {
    for (const StreamPtr& other : context.streams) {
      if (!other->blocking) continue;
      if (other->capture) Invalidate(*other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
      operations.push_back(other->last);
    }
  } else if (stream.blocking && context.legacy != nullptr) {
    operations.push_back(context.legacy->last);
  }
  return operations;
}

std::vector<OperationPtr> WorkToObserve(CUstream handle) {
  const StreamPtr stream = StreamOf(handle);
  if (stream->capture) Invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  CheckUnsafeCall();
  if (stream == stream->context->legacy) return Predecessors(*stream);
  return {stream->last};
}

OperationPtr WorkToObserve(CUevent handle) {
  const auto event = Handles<Event>::Get(handle);
  if (event->capture) Invalidate(*event->capture, CUDA_ERROR_CAPTURED_EVENT);
  CheckUnsafeCall();
  return event->operation;
}

void FollowCapturedEvent(const StreamPtr& stream, const Event& event) {
  Capture& capture = *event.capture;
  Require(capture.graph != nullptr, CUDA_ERROR_CAPTURED_EVENT);
  Require(!capture.invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  if (stream == stream->context->legacy) Invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (stream->capture && stream->capture != event.capture) {
    capture.invalidated = true;
    Invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  }
  stream->frontier.insert(event.frontier.begin(), event.frontier.end());
  if (stream->capture) return;
  stream->capture = event.capture;
  capture.streams.push_back(stream);
  AddNode(*stream, nullptr);  // So that even an idle branch has to be joined.
}

}  // namespace

LanePtr NewLane(Context& context) {
  if (!Global<Options>().one_queue) return std::make_shared<Lane>();
  if (context.only_lane == nullptr) context.only_lane = std::make_shared<Lane>();
  return context.only_lane;
}

StreamPtr StreamOf(CUstream handle) {
  if (handle != nullptr && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
    return Handles<Stream>::Get(handle);
  }
  Context& context = Current();
  StreamPtr& stream =
      handle == CU_STREAM_PER_THREAD ? context.per_thread[ThreadId()] : context.legacy;
  if (stream == nullptr) stream = NewStream(context, true);
  return stream;
}

std::vector<OperationPtr> Admit(Stream& stream) {
  do {
    Unlocked(*stream.context);
    AwaitSlot(stream.lane);
  } while (stream.context->locked);
  return Predecessors(stream);
}

OperationPtr Submit(const StreamPtr& stream, Action action, OperationPtr after) {
  Current();
  if (stream->capture) {
    AddNode(*stream, std::move(action));
    return nullptr;
  }
  std::vector<OperationPtr> predecessors = Admit(*stream);
  predecessors.push_back(std::move(after));
  return stream->last = Push(stream->lane, std::move(action), std::move(predecessors));
}

void Launch(const StreamPtr& stream, Action action, bool blocks) {
  const OperationPtr operation = Submit(stream, std::move(action));
  if (blocks || Global<Options>().launches_block) Await(operation);
}

}  // namespace cuda_mock

using namespace cuda_mock;

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return Call(__func__, [&] {
    Require(flags <= CU_STREAM_NON_BLOCKING);
    Handles<Stream>::Add(handle, NewStream(Unlocked(Current()), flags == CU_STREAM_DEFAULT));
  });
}

CUresult cuStreamDestroy(CUstream handle) {
  return Call(__func__, [&] {
    const StreamPtr stream = Handles<Stream>::Get(handle);
    if (stream->capture) Fault("a stream was destroyed in a capture");
    stream->destroyed = true;
    Handles<Stream>::Remove(handle);
  });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  return Call(__func__, [&] { *context = reinterpret_cast<CUcontext>(StreamOf(handle)->context); });
}

CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {
  return Call(__func__, [&] {
    const StreamPtr stream = StreamOf(handle);
    // cuda.h does not say so, but NVIDIA's CCCL avoids the call for this reason.
    if (stream->capture) Invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    *id = stream->id;
  });
}

CUresult cuStreamQuery(CUstream handle) {
  return Call(__func__, [&] {
    for (const OperationPtr& work : WorkToObserve(handle))
      Require(IsDone(work), CUDA_ERROR_NOT_READY);
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return Call(__func__, [&] {
    for (const OperationPtr& work : WorkToObserve(handle)) Await(work);
  });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event_handle, unsigned flags) {
  return Call(__func__, [&] {
    Require(flags == 0, CUDA_ERROR_NOT_SUPPORTED);
    const StreamPtr stream = StreamOf(handle);
    const auto event = Handles<Event>::Get(event_handle);
    if (event->capture) return FollowCapturedEvent(stream, *event);
    if (event->operation == nullptr) return;
    if (stream->capture) Invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    Submit(stream, nullptr, event->operation);
  });
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* data) {
  return Call(__func__, [&] { Submit(StreamOf(handle), [=] { function(data); }); });
}

CUresult cuEventCreate(CUevent* handle, unsigned /*flags*/) {
  return Call(__func__, [&] {
    const Context& context = Unlocked(Current());
    Handles<Event>::Add(handle).context = &context;
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return Call(__func__, [&] { Handles<Event>::Remove(handle); });
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  return Call(__func__, [&] {
    const auto event = Handles<Event>::Get(handle);
    const StreamPtr stream = StreamOf(stream_handle);
    Require(event->context == stream->context, CUDA_ERROR_INVALID_HANDLE);
    Require(!stream->capture || !stream->capture->invalidated,
            CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    event->operation = stream->capture ? nullptr : Submit(stream, nullptr);
    event->capture = stream->capture;
    event->frontier = stream->frontier;
  });
}

CUresult cuEventQuery(CUevent handle) {
  return Call(__func__, [&] { Require(IsDone(WorkToObserve(handle)), CUDA_ERROR_NOT_READY); });
}

CUresult cuEventSynchronize(CUevent handle) {
  return Call(__func__, [&] { Await(WorkToObserve(handle)); });
}
