#include "base/settings.h"

#include <sys/socket.h>

#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/inherited_settings.h"
#include "base/parse.h"
#include "base/printable.h"
#include "base/process.h"

namespace hccl {
namespace {

template <auto kField>
Status Text(absl::string_view text, Settings& into) {
  into.*kField = std::string(text);
  return OkStatus();
}

template <auto kField, int kMin, int kMax>
Status Integer(absl::string_view text, Settings& into) {
  HCCL_ASSIGN_OR_RETURN(const int64_t value, ParseInteger(text, kMin, kMax));
  into.*kField = static_cast<int>(value);
  return OkStatus();
}

Status Transports(absl::string_view text, Settings& into) {
  for (const absl::string_view name :
       absl::StrSplit(text, absl::ByAnyChar(", \t"), absl::SkipWhitespace())) {
    HCCL_ASSIGN_OR_RETURN(const size_t kind, ParseChoice(name, kTransportNames));
    into.transports |= Bit(static_cast<TransportKind>(kind));
  }
  return into.transports != 0 ? OkStatus() : ParseChoice(text, kTransportNames).status();
}

template <auto kField>
Status Switch(absl::string_view text, Settings& into) {
  HCCL_ASSIGN_OR_RETURN(into.*kField, ParseBool(text));
  return OkStatus();
}

Status ModeOf(absl::string_view text, Settings& into) {
  HCCL_ASSIGN_OR_RETURN(const size_t mode,
                        ParseChoice(text, std::array{"auto", "host", "offload"}));
  into.mode = static_cast<Mode>(mode);
  return OkStatus();
}

Status CudaPathOf(absl::string_view text, Settings& into) {
  HCCL_ASSIGN_OR_RETURN(const size_t path, ParseChoice(text, std::array{"auto", "host", "peer"}));
  into.cuda_path = static_cast<CudaPath>(path);
  return OkStatus();
}

Status CudaStaging(absl::string_view text, Settings& into) {
  HCCL_ASSIGN_OR_RETURN(into.cuda_staging, ParseBytes(text));
  if (into.cuda_staging >= uint64_t{1} << 20) return OkStatus();
  return Error(hcclInvalidArgument, "\"%s\" is less than 1 MiB", text);
}

template <auto kField>
Status Duration(absl::string_view text, Settings& into) {
  HCCL_ASSIGN_OR_RETURN(into.*kField, ParseDuration(text));
  return OkStatus();
}

Status PortRange(absl::string_view text, Settings& into) {
  const std::vector<absl::string_view> ends = absl::StrSplit(text, absl::ByAnyChar("-:"));
  if (ends.size() != 2) {
    return Error(hcclInvalidArgument, "\"%s\" is not a range such as 40000-40999", text);
  }
  // It sets both ports or neither, since start-up goes on with bad settings until it can report
  // them.
  HCCL_ASSIGN_OR_RETURN(const int64_t first, ParseInteger(ends[0], 1, 65535));
  HCCL_ASSIGN_OR_RETURN(into.last_port, ParseInteger(ends[1], first, 65535));
  into.first_port = static_cast<uint16_t>(first);
  return OkStatus();
}

// NCCL's 2 means "if the device can", which is how 1 is taken too.
Status RelaxedOrdering(absl::string_view text, Settings& into) {
  HCCL_ASSIGN_OR_RETURN(into.ib_relaxed_ordering, ParseBool(text == "2" ? "1" : text));
  return OkStatus();
}

template <auto kField>
Status Family(absl::string_view text, Settings& into) {
  HCCL_ASSIGN_OR_RETURN(const size_t choice,
                        ParseChoice(text, std::array{"AF_INET", "AF_INET6", "ipv4", "ipv6"}));
  into.*kField = choice % 2 == 0 ? AF_INET : AF_INET6;
  return OkStatus();
}

// -1 leaves the choice to hccl.
template <auto kField, int kMax>
Status TableIndex(absl::string_view text, Settings& into) {
  HCCL_ASSIGN_OR_RETURN(const int64_t index, ParseInteger(text, -1, kMax));
  if (index >= 0) into.*kField = static_cast<int>(index);
  return OkStatus();
}

Status AddressRange(absl::string_view text, Settings& into) {
  HCCL_ASSIGN_OR_RETURN(into.ib_address_range, IpRange::Parse(text));
  return OkStatus();
}

Status Debug(absl::string_view text, Settings& into) {
  // The last three are NCCL's, whose values people copy.
  static constexpr std::array kNames = {"none",    "warn",  "info", "trace",
                                        "version", "abort", "error"};
  HCCL_ASSIGN_OR_RETURN(const size_t level, ParseChoice(text, kNames));
  into.log_level = level < 4 ? static_cast<LogLevel>(level) : LogLevel::kWarn;
  return OkStatus();
}

constexpr Setting kTable[] = {
    {"HCCL_TRANSPORT", nullptr, "",
     "Allowed transports, of `shm,verbs,ofi,tcp`. Each pair of ranks uses the first of these that "
     "both allow. One that is named and cannot be used is an error.",
     Transports},
    {"HCCL_ALGO", nullptr, "",
     "Forces an algorithm on the collectives that have it. `hccl info` lists them.",
     Text<&Settings::algorithm>},
    {"HCCL_REPRODUCIBLE", nullptr, "0",
     "With 1, every reduction is a left fold in rank order, rounded once.",
     Switch<&Settings::reproducible>},
    {"HCCL_TOPOLOGY", nullptr, "",
     "The network: a shape such as `torus:4x4x4` or `racks:4x8`, a preset, or a JSON file. By "
     "default, hosts and Slurm's switches are discovered.",
     Text<&Settings::topology>},
    {"HCCL_CALIBRATION", nullptr, "", "A file of measured links, as `hccl tune` writes it.",
     Text<&Settings::calibration>},
    {"HCCL_MODE", nullptr, "auto",
     "Who runs the work: `auto` (engines, and callers while they wait), `host` (callers alone) or "
     "`offload` (engines alone).",
     ModeOf},
    {"HCCL_ENGINES", nullptr, "",
     "Engine threads of a process, 1 to 64. They share each large call. By default, one for each "
     "core that the rank has to spare, from 1 to 8.",
     Integer<&Settings::engines, 1, kMostEngines>},
    {"HCCL_TIMEOUT", nullptr, "10min",
     "Deadline for start-up, and for an operation that makes no progress.",
     Duration<&Settings::timeout>},
    {"HCCL_PLAN_CACHE", nullptr, "1024",
     "Plans that a communicator keeps, 1 to 1000000. Similar counts share one.",
     Integer<&Settings::plan_cache, 1, 1000000>},
    {"HCCL_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "",
     "Network interfaces to listen on: prefixes such as `eth,ib`, with `=` in front for exact "
     "names and `^` to exclude. TCP links stripe over all that it names.",
     Text<&Settings::socket_ifname>, TranslateInterfaces},
    {"HCCL_SOCKET_FAMILY", "NCCL_SOCKET_FAMILY", "",
     "`AF_INET` or `AF_INET6`, to use only that one.", Family<&Settings::socket_family>,
     TranslateFamily},
    {"HCCL_SOCKET_STREAMS", "NCCL_NSOCKS_PERTHREAD", "1",
     "TCP connections to a peer over each interface, 1 to 16.",
     Integer<&Settings::socket_streams, 1, 16>, TranslateCount<16>},
    {"HCCL_PORT_RANGE", nullptr, "",
     "TCP ports to listen on, such as `40000-40999`, for a firewall.", PortRange},
    {"HCCL_LINK_TIMEOUT", nullptr, "30s", "How long a peer may have no working network path.",
     Duration<&Settings::link_timeout>},
    {"HCCL_TIER_NICS", nullptr, "",
     "The RDMA devices or interfaces that serve each tier, such as "
     "`rack=mlx5_0,mlx5_1;zone=mlx5_2`.",
     Text<&Settings::tier_nics>},
    {"HCCL_IB_HCA", "NCCL_IB_HCA", "",
     "RDMA devices to choose from, written like interfaces, each with an optional `:port`. A rank "
     "stripes over the nearest of the fastest.",
     Text<&Settings::ib_hca>},
    {"HCCL_IB_GID_INDEX", "NCCL_IB_GID_INDEX", "-1",
     "The GID to use on RoCE. With -1, the port's best RoCE v2 entry.",
     TableIndex<&Settings::ib_gid_index, 255>, TranslateNumber},
    {"HCCL_IB_ADDR_RANGE", "NCCL_IB_ADDR_RANGE", "",
     "On RoCE, only GIDs in this range are used, such as `10.1.0.0/16`.", AddressRange},
    {"HCCL_IB_ADDR_FAMILY", "NCCL_IB_ADDR_FAMILY", "AF_INET",
     "`AF_INET` or `AF_INET6`: the family to prefer on a RoCE port that has both.",
     Family<&Settings::ib_address_family>},
    {"HCCL_IB_PKEY", "NCCL_IB_PKEY", "-1",
     "The index of the partition key to use on InfiniBand. With -1, the first of full membership.",
     TableIndex<&Settings::ib_pkey_index, 65535>, TranslateNumber},
    {"HCCL_IB_QPS_PER_CONNECTION", "NCCL_IB_QPS_PER_CONNECTION", "",
     "Queue pairs to a peer on each rail, 1 to 16. Several let ECMP spread the traffic. By "
     "default 1, or one for each member of a bond.",
     Integer<&Settings::ib_queue_pairs, 1, 16>, TranslateCount<16>},
    {"HCCL_IB_TC", "NCCL_IB_TC", "0",
     "RoCE's traffic class, 0 to 255: four times the DSCP, plus ECN.",
     Integer<&Settings::ib_traffic_class, 0, 255>, TranslateNumber},
    {"HCCL_IB_SL", "NCCL_IB_SL", "0", "The service level, 0 to 15.",
     Integer<&Settings::ib_service_level, 0, 15>, TranslateNumber},
    {"HCCL_IB_TIMEOUT", "NCCL_IB_TIMEOUT", "18",
     "A NIC sends again after 4.096 µs times 2 to this power, 0 to 31. With 0 it never does.",
     Integer<&Settings::ib_timeout, 0, 31>, TranslateNumber},
    {"HCCL_IB_RETRY_CNT", "NCCL_IB_RETRY_CNT", "6",
     "How often it sends again before the path counts as failed, 0 to 7. Some drivers take 7 to "
     "mean for ever, so it counts as 6.",
     Integer<&Settings::ib_retries, 0, 7>, TranslateCount<7>},
    {"HCCL_IB_PCI_RELAXED_ORDERING", "NCCL_IB_PCI_RELAXED_ORDERING", "1",
     "With 1, memory is registered for relaxed ordering where the device can.", RelaxedOrdering,
     TranslateRelaxedOrdering},
    {"HCCL_IB_ODP", nullptr, "1",
     "With 1, a NIC that has implicit on-demand paging moves memory that is not registered with "
     "one copy fewer.",
     Switch<&Settings::ib_odp>},
    {"HCCL_CUDA_PATH", nullptr, "auto",
     "How collectives move device memory after `hcclCommConnectGpus`: through the `host`, from "
     "`peer` to peer wherever that can be done, or by `auto`: floats are reduced between GPUs from "
     "256 KiB, and other calls take the path that was timed as faster.",
     CudaPathOf},
    {"HCCL_CUDA_KERNELS", nullptr, "1",
     "With 0, hccl launches no kernel, so all reductions take the host path.",
     Switch<&Settings::cuda_kernels>},
    {"HCCL_CUDA_STAGING", nullptr, "1 GiB",
     "The most pinned memory that a call or group on a CUDA stream stages through, from 1 MiB. "
     "Most need 32 MiB or less.",
     CudaStaging},
    {"HCCL_GPUDIRECT", nullptr, "0",
     "With 1, verbs NICs read and write device memory given to `hcclCommRegister`, in calls that "
     "only move data. It has run on no hardware.",
     Switch<&Settings::gpudirect>},
    {"HCCL_COMM_ID", nullptr, "",
     "`host:port` on rank 0's host, where `hcclCommInitFromEnv` meets. By default it follows from "
     "the launcher.",
     Text<&Settings::comm_id>},
    {"HCCL_TOKEN", nullptr, "",
     "A secret that ranks must share to meet in `hcclCommInitFromEnv`. `hccl run` makes one.",
     Text<&Settings::token>, nullptr, /*secret=*/true},
    {"HCCL_SPARES", nullptr, "0",
     "The job's last so many processes wait in `hcclCommInitFromEnv`, to replace lost ranks.",
     Integer<&Settings::spares, 0, 65536>},
    {"HCCL_RECORDER", nullptr, "",
     "A folder to which each rank writes its last operations when a communicator fails.",
     Text<&Settings::recorder>},
    {"HCCL_TRACE", nullptr, "", "A folder for timelines, which `hccl trace` merges.",
     Text<&Settings::trace>},
    {"HCCL_DEBUG", "NCCL_DEBUG", "warn", "Log level: `none`, `warn`, `info` or `trace`.", Debug,
     TranslateLogLevel},
};

// Huawei's library has a variable of the same name, with values such as "level0:NA;level1:ring".
bool IsHuaweisAlgorithm(const Setting& setting, const std::string& text) {
  const std::string lower = absl::AsciiStrToLower(text);
  return absl::string_view(setting.name) == "HCCL_ALGO" && absl::StrContains(lower, "level") &&
         absl::StrContains(lower, ":");
}

SettingValue ValueOf(const Setting& setting, const NcclVariables& nccl) {
  const auto warning = [](const std::string& variable, const std::string& text,
                          const std::string& what) {
    return what.empty() ? "" : Printable(absl::StrCat(variable, "=", text, " ", what));
  };
  if (const std::optional<std::string> own = EnvironmentValue(setting.name)) {
    if (!IsHuaweisAlgorithm(setting, *own)) return {*own, setting.name};
    return {setting.default_text, "",
            warning(setting.name, *own, "is ignored, because it is meant for Huawei's HCCL")};
  }
  const auto given = setting.fallback != nullptr ? nccl.Find(setting.fallback) : std::nullopt;
  if (!given) return {setting.default_text};
  Translation ours =
      setting.translate != nullptr ? setting.translate(given->text) : Translation{given->text};
  Settings trial;
  if (const Status bad = ours.text.empty() ? OkStatus() : setting.parse(ours.text, trial);
      !bad.ok()) {
    ours = {"", absl::StrCat("is ignored, because ", bad.message())};
  }
  const std::string why = warning(given->source, given->text, ours.warning);
  if (ours.text.empty()) return {setting.default_text, "", why};
  return {ours.text, given->source, why};
}

}  // namespace

uint8_t Settings::AllowedTransports() const {
  if (transports != 0) return transports;
  uint8_t allowed = 0;
  for (size_t kind = 0; kind < forbidden_by.size(); ++kind) {
    if (forbidden_by[kind].empty()) allowed |= Bit(static_cast<TransportKind>(kind));
  }
  return allowed;
}

std::string Settings::VariableOf(const std::string& name) const {
  const auto found = inherited_from.find(name);
  return found != inherited_from.end() ? found->second : name;
}

std::span<const Setting> SettingsTable() { return kTable; }

std::optional<std::string> EnvironmentValue(const char* name) {
  const char* raw = std::getenv(name);
  const absl::string_view text = absl::StripAsciiWhitespace(raw != nullptr ? raw : "");
  if (text.empty()) return std::nullopt;
  return std::string(text);
}

SettingValue ValueOf(const Setting& setting) { return ValueOf(setting, NcclVariables()); }

Status ReadSettingsInto(Settings& settings) {
  settings = DefaultSettings();
  const NcclVariables nccl;
  Status first_error;
  std::vector<std::string> warnings;
  for (const Setting& setting : kTable) {
    const SettingValue value = ValueOf(setting, nccl);
    if (!value.warning.empty()) warnings.push_back(value.warning);
    if (value.variable.empty()) continue;
    if (value.variable != setting.name) settings.inherited_from[setting.name] = value.variable;
    first_error.Update(WithContext(setting.parse(value.text, settings), value.variable));
  }
  ApplyProhibitions(nccl, settings);
  if (settings.log_level < LogLevel::kWarn) return first_error;
  for (const std::string& warning : warnings) {
    if (IsFirstTime(warning)) WriteLog(LogLevel::kWarn, warning);
  }
  return first_error;
}

StatusOr<Settings> ReadSettings() {
  Settings settings;
  HCCL_RETURN_IF_ERROR(ReadSettingsInto(settings));
  return settings;
}

Settings DefaultSettings() {
  Settings settings;
  for (const Setting& setting : kTable) {
    if (*setting.default_text != '\0')
      HCCL_CHECK(setting.parse(setting.default_text, settings).ok());
  }
  return settings;
}

}  // namespace hccl
