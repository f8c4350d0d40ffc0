// What `hccl doctor` prints.
#pragma once

#include <string>
#include <vector>

#include "cli/doctor/finding.h"

namespace hccl::doctor {

std::string ReportAsText(const Observations& observations, const std::vector<Finding>& findings);
std::string ReportAsJson(const Observations& observations, const std::vector<Finding>& findings);

}  // namespace hccl::doctor
