// `hccl info`: what this build can do on this host, and the settings in force.
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/printable.h"
#include "base/settings.h"
#include "cli/commands.h"
#include "compiler/profile.h"
#include "offload/kernels/reduce.h"
#include "topology/network_config.h"
#include "transport/transports.h"

namespace hccl {
namespace {

void PrintRow(absl::string_view name, absl::string_view text) {
  absl::PrintF("  %-20s %s\n", name, text);
}

void PrintSettingsReference() {
  const auto code = [](const char* text) {
    return text == nullptr || *text == '\0' ? "" : absl::StrFormat("`%s`", text);
  };
  absl::PrintF("| Variable | Default | Falls back to | Meaning |\n|---|---|---|---|\n");
  for (const Setting& setting : SettingsTable()) {
    absl::PrintF("| %s | %s | %s | %s |\n", code(setting.name), code(setting.default_text),
                 code(setting.fallback), absl::StrReplaceAll(setting.help, {{"|", "\\|"}}));
  }
}

// It goes on after a bad value, and returns the first error.
Status PrintSettings(Settings& settings) {
  absl::PrintF("\nSettings\n");
  Status first_error = ReadSettingsInto(settings);
  for (const Setting& setting : SettingsTable()) {
    const SettingValue value = ValueOf(setting);
    if (value.text.empty()) {
      PrintRow(setting.name, "(not set)");
      continue;
    }
    PrintRow(setting.name,
             absl::StrFormat("%-16s (%s)", setting.secret ? "<hidden>" : Printable(value.text),
                             value.variable.empty() ? "default" : "from " + value.variable));
    Settings trial;
    const Status parsed = setting.parse(value.text, trial);
    if (!parsed.ok()) PrintRow("", absl::StrFormat("bad value: %s", Printable(parsed.message())));
  }
  // Algorithms are known only to the compiler.
  first_error.Update(ForcedAlgorithm(settings).status());
  first_error.Update(ReadNetworkConfig(settings).status());
  return first_error;
}

void PrintTransports(const Settings& settings) {
  const auto print = [&](TransportKind kind, const Status& status) {
    const std::string& forbidder = settings.forbidden_by[static_cast<size_t>(kind)];
    PrintRow(Name(kind), !forbidder.empty()      ? "forbidden by " + Printable(forbidder)
                         : !status.ok()          ? absl::StrFormat("unusable: %s", status.message())
                         : settings.Allows(kind) ? "usable"
                                                 : "usable, but HCCL_TRANSPORT leaves it out");
  };
  absl::PrintF("\nTransports\n");
  print(TransportKind::kShm, MakeShmTransport({}).status());
  print(TransportKind::kVerbs, MakeVerbsTransport({}, settings).status());
  print(TransportKind::kOfi, DescribeOfiProvider(settings).status());
  print(TransportKind::kTcp, MakeTcpTransport({}).status());

  absl::PrintF("\nRDMA ports\n");
  for (const std::string& port :
       DescribeVerbsPorts(settings).value_or(std::vector<std::string>{"none"})) {
    absl::PrintF("  %s\n", port);
  }
}

void PrintAlgorithms() {
  absl::PrintF("\nAlgorithms (* reduces in rank order)\n");
  for (size_t kind = 0; kind < kKindNames.size(); ++kind) {
    std::vector<std::string> names;
    for (const Algorithm& algorithm : Algorithms()) {
      if (algorithm.kind != static_cast<Kind>(kind)) continue;
      const bool starred = Reduces(algorithm.kind) && algorithm.folds_in_rank_order;
      names.push_back(absl::StrFormat("%s%s", algorithm.name, starred ? "*" : ""));
    }
    PrintRow(kKindNames[kind], absl::StrJoin(names, ", "));
  }
}

}  // namespace

std::string Version() {
  return absl::StrFormat("hccl %d.%d.%d", HCCL_MAJOR, HCCL_MINOR, HCCL_PATCH);
}

StatusOr<int> InfoCommand(const InfoOptions& options) {
  if (options.markdown) {
    PrintSettingsReference();
    return 0;
  }
  absl::PrintF("%s\n\nCPU kernels\n  %s\n", Version(), KernelInstructionSet());
  Settings settings;
  const Status settings_status = PrintSettings(settings);
  PrintTransports(settings);
  PrintAlgorithms();
  HCCL_RETURN_IF_ERROR(settings_status);
  return 0;
}

}  // namespace hccl
