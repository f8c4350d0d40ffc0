// `hccl status`: what each rank of this user's running jobs is doing.
#include "control/status.h"

#include <limits>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "base/printable.h"
#include "cli/commands.h"
#include "cli/options.h"

namespace hccl {
namespace {

const char* StateOfRank(const RankStatus& rank) {
  if (rank.state == Answer::State::kGone) return "gone";
  if (rank.state != Answer::State::kPresent) return "silent";
  if (!rank.rank_report.error.empty()) return "failed";
  const std::vector<Pending>& pending = rank.rank_report.pending;
  if (pending.empty()) return rank.rank_report.queued > 0 ? "queued" : "idle";
  return pending.front().stalled_ms > 0 ? "waiting" : "running";
}

void PrintRankStatus(int number, const RankStatus& rank) {
  const RankReport& rank_report = rank.rank_report;
  absl::PrintF("  rank %d, process %d on %s: %s", number, rank.pid, Printable(rank.host),
               StateOfRank(rank));
  if (!rank_report.last_finished.empty())
    absl::PrintF("; last finished %s", rank_report.last_finished);
  absl::PrintF("\n");
  if (!rank_report.error.empty()) absl::PrintF("    %s\n", Printable(rank_report.error));
  for (const Pending& each : rank_report.pending) {
    absl::PrintF("    %s", each.operation);
    if (each.stalled_ms > 0) {
      absl::PrintF(" has waited %.1f s", static_cast<double>(each.stalled_ms) / 1000);
      if (!each.peers.empty())
        absl::PrintF(" for rank %s", absl::StrJoin(each.peers, " and rank "));
    }
    absl::PrintF("%s%s\n", each.entry.empty() ? "" : ": ", each.entry);
  }
  if (rank_report.queued > 0) absl::PrintF("    %d more pending\n", rank_report.queued);
}

void PrintStatusText(const std::vector<CommunicatorStatus>& all) {
  for (const CommunicatorStatus& each : all) {
    absl::PrintF("communicator %08x", each.id);
    if (!each.name.empty()) absl::PrintF(" \"%s\"", Printable(each.name));
    if (each.problem.empty()) {
      absl::PrintF(", %d ranks\n", each.ranks.size());
    } else {
      absl::PrintF(": %s\n", Printable(each.problem));
    }
    for (int rank = 0; rank < std::ssize(each.ranks); ++rank)
      PrintRankStatus(rank, each.ranks[rank]);
  }
}

void PrintStatusJson(const std::vector<CommunicatorStatus>& all) {
  using Json = nlohmann::ordered_json;
  Json communicators = Json::array();
  for (const CommunicatorStatus& each : all) {
    Json ranks = Json::array();
    for (const RankStatus& rank : each.ranks) {
      Json pending = Json::array();
      for (const Pending& operation : rank.rank_report.pending) {
        pending.push_back({{"operation", operation.operation},
                           {"entry", operation.entry},
                           {"peers", operation.peers},
                           {"stalled_ms", operation.stalled_ms}});
      }
      ranks.push_back({{"host", rank.host},
                       {"pid", rank.pid},
                       {"state", StateOfRank(rank)},
                       {"last_finished", rank.rank_report.last_finished},
                       {"pending", pending},
                       {"queued", rank.rank_report.queued},
                       {"error", rank.rank_report.error}});
    }
    communicators.push_back({{"id", absl::StrFormat("%08x", each.id)},
                             {"name", each.name},
                             {"problem", each.problem},
                             {"ranks", ranks}});
  }
  const Json report = {{"version", 1}, {"communicators", communicators}};
  absl::PrintF("%s\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
}

}  // namespace

StatusOr<int> StatusCommand(const StatusOptions& options) {
  std::optional<int> pid;
  if (options.pid) {
    HCCL_ASSIGN_OR_RETURN(pid, ParseInt("PID", *options.pid, 1, std::numeric_limits<int>::max()));
  }
  HCCL_ASSIGN_OR_RETURN(const std::vector<CommunicatorStatus> all, AskForStatus(pid));
  if (all.empty()) {
    return Error(hcclInvalidUsage,
                 "%s has a communicator of this user's; run it on one of the job's hosts",
                 pid ? absl::StrFormat("no rank in process %d", *pid) : "no process here");
  }
  options.json ? PrintStatusJson(all) : PrintStatusText(all);
  return 0;
}

}  // namespace hccl
