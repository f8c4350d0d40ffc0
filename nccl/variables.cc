#include "nccl/variables.h"

#include <atomic>

#include "absl/strings/match.h"
#include "base/inherited_settings.h"

namespace hccl::nccl {
namespace {

constexpr std::chrono::hours kLongestTimeout{365 * 24};  // hccl accepts no longer one.

std::string TextOf(const char* name) {
  return NcclVariables().Find(name).value_or(NcclVariables::Value{}).text;
}

// Returns nothing unless the variable is 0 or 1.
std::optional<bool> SwitchOf(const char* name) {
  const std::string number = TranslateNumber(TextOf(name)).text;
  return number == "0" || number == "1" ? std::optional(number == "1") : std::nullopt;
}

}  // namespace

Verbosity ChosenVerbosity() {
  const std::string text = TextOf("NCCL_DEBUG");
  for (const char* level : {"WARN", "INFO", "ABORT", "TRACE"}) {
    if (absl::EqualsIgnoreCase(text, level)) return Verbosity::kErrors;
  }
  return absl::EqualsIgnoreCase(text, "VERSION") ? Verbosity::kVersion : Verbosity::kNone;
}

std::optional<bool> ChosenBlocking() { return SwitchOf("NCCL_COMM_BLOCKING"); }

bool MayRegisterBuffers() { return SwitchOf("NCCL_LOCAL_REGISTER").value_or(true); }

void WarnOfCommId() {
  static std::atomic<bool> warned = false;
  if (TextOf("NCCL_COMM_ID").empty() || warned.exchange(true)) return;
  WriteLog(LogLevel::kWarn,
           "NCCL_COMM_ID is ignored, so each call of ncclGetUniqueId gives another id; all ranks "
           "must pass the id that one of them made");
}

int64_t TimeoutMs() {
  return EnvironmentValue("HCCL_TIMEOUT") ? 0 : std::chrono::milliseconds(kLongestTimeout).count();
}

int64_t TimeoutMsAtExit() {
  Settings settings;
  ReadSettingsInto(settings).IgnoreError();
  return settings.timeout.count();
}

}  // namespace hccl::nccl
