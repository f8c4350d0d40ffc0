#include "comm/observer.h"

#include <unistd.h>

#include "absl/strings/str_join.h"
#include "base/log.h"
#include "comm/file_task.h"
#include "comm/trace_writer.h"
#include "topology/json_file.h"

namespace hccl {
namespace {

constexpr int kRecordVersion = 1;
constexpr size_t kOperationsLogged = 4;
constexpr std::chrono::seconds kFilePatience{10};
// The control thread waits for a record, and so does the error.
constexpr std::chrono::seconds kRecordPatience{2};

// Once in a process, since all its records share a folder.
void WarnOfLostRecord(const Status& status) {
  static std::atomic<bool> has_warned{false};
  if (status.ok() || has_warned.exchange(true)) return;
  Log(LogLevel::kWarn, "%s; the job goes on without its flight recorder", status.message());
}

std::string JsonLines(const std::vector<std::string>& items) {
  return items.empty() ? "[]" : "[\n    " + absl::StrJoin(items, ",\n    ") + "\n  ]";
}

std::string FieldsOf(const Counters& counters) {
  return FormatText(R"("operations": %d, "bytes_sent": %d, "bytes_received": %d, "retries": %d, )"
                    R"("worst_latency_ns": %d)",
                    counters.operations, counters.bytes_sent, counters.bytes_received,
                    counters.retries, counters.worst_latency);
}

std::string FieldsOf(const OpDescriptor& operation) {
  std::string fields = R"("operation": )" + JsonString(DescribeInFull(operation));
  if (operation.number != 0) AppendText(&fields, R"(, "number": %d)", operation.number);
  return fields;
}

std::string JsonOf(const Recorder::Record& record, int64_t now) {
  std::string fields = FieldsOf(record.operation);
  if (record.begin != 0) {
    AppendText(&fields, R"(, "began_ns_ago": %d, "took_ns": %d)", now - record.begin,
               record.end - record.begin);
  }
  return "{" + fields + "}";
}

std::string JsonOf(const Worker::Pending& pending, int64_t now) {
  std::string fields = FormatText(R"(%s, "state": "%s")", FieldsOf(pending.op),
                                  pending.running ? "running" : "queued");
  if (pending.began != 0) {
    AppendText(&fields, R"(, "began_ns_ago": %d)", now - pending.began);
  }
  if (pending.running) {
    AppendText(&fields, R"(, "waits_for": [%s], "entry": %s)", absl::StrJoin(pending.peers, ", "),
               JsonString(pending.entry));
  }
  return "{" + fields + "}";
}

void AddTo(Counters& sum, const Counters& more) {
  sum.operations += more.operations;
  sum.bytes_sent += more.bytes_sent;
  sum.bytes_received += more.bytes_received;
  sum.retries += more.retries;
  sum.worst_latency = std::max(sum.worst_latency, more.worst_latency);
}

}  // namespace

Observer::Observer(const Settings& settings, const Subject& subject, const Topology& topology)
    : settings_(settings),
      subject_(subject),
      host_(topology.LocationOf(subject.rank).host_name.data()) {}

Observer::~Observer() {
  for (const Watched& each : watched_) {
    for (Worker* worker : each.with_sharers) {
      worker->WithRecorder([](Recorder& recorder) { recorder.TraceTo(nullptr); });
    }
  }
  OnExit();
}

// It returns a copy, so that the lock is never held while a file or a worker is waited for.
std::vector<Observer::Watched> Observer::AllWatched() {
  const MutexLock lock(mutex_);
  return watched_;
}

void Observer::Watch(Worker& worker, uint64_t id) {
  const std::vector<Watched> earlier = AllWatched();
  if (std::ranges::count(earlier, &worker, &Watched::worker) > 0) return;
  Watched added = {&worker, worker.WithSharers(), id ^ earlier.size(),
                   /*one_sided=*/!earlier.empty()};
  // A folder that cannot be written is reported now, and not when it is needed.
  if (!settings_.recorder.empty()) {
    const StatusOr<RecordFolder> folder = RunFileTask(kFilePatience, [path = settings_.recorder] {
      return RecordFolder::Open("HCCL_RECORDER", path);
    });
    if (folder.ok()) added.record_folder = *folder;
    WarnOfLostRecord(folder.status());
  }
  if (!settings_.trace.empty()) {
    if (const Status status = StartTrace(added); !status.ok()) TraceWriter::WarnOfEnd(status);
  }
  {
    const MutexLock lock(mutex_);
    watched_.push_back(added);
  }
  for (size_t i = 0; added.trace != nullptr && i < added.with_sharers.size(); ++i) {
    added.with_sharers[i]->WithRecorder(
        [&](Recorder& recorder) { recorder.TraceTo(&added.trace->buffer(i)); });
  }
}

Status Observer::StartTrace(Watched& watched) {
  TraceHeader header = {.communicator = watched.id, .rank = subject_.rank, .ranks = subject_.ranks};
  host_.copy(header.host.data(), header.host.size() - 1);
  const auto start =
      [header, path = settings_.trace, stem = FileStem(watched), name = subject_.name,
       workers = watched.with_sharers.size()]() -> StatusOr<std::unique_ptr<TraceWriter>> {
    HCCL_ASSIGN_OR_RETURN(const auto folder, RecordFolder::Open("HCCL_TRACE", path));
    HCCL_ASSIGN_OR_RETURN(RecordFolder::File file, folder.Create(stem, kTraceExtension));
    return TraceWriter::Start(std::move(file), header, name, workers);
  };
  HCCL_ASSIGN_OR_RETURN(watched.trace, RunFileTask(kFilePatience, start));
  return OkStatus();
}

// The file is written before callers see the error, since they may well exit at once.
void Observer::OnFailure(const Status& error) try {
  if (std::exchange(has_failed_, true)) return;
  for (const Watched& each : AllWatched()) {
    each.record_folder ? WarnOfLostRecord(WriteRecord(each, error)) : LogTail(*each.worker);
  }
} catch (const std::bad_alloc&) {
  // The failure itself has yet to reach the callers, and matters more than its record.
}

void Observer::OnExit() try {
  for (const Watched& each : AllWatched()) {
    if (each.trace == nullptr) continue;
    const Status status = RunFileTask(kFilePatience, [trace = each.trace] {
      trace->Stop();
      return OkStatus();
    });
    if (!status.ok()) TraceWriter::WarnOfEnd(status);
  }
} catch (const std::bad_alloc&) {
  // The writer's destructor stops it too.
}

Counters Observer::Count(std::optional<int> peer) {
  Counters sum;
  for (const Watched& each : AllWatched()) {
    for (Worker* worker : each.with_sharers) {
      worker->WithRecorder(
          [&](Recorder& recorder) { AddTo(sum, peer ? recorder.link(*peer) : recorder.Total()); });
    }
  }
  return sum;
}

std::string Observer::FileStem(const Watched& watched) const {
  return FormatText("%08x-rank%d", watched.id, subject_.rank);
}

Status Observer::WriteRecord(const Watched& watched, const Status& error) {
  const Worker::Snapshot history = watched.worker->TakeSnapshot();
  const int64_t now = SteadyNanoseconds();
  const std::chrono::duration<double> wall = std::chrono::system_clock::now().time_since_epoch();
  std::vector<std::string> finished;
  std::vector<std::string> pending;
  std::vector<std::string> links;
  finished.reserve(history.finished.size());
  pending.reserve(history.pending.size());
  for (const Recorder::Record& each : history.finished) finished.push_back(JsonOf(each, now));
  for (const auto& each : history.pending) pending.push_back(JsonOf(each, now));
  Counters total;
  std::vector<Counters> by_peer(subject_.ranks);
  for (Worker* worker : watched.with_sharers) {
    worker->WithRecorder([&](Recorder& recorder) {
      AddTo(total, recorder.Total());
      for (int peer = 0; peer < subject_.ranks; ++peer) AddTo(by_peer[peer], recorder.link(peer));
    });
  }
  for (int peer = 0; peer < subject_.ranks; ++peer) {
    if (by_peer[peer].operations == 0 && by_peer[peer].retries == 0) continue;
    links.push_back(FormatText(R"({"peer": %d, %s})", peer, FieldsOf(by_peer[peer])));
  }
  const std::string text = FormatText(
      R"({
  "version": %d,
  "communicator": "%08x",
  "name": %s,
  "one_sided": %s,
  "rank": %d,
  "ranks": %d,
  "host": %s,
  "process": %d,
  "unix_time": %.6f,
  "error": %s,
  "pending": %s,
  "pending_left_out": %d,
  "finished": %s,
  "counters": {%s},
  "links": %s
}
)",
      kRecordVersion, watched.id, JsonString(subject_.name), watched.one_sided ? "true" : "false",
      subject_.rank, subject_.ranks, JsonString(host_), getpid(), wall.count(),
      JsonString(error.message()), JsonLines(pending), history.left_out, JsonLines(finished),
      FieldsOf(total), JsonLines(links));
  return RunFileTask(
      kRecordPatience,
      [folder = *watched.record_folder, stem = FileStem(watched), text,
       rank = subject_.rank]() -> Status {
        HCCL_ASSIGN_OR_RETURN(const RecordFolder::File file, folder.Create(stem, ".json"));
        HCCL_RETURN_IF_ERROR(file.Begin(text));
        Log(LogLevel::kInfo, "rank %d wrote its last operations to %s", rank, file.path);
        return OkStatus();
      });
}

void Observer::LogTail(Worker& worker) const {
  if (!Logs(LogLevel::kInfo)) return;
  const Worker::Snapshot history = worker.TakeSnapshot();
  const size_t shown = std::min(history.finished.size(), kOperationsLogged);
  std::string lines;
  for (const Recorder::Record& record : std::span(history.finished).last(shown)) {
    lines += "\n  finished " + DescribeInFull(record.operation);
  }
  for (size_t i = 0; i < std::min(history.pending.size(), kOperationsLogged); ++i) {
    const Worker::Pending& pending = history.pending[i];
    lines += (pending.running ? "\n  running  " : "\n  queued   ") + DescribeInFull(pending.op);
    if (!pending.entry.empty()) lines += ", at " + pending.entry;
    if (!pending.peers.empty()) {
      lines += ", waiting for rank " + absl::StrJoin(pending.peers, " and rank ");
    }
  }
  if (lines.empty()) return;
  Log(LogLevel::kInfo, "rank %d's last operations (HCCL_RECORDER keeps more):%s", subject_.rank,
      lines);
}

}  // namespace hccl
