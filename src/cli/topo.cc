// `hccl topo`: shows a described network, or the hosts and the network that a job's ranks discover.
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/printable.h"
#include "cli/live_job.h"
#include "cli/options.h"
#include "cli/status_of.h"
#include "cli/topo_view.h"
#include "control/launcher.h"
#include "topology/name_list.h"
#include "topology/shapes.h"

namespace hccl {
namespace {

void PrintShapes() {
  for (const Shape& shape : Shapes()) {
    absl::PrintF("%-29s %s\n%s", shape.usage, shape.summary,
                 FiguresAsText(ParseShape(shape.name).value_or(Description{})));
  }
}

std::string AffinityAsText(const Affinity& affinity) {
  std::vector<int> cpus;
  for (int cpu = 0; cpu < std::ssize(affinity.cpus); ++cpu) {
    if (affinity.cpus[cpu]) cpus.push_back(cpu);
  }
  std::string text = "CPUs " + AbbreviateRanks(cpus);
  if (affinity.package >= 0) absl::StrAppend(&text, ", package ", affinity.package);
  if (affinity.numa_node >= 0) absl::StrAppend(&text, ", NUMA node ", affinity.numa_node);
  if (affinity.cache >= 0) absl::StrAppend(&text, ", L3 cache ", affinity.cache);
  return text;
}

// Only rank 0 gets the text. Identical hosts are shown once, with the ranks of the first.
StatusOr<std::string> HostsAsText(const LiveJob& job) {
  using Outline = std::array<char, 8192>;
  HCCL_ASSIGN_OR_RETURN(const Machine machine, Machine::WithDevices());
  Outline mine{};
  std::string lines;
  for (const std::string& line : machine.Outline())
    absl::StrAppend(&lines, "  ", Printable(line), "\n");
  lines.copy(mine.data(), mine.size() - 1);
  const std::vector<Location>& locations = job.locations();
  std::vector<Outline> all(job.rank() == 0 ? locations.size() : 0);
  HCCL_RETURN_IF_ERROR(
      StatusOf(hcclGather(&mine, all.data(), sizeof(mine), hcclUint8, 0, job.comm(), nullptr)));

  std::map<uint64_t, std::vector<int>> ranks_on;
  std::map<std::string, std::vector<int>> alike;  // The first rank of each host.
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    std::vector<int>& ranks = ranks_on[locations[rank].host];
    if (ranks.empty()) alike[all[rank].data()].push_back(rank);
    ranks.push_back(rank);
  }
  std::string text;
  for (const auto& [outline, firsts] : alike) {
    const Location& first = locations[firsts[0]];
    absl::StrAppend(&text, "\nhost ", Printable(first.host_name.data()),
                    firsts.size() > 1 ? absl::StrFormat(", and %d like it", firsts.size() - 1) : "",
                    "\n", outline);
    for (const int rank : ranks_on[first.host]) {
      absl::StrAppend(&text, "  rank ", rank, ": ", AffinityAsText(locations[rank].affinity), "\n");
    }
  }
  return text;
}

}  // namespace

StatusOr<int> TopoCommand(const TopoOptions& options) {
  HCCL_ASSIGN_OR_RETURN(
      const size_t format,
      ForOption("--format", ParseChoice(options.format, std::array{"text", "svg"})));
  const auto show = format == 0 ? NetworkAsText : NetworkAsSvg;
  if (options.presets) {
    PrintShapes();
    return 0;
  }
  const NetworkOptions& asked = options.network;
  if (asked.topology || asked.ranks || asked.ranks_per_host || asked.calibration ||
      asked.transport || (PlaceInJob().second == 0 && EnvironmentValue("HCCL_TOPOLOGY"))) {
    HCCL_ASSIGN_OR_RETURN(const Network network, SyntheticNetwork(asked));
    absl::PrintF("%s", show(network));
    return 0;
  }
  HCCL_ASSIGN_OR_RETURN(const auto job, LiveJob::Join());
  HCCL_ASSIGN_OR_RETURN(const std::string hosts, HostsAsText(*job));
  if (job->rank() == 0) absl::PrintF("%s%s", show(job->network()), format == 0 ? hosts : "");
  return 0;
}

}  // namespace hccl
