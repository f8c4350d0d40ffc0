// Reads this rank's facts from its environment, limits and devices.
#pragma once

#include <string>
#include <vector>

#include "cli/doctor/facts.h"

namespace hccl::doctor {

// Where the settings name no interface, there is no TCP rail yet: that depends on the job. Adds to
// `unusable` the names of the settings that would stop this rank from starting.
Facts ReadHostFacts(std::vector<std::string>& unusable);

// Returns the interface on which this process's communicator listens, or empty text.
std::string InterfaceInUse();
// Returns the interface that a job across hosts would most likely use.
std::string LikeliestInterface();

Rail TcpRail(const std::string& interface);

}  // namespace hccl::doctor
