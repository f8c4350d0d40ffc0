#include "offload/recorder.h"

namespace hccl {

void Recorder::Open(int ranks) {
  links_.resize(ranks);
  full_records_.resize(kKept);
  timed_count_ = kTimedCount;
}

void Recorder::TraceTo(TraceBuffer* buffer) {
  trace_ = buffer;
  timed_count_ = buffer != nullptr ? 0 : kTimedCount;
}

[[gnu::noinline]] void Recorder::RecordInFull(Task& task, bool failed) {
  const int64_t begin = task.began;
  if (full_records_.empty()) return;
  const Record record = {DescriptorOf(task.launch, task.label.number), begin,
                         begin != 0 ? SteadyNanoseconds() : 0};
  if (trace_ != nullptr && begin != 0) Trace(record, failed);
  if (failed) return;
  full_records_[finished_ % kKept] = {finished_, record};
  ++finished_;
  if (record.operation.type == OpDescriptor::Type::kService) {
    ++services_;
  } else if (begin != 0) {
    NoteLatency(task, record);
  }
}

void Recorder::NoteLatency(const Task& task, const Record& record) {
  const auto raise = [latency = static_cast<uint64_t>(record.end - record.begin)](uint64_t& worst) {
    worst = std::max(worst, latency);
  };
  raise(worst_latency_);
  if (record.operation.type != OpDescriptor::Type::kCollective) {
    return raise(links_[record.operation.peer].worst_latency);
  }
  for (const PreparedPlan::LaneUse& use : task.launch.plan->lanes) {
    raise(links_[use.peer].worst_latency);
  }
}

void Recorder::Trace(const Record& record, bool failed) {
  OpDescriptor operation = record.operation;
  if (operation.type == OpDescriptor::Type::kCollective && operation.captured != 0 && !failed) {
    operation.number = ++captured_runs_[operation.place];
  }
  trace_->Push({.begin = record.begin,
                .end = record.end,
                .type = failed ? TraceEvent::Type::kFailedOperation : TraceEvent::Type::kOperation,
                .operation = operation});
}

std::vector<Recorder::Record> Recorder::Last(size_t most) const {
  std::vector<Record> records;
  const uint64_t count = std::min<uint64_t>({most, full_records_.size(), finished_});
  for (uint64_t place = finished_ - count; place < finished_; ++place) {
    const FullRecord& full = full_records_[place % kKept];
    const BareLabel& label = labels_[place % kKept];
    OpDescriptor bare = DescriptorOf(Label{label.count, label.number, label.signature});
    if (KindOf(bare.label()) == Kind::kSendRecv) {
      bare.type = bare.number % 2 == 1 ? OpDescriptor::Type::kSend : OpDescriptor::Type::kReceive;
      bare.peer = static_cast<int32_t>(std::exchange(bare.number, 0) / 2);
    }
    records.push_back(full.place == place ? full.record : Record{bare});
  }
  return records;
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
