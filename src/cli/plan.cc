// `hccl plan`: compiles one rank's part in a call, and shows it.
#include "cli/call.h"
#include "cli/network.h"
#include "cli/options.h"
#include "compiler/cost_model.h"
#include "compiler/print/print.h"

namespace hccl {
namespace {

enum class Format : uint8_t { kText, kJson, kDot };
constexpr std::array kFormatNames = {"text", "json", "dot"};

Choice Explain(const Algorithm& chosen, bool named, const Collective& call,
               const Network& network) {
  const Profile& profile = network.profile;
  Choice choice;
  for (const Algorithm& algorithm : Algorithms()) {
    if (algorithm.kind != call.kind) continue;
    const char* objection = Objection(algorithm, call, profile);
    choice.candidates.push_back(
        {algorithm.name, objection == nullptr ? PredictNanoseconds(algorithm, call, profile) : 0,
         objection});
  }
  std::stable_sort(choice.candidates.begin(), choice.candidates.end(), [](auto& a, auto& b) {
    return std::pair(a.objection != nullptr, a.predicted_ns) <
           std::pair(b.objection != nullptr, b.predicted_ns);
  });

  const std::string& name = network.description.name;
  const std::string place = profile.links->on_cpus() ? "one host"
                            : name.empty()           ? "hosts on one switch"
                                                     : name;
  if (named || profile.algorithm == chosen.name) {
    choice.reason = absl::StrFormat("%s asks for it; the cost model's times on %s are",
                                    named ? "--algo" : "HCCL_ALGO", place);
  } else if (choice.candidates[0].predicted_ns == PredictNanoseconds(chosen, call, profile)) {
    choice.reason = absl::StrFormat("it has the cost model's least time on %s", place);
  } else if (Encodes(call)) {
    choice.reason = absl::StrFormat(
        "it is near the cost model's least time on %s, with fewer casts or peers", place);
  } else {
    choice.reason = absl::StrFormat(
        "it is within 1%% of the cost model's least time on %s, with fewer peers", place);
  }
  return choice;
}

}  // namespace

StatusOr<int> PlanCommand(const PlanOptions& options) {
  const bool named = options.algorithm.has_value();
  HCCL_ASSIGN_OR_RETURN(const Network network,
                        SyntheticNetwork(options.network, /*obey_hccl_algo=*/!named));
  const Profile& profile = network.profile;
  HCCL_ASSIGN_OR_RETURN(const int rank, ParseInt("--rank", options.rank, 0, profile.ranks - 1));
  HCCL_ASSIGN_OR_RETURN(const Collective call, ParseCall(options.call, rank, profile));
  NoteIfLeftExact(options.call.wire, call);
  HCCL_ASSIGN_OR_RETURN(const auto format,
                        ParseEnum<Format>("--format", options.format, kFormatNames));
  HCCL_ASSIGN_OR_RETURN(const auto found, FindAlgorithms(call.kind, options.algorithm));
  const Algorithm& algorithm = named ? *found[0] : Select(call, profile);

  const Fabric& fabric = profile.links->fabric();
  const Group group = {fabric.order(), fabric.PositionOf(rank), &fabric};
  std::vector<Plan> plans;
  for (const Collective& each : CallsOfRank(call, rank, profile.ranks)) {
    HCCL_ASSIGN_OR_RETURN(plans.emplace_back(), Compile(algorithm, each, group, profile.target));
  }
  // Alltoallv has no prediction, because its counts are not known until it runs.
  std::optional<int64_t> predicted_ns;
  if (call.kind != Kind::kAllToAllV) predicted_ns = PredictNanoseconds(algorithm, call, profile);
  if (format == Format::kDot) {
    for (const Plan& plan : plans) absl::PrintF("%s", PlanAsDot(plan, predicted_ns));
    return 0;
  }
  const Choice choice = Explain(algorithm, named, call, network);
  if (format == Format::kJson) {
    absl::PrintF("%s", ChosenPlanAsJson(plans, predicted_ns, choice));
    return 0;
  }
  std::string text = PlanAsText(plans[0], predicted_ns);
  text.insert(Summarize(plans[0], predicted_ns).size(), ChoiceAsText(choice));
  if (plans.size() > 1) text += "\n" + PlanAsText(plans[1], predicted_ns);
  absl::PrintF("%s", text);
  return 0;
}

}  // namespace hccl
