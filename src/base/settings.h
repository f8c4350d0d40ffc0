// Every HCCL_* setting, declared once in a table and parsed into one value that is passed down.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "base/ip_address.h"
#include "base/log.h"
#include "base/status.h"

namespace hccl {

// In order of preference.
enum class TransportKind : uint8_t { kShm, kVerbs, kOfi, kTcp };
inline constexpr std::array kTransportNames = {"shm", "verbs", "ofi", "tcp"};
constexpr const char* Name(TransportKind kind) {
  return kTransportNames[static_cast<size_t>(kind)];
}
constexpr uint8_t Bit(TransportKind kind) { return 1U << static_cast<unsigned>(kind); }

enum class Mode : uint8_t { kAuto, kHost, kOffload };
enum class CudaPath : uint8_t { kAuto, kHost, kPeer };

inline constexpr int kMostEngines = 64;

// The defaults are in the table.
struct Settings {
  uint8_t transports = 0;  // Bits of those asked for; 0 means whichever work.
  std::string algorithm;   // Empty lets the cost model choose.
  bool reproducible = false;
  std::string topology;     // Empty leaves it to discovery.
  std::string calibration;  // A file's path.
  Mode mode = Mode::kAuto;
  int engines = 0;  // With 0, the cores that the rank has to spare decide.
  std::chrono::milliseconds timeout{0};
  size_t plan_cache = 0;
  std::string socket_ifname;
  int socket_family = 0;  // AF_UNSPEC, AF_INET or AF_INET6.
  int socket_streams = 0;
  uint16_t first_port = 0;  // Both are 0 if any port will do.
  uint16_t last_port = 0;
  std::chrono::milliseconds link_timeout{0};
  std::string tier_nics;
  std::string ib_hca;
  std::optional<int> ib_gid_index;
  std::optional<IpRange> ib_address_range;
  int ib_address_family = 0;
  std::optional<int> ib_pkey_index;
  int ib_queue_pairs = 0;  // With 0, one for each member of a bond.
  int ib_traffic_class = 0;
  int ib_service_level = 0;
  int ib_timeout = 0;
  int ib_retries = 0;
  bool ib_relaxed_ordering = false;
  bool ib_odp = false;
  CudaPath cuda_path = CudaPath::kAuto;
  bool cuda_kernels = false;
  uint64_t cuda_staging = 0;
  bool gpudirect = false;
  std::string comm_id;
  std::string token;
  int spares = 0;
  std::string recorder;  // Folders.
  std::string trace;
  LogLevel log_level = LogLevel::kWarn;
  // For each transport, the inherited variable that forbids it, such as "NCCL_IB_DISABLE=1".
  std::array<std::string, kTransportNames.size()> forbidden_by;
  std::map<std::string, std::string> inherited_from;  // By the name of hccl's own setting.

  // The bits of the transports that HCCL_TRANSPORT and the inherited variables leave.
  uint8_t AllowedTransports() const;
  bool Allows(TransportKind kind) const { return (AllowedTransports() & Bit(kind)) != 0; }
  // For messages: the variable through which the user gave the setting `name`.
  std::string VariableOf(const std::string& name) const;
};

// Another library's value in hccl's syntax. An empty text leaves the default.
struct Translation {
  std::string text;
  std::string warning;  // It follows "NAME=value".
};

struct Setting {
  const char* name;
  const char* fallback;      // NCCL's variable of the same meaning, or null.
  const char* default_text;  // Parsed like a user's value, unless it is empty.
  const char* help;
  Status (*parse)(absl::string_view text, Settings& into);
  Translation (*translate)(absl::string_view text) = nullptr;  // For the fallback's value.
  bool secret = false;                                         // Never shown.
};

std::span<const Setting> SettingsTable();

// The text in force for a setting. Only a value of hccl's own variable can fail to parse.
struct SettingValue {
  std::string text;
  std::string variable;  // Where it came from, or empty for the default.
  std::string warning;   // Why another library's value was not followed as it is.
};
SettingValue ValueOf(const Setting& setting);

// Reads the environment. An error names the variable and what it accepts. A process logs each
// warning once.
StatusOr<Settings> ReadSettings();
// The same, but it goes on after a bad value, and gives the first error.
Status ReadSettingsInto(Settings& settings);
Settings DefaultSettings();

// A variable's text without surrounding spaces. An empty variable counts as unset.
std::optional<std::string> EnvironmentValue(const char* name);

}  // namespace hccl
