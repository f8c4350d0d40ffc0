// Gives every rank of `hccl doctor` what each has found.
#pragma once

#include <string>
#include <vector>

#include "cli/doctor/facts.h"
#include "hccl/hccl.h"

namespace hccl::doctor {

// All ranks call it, and it returns the value of each. T is Facts, Measurement or std::string.
template <typename T>
StatusOr<std::vector<T>> ShareAmong(hcclComm_t comm, const T& mine);

}  // namespace hccl::doctor
