// What a worker remembers of its work: its last operations, and its counters. It also feeds the
// trace, if there is one. The lock of its worker guards it.
//
// A small call takes the time of a few clock reads, so it is timed only from the moment at which it
// has to wait.
#pragma once

#include <array>
#include <vector>

#include "base/hash_map.h"
#include "offload/launch.h"
#include "offload/trace_buffer.h"

namespace hccl {

struct Counters {
  uint64_t bytes_sent = 0;
  uint64_t bytes_received = 0;
  uint64_t operations = 0;
  uint64_t retries = 0;
  uint64_t worst_latency = 0;  // In nanoseconds.
};

class Recorder {
 public:
  static constexpr size_t kKept = 128;

  struct alignas(64) Record {
    OpDescriptor operation;
    int64_t begin = 0;  // It is 0 if the operation was not timed, and `end` then has no meaning.
    int64_t end = 0;
  };

  explicit Recorder(int ranks) : links_(ranks) {}

  // Null ends the trace.
  void TraceTo(TraceBuffer* buffer);
  TraceBuffer* trace() const { return trace_; }
  Counters& link(int peer) { return links_[peer]; }
  // Traffic that uses no link is counted here, and never reported.
  Counters& discarded() { return discarded_; }

  // Bytes that were sent without being stored for that peer alone: it read them in the user's
  // buffer or in one that it shared with other peers, or a NIC did.
  uint64_t& bytes_not_copied() { return bytes_not_copied_; }

  // Returns the time if the operation is to be timed from its start, and otherwise 0.
  int64_t Begin(const OpDescriptor& op, const BlockLayout* blocks) const {
    return (blocks != nullptr ? blocks->longest : op.count) >= timed_count_ ? SteadyNanoseconds()
                                                                            : 0;
  }
  // A collective must come with its plan.
  void Finish(const OpDescriptor& op, const PreparedPlan* plan, int64_t began) {
    Record& record = records_[finished_++ % kKept];
    record.operation = op;
    record.begin = began;
    if (began != 0) [[unlikely]]
      FinishTimed(record, plan);
  }
  void Fail(const OpDescriptor& op, int64_t began);
  // Answers to peers are recorded, but do not count as this rank's operations.
  void CountService() { ++services_; }

  // The operations that finished last, the oldest first.
  std::vector<Record> Last() const;
  Counters Total() const;

 private:
  static constexpr uint64_t kTimedCount = 16384;

  void FinishTimed(Record& record, const PreparedPlan* plan);
  void Trace(const Record& record, TraceEvent::Type type);

  TraceBuffer* trace_ = nullptr;
  uint64_t timed_count_ = kTimedCount;
  uint64_t finished_ = 0;
  std::vector<Counters> links_;
  Counters discarded_;
  uint64_t bytes_not_copied_ = 0;
  uint64_t services_ = 0;
  uint64_t worst_latency_ = 0;
  HashMap<Route, uint32_t> captured_runs_;  // Only a trace needs it.
  std::array<Record, kKept> records_;
};

}  // namespace hccl
