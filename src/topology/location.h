// Where one rank runs. Ranks exchange this struct as raw bytes.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "base/status.h"
#include "topology/machine.h"

namespace hccl {

// If Slurm reports more levels of switches than this, the innermost are left out.
inline constexpr int kMaxSwitches = 6;

// Such as "0000:3b:00.0", or empty.
using PciAddress = std::array<char, 16>;

// Gives the GPU that the calling thread has made current, if any. src/cuda sets it when the library
// is loaded, so that the layers below it need not know CUDA.
inline PciAddress (*find_current_gpu)() = nullptr;

struct Location {
  uint64_t host = 0;  // Equal for ranks that can hand each other shared memory.
  Affinity affinity;
  std::array<char, 65> host_name{};
  // Hashes of the names of Slurm's switches, from the top one down, and then zeros.
  std::array<uint32_t, kMaxSwitches> switches{};
  // The process's place in its launcher's job, which may be larger than a communicator.
  int32_t job_rank = 0;
  int32_t job_ranks = 0;
  int32_t job_ranks_on_host = 0;  // 0 if the launcher does not say.
  int32_t job_local_rank = -1;    // Its place among those, or -1 if the launcher does not say.
  int32_t compute_threads = 1;    // The threads that the application says it computes on.
  uint64_t process = 0;           // Equal for ranks that are threads of one process. 0 if unknown.
  PciAddress gpu{};

  void SetHostName(absl::string_view name);
  // From SLURM_TOPOLOGY_ADDR and SLURM_TOPOLOGY_ADDR_PATTERN, which may be empty.
  void SetSwitches(absl::string_view address, absl::string_view pattern);
};

// Returns the calling thread's location. The caller fills in its place in the job.
StatusOr<Location> LocalLocation(uint64_t host);

}  // namespace hccl
