#include "hccl_backend.h"

#include <sched.h>

#include <memory>

#include "hccl/cuda.h"
#include "pattern.h"

namespace hccl::perf {
namespace {

void InOneGroup(int calls, const auto& call) {
  if (calls == 1) return call();
  Group group;
  for (int i = 0; i < calls; ++i) call();
  group.End();
}

}  // namespace

HcclBackend::HcclBackend(const Comm& comm, Gpu* gpu, bool blocking, Launch launch)
    : comm_(comm), gpu_(gpu), blocking_(blocking), launch_(launch) {
  if (gpu) {
    Check(hcclCommConnectGpus(comm.get(), gpu->stream()));
  } else if (!blocking) {
    stream_.emplace();
  }
}

void HcclBackend::DestroyOp() {
  if (std::exchange(owns_op_, false)) hcclRedOpDestroy(op_, comm_.get());
}

void HcclBackend::Prepare(const Call& call) {
  armed_.Destroy();
  launch_graph_ = nullptr;
  call_ = &call;
  MakeOp();
  if (launch_ == Launch::kGraph) launch_graph_ = Capture(1, 1);
  if (launch_ != Launch::kTrigger) return;
  armed_ = CaptureOnHost(1, 1);
  submitted_ = trigger_ = 0;
  armed_.Arm(trigger_, done_);
}

void HcclBackend::Wait() {
  if (launch_ == Launch::kTrigger) {
    // The engine may need this core.
    while (!Done()) sched_yield();
  } else if (stream() != nullptr) {
    Check(hcclStreamSynchronize(stream()));
  }
}

bool HcclBackend::Done() {
  if (launch_ != Launch::kTrigger) return !stream_ || stream_->Query();
  const uint64_t done = counted();
  if (done == HCCL_VALUE_FAILED) armed_.Destroy();  // It throws the cause.
  return done == submitted_;
}

void HcclBackend::SubmitGroup(int calls) {
  InOneGroup(calls, [&] { Submit(); });
}

void HcclBackend::Record(hcclStream_t stream, int groups, int calls) {
  for (int i = 0; i < groups; ++i) InOneGroup(calls, [&] { Check(Dispatch(stream)); });
}

Graph HcclBackend::CaptureOnHost(int groups, int calls) {
  const Stream captured;
  return captured.Capture([&] { Record(captured, groups, calls); });
}

std::function<void()> HcclBackend::Capture(int groups, int calls) {
  if (gpu_) return gpu_->Capture([&] { Record(stream(), groups, calls); });
  const auto graph = std::make_shared<Graph>(CaptureOnHost(groups, calls));
  return [graph, on = stream()] { graph->Launch(on); };
}

void HcclBackend::SubmitAndCount() {
  Submit();
  if (launch_ != Launch::kTrigger) Check(hcclStreamWriteValue(stream(), &done_, ++submitted_));
}

void HcclBackend::MakeOp() {
  DestroyOp();
  const Call& call = *call_;
  op_ = call.op.id;
  if (op_ != kPreMulSum) return;
  uint64_t scalar = PreMulScalar(call.type, comm_.rank());
  Check(
      hcclRedOpCreatePreMulSum(&op_, &scalar, call.type.id, hcclScalarHostImmediate, comm_.get()));
  owns_op_ = true;
}

hcclResult_t HcclBackend::Dispatch(hcclStream_t stream) {
  const Call& c = *call_;
  const hcclDataType_t type = c.type.id;
  hcclComm_t comm = comm_.get();
  switch (c.collective) {
    case Kind::kAllReduce:
      return hcclAllReduce(c.send, c.recv, c.count, type, op_, comm, stream);
    case Kind::kAllGather:
      return hcclAllGather(c.send, c.recv, c.count, type, comm, stream);
    case Kind::kReduceScatter:
      return hcclReduceScatter(c.send, c.recv, c.count, type, op_, comm, stream);
    case Kind::kAllToAll:
      return hcclAlltoAll(c.send, c.recv, c.count, type, comm, stream);
    case Kind::kAllToAllV:
      return hcclAlltoAllv(c.send, c.send_layout.counts.data(), c.send_layout.offsets.data(),
                           c.recv, c.recv_layout.counts.data(), c.recv_layout.offsets.data(), type,
                           comm, stream);
    case Kind::kBroadcast:
      return hcclBroadcast(c.send, c.recv, c.count, type, c.root, comm, stream);
    case Kind::kReduce:
      return hcclReduce(c.send, c.recv, c.count, type, op_, c.root, comm, stream);
    case Kind::kGather:
      return hcclGather(c.send, c.recv, c.count, type, c.root, comm, stream);
    case Kind::kScatter:
      return hcclScatter(c.send, c.recv, c.count, type, c.root, comm, stream);
    case Kind::kSendRecv: {
      const int rank = comm_.rank();
      const int ranks = comm_.size();
      Group group;
      Check(hcclSend(c.send, c.count, type, (rank + 1) % ranks, comm, stream));
      Check(hcclRecv(c.recv, c.count, type, (rank + ranks - 1) % ranks, comm, stream));
      group.End();
      return hcclSuccess;
    }
    case Kind::kBarrier:
      return hcclBarrier(comm, stream);
  }
  return hcclInternalError;
}

}  // namespace hccl::perf
