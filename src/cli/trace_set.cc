#include "cli/trace_set.h"

#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "ir/plan.h"

namespace hccl {
namespace {

// Sums of a few such times cannot overflow.
bool IsPlausibleTime(int64_t time) { return time >= 0 && time < int64_t{1} << 61; }

bool IsSound(const TraceEvent& event) {
  if (!IsPlausibleTime(event.begin) || !IsPlausibleTime(event.end) || event.end < event.begin ||
      event.type > TraceEvent::Type::kDropped) {
    return false;
  }
  return event.type != TraceEvent::Type::kEntry || event.entry.opcode < kOpcodeNames.size();
}

bool WaitsForAll(const OpDescriptor& operation) {
  if (operation.type != OpDescriptor::Type::kCollective) return false;
  const Kind kind = KindOf(operation.label());
  return kind == Kind::kBarrier || kind == Kind::kAllToAllV ||
         (operation.count > 0 && !HasRoot(kind));
}

StatusOr<std::set<std::string>> FindTraceFiles(const std::vector<std::string>& paths) {
  std::set<std::string> files;
  for (const std::string& path : paths) {
    std::error_code error;
    const std::filesystem::path whole = std::filesystem::canonical(path, error);
    if (error) return Error(hcclInvalidArgument, "cannot read %s: %s", path, error.message());
    if (!std::filesystem::is_directory(whole, error)) {
      files.insert(whole);
      continue;
    }
    bool any = false;
    for (const auto& entry : std::filesystem::directory_iterator(whole, error)) {
      if (entry.path().extension() != kTraceExtension) continue;
      files.insert(entry.path());
      any = true;
    }
    if (error) return SystemError("cannot read " + path, error.value());
    if (!any) {
      return Error(hcclInvalidArgument, "%s holds no *%s file; run the job with HCCL_TRACE set",
                   path, kTraceExtension);
    }
  }
  return files;
}

Status ReadTraceHeader(RankTrace& trace, uint64_t size) {
  std::ifstream file(trace.path, std::ios::binary);
  if (!file) return SystemError("cannot read " + trace.path);
  TraceHeader& header = trace.header;
  header.magic = {};
  file.read(reinterpret_cast<char*>(&header), sizeof header);
  if (header.magic != TraceHeader::kMagic) {
    return Error(hcclInvalidArgument, "%s is not a timeline of hccl", trace.path);
  }
  if (header.version != TraceHeader::kVersion) {
    return Error(hcclInvalidArgument, "%s has version %d, but this hccl reads version %d",
                 trace.path, header.version, TraceHeader::kVersion);
  }
  if (!file || header.ranks > kMaxRanks || header.rank < 0 || header.rank >= header.ranks ||
      header.name_bytes > TraceHeader::kLongestName || size < sizeof header + header.name_bytes ||
      !IsPlausibleTime(header.steady) || !IsPlausibleTime(header.wall)) {
    return Error(hcclInvalidArgument, "the header of %s is damaged", trace.path);
  }
  header.host.back() = header.clock.back() = '\0';
  trace.name.resize(header.name_bytes);
  file.read(trace.name.data(), header.name_bytes);
  trace.cut_short = (size - sizeof header - header.name_bytes) % sizeof(TraceEvent) != 0;
  return OkStatus();
}

Status ReadSpans(RankTrace& trace) {
  HCCL_RETURN_IF_ERROR(trace.ForEachEvent([&](const TraceEvent& event) {
    if (event.type == TraceEvent::Type::kDropped) {
      trace.dropped += event.dropped;
    } else {
      ++(event.type == TraceEvent::Type::kEntry ? trace.entries : trace.operations);
    }
    if (event.type == TraceEvent::Type::kOperation && WaitsForAll(event.operation)) {
      trace.spans.push_back(
          {{event.operation.route, event.operation.number}, event.begin, event.end});
    }
    return OkStatus();
  }));
  const auto by_key = [](const CollectiveSpan& a, const CollectiveSpan& b) {
    return a.key < b.key;
  };
  if (!std::is_sorted(trace.spans.begin(), trace.spans.end(), by_key)) {
    std::sort(trace.spans.begin(), trace.spans.end(), by_key);
  }
  return OkStatus();
}

}  // namespace

const CollectiveSpan* RankTrace::Find(const CollectiveSpan::Key& key) const {
  // Numbers are mostly consecutive, so the index can often be computed.
  if (spans.empty()) return nullptr;
  const size_t guess = key.second - spans.front().key.second;
  if (guess < spans.size() && spans[guess].key == key) return &spans[guess];
  const auto found = std::partition_point(
      spans.begin(), spans.end(), [&](const CollectiveSpan& each) { return each.key < key; });
  return found != spans.end() && found->key == key ? &*found : nullptr;
}

Status RankTrace::ForEachEvent(absl::FunctionRef<Status(const TraceEvent&)> visit) const {
  std::ifstream file(path, std::ios::binary);
  file.seekg(static_cast<std::streamoff>(sizeof header + header.name_bytes));
  TraceEvent event = {.operation = {}};
  for (uint64_t index = 0; file.read(reinterpret_cast<char*>(&event), sizeof event); ++index) {
    if (!IsSound(event)) {
      return Error(hcclInvalidArgument, "event %d of %s is damaged", index, path);
    }
    HCCL_RETURN_IF_ERROR(visit(event));
  }
  return file.eof() ? OkStatus() : SystemError("cannot read " + path);
}

std::string CommunicatorTrace::Title() const {
  const RankTrace& first = ranks.front();
  return absl::StrFormat("communicator %08x%s", first.header.communicator,
                         first.name.empty() ? "" : " \"" + first.name + "\"");
}

StatusOr<TraceSet> ReadTraces(const std::vector<std::string>& paths) {
  HCCL_ASSIGN_OR_RETURN(const std::set<std::string> files, FindTraceFiles(paths));
  TraceSet set;
  std::vector<RankTrace> traces;
  std::multimap<int64_t, size_t> by_age;
  for (const std::string& path : files) {
    std::error_code error;
    const uint64_t size = std::filesystem::file_size(path, error);
    if (error) return Error(hcclInvalidArgument, "cannot read %s: %s", path, error.message());
    // A rank that died at start-up leaves an empty file. The other ranks' files are still useful.
    if (size == 0) {
      set.empty_files.push_back(path);
      continue;
    }
    RankTrace& trace = traces.emplace_back(RankTrace{.path = path});
    HCCL_RETURN_IF_ERROR(ReadTraceHeader(trace, size));
    HCCL_RETURN_IF_ERROR(ReadSpans(trace));
    by_age.emplace(trace.header.wall, traces.size() - 1);
  }
  if (traces.empty()) return Error(hcclInvalidArgument, "%s is empty", set.empty_files.front());

  // Jobs that were given the same token may share an id. A rank's nth file is then of the nth job.
  std::map<std::string, size_t> seen;
  std::map<std::string, size_t> places;
  std::vector<std::map<int, size_t>> members;
  for (const auto& [wall, index] : by_age) {
    const TraceHeader& header = traces[index].header;
    const std::string id = absl::StrFormat("%x %d ", header.communicator, header.ranks);
    const size_t job = seen[id + std::to_string(header.rank)]++;
    const auto [place, added] = places.emplace(id + std::to_string(job), members.size());
    if (added) members.emplace_back();
    members[place->second][header.rank] = index;
  }
  std::map<std::string, size_t> clocks;
  for (const std::map<int, size_t>& ranks : members) {
    CommunicatorTrace& communicator = set.communicators.emplace_back();
    for (const auto& [rank, index] : ranks) {
      RankTrace& trace = communicator.ranks.emplace_back(std::move(traces[index]));
      trace.clock = clocks.emplace(trace.header.clock.data(), clocks.size()).first->second;
    }
  }
  set.clocks = clocks.size();
  return set;
}

}  // namespace hccl
