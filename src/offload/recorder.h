// What a worker remembers of its work: its last operations, and its counters. It also feeds the
// trace, if there is one. Guarded by the lock of its worker.
//
// A small collective takes the time of a few clock reads, so it leaves only its label here, and is
// timed only from the moment at which it has to wait.
#pragma once

#include <array>
#include <vector>

#include "base/hash_map.h"
#include "offload/queue.h"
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
  // An operation on this many elements is timed from its start.
  static constexpr uint64_t kTimedCount = 16384;

  struct Record {
    OpDescriptor operation;
    int64_t begin = 0;  // Both are 0 if it was not timed.
    int64_t end = 0;
  };

  // It must be called before any launch. A sequencer's recorder is never opened, and keeps nothing.
  void Open(int ranks);
  // Null ends the trace.
  void TraceTo(TraceBuffer* buffer);

  TraceBuffer* trace() const { return trace_; }
  uint64_t timed_count() const { return timed_count_; }
  Counters& link(int peer) { return links_[peer]; }
  // Traffic that uses no link is counted here, and never reported.
  Counters& discarded() { return discarded_; }

  void Finish(Task& task) {
    if (task.needs_full_record) [[unlikely]]
      return RecordInFull(task, /*failed=*/false);
    labels_[finished_++ % kKept] = {task.label.count, task.label.number | task.peer_and_direction,
                                    task.label.signature};
  }
  void Fail(Task& task) { RecordInFull(task, /*failed=*/true); }

  // At most `most` finished operations, the oldest first.
  std::vector<Record> Last(size_t most) const;
  Counters Total() const;

 private:
  struct BareLabel {
    uint64_t count;
    uint32_t number;  // A message has none, and has its peer and direction here.
    uint32_t signature;
  };
  struct FullRecord {
    uint64_t place = UINT64_MAX;  // Among all finished operations.
    Record record;
  };

  void RecordInFull(Task& task, bool failed);
  void NoteLatency(const Task& task, const Record& record);
  void Trace(const Record& record, bool failed);

  TraceBuffer* trace_ = nullptr;
  uint64_t timed_count_ = UINT64_MAX;
  uint64_t finished_ = 0;
  std::vector<Counters> links_;
  Counters discarded_;
  // These two rings have the same indices. Each operation is in one of them.
  std::array<BareLabel, kKept> labels_{};
  std::vector<FullRecord> full_records_;
  uint64_t services_ = 0;
  uint64_t worst_latency_ = 0;
  HashMap<Route, uint32_t> captured_runs_;  // Only a trace needs it.
};

}  // namespace hccl
