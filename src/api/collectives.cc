#include <cstring>

#include "api/submit.h"
#include "comm/call_options.h"

namespace hccl {
namespace {

Status CheckPair(DataType type, ReduceOp op) {
  if (Supports(type, op)) return OkStatus();
  return Error(hcclInvalidArgument, "%s makes no sense for %s", Name(op), Name(type));
}

Status ConvertOp(hcclRedOp_t op, Collective& collective) {
  const auto value = static_cast<int>(op);
  if (value >= hcclSum && value <= hcclAvg) {
    collective.op = static_cast<ReduceOp>(value);
  } else if (value >= hcclBand && value <= hcclBxor) {
    collective.op = static_cast<ReduceOp>(value - hcclBand + hcclAvg + 1);
  } else if (value >= Scalars::kFirstOp) {
    collective.op = ReduceOp::kPreMulSum;
    return OkStatus();  // Its scalar has the type that it was made for.
  } else {
    return Error(hcclInvalidArgument, "%d is not an operation", int{value});
  }
  return CheckPair(collective.type, collective.op);
}

[[gnu::noinline]] Status SubmitPremultiplied(Communicators::Pin communicator, hcclStream_t stream,
                                             const Call& call, int op, DataType type) {
  HCCL_ASSIGN_OR_RETURN(const Scalar scalar, communicator->scalars().Find(op, type));
  return SubmitLaunch(std::move(communicator), stream, {{call, nullptr, scalar}});
}

// The type and the operation have been converted. A plain call's null config costs it nothing.
Status ConvertConfig(const hcclCollConfig_t* config, const Communicator& communicator,
                     Collective& collective) {
  if (config == nullptr) return OkStatus();
  HCCL_ASSIGN_OR_RETURN(collective.options,
                        OptionsOf(*config, Collective(collective), communicator.profile()));
  return OkStatus();
}

// `submit(communicator, collective)` checks the arguments other than the type, and submits the
// call. Each entry point is flattened, and so gets the checks of its own collective alone.
template <typename Submit>
hcclResult_t EnterCall(const char* function, Kind kind, size_t count, hcclDataType_t type,
                       hcclComm_t comm, const Submit& submit) {
  return EnterInGroup(function, [&] {
    Communicators::Pin communicator;
    Collective collective = {.count = count, .kind = kind};
    HCCL_RETURN_IF_ERROR(UseForCall(comm, communicator));
    HCCL_RETURN_IF_ERROR(Convert(type, collective.type));
    return submit(communicator, collective);
  });
}

hcclResult_t SubmitCollective(const char* function, Kind kind, const void* input, void* output,
                              size_t count, hcclDataType_t type, hcclRedOp_t op, int root,
                              hcclComm_t comm, hcclStream_t stream,
                              const hcclCollConfig_t* config = nullptr) {
  const auto submit = [&](Communicators::Pin& communicator, Collective& collective) {
    if (Reduces(kind)) HCCL_RETURN_IF_ERROR(ConvertOp(op, collective));
    if (HasRoot(kind)) HCCL_RETURN_IF_ERROR(CheckRank(root, "root", *communicator));
    collective.root = root;
    HCCL_RETURN_IF_ERROR(ConvertConfig(config, *communicator, collective));
    InLineCall call;
    HCCL_RETURN_IF_ERROR(communicator->FillCall(collective, input, output, call));
    return collective.op == ReduceOp::kPreMulSum
               ? SubmitPremultiplied(std::move(communicator), stream, call, op, collective.type)
               : SubmitCall(communicator, stream, call);
  };
  return EnterCall(function, kind, count, type, comm, submit);
}

hcclResult_t SubmitAllToAllv(const char* function, const void* send, const size_t* sendCounts,
                             const size_t* sendOffsets, void* recv, const size_t* recvCounts,
                             const size_t* recvOffsets, hcclDataType_t type, hcclComm_t comm,
                             hcclStream_t stream, const hcclCollConfig_t* config) {
  const auto submit = [&](Communicators::Pin& communicator, Collective& collective) {
    HCCL_RETURN_IF_ERROR(ConvertConfig(config, *communicator, collective));
    InLineCall call = {{}, &PerThread<BlockLayout>()};
    HCCL_RETURN_IF_ERROR(CheckBlocks(collective, {send, sendCounts, sendOffsets},
                                     {recv, recvCounts, recvOffsets}, communicator->rank(),
                                     communicator->ranks(), *call.blocks));
    HCCL_RETURN_IF_ERROR(communicator->FillCall(collective, send, recv, call));
    return SubmitCall(communicator, stream, call);
  };
  return EnterCall(function, Kind::kAllToAllV, 0, type, comm, submit);
}

hcclResult_t SubmitAllToAllvDynamic(const char* function, const void* send, size_t sendCapacity,
                                    const size_t* sendCounts, const size_t* sendOffsets, void* recv,
                                    size_t recvCapacity, size_t* recvCounts, hcclDataType_t type,
                                    hcclComm_t comm, hcclStream_t stream,
                                    const hcclCollConfig_t* config) {
  const auto submit = [&](Communicators::Pin& communicator, Collective& collective) {
    HCCL_RETURN_IF_ERROR(ConvertConfig(config, *communicator, collective));
    BlockLayout::Dynamic dynamic = {nullptr,    sendCounts,   sendOffsets,
                                    recvCounts, sendCapacity, recvCapacity};
    HCCL_RETURN_IF_ERROR(
        CheckDynamicBlocks(collective, send, recv, dynamic, communicator->ranks()));
    HCCL_RETURN_IF_ERROR(communicator->plans().Find(
        {.count = 1, .kind = Kind::kAllToAll, .type = DataType::kUint64}, dynamic.exchange));
    Launch launch = {{}, nullptr, CopyForLaunch({.dynamic = std::move(dynamic)})};
    HCCL_RETURN_IF_ERROR(communicator->FillCall(collective, send, recv, launch));
    launch.op.signature |= kDynamicCounts;
    return SubmitLaunch(std::move(communicator), stream, {std::move(launch)});
  };
  return EnterCall(function, Kind::kAllToAllV, 0, type, comm, submit);
}

Status DescribeMessage(OpDescriptor::Type type, int peer, int tag, Call& call) {
  if (tag < 0) return Error(hcclInvalidArgument, "the tag is negative, at %d", int{tag});
  call.op = {.route = MessageRoute(tag), .peer = peer, .index = tag, .type = type};
  return OkStatus();
}

hcclResult_t SubmitSend(const char* function, const void* buffer, size_t count, hcclDataType_t type,
                        int peer, int tag, hcclComm_t comm, hcclStream_t stream) {
  const auto submit = [&](Communicators::Pin& communicator, Collective& collective) {
    InLineCall call;
    HCCL_RETURN_IF_ERROR(DescribeMessage(OpDescriptor::Type::kSend, peer, tag, call));
    HCCL_RETURN_IF_ERROR(CheckRank(peer, "peer", *communicator));
    collective.to = peer;
    HCCL_RETURN_IF_ERROR(communicator->FillCall(collective, buffer, nullptr, call));
    return SubmitCall(communicator, stream, call);
  };
  return EnterCall(function, Kind::kSendRecv, count, type, comm, submit);
}

hcclResult_t SubmitReceive(const char* function, void* buffer, size_t count, hcclDataType_t type,
                           int peer, bool from_any, int tag, int* source, hcclComm_t comm,
                           hcclStream_t stream) {
  const auto submit = [&](Communicators::Pin& communicator, Collective& collective) {
    InLineCall call;
    HCCL_RETURN_IF_ERROR(DescribeMessage(OpDescriptor::Type::kReceive,
                                         from_any ? OpDescriptor::kAnyPeer : peer, tag, call));
    if (!from_any) HCCL_RETURN_IF_ERROR(CheckRank(peer, "peer", *communicator));
    if (source != nullptr) HCCL_RETURN_IF_ERROR(cuda::RefuseDeviceMemory(source, "source"));
    collective.from = from_any ? communicator->rank() : peer;
    HCCL_RETURN_IF_ERROR(communicator->FillCall(collective, nullptr, buffer, call));
    if (from_any)
      return SubmitLaunch(std::move(communicator), stream, {{call, nullptr, SourceRank{source}}});
    if (source != nullptr) *source = peer;
    return SubmitCall(communicator, stream, call);
  };
  return EnterCall(function, Kind::kSendRecv, count, type, comm, submit);
}

}  // namespace
}  // namespace hccl

using namespace hccl;

[[gnu::flatten]] hcclResult_t hcclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                                            hcclDataType_t datatype, hcclRedOp_t op,
                                            hcclComm_t comm, hcclStream_t stream) {
  return SubmitCollective(__func__, Kind::kAllReduce, sendbuff, recvbuff, count, datatype, op, 0,
                          comm, stream);
}

[[gnu::flatten]] hcclResult_t hcclReduce(const void* sendbuff, void* recvbuff, size_t count,
                                         hcclDataType_t datatype, hcclRedOp_t op, int root,
                                         hcclComm_t comm, hcclStream_t stream) {
  return SubmitCollective(__func__, Kind::kReduce, sendbuff, recvbuff, count, datatype, op, root,
                          comm, stream);
}

[[gnu::flatten]] hcclResult_t hcclReduceScatter(const void* sendbuff, void* recvbuff,
                                                size_t recvcount, hcclDataType_t datatype,
                                                hcclRedOp_t op, hcclComm_t comm,
                                                hcclStream_t stream) {
  return SubmitCollective(__func__, Kind::kReduceScatter, sendbuff, recvbuff, recvcount, datatype,
                          op, 0, comm, stream);
}

[[gnu::flatten]] hcclResult_t hcclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                                            hcclDataType_t datatype, hcclComm_t comm,
                                            hcclStream_t stream) {
  return SubmitCollective(__func__, Kind::kAllGather, sendbuff, recvbuff, sendcount, datatype,
                          hcclSum, 0, comm, stream);
}

[[gnu::flatten]] hcclResult_t hcclAlltoAll(const void* sendbuff, void* recvbuff, size_t count,
                                           hcclDataType_t datatype, hcclComm_t comm,
                                           hcclStream_t stream) {
  return SubmitCollective(__func__, Kind::kAllToAll, sendbuff, recvbuff, count, datatype, hcclSum,
                          0, comm, stream);
}

[[gnu::flatten]] hcclResult_t hcclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                                            hcclDataType_t datatype, int root, hcclComm_t comm,
                                            hcclStream_t stream) {
  return SubmitCollective(__func__, Kind::kBroadcast, sendbuff, recvbuff, count, datatype, hcclSum,
                          root, comm, stream);
}

[[gnu::flatten]] hcclResult_t hcclGather(const void* sendbuff, void* recvbuff, size_t count,
                                         hcclDataType_t datatype, int root, hcclComm_t comm,
                                         hcclStream_t stream) {
  return SubmitCollective(__func__, Kind::kGather, sendbuff, recvbuff, count, datatype, hcclSum,
                          root, comm, stream);
}

[[gnu::flatten]] hcclResult_t hcclScatter(const void* sendbuff, void* recvbuff, size_t count,
                                          hcclDataType_t datatype, int root, hcclComm_t comm,
                                          hcclStream_t stream) {
  return SubmitCollective(__func__, Kind::kScatter, sendbuff, recvbuff, count, datatype, hcclSum,
                          root, comm, stream);
}

[[gnu::flatten]] hcclResult_t hcclBarrier(hcclComm_t comm, hcclStream_t stream) {
  return SubmitCollective(__func__, Kind::kBarrier, nullptr, nullptr, 0, hcclUint8, hcclSum, 0,
                          comm, stream);
}

[[gnu::flatten]] hcclResult_t hcclAlltoAllv(const void* send, const size_t* sendCounts,
                                            const size_t* sendOffsets, void* recv,
                                            const size_t* recvCounts, const size_t* recvOffsets,
                                            hcclDataType_t type, hcclComm_t comm,
                                            hcclStream_t stream) {
  return SubmitAllToAllv(__func__, send, sendCounts, sendOffsets, recv, recvCounts, recvOffsets,
                         type, comm, stream, nullptr);
}

hcclResult_t hcclAlltoAllvDynamic(const void* send, size_t sendCapacity, const size_t* sendCounts,
                                  const size_t* sendOffsets, void* recv, size_t recvCapacity,
                                  size_t* recvCounts, hcclDataType_t type, hcclComm_t comm,
                                  hcclStream_t stream) {
  return SubmitAllToAllvDynamic(__func__, send, sendCapacity, sendCounts, sendOffsets, recv,
                                recvCapacity, recvCounts, type, comm, stream, nullptr);
}

hcclResult_t hcclAllReduceConfig(const void* sendbuff, void* recvbuff, size_t count,
                                 hcclDataType_t datatype, hcclRedOp_t op, hcclComm_t comm,
                                 hcclStream_t stream, const hcclCollConfig_t* config) {
  return SubmitCollective(__func__, Kind::kAllReduce, sendbuff, recvbuff, count, datatype, op, 0,
                          comm, stream, config);
}

hcclResult_t hcclReduceConfig(const void* sendbuff, void* recvbuff, size_t count,
                              hcclDataType_t datatype, hcclRedOp_t op, int root, hcclComm_t comm,
                              hcclStream_t stream, const hcclCollConfig_t* config) {
  return SubmitCollective(__func__, Kind::kReduce, sendbuff, recvbuff, count, datatype, op, root,
                          comm, stream, config);
}

hcclResult_t hcclBroadcastConfig(const void* sendbuff, void* recvbuff, size_t count,
                                 hcclDataType_t datatype, int root, hcclComm_t comm,
                                 hcclStream_t stream, const hcclCollConfig_t* config) {
  return SubmitCollective(__func__, Kind::kBroadcast, sendbuff, recvbuff, count, datatype, hcclSum,
                          root, comm, stream, config);
}

hcclResult_t hcclAlltoAllConfig(const void* sendbuff, void* recvbuff, size_t count,
                                hcclDataType_t datatype, hcclComm_t comm, hcclStream_t stream,
                                const hcclCollConfig_t* config) {
  return SubmitCollective(__func__, Kind::kAllToAll, sendbuff, recvbuff, count, datatype, hcclSum,
                          0, comm, stream, config);
}

hcclResult_t hcclAlltoAllvConfig(const void* send, const size_t* sendCounts,
                                 const size_t* sendOffsets, void* recv, const size_t* recvCounts,
                                 const size_t* recvOffsets, hcclDataType_t type, hcclComm_t comm,
                                 hcclStream_t stream, const hcclCollConfig_t* config) {
  return SubmitAllToAllv(__func__, send, sendCounts, sendOffsets, recv, recvCounts, recvOffsets,
                         type, comm, stream, config);
}

hcclResult_t hcclAlltoAllvDynamicConfig(const void* send, size_t sendCapacity,
                                        const size_t* sendCounts, const size_t* sendOffsets,
                                        void* recv, size_t recvCapacity, size_t* recvCounts,
                                        hcclDataType_t type, hcclComm_t comm, hcclStream_t stream,
                                        const hcclCollConfig_t* config) {
  return SubmitAllToAllvDynamic(__func__, send, sendCapacity, sendCounts, sendOffsets, recv,
                                recvCapacity, recvCounts, type, comm, stream, config);
}

hcclResult_t hcclAllGatherConfig(const void* sendbuff, void* recvbuff, size_t sendcount,
                                 hcclDataType_t datatype, hcclComm_t comm, hcclStream_t stream,
                                 const hcclCollConfig_t* config) {
  return SubmitCollective(__func__, Kind::kAllGather, sendbuff, recvbuff, sendcount, datatype,
                          hcclSum, 0, comm, stream, config);
}

hcclResult_t hcclGatherConfig(const void* sendbuff, void* recvbuff, size_t count,
                              hcclDataType_t datatype, int root, hcclComm_t comm,
                              hcclStream_t stream, const hcclCollConfig_t* config) {
  return SubmitCollective(__func__, Kind::kGather, sendbuff, recvbuff, count, datatype, hcclSum,
                          root, comm, stream, config);
}

hcclResult_t hcclReduceScatterConfig(const void* sendbuff, void* recvbuff, size_t recvcount,
                                     hcclDataType_t datatype, hcclRedOp_t op, hcclComm_t comm,
                                     hcclStream_t stream, const hcclCollConfig_t* config) {
  return SubmitCollective(__func__, Kind::kReduceScatter, sendbuff, recvbuff, recvcount, datatype,
                          op, 0, comm, stream, config);
}

hcclResult_t hcclScatterConfig(const void* sendbuff, void* recvbuff, size_t count,
                               hcclDataType_t datatype, int root, hcclComm_t comm,
                               hcclStream_t stream, const hcclCollConfig_t* config) {
  return SubmitCollective(__func__, Kind::kScatter, sendbuff, recvbuff, count, datatype, hcclSum,
                          root, comm, stream, config);
}

[[gnu::flatten]] hcclResult_t hcclSend(const void* sendbuff, size_t count, hcclDataType_t datatype,
                                       int peer, hcclComm_t comm, hcclStream_t stream) {
  return SubmitSend(__func__, sendbuff, count, datatype, peer, 0, comm, stream);
}

[[gnu::flatten]] hcclResult_t hcclRecv(void* recvbuff, size_t count, hcclDataType_t datatype,
                                       int peer, hcclComm_t comm, hcclStream_t stream) {
  return SubmitReceive(__func__, recvbuff, count, datatype, peer, false, 0, nullptr, comm, stream);
}

[[gnu::flatten]] hcclResult_t hcclSendTagged(const void* sendbuff, size_t count,
                                             hcclDataType_t datatype, int peer, int tag,
                                             hcclComm_t comm, hcclStream_t stream) {
  return SubmitSend(__func__, sendbuff, count, datatype, peer, tag, comm, stream);
}

[[gnu::flatten]] hcclResult_t hcclRecvTagged(void* recvbuff, size_t count, hcclDataType_t datatype,
                                             int peer, int tag, int* source, hcclComm_t comm,
                                             hcclStream_t stream) {
  return SubmitReceive(__func__, recvbuff, count, datatype, peer, peer == HCCL_ANY_PEER, tag,
                       source, comm, stream);
}

hcclResult_t hcclRedOpCreatePreMulSum(hcclRedOp_t* op, void* scalar, hcclDataType_t datatype,
                                      hcclScalarResidence_t residence, hcclComm_t comm) {
  return Enter(__func__, [&] {
    Communicators::Pin communicator;
    DataType type{};
    HCCL_RETURN_IF_ERROR(Use(comm, communicator));
    HCCL_RETURN_IF_ERROR(NotNull(op, "op"));
    HCCL_RETURN_IF_ERROR(NotNull(scalar, "scalar"));
    HCCL_RETURN_IF_ERROR(Convert(datatype, type));
    HCCL_RETURN_IF_ERROR(CheckPair(type, ReduceOp::kPreMulSum));
    Scalar factor;
    if (residence == hcclScalarHostImmediate) {
      HCCL_RETURN_IF_ERROR(cuda::RefuseDeviceMemory(scalar, "an immediate scalar"));
      std::memcpy(factor.value.data(), scalar, SizeOf(type));
    } else if (residence == hcclScalarDevice) {
      factor.address = scalar;
    } else {
      return Error(hcclInvalidArgument, "%d is not a scalar residence",
                   static_cast<int>(residence));
    }
    *op = static_cast<hcclRedOp_t>(communicator->scalars().Add(type, factor));
    return OkStatus();
  });
}

hcclResult_t hcclRedOpDestroy(hcclRedOp_t op, hcclComm_t comm) {
  return Enter(__func__, [&] {
    Communicators::Pin communicator;
    HCCL_RETURN_IF_ERROR(Use(comm, communicator));
    return communicator->scalars().Remove(op);
  });
}
