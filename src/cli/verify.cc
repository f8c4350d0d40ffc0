// `hccl verify`: proves the plans of the chosen algorithms, or prints the first counterexample.
#include "compiler/verify/verify.h"

#include <cstdio>

#include "cli/commands.h"
#include "cli/network.h"
#include "cli/options.h"
#include "compiler/verify/scenario.h"

namespace hccl {

StatusOr<int> VerifyCommand(const VerifyOptions& options) {
  std::optional<Kind> kind;
  if (options.collective) {
    HCCL_ASSIGN_OR_RETURN(kind, ParseEnum<Kind>("collective", *options.collective, kKindNames));
  }
  std::optional<Fault> fault;
  if (options.inject) {
    HCCL_ASSIGN_OR_RETURN(fault, ParseEnum<Fault>("--inject", *options.inject, kFaultNames));
  }
  std::optional<Fabric> fabric;
  if (options.topology) {
    HCCL_ASSIGN_OR_RETURN(const Network network,
                          SyntheticNetwork({options.topology, options.ranks}));
    fabric = network.profile.links->fabric();
    if (fabric->ranks() > kMaxVerifiedRanks) {
      return Error(hcclInvalidArgument, "--topology: it has %d ranks, and a proof takes at most %d",
                   fabric->ranks(), kMaxVerifiedRanks);
    }
  }
  const std::string counts =
      fabric ? std::to_string(fabric->ranks()) : options.ranks.value_or("1-19");
  HCCL_ASSIGN_OR_RETURN(const std::set<int> rank_counts,
                        ForOption("--ranks", ParseRankCounts(counts, kMaxVerifiedRanks)));
  HCCL_ASSIGN_OR_RETURN(auto algorithms, FindAlgorithms(kind, options.algorithm));
  std::stable_sort(algorithms.begin(), algorithms.end(),
                   [](const Algorithm* a, const Algorithm* b) { return a->kind < b->kind; });

  int total = 0;
  for (const Algorithm* algorithm : algorithms) {
    int calls = 0;
    for (const int ranks : rank_counts) {
      const StatusOr<int> proved =
          VerifyAlgorithm(*algorithm, ranks, fault, fabric ? &*fabric : nullptr);
      if (!proved.ok()) {
        absl::PrintF("FAILED %s\n", proved.status().message());
        return 1;
      }
      calls += *proved;
    }
    total += calls;
    if (fault) continue;
    absl::PrintF("ok  %-14s %-18s %5d calls\n", Name(algorithm->kind), algorithm->name, calls);
    std::fflush(stdout);
  }
  if (fault) {
    return Error(hcclInvalidArgument,
                 "--inject: the fault breaks none of these plans (it had a place in %d calls); "
                 "try allreduce --algo ring --ranks 4",
                 total);
  }
  absl::PrintF("Proved %d calls right, race-free and deadlock-free.\n", total);
  return 0;
}

}  // namespace hccl
