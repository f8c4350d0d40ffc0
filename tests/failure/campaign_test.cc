// Faults at random moments in random traffic. scripts/fault-campaign runs many, and says how.
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <csignal>
#include <cstdlib>
#include <span>
#include <string_view>
#include <thread>

#include "failure/probes.h"
#include "failure/traffic.h"

namespace hccl::failure {
namespace {

std::atomic<int> allocations_until_failure{0};
std::atomic<bool> spares_the_caller{false};
thread_local bool is_the_caller = false;

[[maybe_unused]] void* AllocateOrFail(size_t size) {
  if (allocations_until_failure.load(std::memory_order_relaxed) > 0 && !in_test_code &&
      !(is_the_caller && spares_the_caller) && allocations_until_failure.fetch_sub(1) == 1) {
    throw std::bad_alloc();
  }
  if (void* memory = std::malloc(std::max<size_t>(size, 1))) return memory;
  throw std::bad_alloc();
}

enum Fault {
  kKill,
  kFreeze,
  kDelay,
  kCut,
  kAbort,
  kAllocation,
  kFullDisk,
  kPartition,
  kOneWay,
  kFaults
};
constexpr std::array kFaultNames = {"kill",       "freeze",    "delay",     "cut",    "abort",
                                    "allocation", "full disk", "partition", "one way"};
constexpr int kFreezeTimeoutMs = 500;

int64_t NowUs() { return std::chrono::steady_clock::now().time_since_epoch() / 1us; }

// What a job's processes and the campaign share. Times are the latest of all survivors.
struct Episode {
  Fault fault;
  int victim;
  uint64_t seed;
  bool registers;
  int engines;
  uint64_t far_side;  // A bit for each rank that is cut off from the victim.
  // In the job's own processes.
  const Hosts* hosts;
  const SmallDisk* disk;
  std::atomic<int64_t> struck_us;
  std::atomic<bool> has_passed;
  std::atomic<uint64_t> went_on;  // A bit for each rank that has recovered.
  std::atomic<int64_t> detected_us;
  std::atomic<int64_t> recovered_us;
};

bool IsOfNetwork(Fault fault) { return fault == kPartition || fault == kOneWay; }

// A partition has a host for each side. Otherwise each rank has its own.
int HostOf(int rank, const Episode& episode) {
  return episode.fault == kPartition ? static_cast<int>(episode.far_side >> rank & 1) : rank;
}

void KeepLatest(std::atomic<int64_t>& time, int64_t now = NowUs()) {
  for (int64_t seen = time; seen < now && !time.compare_exchange_weak(seen, now);) {
  }
}

// Resets one of this process's TCP connections, of data or of control.
void CutOneConnection(uint64_t choice) {
  std::vector<int> connections;
  for (const int fd : Descriptors()) {
    sockaddr_in peer{};
    socklen_t length = sizeof(peer);
    if (syscall(SYS_getpeername, fd, &peer, &length) == 0 && peer.sin_family == AF_INET) {
      connections.push_back(fd);
    }
  }
  ASSERT_FALSE(connections.empty());
  const sockaddr nowhere = {.sa_family = AF_UNSPEC};
  // Behind the back of ThreadSanitizer, which would call it a race with the socket's owner.
  syscall(SYS_connect, connections[choice % connections.size()], &nowhere, sizeof(nowhere));
}

// Runs beside each rank's traffic.
void Strike(Rank& me, hcclComm_t comm, Episode& episode) {
  in_test_code = true;
  std::mt19937_64 random(~episode.seed);
  const auto moment = random() % (100U << random() % 10) * 1us;
  const auto delay = (50 + random() % 500) * 1ms;
  if (me.rank != episode.victim) {
    if (episode.fault != kFreeze && episode.fault != kDelay) return;
    Await([&] { return IsStopped(me.PidOf(episode.victim)) || episode.has_passed; });
    if (episode.fault == kFreeze) {
      hcclCommSetTimeout(comm, kFreezeTimeoutMs);
    } else {
      Sleep(delay);
      if (!episode.has_passed.exchange(true)) kill(me.PidOf(episode.victim), SIGCONT);
    }
    return;
  }
  Sleep(moment);
  if (episode.fault == kFullDisk) episode.disk->Fill();
  episode.struck_us = NowUs();
  if (episode.fault == kKill || episode.fault == kFullDisk) me.Die();
  if (episode.fault == kPartition) episode.hosts->Cut(0, 1);
  if (episode.fault == kOneWay)
    episode.hosts->CutOneWay(me.rank, std::countr_zero(episode.far_side));
  if (episode.fault == kFreeze) me.Freeze();
  if (episode.fault == kDelay) raise(SIGSTOP);
  if (episode.fault == kAbort) hcclCommAbort(comm);
  if (episode.fault == kCut) CutOneConnection(random());
  if (episode.fault == kAllocation) {
    spares_the_caller = random() % 2 == 0;
    allocations_until_failure = static_cast<int>(1 + random() % (spares_the_caller ? 8 : 400));
    for (int i = 0; i < 300 && allocations_until_failure > 0; ++i) Sleep(1ms);
    allocations_until_failure = 0;
    me.FailedRanks();  // The control thread acts on a failure of its own before it answers.
  }
  if (episode.fault == kCut || episode.fault == kAllocation) episode.has_passed = true;
}

// Until an error, or a while after a fault that may do no harm.
hcclResult_t RunTraffic(Rank& me, Episode& episode) {
  const std::jthread striker(Strike, std::ref(me), me.comm, std::ref(episode));
  Traffic traffic(me, episode.seed, episode.registers, /*large=*/episode.engines > 1);
  for (int quiet_rounds = 0; quiet_rounds < 3;) {
    bool has_passed = false;
    hcclResult_t result = traffic.Next();
    if (result == hcclSuccess) result = traffic.Next();
    if (result == hcclSuccess) result = traffic.Any(episode.has_passed, has_passed);
    if (result != hcclSuccess) {
      if (me.rank != episode.victim && !IsOfNetwork(episode.fault)) KeepLatest(episode.detected_us);
      return result;
    }
    quiet_rounds += has_passed ? 1 : 0;
  }
  return hcclSuccess;
}

void CheckBlame(Rank& me, const Episode& episode, hcclResult_t result) {
  const bool dies = episode.fault == kKill || episode.fault == kFullDisk;
  const bool is_fatal = dies || episode.fault == kFreeze || episode.fault == kAbort;
  if (result == hcclSuccess || episode.fault == kDelay) {
    EXPECT_TRUE(!is_fatal && Ok(result)) << hcclGetLastError(me.comm);
    return;
  }
  EXPECT_TRUE(Failed(result, episode.fault == kFreeze ? hcclTimeout : hcclRemoteError,
                     {Named(episode.victim) + (dies ? " died" : "")}, me.comm));
  const std::vector<int> failed = me.FailedRanks();
  if (episode.fault == kCut || (episode.fault == kAllocation && failed.empty())) {
    EXPECT_EQ(failed, std::vector<int>{}) << hcclGetLastError(me.comm);
  } else {
    EXPECT_EQ(failed, std::vector{episode.victim}) << hcclGetLastError(me.comm);
  }
}

// The campaign checks who has gone on, once all have ended.
void LiveThroughACut(Rank& me, Episode& episode) {
  const int64_t detected_us = NowUs();
  const std::vector<int> failed = me.FailedRanks();
  EXPECT_FALSE(failed.empty()) << hcclGetLastError(me.comm);
  const hcclResult_t result = me.TryRecover();
  if (result == hcclSuccess) {
    KeepLatest(episode.detected_us, detected_us);
    episode.went_on |= uint64_t{1} << me.rank;
    EXPECT_EQ(me.size, me.ranks - std::ssize(failed));
    Traffic traffic(me, episode.seed + 1, episode.registers);
    EXPECT_TRUE(Ok(me.Sum()));
    KeepLatest(episode.recovered_us);
    for (int i = 0; i < 3; ++i) EXPECT_TRUE(Ok(traffic.Next()));
  } else {
    EXPECT_TRUE(Failed(result, hcclRemoteError));
  }
  me.Barrier();
  hcclCommAbort(std::exchange(me.comm, nullptr));
  hcclStreamDestroy(std::exchange(me.stream, nullptr));
}

void CheckWhoWentOn(const Episode& episode, int ranks) {
  const uint64_t all = ~uint64_t{0} >> (64 - ranks);
  const uint64_t far = episode.far_side;
  if (episode.fault == kOneWay) {
    EXPECT_TRUE(episode.went_on == all - far ||
                episode.went_on == all - (uint64_t{1} << episode.victim))
        << "these went on: " << episode.went_on;
  } else {
    const bool far_side_wins = 2 * std::popcount(far) + static_cast<int>(far & 1) > ranks;
    EXPECT_EQ(episode.went_on, far_side_wins ? far : all - far);
  }
}

void Live(Rank& me, Episode& episode) {
  in_test_code = is_the_caller = true;
  me.Join();
  me.Barrier();
  const hcclResult_t result = RunTraffic(me, episode);
  if (IsOfNetwork(episode.fault)) return LiveThroughACut(me, episode);
  if (me.rank == episode.victim && result != hcclSuccess && episode.fault != kCut) {
    EXPECT_NE(episode.fault, kDelay) << hcclGetLastError(me.comm);
    EXPECT_TRUE(Ok(hcclCommAbort(std::exchange(me.comm, nullptr))));
    hcclStreamDestroy(std::exchange(me.stream, nullptr));
    return me.LeaveBarriers();
  }
  CheckBlame(me, episode, result);
  // Where some ranks may get through, recovery must not end the calls of the others.
  if (episode.fault == kDelay || episode.fault == kCut || episode.fault == kAllocation)
    me.Barrier();
  me.Recover();
  EXPECT_TRUE(Ok(me.Sum()));
  KeepLatest(episode.recovered_us);
  EXPECT_GE(me.size, me.ranks - (episode.fault == kDelay || episode.fault == kCut ? 0 : 1));
  if (episode.fault == kFreeze) me.Thaw({episode.victim});
  Traffic traffic(me, episode.seed + 1, episode.registers);
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(Ok(traffic.Next()));
  me.Leave();
}

// The library opens no pipe, but a sanitizer does, to its symbolizer.
std::set<int> DescriptorsButPipes() {
  std::set<int> descriptors = Descriptors();
  std::erase_if(descriptors, [](int fd) {
    struct stat status {};
    return fstat(fd, &status) == 0 && S_ISFIFO(status.st_mode);
  });
  return descriptors;
}

void LiveWithoutLeaks(Rank& me, Episode& episode) {
  in_test_code = true;
  setenv("HCCL_ENGINES", std::to_string(episode.engines).c_str(), 1);
  // A sanitizer starts a thread of its own with the first.
  std::thread([] {}).join();
  const std::set<int> descriptors = DescriptorsButPipes();
  const size_t threads = Threads().size();
  // On a thread of its own, since a thread that has waited keeps one descriptor until it ends.
  std::thread(Live, std::ref(me), std::ref(episode)).join();
  Await([&] { return Threads().size() <= threads; });
  EXPECT_EQ(DescriptorsButPipes(), descriptors);
  EXPECT_EQ(SharedSegments(), 0);
}

// In a process of its own, which enters namespaces and then starts the job there.
void RunInNamespaces(const Job& job, Episode& episode) {
  if (episode.fault == kFullDisk) {
    const SmallDisk disk;
    episode.disk = &disk;
    return Jobs().Start(job, [&](Rank& me) {
      setenv("HCCL_TRACE", disk.path().c_str(), 1);
      setenv("HCCL_RECORDER", disk.path().c_str(), 1);
      LiveWithoutLeaks(me, episode);
    });
  }
  const Hosts hosts(episode.fault == kPartition ? 2 : job.ranks);
  episode.hosts = &hosts;
  Jobs().Start(job, [&](Rank& me) {
    hosts.MoveInto(HostOf(me.rank, episode));
    setenv("HCCL_LINK_TIMEOUT", "2s", 1);
    LiveWithoutLeaks(me, episode);
  });
  CheckWhoWentOn(episode, job.ranks);
}

// Any of the other ranks, or for a path that works one way, just one.
uint64_t ChooseFarSide(const Episode& episode, int ranks, std::mt19937_64& random) {
  const uint64_t one = uint64_t{1} << (episode.victim + 1 + random() % (ranks - 1)) % ranks;
  if (episode.fault == kOneWay) return one;
  return (one | random() >> (64 - ranks)) & ~(uint64_t{1} << episode.victim);
}

std::vector<Fault> PossibleFaults(bool needs_real_devices) {
  std::vector<Fault> faults = {kKill, kFreeze, kDelay, kCut, kAbort, kAllocation};
  if (SmallDisk::IsPossible()) {
    faults.push_back(kFullDisk);
  } else {
    std::printf("no full disks: this process may not make mount namespaces\n");
  }
  if (needs_real_devices) {
    std::printf("no partitions or one-way cuts: this transport's devices are not in namespaces\n");
  } else if (Hosts::ArePossible()) {
    faults.insert(faults.end(), {kPartition, kOneWay});
  } else {
    std::printf("no partitions or one-way cuts: this process may not make network namespaces\n");
  }
  return faults;
}

int64_t Option(const char* name, int64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoll(text) : otherwise;
}

void PrintTimes(std::vector<int64_t> times) {
  std::sort(times.begin(), times.end());
  if (times.empty()) times = {0};
  std::printf(" | %7.1f %7.1f", times[times.size() / 2] / 1e3, times.back() / 1e3);
}

void PrintSummary(std::span<const Episode> episodes) {
  std::printf("fault      | count | errors | ms to detect: median, worst | to the next result\n");
  for (int fault = 0; fault < kFaults; ++fault) {
    std::vector<int64_t> detected;
    std::vector<int64_t> recovered;
    int count = 0;
    for (const Episode& each : episodes) {
      count += each.fault == fault ? 1 : 0;
      if (each.fault != fault || each.detected_us == 0) continue;
      detected.push_back(each.detected_us - each.struck_us);
      recovered.push_back(each.recovered_us - each.struck_us);
    }
    std::printf("%-10s | %5d | %6zu", kFaultNames.at(fault), count, detected.size());
    PrintTimes(detected);
    PrintTimes(recovered);
    std::printf("\n");
  }
}

TEST(Campaign, NoHangWrongResultWrongCulpritOrLeak) {
  unsetenv("LD_PRELOAD");  // The leak checker is not for the tools that make namespaces.
  const int64_t count = Option("CAMPAIGN_FAULTS", 15);
  const int64_t first_seed = Option("CAMPAIGN_SEED", 0);
  const int64_t only_fault = Option("CAMPAIGN_ONLY", -1);
  const int64_t only_ranks = Option("CAMPAIGN_RANKS", 0);
  const char* transport = std::getenv("CAMPAIGN_TRANSPORT");
  const bool uses_rdma = transport != nullptr && std::string_view(transport) != "shm" &&
                         std::string_view(transport) != "tcp";
  const std::vector<Fault> faults = PossibleFaults(uses_rdma);
  if (only_fault >= 0 && std::count(faults.begin(), faults.end(), only_fault) == 0) GTEST_SKIP();
  void* memory = mmap(nullptr, count * sizeof(Episode), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  const std::span episodes(static_cast<Episode*>(memory), count);
  {
    Jobs jobs(static_cast<int>(Option("CAMPAIGN_SIDE_BY_SIDE", 12)));
    for (Episode& episode : episodes) {
      episode.seed = first_seed + (&episode - episodes.data());
      std::mt19937_64 random(episode.seed);
      const int ranks = static_cast<int>(only_ranks > 0 ? only_ranks : 2 + random() % 5);
      episode.fault =
          only_fault >= 0 ? static_cast<Fault>(only_fault) : faults[episode.seed % faults.size()];
      episode.victim = static_cast<int>(random() % ranks);
      Way way = AllWays()[random() % AllWays().size()];
      if (transport != nullptr) way.transport = transport;
      episode.registers = uses_rdma && random() % 2 == 0;
      episode.engines = static_cast<int>(Option("CAMPAIGN_ENGINES", episode.seed % 5 == 0 ? 3 : 1));
      if (IsOfNetwork(episode.fault)) {
        ASSERT_TRUE(ranks >= 2 && ranks <= 64);
        episode.far_side = ChooseFarSide(episode, ranks, random);
        if (std::string_view(way.transport) == "shm") way.transport = "shm,tcp";
      }
      const Job job = {ranks, way,
                       std::string(kFaultNames.at(episode.fault)) + " of " + Named(episode.victim) +
                           ", seed " + std::to_string(episode.seed)};
      if (episode.fault == kFullDisk || IsOfNetwork(episode.fault)) {
        jobs.Start({.ranks = 1, .note = job.note, .nested_ranks = ranks},
                   [&](Rank& /*maker*/) { RunInNamespaces(job, episode); });
      } else {
        jobs.Start(job, [&](Rank& me) { LiveWithoutLeaks(me, episode); });
      }
    }
  }
  for (const Episode& each : episodes) EXPECT_NE(each.recovered_us, 0) << "seed " << each.seed;
  PrintSummary(episodes);
  munmap(memory, count * sizeof(Episode));
}

}  // namespace
}  // namespace hccl::failure

// Clang's ThreadSanitizer insists on its own, so no allocation fails there.
#ifndef HCCL_TEST_TSAN
void* operator new(size_t size) { return hccl::failure::AllocateOrFail(size); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*size*/) noexcept { std::free(memory); }
void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(std::max<size_t>(size, 1));
}
#endif
