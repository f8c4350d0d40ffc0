#include "compiler/verify/verify.h"

#include "compiler/verify/checks.h"
#include "compiler/verify/scenario.h"

namespace hccl {

StatusOr<int> Verify(const Job& job) {
  HCCL_RETURN_IF_ERROR(CheckStructure(job));
  HCCL_ASSIGN_OR_RETURN(const Trace trace, CheckProgress(job));
  HCCL_RETURN_IF_ERROR(CheckWire(job));
  HCCL_RETURN_IF_ERROR(CheckOrder(job, trace));
  return CheckData(job, trace);
}

StatusOr<Proof> VerifyAlgorithm(const Algorithm& algorithm, int ranks, const Trial& trial) {
  Proof proof;
  for (Scenario scenario : ScenariosFor(algorithm.kind, ranks, trial.wire)) {
    const Fabric fabric =
        trial.fabric != nullptr ? *trial.fabric : NetworkOf(algorithm, ranks, scenario);
    for (const CollectiveOptions& options : WiresOn(fabric, trial.wire, trial.wire_tier)) {
      scenario.options = options;
      StatusOr<Job> job = CompileJob(algorithm, ranks, scenario, &fabric);
      if (!job.ok()) {
        return Counterexample("%s by %s does not compile for %d ranks: %s", Name(algorithm.kind),
                              algorithm.name, ranks, job.status().message());
      }
      const std::optional<std::string> injected =
          trial.fault ? Inject(*trial.fault, *job) : std::nullopt;
      if (trial.fault && !injected) continue;
      const StatusOr<int> casts = Verify(*job);
      if (!casts.ok()) {
        return Counterexample("%s\nin %s%s", casts.status().message(), Describe(scenario, *job),
                              injected ? "\ninjected: " + *injected : "");
      }
      proof.Add({1, *casts});
    }
  }
  return proof;
}

}  // namespace hccl
