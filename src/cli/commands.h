// The subcommands of `hccl`. Options arrive as they were typed, and each command parses its own.
// A command returns its exit status, or an error; hcclInvalidArgument is a usage error.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/status.h"

namespace hccl {

inline constexpr int kMaxLocalRanks = 1024;

struct RunOptions {
  std::string ranks;
  std::string bind = "auto";
  std::string spares = "0";
  std::optional<std::string> tolerate;
  std::vector<std::string> command;  // The program, then its arguments.
};
StatusOr<int> RunCommand(const RunOptions& options);

// Describes a job that is not running. An option that is absent comes from the settings.
struct NetworkOptions {
  std::optional<std::string> topology;
  std::optional<std::string> ranks;
  std::optional<std::string> ranks_per_host;
  std::optional<std::string> calibration;
  std::optional<std::string> transport;
};

struct WireOptions {
  std::string format = "exact";
  std::optional<std::string> tier;
};

struct CallOptions {
  std::string collective;
  std::string bytes = "1M";
  std::string type = "float32";
  std::optional<std::string> op;
  std::optional<std::string> root;
  bool in_place = false;
  WireOptions wire;
};

struct PlanOptions {
  CallOptions call;
  NetworkOptions network;
  std::string rank = "0";
  std::string format = "text";
  std::optional<std::string> algorithm;
};
StatusOr<int> PlanCommand(const PlanOptions& options);

struct VerifyOptions {
  std::optional<std::string> collective;
  std::optional<std::string> ranks;
  std::optional<std::string> topology;
  std::optional<std::string> algorithm;
  std::optional<std::string> inject;
  WireOptions wire;
};
StatusOr<int> VerifyCommand(const VerifyOptions& options);

struct SimOptions {
  CallOptions call;
  NetworkOptions network;
  std::string factor = "4";
  std::string method = "auto";
  std::optional<std::string> algorithm;
  std::optional<std::string> codec_speed;
  std::optional<std::string> plot;
  bool json = false;
  bool force = false;
};
StatusOr<int> SimCommand(const SimOptions& options);

struct TopoOptions {
  NetworkOptions network;
  std::string format = "text";
  bool presets = false;
};
StatusOr<int> TopoCommand(const TopoOptions& options);

struct TuneOptions {
  std::string output = "hccl-calibration.json";
  bool force = false;
};
StatusOr<int> TuneCommand(const TuneOptions& options);

struct DoctorOptions {
  std::string timeout = "10s";
  std::optional<std::string> min_bandwidth;
  bool all_pairs = false;
  bool no_measure = false;
  bool json = false;
};
StatusOr<int> DoctorCommand(const DoctorOptions& options);

struct StatusOptions {
  std::optional<std::string> pid;
  bool json = false;
};
StatusOr<int> StatusCommand(const StatusOptions& options);

struct InfoOptions {
  bool markdown = false;
};
StatusOr<int> InfoCommand(const InfoOptions& options);

// Returns text such as "hccl 1.2.3".
std::string Version();

}  // namespace hccl
