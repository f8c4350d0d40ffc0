#include "api/submit.h"

namespace hccl {
namespace {

using Type = OpDescriptor::Type;

Status CheckSignal(int index, int context, unsigned flags) {
  if (index < 0 || index >= Windows::kSignals) {
    return Error(hcclInvalidArgument, "sigIdx is %d, but must be from 0 to %d", index,
                 Windows::kSignals - 1);
  }
  if (context != 0 || flags != 0) {
    return Error(hcclInvalidArgument, "ctx is %d and flags are %d, but both must be 0", context,
                 flags);
  }
  return OkStatus();
}

// The data of a put or get, in the C interface's terms.
struct Transfer {
  const void* local;
  size_t count;
  hcclDataType_t type;
  hcclWindow_t window;
  size_t offset;
};

Status Resolve(const Transfer& transfer, Windows& windows, Launch& launch) {
  DataType type{};
  HCCL_RETURN_IF_ERROR(Convert(transfer.type, type));
  if (__builtin_mul_overflow(transfer.count, SizeOf(type), &launch.op.count)) {
    return Error(hcclInvalidArgument, "a count of %d exceeds every window", transfer.count);
  }
  if (transfer.count > 0) HCCL_RETURN_IF_ERROR(NotNull(transfer.local, "localbuff"));
  launch.op.offset = transfer.offset;
  launch.input = static_cast<const std::byte*>(transfer.local);
  launch.output = const_cast<std::byte*>(launch.input);
  return windows.Resolve(ValueOf(transfer.window), launch.op);
}

Status SubmitOneSided(const OpDescriptor& op, const Transfer* transfer, hcclComm_t comm,
                      hcclStream_t stream) {
  Communicators::Pin communicator;
  HCCL_RETURN_IF_ERROR(UseForCall(comm, communicator));
  HCCL_RETURN_IF_ERROR(CheckRank(op.peer, "peer", *communicator));
  Windows& windows = communicator->windows();
  HCCL_ASSIGN_OR_RETURN(Submitter* const submitter, windows.submitter());
  Launch launch = {{op}};
  if (transfer != nullptr) HCCL_RETURN_IF_ERROR(Resolve(*transfer, windows, launch));
  if (op.type == Type::kPut || op.type == Type::kSignal) windows.NoteWrite(op.peer);
  return SubmitLaunch(std::move(communicator), stream, {std::move(launch), submitter});
}

OpDescriptor AccessOf(Type type, int peer, int signal = OpDescriptor::kNoSignal) {
  return {.offset = 0, .peer = peer, .index = signal, .type = type};
}

Status SubmitWait(const hcclWaitSignalDesc_t& wait, hcclComm_t comm, hcclStream_t stream) {
  HCCL_RETURN_IF_ERROR(CheckSignal(wait.sigIdx, wait.ctx, 0));
  if (wait.opCnt < 0) return Error(hcclInvalidArgument, "opCnt is negative, at %d", wait.opCnt);
  OpDescriptor op = AccessOf(Type::kSignalWait, wait.peer, wait.sigIdx);
  op.count = wait.opCnt;
  return SubmitOneSided(op, nullptr, comm, stream);
}

// Makes the calls of `body` a group.
Status Together(absl::FunctionRef<Status()> body) {
  CallGroup::Start();
  Status status;
  try {
    status = body();
  } catch (const std::exception& exception) {
    status = MakeError(hcclSystemError, exception.what());
  }
  CallGroup::Open()->Poison(status);
  status.Update(CallGroup::End());
  return status;
}

}  // namespace
}  // namespace hccl

using namespace hccl;

hcclResult_t hcclCommWindowRegister(hcclComm_t comm, void* buff, size_t size, hcclWindow_t* win,
                                    int winFlags) {
  return EnterInGroup(__func__, [&] {
    const auto communicator = std::make_shared<Communicators::Pin>();
    HCCL_RETURN_IF_ERROR(NotNull(win, "win"));
    *win = nullptr;
    HCCL_RETURN_IF_ERROR(Use(comm, *communicator));
    HCCL_RETURN_IF_ERROR((*communicator)->error());
    if (size > 0) HCCL_RETURN_IF_ERROR(NotNull(buff, "buff"));
    HCCL_RETURN_IF_ERROR(cuda::RefuseDeviceMemory(buff, "a window"));
    if (winFlags != HCCL_WIN_DEFAULT && winFlags != HCCL_WIN_COLL_SYMMETRIC) {
      return Error(hcclInvalidArgument, "%d is not a flag for windows", winFlags);
    }
    const auto add = [=] {
      HCCL_ASSIGN_OR_RETURN(const uint64_t id,
                            (*communicator)->windows().Add({static_cast<std::byte*>(buff), size}));
      *win = HandleOf<hcclWindow_t>(id);
      return OkStatus();
    };
    if (CallGroup::Open() == nullptr) return add();
    CallGroup::Open()->Add(ValueOf(comm), add);
    return OkStatus();
  });
}

hcclResult_t hcclCommWindowDeregister(hcclComm_t comm, hcclWindow_t win) {
  return Enter(__func__, [&] {
    Communicators::Pin communicator;
    HCCL_RETURN_IF_ERROR(Use(comm, communicator));
    return win != nullptr ? communicator->windows().Remove(ValueOf(win)) : OkStatus();
  });
}

hcclResult_t hcclPut(const void* localbuff, size_t count, hcclDataType_t datatype, int peer,
                     hcclWindow_t peerWin, size_t peerWinOffset, hcclComm_t comm,
                     hcclStream_t stream) {
  return EnterInGroup(__func__, [&] {
    const Transfer transfer = {localbuff, count, datatype, peerWin, peerWinOffset};
    return SubmitOneSided(AccessOf(Type::kPut, peer), &transfer, comm, stream);
  });
}

hcclResult_t hcclGet(void* localbuff, size_t count, hcclDataType_t datatype, int peer,
                     hcclWindow_t peerWin, size_t peerWinOffset, hcclComm_t comm,
                     hcclStream_t stream) {
  return EnterInGroup(__func__, [&] {
    const Transfer transfer = {localbuff, count, datatype, peerWin, peerWinOffset};
    return SubmitOneSided(AccessOf(Type::kGet, peer), &transfer, comm, stream);
  });
}

hcclResult_t hcclPutSignal(const void* localbuff, size_t count, hcclDataType_t datatype, int peer,
                           hcclWindow_t peerWin, size_t peerWinOffset, int sigIdx, int ctx,
                           unsigned int flags, hcclComm_t comm, hcclStream_t stream) {
  return EnterInGroup(__func__, [&] {
    HCCL_RETURN_IF_ERROR(CheckSignal(sigIdx, ctx, flags));
    const Transfer transfer = {localbuff, count, datatype, peerWin, peerWinOffset};
    return SubmitOneSided(AccessOf(Type::kPut, peer, sigIdx), &transfer, comm, stream);
  });
}

hcclResult_t hcclSignal(int peer, int sigIdx, int ctx, unsigned int flags, hcclComm_t comm,
                        hcclStream_t stream) {
  return EnterInGroup(__func__, [&] {
    HCCL_RETURN_IF_ERROR(CheckSignal(sigIdx, ctx, flags));
    return SubmitOneSided(AccessOf(Type::kSignal, peer, sigIdx), nullptr, comm, stream);
  });
}

hcclResult_t hcclWaitSignal(int nDesc, const hcclWaitSignalDesc_t* signalDescs, hcclComm_t comm,
                            hcclStream_t stream) {
  return EnterInGroup(__func__, [&] {
    if (nDesc < 1) return Error(hcclInvalidArgument, "nDesc is %d, but must be at least 1", nDesc);
    HCCL_RETURN_IF_ERROR(NotNull(signalDescs, "signalDescs"));
    return Together([&] {
      for (int i = 0; i < nDesc; ++i)
        HCCL_RETURN_IF_ERROR(SubmitWait(signalDescs[i], comm, stream));
      return OkStatus();
    });
  });
}

hcclResult_t hcclFlush(int peer, hcclComm_t comm, hcclStream_t stream) {
  return EnterInGroup(__func__, [&] {
    const auto flush = [&](int one) {
      return SubmitOneSided(AccessOf(Type::kFlush, one), nullptr, comm, stream);
    };
    if (peer != HCCL_ALL_PEERS) return flush(peer);
    Communicators::Pin communicator;
    HCCL_RETURN_IF_ERROR(Use(comm, communicator));
    HCCL_RETURN_IF_ERROR(communicator->error());
    HCCL_RETURN_IF_ERROR(communicator->windows().submitter().status());
    Streams::Pin pin;
    if (stream != nullptr) HCCL_RETURN_IF_ERROR(Use(stream, pin));
    // By the time that a graph runs, any peer may have been written to.
    const bool captured = pin && pin->capturing();
    return Together([&] {
      for (int one = 0; one < communicator->ranks(); ++one) {
        if (captured || communicator->windows().WasWritten(one)) HCCL_RETURN_IF_ERROR(flush(one));
      }
      return OkStatus();
    });
  });
}
