#include "offload/recorder.h"

namespace hccl {

void Recorder::TraceTo(TraceBuffer* buffer) {
  trace_ = buffer;
  timed_count_ = buffer != nullptr ? 0 : kTimedCount;
}

[[gnu::noinline]] void Recorder::FinishTimed(Record& record, const PreparedPlan* plan) {
  const OpDescriptor& op = record.operation;
  record.end = SteadyNanoseconds();
  Trace(record, TraceEvent::Type::kOperation);
  if (op.type == OpDescriptor::Type::kService) return;
  const auto raise = [latency = static_cast<uint64_t>(record.end - record.begin)](uint64_t& worst) {
    worst = std::max(worst, latency);
  };
  raise(worst_latency_);
  if (!op.IsCollective()) return raise(links_[op.peer].worst_latency);
  for (const PreparedPlan::LaneUse& use : plan->lanes) raise(links_[use.peer].worst_latency);
}

void Recorder::Fail(const OpDescriptor& op, int64_t began) {
  if (began != 0) Trace({op, began, SteadyNanoseconds()}, TraceEvent::Type::kFailedOperation);
}

void Recorder::Trace(const Record& record, TraceEvent::Type type) {
  if (trace_ == nullptr) return;
  OpDescriptor op = record.operation;
  if (op.IsCollective() && op.captured != 0 && type == TraceEvent::Type::kOperation) {
    op.number = ++captured_runs_[op.route];
  }
  trace_->Push({.begin = record.begin, .end = record.end, .type = type, .operation = op});
}

std::vector<Recorder::Record> Recorder::Last() const {
  std::vector<Record> last;
  for (uint64_t each = finished_ - std::min<uint64_t>(finished_, kKept); each < finished_; ++each) {
    last.push_back(records_[each % kKept]);
  }
  return last;
}

Counters Recorder::Total() const {
  Counters total = {.operations = finished_ - services_, .worst_latency = worst_latency_};
  for (const Counters& link : links_) {
    total.bytes_sent += link.bytes_sent;
    total.bytes_received += link.bytes_received;
    total.retries += link.retries;
  }
  return total;
}

}  // namespace hccl
