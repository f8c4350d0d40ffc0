#include "distance.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "affinity.h"
#include "base/load_time.h"
#include "timing.h"

namespace hccl::perf {
namespace {

// Some processors fetch cache lines in pairs.
constexpr size_t kLineStride = 128;
// A line's address decides which part of the cache serves it, so several lines are timed. One more
// comes before them, and brings the two ranks into step.
constexpr int kTimedLines = 5;
constexpr int kRoundTrips = 24;
constexpr size_t kSharedBytes = (kTimedLines + 1) * kLineStride;
// A rank that has not answered after this long has lost its core, or is being woken.
constexpr std::chrono::microseconds kLongestAnswer{500};

double TimeMemoryLoadNs() {
  const std::optional<LoadTimes> times = MeasureLoadTimes();
  return times ? static_cast<double>(times->memory_ns - times->cached_ns) : 0;
}

// Ranks 0 and 1 get the same memory, or none if they cannot.
Mapping ShareLines(const Job& job) {
  const int rank = job.world().rank();
  // A random name cannot be that of another job's memory, even in another container.
  const uint32_t nonce = AllGatherValue(job.world(), std::random_device()())[0];
  const std::string name = absl::StrCat("/hccl-perf-", job.processes()[0].pid, "-", nonce);
  int file = rank == 0 ? shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600) : -1;
  const bool created = file >= 0;
  const bool exists = job.Total(created && posix_fallocate(file, 0, kSharedBytes) == 0 ? 1 : 0) > 0;
  if (rank == 1 && exists) file = shm_open(name.c_str(), O_RDWR, 0);
  job.world().Barrier();
  if (created) shm_unlink(name.c_str());
  if (file < 0) return {};
  StatusOr<Mapping> lines = Mapping::Shared(file, kSharedBytes);
  close(file);
  return exists && lines.ok() ? *std::move(lines) : Mapping();
}

}  // namespace

std::optional<DistanceProbe> DistanceProbe::Open(const Job& job) {
  const std::vector<Process>& processes = job.processes();
  if (processes.size() < 2 || processes[0].host != processes[1].host || RanksShareCpus(job)) {
    return std::nullopt;
  }
  Mapping lines = ShareLines(job);
  if (job.Total(lines.data() != nullptr ? 1 : 0) < 2) return std::nullopt;
  const double memory_load_ns = job.Combine(RankStatistic::kRankZero, TimeMemoryLoadNs());
  if (memory_load_ns <= 0) return std::nullopt;
  return DistanceProbe(job, std::move(lines), memory_load_ns);
}

DistanceProbe::DistanceProbe(const Job& job, Mapping lines, double memory_load_ns)
    : job_(&job), lines_(std::move(lines)), memory_load_ns_(memory_load_ns) {}

// The line's value is all that the ranks tell each other, so no ordering is needed. Each
// measurement has its own range of values, so one that was given up does not disturb the next.
bool DistanceProbe::Exchange(int line, int round_trips) {
  const std::atomic_ref word(*reinterpret_cast<uint64_t*>(lines_.data() + line * kLineStride));
  const auto await = [&](uint64_t value) {
    std::optional<Clock::time_point> deadline;
    for (unsigned spins = 1; word.load(std::memory_order_relaxed) != value; ++spins) {
      if (spins % 4096 != 0) continue;
      if (!deadline) deadline = Clock::now() + kLongestAnswer;
      if (Clock::now() > *deadline) return false;
    }
    return true;
  };
  const bool serves = job_->is_first();
  uint64_t value = measurements_ * 2 * kRoundTrips;
  for (int i = 0; i < round_trips; ++i, value += 2) {
    if (serves) word.store(value, std::memory_order_relaxed);
    if (!await(serves ? value + 1 : value)) return false;
    if (!serves) word.store(value + 1, std::memory_order_relaxed);
  }
  return true;
}

std::optional<double> DistanceProbe::RoundTripNs() {
  ++measurements_;
  std::vector<double> ns;
  ns.reserve(kTimedLines);
  bool answers = job_->world().rank() < 2 && Exchange(0, 1);
  for (int line = 1; answers && line <= kTimedLines; ++line) {
    const Clock::time_point start = Clock::now();
    answers = Exchange(line, kRoundTrips);
    ns.push_back(NetMicroseconds(Clock::now() - start) * 1e3 / kRoundTrips);
  }
  const double median = job_->Combine(RankStatistic::kRankZero, answers ? Median(ns) : 0);
  return median > 0 ? std::optional(median) : std::nullopt;
}

}  // namespace hccl::perf
