// Counts what the verbs transport asks of a device, and times how fast one thread can ask, on a
// mock that completes at once. Then it simulates calls on the mock's virtual clock. These are the
// figures of docs/performance.md.
#include <sys/resource.h>

#include <chrono>
#include <cstdio>

#include "comm/negotiation.h"
#include "transport/verbs/mock_job.h"

namespace hccl::verbs {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kMiB = 1 << 20;

// It sums over the first devices, of which rank 0 has the very first.
double Total(int count, std::atomic<size_t> mock::Counters::*counter) {
  size_t total = 0;
  for (int i = 0; i < count; ++i) total += mock::CountersOf(i).*counter;
  return static_cast<double>(total);
}

enum class Memory : uint8_t { kPlain, kOnDemand, kRegistered };
constexpr std::array kMemories = {Memory::kPlain, Memory::kOnDemand, Memory::kRegistered};
const char* Name(Memory memory) {
  return std::array{"malloc", "malloc+ODP", "registered"}[static_cast<size_t>(memory)];
}

Collective InPlace(Kind kind, size_t bytes, int ranks) {
  return {.count = bytes / sizeof(float) / (kind == Kind::kAllReduce ? 1 : ranks),
          .kind = kind,
          .in_place = true};
}

void CountTraffic(Kind kind, Memory memory, int count, int queue_pairs) {
  constexpr size_t kBytes = 64 << 20;
  const bool registered = memory == Memory::kRegistered;
  const MockRails rails = {count, queue_pairs, memory == Memory::kOnDemand};
  InstallRanks(2, rails);
  mock::CompleteAtOnce();
  MockJob job(ProfileOnVerbs(2),
              {.call = InPlace(kind, kBytes, 2), .registered = registered, .rails = rails});
  std::array<std::chrono::duration<double>, 2> busy{};  // In a rank's passes, with the mock's work.

  // Returns the MiB that each rank has sent.
  const auto run_for = [&](std::chrono::milliseconds time) {
    double sent = 0;
    for (const auto end = Clock::now() + time; Clock::now() < end;) {
      for (job.Start(); !job.IsDone();) {
        for (const int rank : {0, 1}) {
          const auto began = Clock::now();
          job.Advance(rank);
          busy[rank] += Clock::now() - began;
        }
      }
      sent += (kind == Kind::kAllGather ? kBytes / 2 : kBytes) / kMiB;
    }
    return sent;
  };
  run_for(std::chrono::milliseconds(300));

  using C = mock::Counters;
  // The rank that is first advertises and the other writes, so this takes the mean of both.
  const auto snapshot = [count] {
    const auto of = [count](auto counter) { return Total(2 * count, counter) / 2; };
    return std::array{of(&C::sends) + of(&C::writes) + of(&C::reads), of(&C::posts),
                      of(&C::completions), of(&C::buffered_bytes) / kMiB};
  };
  const auto before = snapshot();
  busy = {};
  const double sent = run_for(std::chrono::milliseconds(700));
  const std::chrono::duration<double> time = std::max(busy[0], busy[1]);
  const auto after = snapshot();
  absl::PrintF("%-10s %-10s %2dx%d", Name(kind), Name(memory), count, queue_pairs);
  for (size_t i = 0; i < after.size(); ++i) absl::PrintF(" %11.2f", (after[i] - before[i]) / sent);
  absl::PrintF(" %11.1f\n", sent * kMiB / time.count() / 1e9);
}

void CountResources(Kind kind, int ranks, const MockRails& rails) {
  constexpr int64_t kPortRate = 50'000'000'000;
  Profile profile = ProfileOnVerbs(ranks);
  WidenFor(rails.ports * kPortRate / static_cast<int64_t>(rails.workers), profile.target);
  const size_t peers = PeersAtAnySize(kind, profile);
  MockHub hub(profile, peers, rails);
  hub.Exchange(16 << 10);
  absl::PrintF("%-10s %5d %5d %7d %5d %11.1f\n", Name(kind), ranks, rails.ports, rails.workers,
               peers, static_cast<double>(mock::CountersOf(0).pinned_bytes * rails.workers) / kMiB);
}

void SimulateLateReceiver(size_t block_bytes) {
  constexpr int kRanks = 128;
  InstallRanks(kRanks, {});
  MockJob job(ProfileOnVerbs(kRanks),
              {InPlace(Kind::kAllToAll, kRanks * block_bytes, kRanks), "direct"});
  job.RunOnClock({}, /*late_ns=*/1e6);
  absl::PrintF("%d B to each peer: %.0f RNR NAKs\n", block_bytes,
               Total(kRanks, &mock::Counters::not_ready));
}

void Simulate(Kind kind, absl::string_view algorithm, int ranks, Memory memory) {
  constexpr mock::Timing kTiming;
  absl::PrintF("%-10s %-8s %5d %-10s", Name(kind), algorithm.empty() ? "default" : algorithm, ranks,
               Name(memory));
  double copies = 0;
  for (const size_t bytes : {64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20}) {
    InstallRanks(ranks, {.has_odp = memory == Memory::kOnDemand});
    MockJob job(ProfileOnVerbs(ranks),
                {InPlace(kind, bytes, ranks), algorithm, memory == Memory::kRegistered});
    for (int i = 0; i < 3; ++i) job.RunOnClock(kTiming);  // Links measure, and get their grants.
    const double copied_before = Total(1, &mock::Counters::buffered_bytes);
    const double sent =
        static_cast<double>(bytes * (kind == Kind::kAllReduce ? 2 : 1)) * (ranks - 1) / ranks;
    absl::PrintF(" %7.1f", 100 * sent * 8 / job.RunOnClock(kTiming) / kTiming.gigabits);
    copies = (Total(1, &mock::Counters::buffered_bytes) - copied_before) / sent;
  }
  absl::PrintF(" %7.2f\n", copies);
}

void PrintAll() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  std::puts(
      "For each MiB that a rank sends and receives\n"
      "call       memory    rails    requests   doorbells completions      copies      "
      "  GB/s");
  for (const Kind kind : {Kind::kAllGather, Kind::kAllReduce}) {
    for (const Memory memory : kMemories) CountTraffic(kind, memory, 1, 1);
  }
  CountTraffic(Kind::kAllGather, Memory::kRegistered, 4, 2);
  CountTraffic(Kind::kAllGather, Memory::kRegistered, 12, 1);
  std::puts(
      "\nFor each rank, linked to the peers of all sizes\n"
      "call       ranks ports engines peers  MiB pinned");
  for (const Kind kind : {Kind::kAllReduce, Kind::kAllToAll}) {
    for (const int ranks : {8, 1024}) CountResources(kind, ranks, {});
  }
  for (const size_t workers : {1, 2, 4, 8}) {
    CountResources(Kind::kAllReduce, 1024, {.ports = 8, .workers = workers});
  }
  std::puts("\nSimulated alltoall of 128 ranks, of which one is 1 ms late");
  for (const size_t bytes : {64, 4 << 10, 32 << 10}) SimulateLateReceiver(bytes);
  std::puts(
      "\nSimulated at 400 Gb/s and 2 us one way: bus bandwidth in percent of the link's rate\n"
      "call       algorithm ranks memory     64 KiB 256 KiB   1 MiB   4 MiB  16 MiB  64 MiB  "
      "copies");
  for (const Kind kind : {Kind::kAllGather, Kind::kAllReduce}) {
    for (const Memory memory : kMemories) {
      Simulate(kind, "", 2, memory);
      for (const char* algorithm : {"", "ring"}) Simulate(kind, algorithm, 8, memory);
    }
  }
}

}  // namespace
}  // namespace hccl::verbs

int main() { hccl::verbs::PrintAll(); }
