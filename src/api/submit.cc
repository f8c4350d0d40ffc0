#include "api/submit.h"

namespace hccl {

[[gnu::noinline]] Status SubmitToStream(Communicators::Pin& communicator, Submitter& submitter,
                                        hcclStream_t given_stream, Launch& launch) {
  Streams::Pin stream;
  if (given_stream != nullptr) HCCL_RETURN_IF_ERROR(Use(given_stream, stream));
  CallGroup* group = CallGroup::Open();
  if (MayHaveCudaDriver()) [[unlikely]] {
    if (!stream || stream->device() == nullptr) {
      HCCL_RETURN_IF_ERROR(CheckHostMemory(launch));
    } else if (group == nullptr) {
      return SubmitOnDevice(*communicator, submitter, *stream, launch);
    }
  }
  if (group != nullptr) {
    group->Add(communicator, submitter, std::move(stream), launch);
    return OkStatus();
  }
  Status status = stream ? stream->Submit(submitter, launch) : RunBlocking(submitter, launch);
  return status.ok() ? OkStatus() : ReturnErrorOf(*communicator, std::move(status));
}

}  // namespace hccl
