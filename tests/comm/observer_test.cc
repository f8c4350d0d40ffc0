// The flight recorder, timelines, and `hccl trace`.
#include <gmock/gmock.h>

#include <barrier>
#include <fstream>
#include <map>
#include <thread>

#include "absl/strings/match.h"
#include "cli/trace.h"
#include "cli/trace_clocks.h"
#include "comm/file_task.h"
#include "comm/trace_writer.h"
#include "support/ranks.h"
#include "support/scratch_folder.h"
#include "topology/json_file.h"

namespace hccl::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

constexpr const char* kAwkwardName = "a\"b\\c\n\x1b[2J</script>";
constexpr int64_t kMillisecond = 1'000'000;

const std::string& TextAt(const JsonValue& object, const char* key) {
  return object.Get(key).value()->text;
}
const std::vector<JsonValue>& ItemsAt(const JsonValue& object, const char* key) {
  return object.Get(key).value()->items;
}

void RunNamed(int ranks, const Variables& settings, const std::function<void(Rank&)>& body) {
  const ScopedEnvironment environment(settings);
  hcclUniqueId id;
  ASSERT_HCCL_OK(hcclGetUniqueId(&id));
  RunThreads(ranks, [&](int rank) {
    Rank self = {rank, ranks, nullptr};
    hcclConfig_t config = HCCL_CONFIG_INITIALIZER;
    config.commName = kAwkwardName;
    ASSERT_HCCL_OK(hcclCommInitRankConfig(&self.comm, ranks, id, rank, &config));
    body(self);
    hcclCommDestroy(self.comm);
  });
}

// After 200 collectives and a message, rank 0 makes two more calls, and rank 1 aborts.
void FailWithPendingCalls(const Variables& settings) {
  std::barrier submitted(2);
  RunNamed(2, settings, [&](Rank& self) {
    std::array<int, 4> data{};
    for (int i = 0; i < 200; ++i) {
      EXPECT_HCCL_OK(
          hcclAllReduce(data.data(), data.data(), 4, hcclInt32, hcclSum, self.comm, nullptr));
    }
    if (self.rank == 1) {
      EXPECT_HCCL_OK(hcclSendTagged(data.data(), 2, hcclInt32, 0, 9, self.comm, nullptr));
      submitted.arrive_and_wait();
      EXPECT_HCCL_OK(hcclCommAbort(self.comm));
      return;
    }
    EXPECT_HCCL_OK(hcclRecvTagged(data.data(), 2, hcclInt32, 1, 9, nullptr, self.comm, nullptr));
    hcclStream_t stream = nullptr;
    EXPECT_HCCL_OK(hcclStreamCreate(&stream));
    EXPECT_HCCL_OK(
        hcclAllReduce(data.data(), data.data(), 3, hcclInt32, hcclMax, self.comm, stream));
    EXPECT_HCCL_OK(hcclBarrier(self.comm, stream));
    // Without an engine, this thread starts the first.
    for (int i = 0; i < 3; ++i) EXPECT_EQ(hcclStreamQuery(stream), hcclInProgress);
    submitted.arrive_and_wait();
    EXPECT_NE(hcclStreamDestroy(stream), hcclSuccess);
  });
}

TEST(FlightRecorder, WritesTheLastAndThePendingOperations) {
  const ScratchFolder folder;
  FailWithPendingCalls({{"HCCL_RECORDER", folder.path() + "/made/for it"}, {"HCCL_MODE", "host"}});
  ASSERT_EQ(folder.Files(".json").size(), 2U);
  const JsonValue record = ReadJsonFile(folder.Files("rank0").at(0), 1).value();
  EXPECT_EQ(TextAt(record, "name"), kAwkwardName);
  EXPECT_THAT(TextAt(record, "error"), HasSubstr("rank 1"));
  const std::vector<JsonValue>& finished = ItemsAt(record, "finished");
  ASSERT_EQ(finished.size(), 128U);
  EXPECT_EQ(TextAt(finished[0], "operation"), "allreduce(4 int32, sum) #74");
  EXPECT_EQ(TextAt(finished[126], "operation"), "allreduce(4 int32, sum) #200");
  EXPECT_EQ(TextAt(finished[127], "operation"), "recv(2 int32, peer 1, tag 9)");
  const std::vector<JsonValue>& pending = ItemsAt(record, "pending");
  ASSERT_EQ(pending.size(), 2U);
  EXPECT_EQ(TextAt(pending[0], "operation"), "allreduce(3 int32, max) #201");
  EXPECT_EQ(ItemsAt(pending[0], "waits_for").at(0).text, "1");
  EXPECT_THAT(TextAt(pending[0], "entry"), HasSubstr("RECV"));
  EXPECT_EQ(TextAt(pending[1], "operation"), "barrier #202");
  EXPECT_EQ(TextAt(pending[1], "state"), "queued");
  EXPECT_EQ(TextAt(ItemsAt(record, "links").at(0), "operations"), "201");
  EXPECT_TRUE(ItemsAt(ReadJsonFile(folder.Files("rank1").at(0), 1).value(), "pending").empty());
}

TEST(FlightRecorder, LogsATailIfItHasNoFolder) {
  testing::internal::CaptureStderr();
  FailWithPendingCalls({{"HCCL_DEBUG", "info"}, {"HCCL_MODE", "host"}});
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              HasSubstr("#200\n  finished recv(2 int32, peer 1, tag 9)\n"
                        "  running  allreduce(3 int32, max) #201, at entry"));
}

TEST(FlightRecorder, WritesNothingIfAllGoesWell) {
  const ScratchFolder folder;
  RunRanks(2, {{"HCCL_RECORDER", folder.path()}},
           [](Rank& self) { EXPECT_HCCL_OK(hcclBarrier(self.comm, nullptr)); });
  EXPECT_TRUE(folder.Files().empty());
}

TEST(RecordFolder, ReplacesNoFile) {
  const ScratchFolder scratch;
  const RecordFolder folder = RecordFolder::Open("X", scratch.path()).value();
  EXPECT_TRUE(folder.Create("a", ".json")->Append("first").ok());
  EXPECT_EQ(folder.Create("a", ".json")->path, scratch.path() + "/a-2.json");
  EXPECT_EQ(std::filesystem::file_size(scratch.path() + "/a.json"), 5U);
}

TEST(FileTask, ThatHangsIsLeftBehind) {
  std::promise<void> answer;
  const Status status = RunFileTask(std::chrono::milliseconds(20), [hang = answer.get_future()] {
    hang.wait();
    return OkStatus();
  });
  EXPECT_THAT(std::string(status.message()), HasSubstr("has not answered"));
  answer.set_value();
}

TEST(TraceBuffer, DropsEntriesBeforeOperationsAndCountsThem) {
  TraceBuffer buffer(Mapping::Private(64 * sizeof(TraceEvent)).value());
  for (int round = 0; round < 2; ++round) {
    for (int i = 0; i < 100; ++i) buffer.Push({i, i, TraceEvent::Type::kEntry, {}});
    for (int i = 0; i < 10; ++i) buffer.Push({i, i, TraceEvent::Type::kOperation, {}});
    std::vector<int64_t> times;
    EXPECT_EQ(buffer.Drain([&](std::span<const TraceEvent> events) {
      for (const TraceEvent& event : events) times.push_back(event.begin);
    }),
              52U);
    ASSERT_EQ(times.size(), 58U);
    EXPECT_EQ(times[47], 47);
    EXPECT_EQ(times[57], 9);
  }
}

std::string ReportOn(const ScratchFolder& folder, TraceOptions options = {}) {
  options.paths = {folder.path()};
  const StatusOr<std::string> report = MergeTraces(options);
  return report.ok() ? *report : "error: " + std::string(report.status().message());
}

TEST(Timeline, OfASharedCallHasOneOperationAndTheEntriesOfEachEngine) {
  const ScratchFolder folder;
  constexpr size_t kCount = 3 << 20;
  RunRanks(2, {{"HCCL_TRACE", folder.path()}, {"HCCL_ENGINES", "3"}}, [](Rank& self) {
    std::vector<int> values(kCount);
    EXPECT_HCCL_OK(
        hcclBroadcast(values.data(), values.data(), kCount, hcclInt, 0, self.comm, nullptr));
  });
  const TraceSet set = ReadTraces({folder.path()}).value();
  ASSERT_EQ(set.communicators.size(), 1U);
  const RankTrace& trace = set.communicators[0].ranks.at(1);
  EXPECT_EQ(trace.operations, 1U);
  std::array<uint64_t, 3> bytes{};
  const auto add = [&](const TraceEvent& event) {
    if (event.type == TraceEvent::Type::kEntry) bytes.at(event.entry.worker) += event.entry.bytes;
    return OkStatus();
  };
  ASSERT_TRUE(trace.ForEachEvent(add).ok());
  EXPECT_THAT(bytes, testing::Each(testing::Gt(0U)));
  EXPECT_EQ(bytes[0] + bytes[1] + bytes[2], kCount * sizeof(int));
}

TEST(TraceWriter, StopsAtItsLimitAndSaysSo) {
  const ScratchFolder folder;
  const auto writer =
      TraceWriter::Start(
          RecordFolder::Open("X", folder.path())->Create("a", kTraceExtension).value(),
          {.rank = 1, .ranks = 3}, "", /*workers=*/1, /*most_events=*/5)
          .value();
  for (int i = 0; i < 12; ++i) writer->buffer(0).Push({i, i, TraceEvent::Type::kOperation, {}});
  writer->Stop();
  EXPECT_THAT(ReportOn(folder), HasSubstr("5 operations, 0 entries\n  Rank 1 dropped 7 events.\n"
                                          "  There is no file of rank 0, nor of 1 more."));
}

struct StoredTrace {
  TraceHeader header;
  std::string name;
  std::vector<TraceEvent> events;

  static StoredTrace Load(const std::string& path) {
    const RankTrace trace = ReadTraces({path}).value().communicators.at(0).ranks.at(0);
    StoredTrace stored = {trace.header, trace.name};
    EXPECT_TRUE(trace
                    .ForEachEvent([&](const TraceEvent& event) {
                      stored.events.push_back(event);
                      return OkStatus();
                    })
                    .ok());
    return stored;
  }

  void Save(const std::string& path) const {
    std::ofstream file(path, std::ios::binary);
    file.write(reinterpret_cast<const char*>(&header), sizeof header) << name;
    file.write(reinterpret_cast<const char*>(events.data()),
               std::ssize(events) * static_cast<std::streamsize>(sizeof(TraceEvent)));
  }
};

TEST(TraceCommand, NamesAPlantedSlowRankDespiteAPlantedClockOffset) {
  const ScratchFolder folder;
  constexpr size_t kCount = 30000;
  RunNamed(3, {{"HCCL_TRACE", folder.path()}, {"HCCL_ALGO", "ring"}}, [](Rank& self) {
    std::vector<float> data(kCount);
    for (int i = 0; i < 8; ++i) {
      if (self.rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(150));
      EXPECT_HCCL_OK(
          hcclAllReduce(data.data(), data.data(), kCount, hcclFloat, hcclSum, self.comm, nullptr));
    }
  });
  const std::string output = folder.path() + "/merged.json";
  std::string report = ReportOn(folder, {.output = output});
  EXPECT_THAT(report, HasSubstr("3 ranks, 24 operations"));
  EXPECT_THAT(report, HasSubstr("The straggler is rank 1 on"));
  EXPECT_EQ(report.find('\x1b'), report.npos);
  EXPECT_THAT(ReportOn(folder, {.output = output}), HasSubstr("--force"));

  const JsonValue merged = ReadJsonFile(output, 1).value();
  int operations = 0;
  int named_rows = 0;
  uint64_t sent = 0;
  for (const JsonValue& event : ItemsAt(merged, "traceEvents")) {
    const JsonValue& arguments = *event.Get("args").value();
    operations += TextAt(event, "name") == "allreduce(30000 float32, sum)" ? 1 : 0;
    if (arguments.Find("to") != nullptr) sent += std::stoull(TextAt(arguments, "bytes"));
    if (TextAt(event, "name") == "thread_name") {
      named_rows += absl::StrContains(TextAt(arguments, "name"), kAwkwardName) ? 1 : 0;
    }
  }
  EXPECT_EQ(operations, 24);
  EXPECT_EQ(named_rows, 6);
  EXPECT_EQ(sent, 8 * 2 * (3 - 1) * kCount * sizeof(float));

  // Rank 2 moves to a host whose steady clock is an hour ahead, and whose wall clock a minute.
  const std::string path = folder.Files("rank2").at(0);
  StoredTrace moved = StoredTrace::Load(path);
  constexpr int64_t kHour = 3'600'000 * kMillisecond;
  moved.header.host = {"far"};
  moved.header.clock = {"far"};
  moved.header.steady += kHour;
  moved.header.wall += kHour / 60;
  for (TraceEvent& event : moved.events) {
    event.begin += kHour;
    event.end += kHour;
  }
  moved.Save(path);
  report = ReportOn(folder);
  EXPECT_THAT(report, HasSubstr("The straggler is rank 1 on"));
  EXPECT_THAT(report, ContainsRegex("far: aligned by collectives; its wall clock is "
                                    "(59|60)\\.[0-9]+ s ahead of"));
}

// Simulated ranks, each on a host of its own. A step takes 10 ms, of which a barrier is the last
// 20 us. The slow rank begins that 4 ms after the others. `clock` turns true time into the host's.
void SimulateRank(const ScratchFolder& folder, uint64_t communicator, int rank, int host, bool slow,
                  const std::function<int64_t(int64_t)>& clock) {
  StoredTrace trace = {{.communicator = communicator,
                        .rank = rank,
                        .ranks = 2,
                        .steady = clock(0),
                        .wall = static_cast<int64_t>(communicator)}};
  trace.header.host[0] = trace.header.clock[0] = static_cast<char>('a' + host);
  for (uint32_t step = 1; step <= 1000; ++step) {
    const int64_t end = step * (10 * kMillisecond);
    trace.events.push_back(
        {.begin = clock(end - 20'000 - (slow ? 0 : 4 * kMillisecond)),
         .end = clock(end),
         .type = TraceEvent::Type::kOperation,
         .operation = {.number = step,
                       .signature = LabelOf({.kind = Kind::kBarrier}, 0).signature}});
  }
  trace.Save(absl::StrFormat("%s/%d-%d.hccltrace", folder.path(), communicator, rank));
}

TEST(TraceCommand, FollowsDriftAndChainsOfCommunicators) {
  const ScratchFolder folder;
  const std::array<std::function<int64_t(int64_t)>, 3> hosts = {
      [](int64_t time) { return time + 5; },
      [](int64_t time) { return time + time / 10'000 + 777'000 * kMillisecond; },
      [](int64_t time) { return time - time / 20'000 + 9'000 * kMillisecond; }};
  SimulateRank(folder, 1, 0, 0, false, hosts[0]);
  SimulateRank(folder, 1, 1, 1, true, hosts[1]);
  SimulateRank(folder, 2, 0, 2, false, hosts[2]);
  SimulateRank(folder, 2, 1, 1, false, hosts[1]);
  const TraceSet set = ReadTraces({folder.path()}).value();
  const std::vector<AlignedClock> clocks = AlignClocks(set);
  ASSERT_EQ(clocks.size(), 3U);
  for (int64_t time = 0; time <= 10'000 * kMillisecond; time += 250 * kMillisecond) {
    for (int host = 0; host < 3; ++host) EXPECT_NEAR(clocks[host](hosts[host](time)), time, 2'000);
  }
  EXPECT_THAT(ReportOn(folder),
              ContainsRegex("The straggler is rank 1 on b. It came last to 1000 of 1000 "
                            "collectives, by (4|3.99.) ms on average.\n  The others waited "
                            "(4.000|3.99.) s for it, which is 40% of .*No rank stands out"));
  EXPECT_THAT(ReportOn(folder, {.from = "0", .to = "1005 ms"}), HasSubstr("100 of 100 coll"));
}

TEST(TraceCommand, ExplainsBadInputAndReadsWhatADeadRankLeft) {
  const ScratchFolder folder;
  EXPECT_THAT(ReportOn(folder), HasSubstr("holds no *.hccltrace file"));
  SimulateRank(folder, 1, 0, 0, false, [](int64_t time) { return time; });
  EXPECT_THAT(ReportOn(folder, {.from = "soon"}), HasSubstr("--from: "));
  EXPECT_THAT(ReportOn(folder, {.from = "2.4ms", .to = "1600us"}), HasSubstr("is after --to"));
  const std::string path = folder.Files().at(0);
  StoredTrace trace = StoredTrace::Load(path);
  std::filesystem::resize_file(path, std::filesystem::file_size(path) - 1);
  EXPECT_THAT(ReportOn(folder), HasSubstr("999 operations, 0 entries\n  The file of rank 0 ends"));
  trace.events[3].end = 0;
  trace.Save(path);
  EXPECT_THAT(ReportOn(folder), ContainsRegex("event 3 of .* is damaged"));
  trace.header.rank = 2;
  trace.Save(path);
  EXPECT_THAT(ReportOn(folder), ContainsRegex("the header of .* is damaged"));
  trace.header.version = 2;
  trace.Save(path);
  EXPECT_THAT(ReportOn(folder), HasSubstr("has version 2, but this hccl reads version 1"));
  std::ofstream(path) << "{}";
  EXPECT_THAT(ReportOn(folder), HasSubstr("is not a timeline of hccl"));
}

}  // namespace
}  // namespace hccl::test
