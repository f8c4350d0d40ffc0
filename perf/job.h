// The ranks of a run: their communicators, their two buffers, and statistics across them.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gpu.h"
#include "hccl/hccl.hpp"
#include "split.h"

namespace hccl::perf {

// The values are those of nccl-tests' -a.
enum class RankStatistic : uint8_t { kRankZero, kAverage, kMin, kMax, kSum };
// The values are those of nccl-tests' -R.
enum class Memory : uint8_t { kHeap, kRegistered, kWindow };

struct Device {
  bool cuda = false;
  std::optional<int> index;  // If it is empty, the local rank chooses the GPU.
};

struct Buffers {
  std::byte* input = nullptr;
  std::byte* output = nullptr;
};

struct Process {
  std::string host;
  int pid;
  int group = 0;
  std::string gpu;  // It is empty if the rank has no GPU.
};

// All ranks of `comm` call it, and it returns the value of each.
template <typename T>
std::vector<T> AllGatherValue(const Comm& comm, const T& mine) {
  std::vector<T> all(comm.size());
  comm.AllGather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
  return all;
}

class Job {
 public:
  // Throws std::invalid_argument if the rule makes groups of different sizes.
  Job(Comm world, const std::optional<SplitRule>& split, const Device& device);

  const Comm& world() const { return world_; }
  // Whether this is the rank that reports.
  bool is_first() const { return world_.rank() == 0; }
  const std::vector<Process>& processes() const { return processes_; }

  // The communicator under test, which holds the ranks of this rank's group.
  const Comm& comm() const { return group_ ? group_ : world_; }
  int rank() const { return comm().rank(); }
  int ranks() const { return comm().size(); }
  // Replaces it by a new one, which reads the settings anew. Nothing may still use the old one.
  void Renew();

  // Makes both buffers, page-aligned, and touches all their pages. With `as_windows` they become
  // windows, whatever their kind. With `also_malloc`, it makes two more that come from malloc.
  void Allocate(size_t bytes, Memory kind, bool as_windows, bool also_malloc);
  std::byte* input() const { return buffers_[0]; }
  std::byte* output() const { return buffers_[1]; }
  Buffers buffers() const { return {input(), output()}; }
  Buffers malloc_buffers() const { return malloc_buffers_; }
  hcclWindow_t input_window() const { return windows_[0]; }
  hcclWindow_t output_window() const { return windows_[1]; }
  // With a GPU, both buffers are in its memory, and values pass through a staging buffer on the
  // host.
  Gpu* gpu() const { return gpu_.get(); }
  std::byte* staging() const { return host_buffers_[0].get(); }
  // Numbers the inputs that are written into the buffers.
  size_t NextIteration() { return ++iterations_; }

  // Every rank of the world calls these, and gets the same answer.
  double Combine(RankStatistic how, double mine) const;
  uint64_t Total(size_t mine) const;
  // Returns the largest resident memory of any rank.
  uint64_t ResidentBytes() const;

 private:
  void OpenGpus(std::optional<int> index);
  void RequireMemory(int buffers) const;
  std::byte* AllocateOnHost(bool shared);
  void Register();

  Comm world_;
  Comm group_;
  std::vector<Process> processes_;
  size_t bytes_ = 0;
  Memory memory_ = Memory::kHeap;
  bool has_windows_ = false;
  std::unique_ptr<Gpu> gpu_;
  std::vector<std::unique_ptr<std::byte, void (*)(void*)>> host_buffers_;
  std::vector<std::byte*> buffers_;
  Buffers malloc_buffers_;
  std::vector<Registration> registrations_;
  std::vector<Window> windows_;
  size_t iterations_ = 0;
};

}  // namespace hccl::perf
