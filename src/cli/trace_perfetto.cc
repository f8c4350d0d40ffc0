#include "cli/trace_perfetto.h"

#include <map>

#include "topology/json_file.h"

namespace hccl {
namespace {

constexpr int kMergedVersion = 1;
// This many events take some 700 MB, which is as much as a browser can load.
constexpr uint64_t kMostMergedEvents = 4'000'000;

std::string ExactMicroseconds(int64_t nanoseconds) {
  const int64_t size = std::abs(nanoseconds);
  return absl::StrFormat("%s%d.%03d", nanoseconds < 0 ? "-" : "", size / 1000, size % 1000);
}

std::string ArgumentsOf(const EntryRun& run) {
  std::string text = absl::StrFormat(R"("entry":%d,"iteration":%d,"iterations":%d,"bytes":%d)",
                                     run.entry, run.iteration + 1, run.iterations, run.bytes);
  if (run.number != 0) absl::StrAppendFormat(&text, R"(,"number":%d)", run.number);
  if (run.from != kNoRank) absl::StrAppendFormat(&text, R"(,"from":%d)", run.from);
  if (run.to != kNoRank) absl::StrAppendFormat(&text, R"(,"to":%d)", run.to);
  return text;
}

// Writes one Perfetto process for each process of the job, with rows for each of its communicators.
class PerfettoWriter {
 public:
  explicit PerfettoWriter(const TraceSelection& selection) : selection_(selection) {}

  Status Add(const CommunicatorTrace& communicator, const RankTrace& trace,
             const AlignedClock& clock) {
    const TraceHeader& header = trace.header;
    const auto [process, added] =
        processes_.emplace(std::pair(trace.clock, header.process), processes_.size() + 1);
    process_ = process->second;
    if (added) {
      NameRow("process_name", 0,
              absl::StrFormat("rank %d (%s, process %d)", header.rank, header.host.data(),
                              header.process));
    }
    title_ = absl::StrFormat("rank %d of %s", header.rank, communicator.Title());
    operation_rows_.clear();
    entry_rows_.clear();
    return trace.ForEachEvent(
        [&](const TraceEvent& event) { return Add(event, clock(event.begin), clock(event.end)); });
  }

  std::string Finish() && {
    if (text_.ends_with(",\n")) text_.erase(text_.size() - 2, 1);
    text_ += "]}\n";
    return std::move(text_);
  }

 private:
  struct Row {
    int id;
    int64_t free_from;
  };

  Status Add(const TraceEvent& event, int64_t begin, int64_t end) {
    const bool is_entry = event.type == TraceEvent::Type::kEntry;
    if (end < selection_.from || begin > selection_.to || (is_entry && !selection_.entries)) {
      return OkStatus();
    }
    if (++events_ > kMostMergedEvents) {
      return Error(hcclInvalidArgument,
                   "there are more than %d events; choose some with --from, --to or --no-entries",
                   kMostMergedEvents);
    }
    if (event.type == TraceEvent::Type::kDropped) {
      absl::StrAppendFormat(&text_,
                            R"({"ph":"i","s":"p","pid":%d,"ts":%s,"name":"%d events dropped"},)"
                            "\n",
                            process_, ExactMicroseconds(begin), event.dropped);
    } else if (is_entry) {
      const int worker = event.entry.worker;
      int& row = entry_rows_[worker];
      if (row == 0)
        row = NewRow(worker == 0 ? "entries, " : absl::StrFormat("entries of engine %d, ", worker));
      AddSlice(row, begin, end, "entry", kOpcodeNames[event.entry.opcode],
               ArgumentsOf(event.entry));
    } else {
      const OpDescriptor& operation = event.operation;
      AddSlice(RowFor(begin, end), begin, end,
               event.type == TraceEvent::Type::kOperation ? "operation" : "failed",
               (event.type == TraceEvent::Type::kOperation ? "" : "failed ") +
                   std::string(operation.captured != 0 ? "captured " : "") + Describe(operation),
               operation.number != 0 ? absl::StrFormat(R"("number":%d)", operation.number) : "");
    }
    return OkStatus();
  }

  // Slices on one row must not overlap.
  int RowFor(int64_t begin, int64_t end) {
    for (Row& row : operation_rows_) {
      if (row.free_from > begin) continue;
      row.free_from = end;
      return row.id;
    }
    return operation_rows_.emplace_back(Row{NewRow("operations, "), end}).id;
  }

  int NewRow(const std::string& content) {
    NameRow("thread_name", ++last_row_, content + title_);
    return last_row_;
  }

  void NameRow(const char* what, int row, const std::string& name) {
    absl::StrAppendFormat(&text_,
                          R"({"ph":"M","pid":%d,"tid":%d,"name":"%s","args":{"name":%s}},)"
                          "\n",
                          process_, row, what, JsonString(name));
  }

  // The name needs no escaping, since it holds no text of the user's.
  void AddSlice(int row, int64_t begin, int64_t end, const char* category, const std::string& name,
                const std::string& arguments) {
    absl::StrAppendFormat(
        &text_,
        R"({"ph":"X","pid":%d,"tid":%d,"ts":%s,"dur":%s,"cat":"%s","name":"%s","args":{%s}},)"
        "\n",
        process_, row, ExactMicroseconds(begin), ExactMicroseconds(end - begin), category, name,
        arguments);
  }

  const TraceSelection selection_;
  std::string text_ = absl::StrFormat(
      "{\"version\":%d,\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n", kMergedVersion);
  uint64_t events_ = 0;
  std::map<std::pair<size_t, int>, size_t> processes_;
  int last_row_ = 1 << 20;  // Rows pose as threads, whose ids must differ from processes'.
  // These belong to the trace file that is being converted.
  size_t process_ = 0;
  std::string title_;
  std::vector<Row> operation_rows_;
  std::map<int, int> entry_rows_;  // By worker.
};

}  // namespace

StatusOr<std::string> PerfettoJson(const TraceSet& set, std::span<const AlignedClock> clocks,
                                   const TraceSelection& selection) {
  PerfettoWriter writer(selection);
  for (const CommunicatorTrace& communicator : set.communicators) {
    for (const RankTrace& trace : communicator.ranks) {
      HCCL_RETURN_IF_ERROR(writer.Add(communicator, trace, clocks[trace.clock]));
    }
  }
  return std::move(writer).Finish();
}

}  // namespace hccl
