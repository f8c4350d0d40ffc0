#include "job.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <numeric>

#include "base/parse.h"

namespace hccl::perf {
namespace {

constexpr int kBuffers = 2;

// Returns the bytes that the kernel can give without swapping, within the container's limit if
// there is one.
double AvailableMemory() {
  double available = 0x1p62;
  std::ifstream meminfo("/proc/meminfo");
  for (std::string word; meminfo >> word;) {
    if (double kib = 0; word == "MemAvailable:" && meminfo >> kib) available = kib * 1024;
  }
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (double limit = 0; std::ifstream(path) >> limit) available = std::min(available, limit);
  }
  return available;
}

}  // namespace

Job::Job(Comm world, const std::optional<SplitRule>& split, const Device& device)
    : world_(std::move(world)) {
  struct Identity {
    char host[HOST_NAME_MAX + 1];
    int pid;
  } mine = {{}, getpid()};
  gethostname(mine.host, HOST_NAME_MAX);
  for (const Identity& each : AllGatherValue(world_, mine))
    processes_.push_back({each.host, each.pid});
  if (device.cuda) OpenGpus(device.index);
  if (!split) return;

  std::map<int, int> group_of_color;
  std::vector<int> sizes;
  for (int rank = 0; rank < world_.size(); ++rank) {
    const auto [entry, is_new] = group_of_color.try_emplace(split->ColorOf(rank), sizes.size());
    if (is_new) sizes.push_back(0);
    ++sizes[processes_[rank].group = entry->second];
  }
  if (const auto [least, most] = std::minmax_element(sizes.begin(), sizes.end()); *least != *most) {
    throw std::invalid_argument(absl::StrFormat(
        "the split makes groups of %d and of %d ranks; they must be alike", *most, *least));
  }
  Renew();
}

void Job::OpenGpus(std::optional<int> index) {
  const auto mine = processes_.begin() + world_.rank();
  const auto local_rank = std::count_if(
      processes_.begin(), mine, [&](const Process& process) { return process.host == mine->host; });
  gpu_ = OpenGpu(index, static_cast<int>(local_rank));
  std::array<char, 128> name{};
  gpu_->Name().copy(name.data(), name.size() - 1);
  const auto names = AllGatherValue(world_, name);
  for (int rank = 0; rank < world_.size(); ++rank) processes_[rank].gpu = names[rank].data();
}

void Job::Renew() {
  windows_.clear();
  registrations_.clear();
  group_.Destroy();
  group_ = world_.Split(processes_[world_.rank()].group);
  Register();
}

void Job::Register() {
  for (std::byte* buffer : buffers_) {
    const std::span memory(buffer, bytes_);
    if (memory_ == Memory::kRegistered) registrations_.push_back(comm().Register(memory));
    if (has_windows_) windows_.push_back(comm().RegisterWindow(memory));
  }
}

void Job::RequireMemory(int buffers) const {
  const std::string& host = processes_[world_.rank()].host;
  const auto here = std::count_if(processes_.begin(), processes_.end(),
                                  [&](const Process& process) { return process.host == host; });
  const double available = AvailableMemory();
  // No rank may take its memory until all have looked.
  world_.Barrier();
  if (static_cast<double>(bytes_) * static_cast<double>(buffers * here) <= available) return;
  throw std::runtime_error(absl::StrFormat(
      "not enough memory: %d buffers of %s (%d a rank) do not fit in the %s available on %s; "
      "lower -e",
      buffers * here, FormatBytes(bytes_), buffers, FormatBytes(static_cast<uint64_t>(available)),
      host));
}

std::byte* Job::AllocateOnHost(bool shared) {
  constexpr size_t kPageBytes = 4096;
  void* memory = nullptr;
  if (shared) {
    Check(hcclMemAlloc(&memory, bytes_));
    host_buffers_.emplace_back(static_cast<std::byte*>(memory), [](void* p) { hcclMemFree(p); });
  } else {
    // Buffers a few bytes apart in their pages make memcpy crawl on some CPUs, which would
    // handicap a peer that copies with it.
    if (posix_memalign(&memory, kPageBytes, bytes_) != 0) {
      throw std::runtime_error("not enough memory: malloc refused " + FormatBytes(bytes_) +
                               "; lower -e");
    }
    host_buffers_.emplace_back(static_cast<std::byte*>(memory), std::free);
  }
  // A compiler might turn a fill with zeros into a calloc, which touches no page.
  std::memset(memory, 1, bytes_);
  return host_buffers_.back().get();
}

void Job::Allocate(size_t bytes, Memory kind, bool as_windows, bool also_malloc) {
  bytes_ = std::max<size_t>(bytes, 1);
  memory_ = kind;
  has_windows_ = as_windows || kind == Memory::kWindow;
  RequireMemory(gpu_ ? 1 : also_malloc ? 2 * kBuffers : kBuffers);
  for (int i = 0; i < kBuffers; ++i) {
    buffers_.push_back(gpu_ ? gpu_->Allocate(bytes_) : AllocateOnHost(kind != Memory::kHeap));
  }
  if (also_malloc) {
    malloc_buffers_ = {AllocateOnHost(/*shared=*/false), AllocateOnHost(/*shared=*/false)};
  }
  if (gpu_) {
    const std::byte* const ones = AllocateOnHost(/*shared=*/false);
    for (std::byte* buffer : buffers_) gpu_->Copy(buffer, ones, bytes_);
  }
  Register();
}

double Job::Combine(RankStatistic how, double mine) const {
  const std::vector<double> all = AllGatherValue(world_, mine);
  if (how == RankStatistic::kRankZero) return all[0];
  if (how == RankStatistic::kMin) return *std::min_element(all.begin(), all.end());
  if (how == RankStatistic::kMax) return *std::max_element(all.begin(), all.end());
  return std::accumulate(all.begin(), all.end(), 0.0) /
         (how == RankStatistic::kAverage ? world_.size() : 1);
}

uint64_t Job::Total(size_t mine) const {
  return static_cast<uint64_t>(Combine(RankStatistic::kSum, static_cast<double>(mine)));
}

uint64_t Job::ResidentBytes() const {
  double mapped_pages = 0;
  double resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return static_cast<uint64_t>(Combine(RankStatistic::kMax, resident_pages)) * getpagesize();
}

}  // namespace hccl::perf
