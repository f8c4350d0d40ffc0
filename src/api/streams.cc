#include "api/exit.h"
#include "api/submit.h"
#include "scheduler/stream_commands.h"

namespace hccl {
namespace {

Status SubmitCommand(hcclStream_t stream,
                     absl::FunctionRef<std::shared_ptr<Command>(std::chrono::milliseconds)> make) {
  HCCL_RETURN_IF_ERROR(RefuseInGroup());
  if (stream == nullptr) {
    Stream own;
    HCCL_RETURN_IF_ERROR(own.SubmitCommand(make));
    return own.Synchronize();
  }
  Streams::Pin pin;
  HCCL_RETURN_IF_ERROR(Use(stream, pin));
  return pin->SubmitCommand(make);
}

}  // namespace
}  // namespace hccl

using namespace hccl;

hcclResult_t hcclStreamCreate(hcclStream_t* stream) {
  return Enter(__func__, [&] {
    HCCL_RETURN_IF_ERROR(NotNull(stream, "stream"));
    RegisterExitHandler<Stream>();
    HCCL_ASSIGN_OR_RETURN(const uint64_t handle,
                          PerProcess<Streams>().Add(std::make_unique<Stream>()));
    *stream = HandleOf<hcclStream_t>(handle);
    return OkStatus();
  });
}

// Nothing is ever pending on the NULL stream, so the next three succeed for it.

hcclResult_t hcclStreamSynchronize(hcclStream_t stream) {
  return Enter(__func__, [&] {
    if (stream == nullptr) return OkStatus();
    Streams::Pin pin;
    HCCL_RETURN_IF_ERROR(Use(stream, pin));
    return pin->Synchronize();
  });
}

hcclResult_t hcclStreamQuery(hcclStream_t stream) {
  bool pending = false;
  const hcclResult_t result = Enter(__func__, [&] {
    if (stream == nullptr) return OkStatus();
    Streams::Pin pin;
    HCCL_RETURN_IF_ERROR(Use(stream, pin));
    const std::optional<Status> outcome = pin->Query();
    pending = !outcome;
    return outcome.value_or(OkStatus());
  });
  return pending ? hcclInProgress : result;
}

hcclResult_t hcclStreamPauseTimeout(hcclStream_t stream, int paused) {
  return Enter(__func__, [&] {
    HCCL_RETURN_IF_ERROR(NotNull(stream, "stream"));
    Streams::Pin pin;
    HCCL_RETURN_IF_ERROR(Use(stream, pin));
    pin->PauseTimeout(paused != 0);
    return OkStatus();
  });
}

hcclResult_t hcclStreamDestroy(hcclStream_t stream) {
  return Enter(__func__, [&] {
    if (stream == nullptr || Streams::IsInherited(ValueOf(stream))) return OkStatus();
    Streams::Pin pin;
    HCCL_RETURN_IF_ERROR(Use(stream, pin));
    pin.Close();
    return pin->Drain();
  });
}

hcclResult_t hcclStreamWaitValue(hcclStream_t stream, const uint64_t* word, uint64_t value) {
  return EnterInGroup(__func__, [&] {
    HCCL_RETURN_IF_ERROR(CheckWord(word, "word"));
    return SubmitCommand(
        stream, [&](auto timeout) { return std::make_shared<ValueWait>(word, value, timeout); });
  });
}

hcclResult_t hcclStreamWriteValue(hcclStream_t stream, uint64_t* word, uint64_t value) {
  return EnterInGroup(__func__, [&] {
    HCCL_RETURN_IF_ERROR(CheckWord(word, "word"));
    return SubmitCommand(stream, [&](auto) { return std::make_shared<ValueWrite>(word, value); });
  });
}

hcclResult_t hcclStreamAddCallback(hcclStream_t stream, hcclStreamCallback_t callback,
                                   void* userData) {
  return EnterInGroup(__func__, [&] {
    if (callback == nullptr) return Error(hcclInvalidArgument, "callback is NULL");
    return SubmitCommand(stream,
                         [&](auto) { return std::make_shared<Callback>(callback, userData); });
  });
}
