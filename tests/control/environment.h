// Keeps the launcher and the settings of whoever runs the tests out of them.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <string>
#include <vector>

namespace hccl {

inline void ClearJobVariables() {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) entries.emplace_back(*entry);
  for (const std::string& entry : entries) {
    for (const char* prefix : {"HCCL_", "NCCL_", "OMPI_", "PMI", "MPI_", "SLURM", "MASTER_",
                               "PALS_", "KUBERNETES_", "JOB_COMPLETION_INDEX=", "TORCHELASTIC_",
                               "RANK=", "WORLD_SIZE=", "LOCAL_RANK=", "LOCAL_WORLD_SIZE="}) {
      if (entry.starts_with(prefix)) unsetenv(entry.substr(0, entry.find('=')).c_str());
    }
  }
}

// Sets each "NAME=value".
inline void SetVariables(const std::vector<std::string>& entries) {
  for (const std::string& entry : entries) {
    const size_t equals = entry.find('=');
    setenv(entry.substr(0, equals).c_str(), entry.substr(equals + 1).c_str(), 1);
  }
}

}  // namespace hccl
