#include "compiler/options.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/parse.h"

namespace hccl {
namespace {

const std::vector<const char*>& Names() {
  static const auto* const names = new std::vector(AlgorithmNames());
  return *names;
}

StatusOr<uint16_t> ParseAlgorithm(absl::string_view text, const Collective& call,
                                  const Profile& profile) {
  const StatusOr<size_t> choice = ParseChoice(text, Names());
  if (!choice.ok()) return WithContext(choice.status(), "the algorithm");
  const absl::string_view name = Names()[*choice];
  std::vector<absl::string_view> others;
  for (const Algorithm& algorithm : Algorithms()) {
    if (algorithm.kind != call.kind) continue;
    if (algorithm.name != name) {
      others.emplace_back(algorithm.name);
    } else if (profile.reproducible && Reduces(call.kind) && !algorithm.folds_in_rank_order) {
      return Error(hcclInvalidArgument,
                   "%s does not reduce in rank order, as HCCL_REPRODUCIBLE=1 demands", name);
    } else {
      return static_cast<uint16_t>(*choice + 1);
    }
  }
  return Error(hcclInvalidArgument, "%s has no algorithm %s, but has %s", Name(call.kind), name,
               absl::StrJoin(others, ", "));
}

StatusOr<uint8_t> ParseTier(absl::string_view text, const Fabric& fabric) {
  std::vector<const char*> names;
  for (const Tier& tier : fabric.tiers()) names.push_back(tier.name.c_str());
  // Tiers may differ only in what ParseChoice ignores.
  const auto same = std::ranges::find(names, text);
  if (same != names.end()) return static_cast<uint8_t>(same - names.begin());
  const StatusOr<size_t> choice = ParseChoice(text, names);
  if (!choice.ok()) return WithContext(choice.status(), "the wire tier");
  return static_cast<uint8_t>(*choice);
}

Status CheckWire(WireFormat wire, const Collective& call) {
  if (!HasWireFormats(call.kind)) {
    return Error(hcclInvalidArgument, "%s has no wire format", Name(call.kind));
  }
  if (!HasWireFormats(call.type)) {
    return Error(hcclInvalidArgument,
                 "the wire format %s serves float32, bfloat16 and float16, but not %s", Name(wire),
                 Name(call.type));
  }
  // A product would multiply the errors, and a maximum could drop an infinity.
  if (Reduces(call.kind) && call.op != ReduceOp::kSum && call.op != ReduceOp::kAvg &&
      call.op != ReduceOp::kPreMulSum) {
    return Error(hcclInvalidArgument, "the wire format %s serves sums and averages, but not %s",
                 Name(wire), Name(call.op));
  }
  return OkStatus();
}

}  // namespace

StatusOr<CollectiveOptions> ParseOptions(absl::string_view algorithm, WireFormat wire,
                                         absl::string_view tier, const Collective& call,
                                         const Profile& profile) {
  CollectiveOptions options = {.wire = wire};
  if (!absl::StripAsciiWhitespace(algorithm).empty()) {
    HCCL_ASSIGN_OR_RETURN(options.algorithm, ParseAlgorithm(algorithm, call, profile));
  }
  if (!absl::StripAsciiWhitespace(tier).empty()) {
    HCCL_ASSIGN_OR_RETURN(options.wire_tier, ParseTier(tier, profile.links->fabric()));
  }
  if (wire == WireFormat::kExact) options.wire_tier = 0;
  if (wire != WireFormat::kExact) HCCL_RETURN_IF_ERROR(CheckWire(wire, call));
  return options;
}

Collective ResolveOptions(Collective call, const Profile& profile) {
  if (!Encodes(call)) return call;
  call.options.wire_tier =
      static_cast<uint8_t>(std::max<int>(call.options.wire_tier, profile.shared_memory_tiers));
  call.options = ResolveOptions(call.options, profile.links->fabric());
  return call;
}

CollectiveOptions ResolveOptions(CollectiveOptions options, const Fabric& fabric) {
  const int first = std::max<int>(options.wire_tier, fabric.tiers()[0].link.is_memory ? 1 : 0);
  const int ranks = fabric.ranks();
  if (options.wire == WireFormat::kExact || fabric.GroupAround(first - 1, 0).size == ranks) {
    return {.algorithm = options.algorithm};
  }
  const bool all_alone = first == 0 || std::ssize(fabric.Groups(first - 1)) == ranks;
  options.wire_tier = static_cast<uint8_t>(all_alone ? 0 : first);
  return options;
}

const char* AlgorithmNamed(const CollectiveOptions& options) {
  return Names()[options.algorithm - 1];
}

}  // namespace hccl
