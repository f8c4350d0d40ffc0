#include "topology/location.h"

#include <unistd.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/process.h"
#include "base/settings.h"

namespace hccl {

void Location::SetHostName(absl::string_view name) {
  host_name = {};
  name.copy(host_name.data(), host_name.size() - 1);
}

// The address ends with the node's name, which may have dots of its own. The pattern has none.
void Location::SetSwitches(absl::string_view address, absl::string_view pattern) {
  const std::vector<std::string> names = absl::StrSplit(address, '.');
  const size_t dots =
      pattern.empty() ? names.size() : std::count(pattern.begin(), pattern.end(), '.');
  switches = {};
  for (size_t i = 0; i < std::min({dots, names.size() - 1, switches.size()}); ++i) {
    switches[i] = static_cast<uint32_t>(std::hash<std::string>()(names[i])) | 1U;
  }
}

StatusOr<Location> LocalLocation(uint64_t host) {
  Location location = {.host = host};
  HCCL_ASSIGN_OR_RETURN(location.affinity, LocalAffinity());
  if (find_current_gpu != nullptr) location.gpu = find_current_gpu();
  if (gethostname(location.host_name.data(), location.host_name.size()) != 0) {
    return SystemError("cannot read the host's name");
  }
  location.SetSwitches(EnvironmentValue("SLURM_TOPOLOGY_ADDR").value_or(""),
                       EnvironmentValue("SLURM_TOPOLOGY_ADDR_PATTERN").value_or(""));
  // OpenMP's variable may list a number for each level of nesting.
  const std::string threads = EnvironmentValue("OMP_NUM_THREADS").value_or("");
  if (int count = 0; absl::SimpleAtoi(threads.substr(0, threads.find(',')), &count)) {
    location.compute_threads = std::max(count, 1);
  }
  location.process = ProcessKey();
  return location;
}

}  // namespace hccl
