#include "api/exit.h"
#include "api/submit.h"

namespace hccl {
namespace {

Status SubmitLocal(hcclStream_t stream, const Operation& operation) {
  HCCL_RETURN_IF_ERROR(RefuseInGroup());
  Launch launch = {.operation = operation};
  if (stream == nullptr) {
    Stream own;
    HCCL_RETURN_IF_ERROR(own.SubmitLocal(launch));
    return own.Synchronize();
  }
  Streams::Pin pin;
  HCCL_RETURN_IF_ERROR(Use(stream, pin));
  return pin->SubmitLocal(launch);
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
    return SubmitLocal(stream, ValueWait{word, value});
  });
}

hcclResult_t hcclStreamWriteValue(hcclStream_t stream, uint64_t* word, uint64_t value) {
  return EnterInGroup(__func__, [&] {
    HCCL_RETURN_IF_ERROR(CheckWord(word, "word"));
    return SubmitLocal(stream, ValueWrite{word, value});
  });
}

hcclResult_t hcclStreamAddCallback(hcclStream_t stream, hcclStreamCallback_t callback,
                                   void* userData) {
  return EnterInGroup(__func__, [&] {
    if (callback == nullptr) return Error(hcclInvalidArgument, "callback is NULL");
    return SubmitLocal(stream, Callback{callback, userData});
  });
}
