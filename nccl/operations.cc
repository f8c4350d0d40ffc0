// The entry points that move data.
#include "base/process.h"
#include "nccl/group.h"
#include "nccl/streams.h"

namespace hccl::nccl {
namespace {

// hccl's own types and operations have values that mean nothing to NCCL.
StatusOr<hcclDataType_t> TypeOf(ncclDataType_t type) {
  if (type >= hcclInt8 && type <= hcclFloat8e5m2) return static_cast<hcclDataType_t>(type);
  return Error(hcclInvalidArgument, "%d is not a data type", type);
}

StatusOr<hcclRedOp_t> OpOf(ncclRedOp_t op) {
  if (op >= hcclSum && (op <= hcclAvg || op > hcclBxor)) return static_cast<hcclRedOp_t>(op);
  return Error(hcclInvalidArgument, "%d is not a reduction", op);
}

// A call's arguments, as hccl takes them.
struct Call {
  hcclDataType_t type;
  hcclRedOp_t op;
  hcclComm_t comm;
  hcclStream_t stream;
};

template <typename Submit>
ncclResult_t Forward(const char* function, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                     cudaStream_t stream, const Submit& submit) {
  return EnterInGroup(function, [&] {
    Call call = {};
    HCCL_ASSIGN_OR_RETURN(const std::shared_ptr<Communicator> communicator, Find(comm));
    HCCL_ASSIGN_OR_RETURN(call.comm, communicator->Use());
    HCCL_ASSIGN_OR_RETURN(call.type, TypeOf(type));
    HCCL_ASSIGN_OR_RETURN(call.op, OpOf(op));
    HCCL_ASSIGN_OR_RETURN(const SharedStream held,
                          PerProcess<Streams>().For(communicator->gpu(), stream));
    call.stream = held.get();
    return ReleaseIfItReports(Outcome(submit(call)), call.comm);
  });
}

}  // namespace
}  // namespace hccl::nccl

using namespace hccl;
using namespace hccl::nccl;

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  return Enter(__func__, [&] {
    HCCL_ASSIGN_OR_RETURN(const std::shared_ptr<Communicator> communicator, Find(comm));
    HCCL_ASSIGN_OR_RETURN(hcclComm* const inner, communicator->Use());
    HCCL_ASSIGN_OR_RETURN(const hcclDataType_t known, TypeOf(type));
    HCCL_RETURN_IF_ERROR(Required(op, "the place for the operation"));
    if (residence != hcclScalarDevice && residence != hcclScalarHostImmediate) {
      return Error(hcclInvalidArgument, "%d is not a scalar's residence", residence);
    }
    hcclRedOp_t made = hcclSum;
    HCCL_RETURN_IF_ERROR(Outcome(hcclRedOpCreatePreMulSum(
        &made, scalar, known, static_cast<hcclScalarResidence_t>(residence), inner)));
    *op = made;
    return OkStatus();
  });
}
HCCL_NCCL_ALIAS(ncclRedOpCreatePreMulSum);

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return Enter(__func__, [&] {
    HCCL_ASSIGN_OR_RETURN(const std::shared_ptr<Communicator> communicator, Find(comm));
    HCCL_ASSIGN_OR_RETURN(const hcclRedOp_t known, OpOf(op));
    hcclComm* const inner = communicator->IfAlive();
    return inner != nullptr ? Outcome(hcclRedOpDestroy(known, inner)) : OkStatus();
  });
}
HCCL_NCCL_ALIAS(ncclRedOpDestroy);

ncclResult_t ncclAllReduce(const void* from, void* into, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Forward(__func__, type, op, comm, stream, [&](const Call& call) {
    return hcclAllReduce(from, into, count, call.type, call.op, call.comm, call.stream);
  });
}
HCCL_NCCL_ALIAS(ncclAllReduce);

ncclResult_t ncclReduce(const void* from, void* into, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return Forward(__func__, type, op, comm, stream, [&](const Call& call) {
    return hcclReduce(from, into, count, call.type, call.op, root, call.comm, call.stream);
  });
}
HCCL_NCCL_ALIAS(ncclReduce);

ncclResult_t ncclReduceScatter(const void* from, void* into, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Forward(__func__, type, op, comm, stream, [&](const Call& call) {
    return hcclReduceScatter(from, into, count, call.type, call.op, call.comm, call.stream);
  });
}
HCCL_NCCL_ALIAS(ncclReduceScatter);

ncclResult_t ncclBroadcast(const void* from, void* into, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return Forward(__func__, type, hcclSum, comm, stream, [&](const Call& call) {
    return hcclBroadcast(from, into, count, call.type, root, call.comm, call.stream);
  });
}
HCCL_NCCL_ALIAS(ncclBroadcast);

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return Forward(__func__, type, hcclSum, comm, stream, [&](const Call& call) {
    return hcclBroadcast(data, data, count, call.type, root, call.comm, call.stream);
  });
}
HCCL_NCCL_ALIAS(ncclBcast);

ncclResult_t ncclAllGather(const void* from, void* into, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return Forward(__func__, type, hcclSum, comm, stream, [&](const Call& call) {
    return hcclAllGather(from, into, count, call.type, call.comm, call.stream);
  });
}
HCCL_NCCL_ALIAS(ncclAllGather);

ncclResult_t ncclAlltoAll(const void* from, void* into, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return Forward(__func__, type, hcclSum, comm, stream, [&](const Call& call) {
    return hcclAlltoAll(from, into, count, call.type, call.comm, call.stream);
  });
}
HCCL_NCCL_ALIAS(ncclAlltoAll);

ncclResult_t ncclGather(const void* from, void* into, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return Forward(__func__, type, hcclSum, comm, stream, [&](const Call& call) {
    return hcclGather(from, into, count, call.type, root, call.comm, call.stream);
  });
}
HCCL_NCCL_ALIAS(ncclGather);

ncclResult_t ncclScatter(const void* from, void* into, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream) {
  return Forward(__func__, type, hcclSum, comm, stream, [&](const Call& call) {
    return hcclScatter(from, into, count, call.type, root, call.comm, call.stream);
  });
}
HCCL_NCCL_ALIAS(ncclScatter);

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Forward(__func__, type, hcclSum, comm, stream, [&](const Call& call) {
    return hcclSend(from, count, call.type, peer, call.comm, call.stream);
  });
}
HCCL_NCCL_ALIAS(ncclSend);

ncclResult_t ncclRecv(void* into, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return Forward(__func__, type, hcclSum, comm, stream, [&](const Call& call) {
    return hcclRecv(into, count, call.type, peer, call.comm, call.stream);
  });
}
HCCL_NCCL_ALIAS(ncclRecv);
