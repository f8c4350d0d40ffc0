// Tells from the environment which launcher started this process, and what it says of the job.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "control/process_ancestry.h"

namespace hccl {

struct Launcher {
  enum class Kind : uint8_t { kHccl, kTorch, kOpenMpi, kPmi, kSrun, kPmix };
  using Names = std::vector<const char*>;

  Kind kind;
  const char* name;
  // Of each of these lists, the first variable that is set counts.
  Names rank;
  Names also_set;  // Unless this is empty, one of these variables must also be set.
  Names ranks;
  Names local_rank;
  Names local_ranks;
  Names identity;  // Together they tell one job from another, and are the same on all ranks.

  StatusOr<int> Ranks() const;
  StatusOr<int> Rank(int job_ranks) const;
  const char* RankVariable() const;
  bool GivesRanks() const;
  bool OnOneHost(int job_ranks) const;
  int RanksOnThisHost() const;  // 0 if it does not say.
  // The values of `identity`.
  std::string JobName() const;
  VariablesOrigin Origin() const;
};

// Returns the innermost launcher, since launchers start each other and their variables are
// inherited. Returns nullopt if there is no sign of a launcher, and an error if the variables
// describe only part of a job, or either of two jobs.
StatusOr<std::optional<Launcher>> FindLauncher();

// The process's place among its job's on this host, or -1 if no variable gives it. Only a bad
// HCCL_LOCAL_RANK is an error.
StatusOr<int> LocalRankInJob();

// This remedy ends each error about a launcher's variables.
inline constexpr char kHowToDescribeAJob[] =
    "set HCCL_RANK, HCCL_NRANKS and HCCL_COMM_ID, or to run alone HCCL_RANK=0 and HCCL_NRANKS=1";

}  // namespace hccl
