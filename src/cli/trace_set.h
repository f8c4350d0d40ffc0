// The trace files of some jobs, by communicator. Only the spans of synchronizing collectives are
// held in memory.
#pragma once

#include <string>
#include <vector>

#include "comm/trace_file.h"

namespace hccl {

// One rank's part in a collective that no rank can finish before all have begun it.
struct CollectiveSpan {
  using Key = std::pair<uint64_t, uint32_t>;  // A captured call's route or 0, and its number.
  Key key;
  int64_t begin;
  int64_t end;
};

struct RankTrace {
  std::string path;
  TraceHeader header;
  std::string name;
  size_t clock = 0;                   // The index of its clock in the TraceSet.
  std::vector<CollectiveSpan> spans;  // They are sorted by key.
  uint64_t operations = 0;
  uint64_t entries = 0;
  uint64_t dropped = 0;
  bool cut_short = false;

  const CollectiveSpan* Find(const CollectiveSpan::Key& key) const;
  Status ForEachEvent(absl::FunctionRef<Status(const TraceEvent&)> visit) const;
};

struct CommunicatorTrace {
  std::vector<RankTrace> ranks;  // It has only the ranks that left a file, in order.

  // Returns text such as `communicator 1a2b3c4d "name"`.
  std::string Title() const;
};

struct TraceSet {
  std::vector<CommunicatorTrace> communicators;  // The oldest comes first.
  size_t clocks = 0;
  std::vector<std::string> empty_files;
};

// Each path is a file, or a folder that holds some.
StatusOr<TraceSet> ReadTraces(const std::vector<std::string>& paths);

}  // namespace hccl
