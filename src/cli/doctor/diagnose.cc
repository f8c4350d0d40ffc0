#include "cli/doctor/diagnose.h"

#include <algorithm>

namespace hccl::doctor {

std::vector<Finding> Diagnose(const Observations& observations, double min_bandwidth) {
  FindingSet found;
  CheckRanks(observations, found);
  CompareRanks(observations, found);
  std::vector<Finding> findings = found.AsFindings(observations);
  for (Finding& finding : CheckMeasurements(observations, min_bandwidth)) {
    findings.push_back(std::move(finding));
  }
  if (!observations.job_error.empty()) {
    const char* remedy =
        observations.connected
            ? "mend any other errors first; HCCL_DEBUG=info shows more"
            : "only this host was examined, so run hccl doctor alone on the others; check "
              "names, the firewall (HCCL_PORT_RANGE) and HCCL_SOCKET_IFNAME";
    findings.push_back({kError, "job", {}, "the job fails: " + observations.job_error, remedy});
  }
  std::stable_partition(findings.begin(), findings.end(),
                        [](const Finding& finding) { return finding.error; });
  return findings;
}

}  // namespace hccl::doctor
