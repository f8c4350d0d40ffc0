// Measures single rails, each through a communicator of two ranks that may use no other.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "cli/doctor/pairs.h"
#include "hccl/hccl.h"

namespace hccl::doctor {

// Changes settings in the environment, where the library reads them, for as long as it lives.
class Overrides {
 public:
  Overrides() = default;
  Overrides(const Overrides&) = delete;
  ~Overrides();

  // Empty text gives the default: NCCL's variable is hidden too.
  void Set(const std::string& name, const std::string& text);

 private:
  std::map<std::string, std::optional<std::string>> before_;
};

// The communicator is aborted, not destroyed, since a broken one cannot finish its work.
struct AbortComm {
  void operator()(hcclComm_t comm) const { hcclCommAbort(comm); }
};
using Comm = std::unique_ptr<hcclComm, AbortComm>;

// Describes this rank in the communicator of all ranks.
struct Participant {
  hcclComm_t all = nullptr;
  int rank = 0;
  std::string interface;  // The interface over which `all` is connected.
  std::chrono::milliseconds timeout{};
};

// All ranks call it, and get the same results in `round`. A bad rail is not an error here.
Status Measure(const Participant& me, const Facts& mine, Round& round);

}  // namespace hccl::doctor
