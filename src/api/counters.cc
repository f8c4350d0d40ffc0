// hcclCommGetCounters.
#include "api/submit.h"

hcclResult_t hcclCommGetCounters(hcclComm_t comm, int peer, hcclCounters_t* counters) {
  using namespace hccl;
  return Enter(__func__, [&]() -> Status {
    Communicators::Pin communicator;
    HCCL_RETURN_IF_ERROR(Use(comm, communicator));
    HCCL_RETURN_IF_ERROR(NotNull(counters, "counters"));
    if (counters->size < sizeof(hcclCounters_t)) {
      return Error(hcclInvalidArgument, "counters must start from HCCL_COUNTERS_INITIALIZER");
    }
    const bool whole = peer == HCCL_ALL_PEERS;
    if (!whole) HCCL_RETURN_IF_ERROR(CheckRank(peer, "peer", *communicator));
    const Counters counted =
        communicator->observer().Count(whole ? std::nullopt : std::optional(peer));
    *counters = {.size = counters->size,
                 .operations = counted.operations,
                 .bytesSent = counted.bytes_sent,
                 .bytesReceived = counted.bytes_received,
                 .retries = counted.retries,
                 .worstLatencyNs = counted.worst_latency};
    return OkStatus();
  });
}
