// `hccl verify`: proves the plans of the chosen algorithms, or prints the first counterexample.
#include "compiler/verify/verify.h"

#include <cstdio>

#include "cli/call.h"
#include "cli/commands.h"
#include "cli/network.h"
#include "cli/options.h"
#include "compiler/options.h"
#include "compiler/verify/scenario.h"

namespace hccl {

StatusOr<int> VerifyCommand(const VerifyOptions& options) {
  std::optional<Kind> kind;
  if (options.collective) {
    HCCL_ASSIGN_OR_RETURN(kind, ParseEnum<Kind>("collective", *options.collective, kKindNames));
  }
  Trial trial;
  if (options.inject) {
    HCCL_ASSIGN_OR_RETURN(trial.fault, ParseEnum<Fault>("--inject", *options.inject, kFaultNames));
  }
  HCCL_ASSIGN_OR_RETURN(trial.wire, ParseWireFormat(options.wire));
  const bool encodes = trial.wire != WireFormat::kExact;
  if (options.wire.tier && !options.topology) {
    return Error(hcclInvalidArgument, "--wire-tier needs the --topology that has that tier");
  }
  if (trial.fault >= Fault::kMismatchedFormat && !encodes) {
    return Error(hcclInvalidArgument, "--inject: that fault needs a format, such as --wire int8");
  }
  std::optional<Fabric> fabric;
  if (options.topology) {
    HCCL_ASSIGN_OR_RETURN(const Network network,
                          SyntheticNetwork({options.topology, options.ranks}));
    trial.fabric = &fabric.emplace(network.profile.links->fabric());
    if (options.wire.tier) {
      HCCL_ASSIGN_OR_RETURN(const CollectiveOptions parsed,
                            ParseOptions("", trial.wire, *options.wire.tier, {}, network.profile));
      trial.wire_tier = parsed.wire_tier;
    }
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
  if (encodes) {
    const Kind first = algorithms[0]->kind;
    std::erase_if(algorithms, [](const Algorithm* each) { return !HasWireFormats(each->kind); });
    if (algorithms.empty()) return Error(hcclInvalidArgument, "%s has no wire format", Name(first));
  }
  std::stable_sort(algorithms.begin(), algorithms.end(),
                   [](const Algorithm* a, const Algorithm* b) { return a->kind < b->kind; });

  int total = 0;
  for (const Algorithm* algorithm : algorithms) {
    Proof proof;
    for (const int ranks : rank_counts) {
      const StatusOr<Proof> proved = VerifyAlgorithm(*algorithm, ranks, trial);
      if (!proved.ok()) {
        absl::PrintF("FAILED %s\n", proved.status().message());
        return 1;
      }
      proof.Add(*proved);
    }
    total += proof.calls;
    if (trial.fault || proof.calls == 0) continue;
    absl::PrintF("ok  %-14s %-18s %5d calls%s\n", Name(algorithm->kind), algorithm->name,
                 proof.calls, encodes ? ", at most " + Counted(proof.most_casts, "cast") : "");
    std::fflush(stdout);
  }
  if (trial.fault) {
    return Error(hcclInvalidArgument,
                 "--inject: the fault breaks none of these plans (it had a place in %d calls); "
                 "try allreduce --algo %s --ranks 4",
                 total, trial.fault == Fault::kUnquantizedTerm ? "oneshot" : "ring");
  }
  if (total == 0) {
    return Error(hcclInvalidArgument,
                 "--wire: no hop would be encoded, since the ranks are alone, share memory or are "
                 "all inside the wire tier");
  }
  absl::PrintF("Proved %d calls right, race-free and deadlock-free.\n", total);
  return 0;
}

}  // namespace hccl
