// Turns what `hccl doctor` has learnt into findings. It looks at nothing else.
#pragma once

#include <vector>

#include "cli/doctor/finding.h"

namespace hccl::doctor {

// Errors come first. With a `min_bandwidth` of 0, a rail is slow only by comparison with similar
// rails.
std::vector<Finding> Diagnose(const Observations& observations, double min_bandwidth = 0);

// Returns, for each measurement, the bandwidth below which it counts as slow.
std::vector<double> SlowBelow(const Observations& observations, double min_bandwidth);

// These are the steps of Diagnose.
void CheckRanks(const Observations& observations, FindingSet& found);
void CompareRanks(const Observations& observations, FindingSet& found);
std::vector<Finding> CheckMeasurements(const Observations& observations, double min_bandwidth);

}  // namespace hccl::doctor
