// `hccl doctor`: the ranks compare their hosts, measure each rail, and run a test allreduce.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "cli/commands.h"
#include "cli/doctor/diagnose.h"
#include "cli/doctor/exchange.h"
#include "cli/doctor/host.h"
#include "cli/doctor/measure.h"
#include "cli/doctor/report.h"
#include "cli/options.h"
#include "cli/status_of.h"
#include "control/launcher.h"

namespace hccl {
namespace doctor {
namespace {

constexpr size_t kTrialElements = 1 << 18;
// The ranks that sit a round out wait for a pair that may run into its timeout at several steps.
constexpr int kTimeoutsInARound = 30;
// With this limit, an idle rank's wait for a whole round stays within the library's longest
// timeout.
constexpr std::chrono::hours kLongestTimeout{240};

struct Request {
  std::chrono::milliseconds timeout{};
  double min_bandwidth = 0;
  bool all_pairs = false;
  bool measure = true;
};

StatusOr<Request> ParseRequest(const DoctorOptions& options) {
  if (options.no_measure && (options.min_bandwidth || options.all_pairs)) {
    return Error(
        hcclInvalidArgument,
        "--min-bandwidth and --all-pairs need the measurements that --no-measure leaves out");
  }
  Request request = {.all_pairs = options.all_pairs, .measure = !options.no_measure};
  HCCL_ASSIGN_OR_RETURN(request.timeout, ForOption("--timeout", ParseDuration(options.timeout)));
  if (request.timeout > kLongestTimeout) {
    return Error(hcclInvalidArgument, "--timeout: it can be at most %dh", kLongestTimeout.count());
  }
  if (options.min_bandwidth) {
    HCCL_ASSIGN_OR_RETURN(request.min_bandwidth,
                          ForOption("--min-bandwidth", ParseBandwidth(*options.min_bandwidth)));
  }
  return request;
}

bool HasError(const std::vector<Finding>& findings) {
  return !findings.empty() && findings[0].error;
}

// The ranks must be able to talk however wrong their settings or their RDMA ports are.
void OverrideSettings(const std::vector<std::string>& unusable, Overrides& overrides) {
  for (const std::string& name : unusable) overrides.Set(name, "");
  for (const char* name :
       {"HCCL_ALGO", "HCCL_REPRODUCIBLE", "HCCL_TOPOLOGY", "HCCL_CALIBRATION", "HCCL_TIER_NICS"}) {
    overrides.Set(name, "");
  }
  overrides.Set("HCCL_TRANSPORT", "shm,tcp");
  if (!EnvironmentValue("HCCL_TIMEOUT")) overrides.Set("HCCL_TIMEOUT", "1min");
  if (!EnvironmentValue("HCCL_DEBUG")) overrides.Set("HCCL_DEBUG", "none");
}

// Pairs of one round share switches, and a host may be busy for a moment. So what looks slow gets a
// second chance, without the pairs that did well.
Status MeasureRails(const Participant& me, const Request& request, Observations& observations) {
  const Facts& mine = observations.ranks[me.rank];
  std::vector<Round> rounds = PlanRounds(observations.ranks, request.all_pairs);
  std::vector<Measurement>& results = observations.measurements;
  for (Round& round : rounds) {
    HCCL_RETURN_IF_ERROR(Measure(me, mine, round));
    results.insert(results.end(), round.begin(), round.end());
  }
  const std::vector<double> floors = SlowBelow(observations, request.min_bandwidth);
  size_t next = 0;
  for (const Round& round : rounds) {
    Round again;
    std::vector<size_t> places;
    for (const Measurement& each : round) {
      const size_t place = next++;
      if (!each.works() || each.bandwidth >= floors[place]) continue;
      again.push_back(each);
      places.push_back(place);
    }
    if (!again.empty()) HCCL_RETURN_IF_ERROR(Measure(me, mine, again));
    for (size_t i = 0; i < again.size(); ++i) {
      if (again[i].bandwidth > results[places[i]].bandwidth) results[places[i]] = again[i];
    }
  }
  return OkStatus();
}

Status TryAllReduce(const Participant& me, int64_t ranks) {
  Overrides overrides;
  overrides.Set("HCCL_TIMEOUT", absl::StrCat(3 * me.timeout.count(), "ms"));
  // These describe a whole job, which a lone rank does not fit.
  for (const char* name : {"HCCL_TOPOLOGY", "HCCL_TIER_NICS"}) {
    if (ranks == 1) overrides.Set(name, "");
  }
  hcclComm_t made = nullptr;
  HCCL_RETURN_IF_ERROR(StatusOf(hcclCommInitFromEnv(&made)));
  Comm job(made);
  std::vector<int64_t> data(kTrialElements);
  for (int64_t i = 0; i < std::ssize(data); ++i) data[i] = i + me.rank;
  HCCL_RETURN_IF_ERROR(StatusOf(
      hcclAllReduce(data.data(), data.data(), data.size(), hcclInt64, hcclSum, made, nullptr)));
  hcclCommDestroy(job.release());
  for (int64_t i = 0; i < std::ssize(data); ++i) {
    if (data[i] != ranks * i + ranks * (ranks - 1) / 2) {
      return Error(hcclSystemError, "an allreduce gave rank %d a wrong result", me.rank);
    }
  }
  return OkStatus();
}

// All ranks call it. They come to the same observations, and so take the same steps.
Status Observe(const Request& request, Observations& observations) {
  std::vector<std::string> unusable;
  Facts mine = ReadHostFacts(unusable);
  // If the ranks cannot connect, this rank's own facts may show why.
  observations.ranks = {mine};
  Overrides throughout;
  for (const char* name : {"HCCL_SPARES", "HCCL_TRACE", "HCCL_RECORDER"}) throughout.Set(name, "");
  std::optional<Overrides> safe_settings(std::in_place);
  OverrideSettings(unusable, *safe_settings);

  Participant me = {.timeout = request.timeout};
  HCCL_RETURN_IF_ERROR(StatusOf(hcclCommInitFromEnv(&me.all)));
  Comm all(me.all);
  int ranks = 0;
  HCCL_RETURN_IF_ERROR(StatusOf(hcclCommCount(me.all, &ranks)));
  HCCL_RETURN_IF_ERROR(StatusOf(hcclCommUserRank(me.all, &me.rank)));
  me.interface = ranks > 1 ? InterfaceInUse() : LikeliestInterface();
  if (!me.interface.empty() &&
      std::none_of(mine.rails.begin(), mine.rails.end(),
                   [&](const Rail& rail) { return !rail.rdma() && rail.name == me.interface; })) {
    mine.rails.push_back(TcpRail(me.interface));
  }
  if (ranks > 1) {
    // The results must not travel on the rails that are in doubt, so the ranks reconnect, on only
    // the interface that has just proved to work.
    safe_settings->Set("HCCL_SOCKET_IFNAME", "=" + me.interface);
    HCCL_RETURN_IF_ERROR(StatusOf(hcclCommInitFromEnv(&me.all)));
    hcclCommDestroy(all.release());
    all.reset(me.all);
  }
  HCCL_ASSIGN_OR_RETURN(observations.ranks, ShareAmong(me.all, mine));
  observations.connected = true;

  if (request.measure) {
    HCCL_RETURN_IF_ERROR(
        StatusOf(hcclCommSetTimeout(me.all, kTimeoutsInARound * request.timeout.count())));
    HCCL_RETURN_IF_ERROR(MeasureRails(me, request, observations));
  }
  if (request.measure && !HasError(Diagnose(observations, request.min_bandwidth))) {
    safe_settings.reset();
    const Status trial = TryAllReduce(me, ranks);
    HCCL_ASSIGN_OR_RETURN(const std::vector<std::string> errors,
                          ShareAmong(me.all, std::string(trial.message())));
    for (const std::string& error : errors) {
      if (observations.job_error.empty()) observations.job_error = error;
    }
  }
  hcclCommDestroy(all.release());
  return OkStatus();
}

}  // namespace
}  // namespace doctor

StatusOr<int> DoctorCommand(const DoctorOptions& options) {
  HCCL_ASSIGN_OR_RETURN(const doctor::Request request, doctor::ParseRequest(options));
  doctor::Observations observations;
  const Status finished = doctor::Observe(request, observations);
  // Only rank 0 fails for a finding, or a launcher might end it before it has printed.
  if (PlaceInJob().first != 0) {
    if (finished.ok()) return 0;
    return MakeError(hcclRemoteError, std::string(finished.message()));
  }
  if (!finished.ok()) observations.job_error = std::string(finished.message());
  const std::vector<doctor::Finding> findings = Diagnose(observations, request.min_bandwidth);
  absl::PrintF("%s", options.json ? ReportAsJson(observations, findings)
                                  : ReportAsText(observations, findings));
  return doctor::HasError(findings) ? 1 : 0;
}

}  // namespace hccl
