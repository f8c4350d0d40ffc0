// `hccl sim`: predicts a call, or ranks the algorithms over a sweep of sizes.
#include "absl/strings/str_split.h"
#include "base/new_file.h"
#include "cli/call.h"
#include "cli/options.h"
#include "cli/sim_report.h"

namespace hccl {
namespace {

StatusOr<Effort> ParseEffort(absl::string_view text) {
  // Plans beyond this would not fit in memory.
  constexpr uint64_t kMostOfAll = 1'000'000'000;
  static constexpr std::array kEfforts = {Effort{}, Effort{3 * kMostOfAll, kMostOfAll},
                                          Effort{0, 0}};
  HCCL_ASSIGN_OR_RETURN(
      const size_t index,
      ForOption("--method", ParseChoice(text, std::array{"auto", "plans", "model"})));
  return kEfforts[index];
}

// A sweep leaves out the sizes that have less than an element for each block.
StatusOr<std::vector<Collective>> ParseCalls(const SimOptions& options, const Profile& profile) {
  const std::vector<std::string> ends = absl::StrSplit(options.call.bytes, absl::MaxSplits('-', 1));
  CallOptions each = options.call;
  each.bytes = ends.back();
  HCCL_ASSIGN_OR_RETURN(const Collective largest, ParseCall(each, 0, profile));
  NoteIfLeftExact(each.wire, largest);
  HCCL_ASSIGN_OR_RETURN(const int factor, ParseInt("--factor", options.factor, 2, 1 << 20));
  if (ends.size() == 1 || largest.kind == Kind::kBarrier) return std::vector{largest};
  HCCL_ASSIGN_OR_RETURN(const uint64_t first, ForOption("--bytes", ParseBytes(ends[0])));
  const uint64_t last = *ParseBytes(ends[1]);
  if (first == 0 || first > last) {
    return Error(hcclInvalidArgument, "--bytes: a sweep rises from more than 0, as 1K-1G does");
  }
  std::vector<Collective> calls;
  for (Wide bytes = first; bytes <= last; bytes *= factor) {
    each.bytes = std::to_string(static_cast<uint64_t>(bytes));
    if (const StatusOr<Collective> call = ParseCall(each, 0, profile); call.ok())
      calls.push_back(*call);
  }
  return calls.empty() ? std::vector{largest} : calls;
}

StatusOr<int64_t> ParseCodecSpeed(const SimOptions& options) {
  if (!options.codec_speed) return kCodecSpeed;
  HCCL_ASSIGN_OR_RETURN(const WireFormat format, ParseWireFormat(options.call.wire));
  if (format == WireFormat::kExact) {
    return Error(hcclInvalidArgument, "--codec-speed needs a format, such as --wire int8");
  }
  return ForOption("--codec-speed", ParseBandwidth(*options.codec_speed));
}

StatusOr<SimRow> SimulateRow(const Collective& call, const std::optional<std::string>& name,
                             bool all, const Profile& profile, const Effort& effort,
                             int64_t codec_speed) {
  const BlockCounts blocks = BlocksOf(call, call.root, profile.ranks);
  SimRow row = {call, call.count * SizeOf(call.type) * std::max(blocks.input, blocks.output),
                LowerBoundPs(call, profile.links->routes()), &Select(call, profile)};
  HCCL_ASSIGN_OR_RETURN(auto algorithms, FindAlgorithms(call.kind, all ? std::nullopt : name));
  std::erase_if(algorithms, [&](const Algorithm* algorithm) {
    return algorithm != row.chosen &&
           (all ? Objection(*algorithm, call, profile) != nullptr : !name);
  });
  for (const Algorithm* algorithm : algorithms) {
    HCCL_ASSIGN_OR_RETURN(Forecast forecast,
                          Simulate(*algorithm, call, profile, effort, codec_speed));
    row.forecasts.push_back(std::move(forecast));
  }
  std::stable_sort(row.forecasts.begin(), row.forecasts.end(),
                   [](const Forecast& a, const Forecast& b) { return a.time_ps < b.time_ps; });
  if (Encodes(call)) {
    Collective exact = call;
    exact.options = {};
    HCCL_ASSIGN_OR_RETURN(row.exact, Simulate(Select(exact, profile), exact, profile, effort));
  }
  return row;
}

}  // namespace

StatusOr<int> SimCommand(const SimOptions& options) {
  HCCL_ASSIGN_OR_RETURN(const Network network,
                        SyntheticNetwork(options.network, /*obey_hccl_algo=*/true));
  HCCL_ASSIGN_OR_RETURN(const auto calls, ParseCalls(options, network.profile));
  HCCL_ASSIGN_OR_RETURN(const Effort effort, ParseEffort(options.method));
  if (options.plot) HCCL_RETURN_IF_ERROR(CheckNewFile(*options.plot, options.force));
  const bool all = options.algorithm ? ParseChoice(*options.algorithm, std::array{"all"}).ok()
                                     : calls.size() > 1;
  HCCL_ASSIGN_OR_RETURN(const int64_t codec_speed, ParseCodecSpeed(options));
  SimReport report = {network, codec_speed};
  for (const Collective& call : calls) {
    HCCL_ASSIGN_OR_RETURN(SimRow row, SimulateRow(call, options.algorithm, all, network.profile,
                                                  effort, codec_speed));
    report.rows.push_back(std::move(row));
  }
  absl::PrintF("%s", options.json ? SimAsJson(report) : SimAsText(report));
  if (options.plot)
    HCCL_RETURN_IF_ERROR(WriteNewFile(*options.plot, SimAsSvg(report), options.force));
  return 0;
}

}  // namespace hccl
