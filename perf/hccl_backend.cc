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

HcclBackend::HcclBackend(const Job& job, bool blocking, Launch launch, Via via)
    : job_(job),
      comm_(job.comm()),
      gpu_(job.gpu()),
      blocking_(blocking),
      launch_(launch),
      via_(via) {
  if (gpu_) {
    Check(hcclCommConnectGpus(comm_.get(), gpu_->stream()));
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
  config_.wire = static_cast<hcclWire_t>(call.wire.format);
  config_.wireTier = call.wire.tier.c_str();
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

// Whichever way the data goes, it ends once the output is there and the input may be reused.
void HcclBackend::PassAroundRing(hcclStream_t stream) {
  const Call& c = *call_;
  const hcclDataType_t type = c.type.id;
  hcclComm_t comm = comm_.get();
  const int rank = comm_.rank();
  const int ranks = comm_.size();
  const int next = (rank + 1) % ranks;
  const int previous = (rank + ranks - 1) % ranks;
  if (via_ == Via::kPut) {
    Check(hcclPutSignal(c.send, c.count, type, next, job_.output_window(), c.recv - job_.output(),
                        0, 0, 0, comm, stream));
    comm_.WaitSignal(previous, 0, 1, stream);
  } else if (via_ == Via::kGet) {
    Check(hcclGet(c.recv, c.count, type, previous, job_.input_window(), c.send - job_.input(), comm,
                  stream));
    comm_.Signal(previous, 0, stream);
    comm_.WaitSignal(next, 0, 1, stream);
  } else {
    Group group;
    Check(hcclSend(c.send, c.count, type, next, comm, stream));
    Check(hcclRecv(c.recv, c.count, type, previous, comm, stream));
    group.End();
  }
}

hcclResult_t HcclBackend::Dispatch(hcclStream_t stream) {
  const Call& c = *call_;
  const hcclDataType_t type = c.type.id;
  hcclComm_t comm = comm_.get();
  const auto call = [&](auto plain, auto with_config, auto... arguments) {
    return c.wire.is_lossy() ? with_config(arguments..., comm, stream, &config_)
                             : plain(arguments..., comm, stream);
  };
  switch (c.collective) {
    case Kind::kAllReduce:
      return call(hcclAllReduce, hcclAllReduceConfig, c.send, c.recv, c.count, type, op_);
    case Kind::kAllGather:
      return call(hcclAllGather, hcclAllGatherConfig, c.send, c.recv, c.count, type);
    case Kind::kReduceScatter:
      return call(hcclReduceScatter, hcclReduceScatterConfig, c.send, c.recv, c.count, type, op_);
    case Kind::kAllToAll:
      return call(hcclAlltoAll, hcclAlltoAllConfig, c.send, c.recv, c.count, type);
    case Kind::kAllToAllV:
      return call(hcclAlltoAllv, hcclAlltoAllvConfig, c.send, c.send_layout.counts.data(),
                  c.send_layout.offsets.data(), c.recv, c.recv_layout.counts.data(),
                  c.recv_layout.offsets.data(), type);
    case Kind::kBroadcast:
      return call(hcclBroadcast, hcclBroadcastConfig, c.send, c.recv, c.count, type, c.root);
    case Kind::kReduce:
      return call(hcclReduce, hcclReduceConfig, c.send, c.recv, c.count, type, op_, c.root);
    case Kind::kGather:
      return call(hcclGather, hcclGatherConfig, c.send, c.recv, c.count, type, c.root);
    case Kind::kScatter:
      return call(hcclScatter, hcclScatterConfig, c.send, c.recv, c.count, type, c.root);
    case Kind::kSendRecv:
      PassAroundRing(stream);
      return hcclSuccess;
    case Kind::kBarrier:
      return hcclBarrier(comm, stream);
  }
  return hcclInternalError;
}

}  // namespace hccl::perf
