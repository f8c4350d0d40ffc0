// What `hccl doctor` finds wrong, and how it names the ranks at fault.
#pragma once

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "cli/doctor/facts.h"

namespace hccl::doctor {

using Ranks = std::vector<int>;

inline constexpr bool kError = true;
inline constexpr bool kWarning = false;

struct Finding {
  bool error = false;  // If false, it is a warning.
  std::string check;   // A fixed word for scripts, such as "mtu".
  Ranks ranks;         // The ranks at fault, if they are known.
  std::string problem;
  std::string remedy;

  const char* severity() const { return error ? "error" : "warning"; }
};

// Gathers findings, so that ranks with the same problem share one.
class FindingSet {
 public:
  void Add(const Ranks& ranks, bool error, const char* check, const std::string& problem,
           const std::string& remedy);
  // Each problem starts with the names of its ranks.
  std::vector<Finding> AsFindings(const Observations& observations) const;

 private:
  std::map<std::tuple<bool, std::string, std::string, std::string>, Ranks> ranks_of_;
};

// Returns text such as "node1 (ranks 0-3), node2 (rank 4)".
std::string NameRanks(const Observations& observations, const Ranks& ranks);

}  // namespace hccl::doctor
