// What `hccl doctor` learns: each rank's configuration, and measurements between ranks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include "base/settings.h"

namespace hccl::doctor {

inline constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

// An RDMA port, or an interface that TCP uses.
struct Rail {
  TransportKind kind = TransportKind::kTcp;
  std::string name;       // "mlx5_0:1" or "eth0".
  std::string interface;  // Empty for InfiniBand.
  std::string address;    // On RoCE, the GID.
  std::string subnet;     // "10.0.1.0/24".
  std::string fault;      // Why it cannot be used, such as "is not active".
  std::string firmware;
  int64_t speed = 0;  // Bytes a second, or 0 if it is not known.
  int32_t mtu = 0;
  int32_t largest_mtu = 0;  // The most that an RDMA port supports.
  int32_t gid_index = -1;
  int32_t roce_version = 0;  // 0 for InfiniBand and TCP.
  bool up = true;

  bool rdma() const { return kind == TransportKind::kVerbs; }
  bool usable() const { return up && fault.empty(); }
  bool link_local() const {
    return address.starts_with("fe80:") || address.starts_with("169.254.");
  }
};

struct Facts {
  std::string host;
  uint64_t host_key = 0;
  int64_t memlock = kUnlimited;
  int64_t descriptors = kUnlimited;
  int32_t socket_streams = 1;
  bool wants_rdma = false;  // A setting asks for RDMA.
  std::string no_rdma;      // Why there is no RDMA port at all.
  std::string ofi_provider;
  std::vector<Rail> rails;
  std::map<std::string, std::string> versions;
  std::map<std::string, std::string> settings;  // The values in force, except secrets.
  std::vector<std::string> bad_settings;        // Error messages.
  std::vector<std::string> unknown_variables;
  std::map<std::string, std::string> inherited_from;  // This is Settings::inherited_from.

  // Returns the variable through which the user gave the setting `name`.
  std::string VariableOf(const std::string& name) const {
    return Settings{.inherited_from = inherited_from}.VariableOf(name);
  }
  int64_t CountRails(TransportKind kind) const {
    return std::count_if(rails.begin(), rails.end(),
                         [&](const Rail& rail) { return rail.kind == kind; });
  }
};

// Looks up a setting or a version. Returns empty text if it is absent.
inline std::string ValueIn(const std::map<std::string, std::string>& values,
                           const std::string& name) {
  const auto found = values.find(name);
  return found != values.end() ? found->second : "";
}

// One end of a measurement. `rail` is an index into that rank's rails.
struct End {
  int32_t rank = 0;
  int32_t rail = 0;
  auto operator<=>(const End&) const = default;
};

struct Measurement {
  enum class Outcome : uint8_t { kWorks, kUnreachable, kLosesLargeMessages, kCorrupts };

  End a;
  End b;
  Outcome outcome = Outcome::kWorks;
  double bandwidth = 0;  // Bytes a second, in the slower direction.
  double latency_ps = 0;
  std::string error;

  bool works() const { return outcome == Outcome::kWorks; }
};

struct Observations {
  bool connected = false;
  std::vector<Facts> ranks;  // Until the ranks have connected, it holds only this rank.
  std::vector<Measurement> measurements;
  // Why the ranks could not connect, or why an allreduce with their own settings failed.
  std::string job_error;

  const Rail& RailAt(End end) const { return ranks[end.rank].rails[end.rail]; }
};

}  // namespace hccl::doctor
