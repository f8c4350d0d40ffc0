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
  Names also_set;  // Without one of these, if there are any, it is not this launcher.
  Names ranks;
  Names local_ranks;
  Names identity;  // Together they tell one job from another, and are the same on all ranks.

  StatusOr<int> Ranks() const;
  StatusOr<int> Rank(int job_ranks) const;
  const char* RankVariable() const;
  bool GivesRanks() const;
  bool OnOneHost(int job_ranks) const;
  // The values of `identity`.
  std::string JobName() const;
  VariablesOrigin Origin() const;
};

// The innermost, since launchers start each other and their variables are inherited. It is nothing
// for a process that shows no sign of one, and an error for one that shows only part of a job,
// or two jobs of which either may be meant.
StatusOr<std::optional<Launcher>> FindLauncher();

// How an error about a launcher's variables ends.
inline constexpr char kHowToDescribeAJob[] =
    "set HCCL_RANK, HCCL_NRANKS and HCCL_COMM_ID, or to run alone HCCL_RANK=0 and HCCL_NRANKS=1";

}  // namespace hccl
