// A made-up host for tests, which hwloc builds from a description such as "package:2 core:4 pu:2".
#pragma once

#include <cstdlib>

#include "topology/machine.h"

namespace hccl::test {

inline Machine SyntheticMachine(const char* description) {
  setenv("HWLOC_SYNTHETIC", description, /*replace=*/1);
  Machine machine = Machine::WithDevices().value();
  unsetenv("HWLOC_SYNTHETIC");
  return machine;
}

}  // namespace hccl::test
