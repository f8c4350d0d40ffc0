// What the library allocates and keeps resident, and counts beyond 32 bits. This program replaces
// malloc, so it cannot run under a sanitizer.
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <barrier>
#include <cstring>
#include <fstream>
#include <iostream>

#include "api/trial.h"

namespace {

std::atomic<bool> counting = false;
std::atomic<int> allocations = 0;
thread_local bool is_rank = false;

// Control threads may allocate, since no call waits for them.
void CountAllocation() {
  if (!counting) return;
  std::array<char, 16> name{};
  prctl(PR_GET_NAME, name.data());
  if (is_rank || std::strcmp(name.data(), "hccl-engine") == 0) ++allocations;
}

}  // namespace

// Every form of operator new ends in one of these.
#pragma GCC visibility push(default)
extern "C" {
void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* __libc_realloc(void* old, size_t size);
void* __libc_memalign(size_t alignment, size_t size);

void* malloc(size_t size) noexcept {
  CountAllocation();
  return __libc_malloc(size);
}
void* calloc(size_t count, size_t size) noexcept {
  CountAllocation();
  return __libc_calloc(count, size);
}
void* realloc(void* old, size_t size) noexcept {
  CountAllocation();
  return __libc_realloc(old, size);
}
void* aligned_alloc(size_t alignment, size_t size) noexcept {
  CountAllocation();
  return __libc_memalign(alignment, size);
}
int posix_memalign(void** memory, size_t alignment, size_t size) noexcept {
  *memory = aligned_alloc(alignment, size);
  return *memory != nullptr ? 0 : ENOMEM;
}
}
#pragma GCC visibility pop

namespace hccl::test {
namespace {

// Makes every kind of call on buffers of `bytes`, without allocating.
class EveryCall {
 public:
  EveryCall(int ranks, size_t bytes)
      : in_(bytes, 1), out_(bytes), counts_(ranks), offsets_(ranks) {}

  void Make(const Rank& self, size_t bytes, hcclStream_t stream) {
    const void* in = in_.data();
    void* out = out_.data();
    hcclComm_t comm = self.comm;
    const size_t all = bytes / sizeof(float);
    const size_t one = all / self.ranks;
    for (int peer = 0; peer < self.ranks; ++peer) {
      counts_[peer] = one;
      offsets_[peer] = peer * one;
    }
    EXPECT_HCCL_OK(hcclAllReduce(in, out, all, hcclInt, hcclSum, comm, stream));
    EXPECT_HCCL_OK(hcclAllReduce(in, out, 2 * all, hcclBfloat16, hcclAvg, comm, stream));
    EXPECT_HCCL_OK(hcclReduceScatter(in, out, one, hcclInt, hcclSum, comm, stream));
    EXPECT_HCCL_OK(hcclReduce(in, out, all, hcclInt, hcclMax, 0, comm, stream));
    EXPECT_HCCL_OK(hcclAllGather(in, out, one, hcclInt, comm, stream));
    EXPECT_HCCL_OK(hcclAlltoAll(out, out, one, hcclInt, comm, stream));
    EXPECT_HCCL_OK(hcclAlltoAllv(in, counts_.data(), offsets_.data(), out, counts_.data(),
                                 offsets_.data(), hcclInt, comm, stream));
    EXPECT_HCCL_OK(hcclBroadcast(in, out, all, hcclInt, 1, comm, stream));
    EXPECT_HCCL_OK(hcclGather(in, out, one, hcclInt, 0, comm, stream));
    EXPECT_HCCL_OK(hcclScatter(in, out, one, hcclInt, 0, comm, stream));
    EXPECT_HCCL_OK(hcclBarrier(comm, stream));
    EXPECT_HCCL_OK(hcclGroupStart());
    for (int peer = 0; peer < self.ranks; ++peer) {
      const size_t at = peer * one * sizeof(float);
      EXPECT_HCCL_OK(hcclSend(&in_[at], one, hcclInt, peer, comm, stream));
      EXPECT_HCCL_OK(hcclRecv(&out_[at], one, hcclInt, peer, comm, stream));
    }
    EXPECT_HCCL_OK(hcclGroupEnd());
    EXPECT_HCCL_OK(hcclStreamSynchronize(stream));
  }

 private:
  std::vector<char> in_;
  std::vector<char> out_;
  std::vector<size_t> counts_;
  std::vector<size_t> offsets_;
};

int64_t StatusKib(const std::string& field) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != field) {
  }
  int64_t kib = 0;
  EXPECT_TRUE(status >> kib) << field;
  return kib;
}

// How far a rank's resident memory has ever risen above its own buffers.
struct Peak {
  int64_t kib = 0;
  int64_t kib_before_largest = 0;
};

constexpr int64_t kLargestBytes = 32 << 20;

Peak PeakOfRank(const hcclUniqueId& id, int rank, int ranks) {
  EveryCall calls(ranks, kLargestBytes);
  const int64_t own = StatusKib("VmRSS:");
  Rank self = {rank, ranks, nullptr};
  EXPECT_HCCL_OK(hcclCommInitRank(&self.comm, ranks, id, rank));
  // The last of these is large enough to use every multicast buffer.
  for (const size_t bytes : {1 << 10, 64 << 10, 8 << 20}) calls.Make(self, bytes, ScopedStream());
  const int64_t before_largest = StatusKib("VmHWM:") - own;
  calls.Make(self, kLargestBytes, nullptr);
  EXPECT_HCCL_OK(hcclCommDestroy(self.comm));
  return {StatusKib("VmHWM:") - own, before_largest};
}

TEST(Resources, EightProcessesEachKeepUnder64MiB) {
  constexpr int kRanks = 8;
  using Peaks = std::array<Peak, kRanks>;
  void* shared =
      mmap(nullptr, sizeof(Peaks), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(shared, MAP_FAILED);
  Peaks& peaks = *new (shared) Peaks();
  for (const char* transport : kTransports) {
    const ScopedEnvironment settings(
        {{"HCCL_TRANSPORT", transport}, {"HCCL_SOCKET_IFNAME", "lo"}, {"HCCL_TIMEOUT", "1min"}});
    hcclUniqueId id;
    ASSERT_HCCL_OK(hcclGetUniqueId(&id));
    std::array<pid_t, kRanks> children{};
    std::fflush(stdout);
    for (int rank = 0; rank < kRanks; ++rank) {
      children[rank] = fork();
      ASSERT_GE(children[rank], 0);
      if (children[rank] > 0) continue;
      peaks[rank] = PeakOfRank(id, rank, kRanks);
      _exit(HasFailure() ? 1 : 0);
    }
    for (const pid_t child : children) {
      int status = -1;
      waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
    }
    int64_t most = 0;
    for (const Peak& peak : peaks) {
      most = std::max(most, peak.kib);
      EXPECT_LT(peak.kib - peak.kib_before_largest, kLargestBytes / 1024 / 2)
          << "memory grows with the message";
    }
    std::cout << transport << ": the library's peak is " << most << " KiB a rank\n";
    EXPECT_GT(most, 0);
    EXPECT_LT(most, 64 << 10);
  }
  munmap(shared, sizeof(Peaks));
}

TEST(Resources, ACachedCallAllocatesNothing) {
  constexpr int kRanks = 3;
  constexpr size_t kBytes = 600 << 10;
  for (const Variables& settings : ModesAndTransports()) {
    std::barrier together(kRanks);
    RunRanks(kRanks, settings, [&](Rank& self) {
      is_rank = true;
      EveryCall calls(kRanks, kBytes);
      const ScopedStream stream;
      const auto allocations_in = [&](int rounds) {
        together.arrive_and_wait();
        allocations = 0;
        counting = true;
        together.arrive_and_wait();
        for (int round = 0; round < rounds; ++round) {
          for (const size_t bytes : {size_t{96}, kBytes}) {
            calls.Make(self, bytes, nullptr);
            calls.Make(self, bytes, stream);
          }
        }
        together.arrive_and_wait();
        counting = false;
        return allocations.load();
      };
      EXPECT_GT(allocations_in(3), 0) << "compiling plans went uncounted";
      EXPECT_EQ(allocations_in(5), 0);
    });
  }
}

// Bytes that repeat with a prime period, so that an offset cut to 31 or 32 bits shows.
class Stripes {
 public:
  explicit Stripes(int factor) : period_(1000003) {
    for (size_t i = 0; i < period_.size(); ++i) period_[i] = static_cast<char>(factor * (i % 41));
  }

  void Fill(char* buffer, size_t bytes) const {
    for (size_t at = 0; at < bytes; at += period_.size()) {
      std::memcpy(buffer + at, period_.data(), std::min(period_.size(), bytes - at));
    }
  }

  bool AreIn(const char* buffer, size_t bytes) const {
    for (size_t at = 0; at < bytes; at += period_.size()) {
      if (std::memcmp(buffer + at, period_.data(), std::min(period_.size(), bytes - at)) != 0) {
        return false;
      }
    }
    return true;
  }

 private:
  std::vector<char> period_;
};

TEST(Resources, CountsGoBeyondTwoToThe31) {
  constexpr size_t kCount = (size_t{1} << 31) + 4099;
  std::array<char*, 2> buffers{};
  for (char*& buffer : buffers) {
    ASSERT_HCCL_OK(hcclMemAlloc(reinterpret_cast<void**>(&buffer), kCount));
    madvise(buffer, kCount, MADV_HUGEPAGE);  // Page faults would take most of the time.
  }
  RunRanks(2, {{"HCCL_TRANSPORT", "shm"}}, [&](Rank& self) {
    char* data = buffers[self.rank];
    Stripes(self.rank + 1).Fill(data, kCount);
    ASSERT_HCCL_OK(hcclAllReduce(data, data, kCount, hcclInt8, hcclSum, self.comm, nullptr));
    EXPECT_TRUE(Stripes(3).AreIn(data, kCount));
  });
  RunRanks(2, {{"HCCL_TRANSPORT", "tcp"}}, [&](Rank& self) {
    char* data = buffers[self.rank];
    if (self.rank == 1) Stripes(1).Fill(data, kCount);
    ASSERT_HCCL_OK(hcclBroadcast(data, data, kCount, hcclInt8, 1, self.comm, nullptr));
    EXPECT_TRUE(Stripes(1).AreIn(data, kCount));
  });
  for (char* buffer : buffers) EXPECT_HCCL_OK(hcclMemFree(buffer));
}

}  // namespace
}  // namespace hccl::test
