#include "topology/calibration.h"

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "topology/description_file.h"

namespace hccl {
namespace {

constexpr int kCalibrationVersion = 1;

}  // namespace

StatusOr<Calibration> ReadCalibration(const std::string& path) {
  Calibration calibration = {path};
  if (path.empty()) return calibration;
  HCCL_ASSIGN_OR_RETURN(const JsonValue root, ReadJsonFile(path, kCalibrationVersion));
  HCCL_ASSIGN_OR_RETURN(const JsonValue* list, root.Get("calibration"));
  HCCL_RETURN_IF_ERROR(root.ExpectKeys({"version", "comment", "calibration"}));
  if (list->items.empty() || list->items.size() > kMaxTiers) {
    return list->Refuse(FormatText("must list 1 to %d tiers", kMaxTiers));
  }
  for (const JsonValue& item : list->items) {
    HCCL_RETURN_IF_ERROR(item.ExpectKeys({"tier", "bandwidth", "latency", "message", "count"}));
    HCCL_ASSIGN_OR_RETURN(const JsonValue* tier, item.Get("tier"));
    for (const Calibration::Measured& earlier : calibration.tiers) {
      if (absl::EqualsIgnoreCase(earlier.tier, tier->text)) return tier->Refuse("is given twice");
    }
    HCCL_ASSIGN_OR_RETURN(LinkSpec link, ReadLink(item));
    link.origin = Origin::kMeasured;
    calibration.tiers.push_back({tier->text, link});
  }
  return calibration;
}

std::string CalibrationAsJson(const Calibration& calibration) {
  const auto tier = [](std::string* out, const Calibration::Measured& measured) {
    const LinkSpec& link = measured.link;
    AppendText(
        out,
        R"(    {"tier": %s, "bandwidth": "%d B/s", "count": %d, "latency": "%d ns", "message": "%d ns"})",
        JsonString(measured.tier), link.bandwidth, link.count, link.latency_ps / 1000,
        link.message_ps / 1000);
  };
  return FormatText("{\n  \"version\": %d,\n  \"calibration\": [\n%s\n  ]\n}\n",
                    kCalibrationVersion, absl::StrJoin(calibration.tiers, ",\n", tier));
}

uint64_t Digest(const Calibration& calibration) {
  return calibration.tiers.empty() ? 0 : std::hash<std::string>()(CalibrationAsJson(calibration));
}

Status Calibrate(const Calibration& calibration, Fabric& fabric) {
  const std::vector<Tier>& tiers = fabric.tiers();
  for (const Calibration::Measured& measured : calibration.tiers) {
    const auto found = std::find_if(tiers.begin(), tiers.end(), [&](const Tier& tier) {
      return absl::EqualsIgnoreCase(tier.name, measured.tier);
    });
    if (found == tiers.end()) {
      const auto name = [](std::string* out, const Tier& tier) { out->append(tier.name); };
      return Error(
          hcclInvalidUsage,
          "%s was measured on a tier \"%s\", but this job has only %s; run hccl tune again",
          calibration.path, measured.tier, absl::StrJoin(tiers, ", ", name));
    }
    fabric.link(static_cast<int>(found - tiers.begin())) = measured.link;
  }
  return OkStatus();
}

}  // namespace hccl
