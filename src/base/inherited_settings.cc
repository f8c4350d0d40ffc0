#include "base/inherited_settings.h"

#include <ifaddrs.h>
#include <net/if.h>

#include <cstdlib>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/name_filter.h"
#include "base/parse.h"

namespace hccl {
namespace {

// Like NCCL, this ignores whatever follows the digits.
std::optional<int64_t> LeadingNumber(absl::string_view text) {
  const std::string copy(text);
  char* end = nullptr;
  const int64_t number = std::strtoll(copy.c_str(), &end, /*base=*/0);
  return end != copy.c_str() ? std::optional(number) : std::nullopt;
}

// NCCL takes "true" for 0, but whoever wrote that meant to forbid something.
bool IsOn(absl::string_view text) {
  return ParseBool(text).value_or(LeadingNumber(text).value_or(0) != 0);
}

bool HostHasInterface(absl::string_view filter, int family) {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return true;  // Start-up reports why they cannot be listed.
  bool found = false;
  for (const ifaddrs* each = all; each != nullptr && !found; each = each->ifa_next) {
    found = HasUsableAddress(*each, family) && FilterAdmits(filter, each->ifa_name);
  }
  freeifaddrs(all);
  return found;
}

}  // namespace

NcclVariables::NcclVariables() {
  const std::optional<std::string> home = EnvironmentValue("HOME");
  const std::string own =
      EnvironmentValue("NCCL_CONF_FILE").value_or(home ? *home + "/.nccl.conf" : "");
  for (const std::string& path : {own, std::string("/etc/nccl.conf")}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      const size_t equals = line.find('=');
      if (equals == std::string::npos || !line.starts_with("NCCL_")) continue;
      const std::string name = line.substr(0, equals);
      from_files_.emplace(name, Value{std::string(absl::StripAsciiWhitespace(&line[equals + 1])),
                                      absl::StrCat(path, "'s ", name)});
    }
  }
}

std::optional<NcclVariables::Value> NcclVariables::Find(const char* name) const {
  if (const auto text = EnvironmentValue(name)) return Value{*text, name};
  // An empty variable hides the files' value, as it does in NCCL.
  const auto found = from_files_.find(name);
  if (std::getenv(name) != nullptr || found == from_files_.end() || found->second.text.empty()) {
    return std::nullopt;
  }
  return found->second;
}

Translation TranslateNumber(absl::string_view text) {
  const std::optional<int64_t> number = LeadingNumber(text);
  if (!number) return {std::string(text)};
  return {*number < 0 ? "" : std::to_string(*number)};
}

Translation TranslateCount(absl::string_view text, int most) {
  if (LeadingNumber(text).value_or(0) <= most) return TranslateNumber(text);
  return {std::to_string(most), absl::StrCat("counts as ", most, ", which is the most")};
}

// NCCL's 2 means "if the device can", which is how hccl takes 1.
Translation TranslateRelaxedOrdering(absl::string_view text) {
  const std::optional<int64_t> mode = LeadingNumber(text);
  if (!mode) return {std::string(text)};
  return {*mode == 1 || *mode == 2 ? "1" : "0"};
}

// Images and job scripts carry these two to hosts that they do not fit, where a job that does not
// use NCCL would never notice them.
Translation TranslateInterfaces(absl::string_view text) {
  if (HostHasInterface(text, AF_UNSPEC)) return {std::string(text)};
  return {"", "is ignored, because no interface that is up matches it"};
}

Translation TranslateFamily(absl::string_view text) {
  if (text != "AF_INET6" || HostHasInterface("", AF_INET6)) return {std::string(text)};
  return {"", "is ignored, because this host has no IPv6 address"};
}

// NCCL keeps its default for any word that it does not know.
Translation TranslateLogLevel(absl::string_view text) {
  if (absl::EqualsIgnoreCase(text, "off")) return {"none"};
  return {ParseChoice(text, std::array{"none", "info", "trace"}).ok() ? std::string(text) : "warn"};
}

void ApplyProhibitions(const NcclVariables& variables, Settings& settings) {
  // The variable and its value, or nothing unless it `forbids`.
  const auto cause = [&](const char* name, const auto& forbids) {
    const std::optional<NcclVariables::Value> value = variables.Find(name);
    return value && forbids(value->text) ? absl::StrCat(value->source, "=", value->text) : "";
  };
  const auto one_of = [](const char* words) {
    return [words](absl::string_view text) { return FilterAdmits(words, text); };
  };
  const auto forbid = [&](TransportKind kind, const std::string& why) {
    if (!why.empty() && (settings.transports & Bit(kind)) == 0) {
      settings.forbidden_by[static_cast<size_t>(kind)] = why;
    }
  };
  forbid(TransportKind::kShm, cause("NCCL_SHM_DISABLE", IsOn));
  forbid(TransportKind::kVerbs, cause("NCCL_NET", one_of("=Socket")));
  forbid(TransportKind::kVerbs, cause("NCCL_IB_DISABLE", IsOn));
  // NCCL reaches libfabric only through a plug-in.
  forbid(TransportKind::kOfi, cause("NCCL_NET_PLUGIN", one_of("=none")));
  forbid(TransportKind::kOfi, cause("NCCL_NET", one_of("=Socket,IB")));

  if (!EnvironmentValue("HCCL_CUDA_PATH") &&
      !(cause("NCCL_P2P_DISABLE", IsOn) + cause("NCCL_P2P_LEVEL", one_of("=LOC,0"))).empty()) {
    settings.cuda_path = CudaPath::kHost;
  }
}

}  // namespace hccl
