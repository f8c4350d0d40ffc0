// What a rank's settings say about the network: a description, and a calibration.
#pragma once

#include <array>

#include "base/settings.h"
#include "topology/calibration.h"
#include "topology/description.h"

namespace hccl {

struct NetworkConfig {
  // Ranks compare these, so files may have different paths and spellings on each.
  struct Digests {
    uint64_t description = 0;
    uint64_t calibration = 0;
    std::array<char, 40> name{};  // The end of the description's.
  };

  Description description;
  Calibration calibration;
  Digests digests;
};

// An error names the setting.
StatusOr<NetworkConfig> ReadNetworkConfig(const Settings& settings);
// `first` is rank 0's.
Status CheckSameNetworkConfig(const NetworkConfig::Digests& first,
                              const NetworkConfig::Digests& other, int rank);
StatusOr<Fabric> FabricFor(const NetworkConfig& network_config,
                           std::span<const Location> locations);

}  // namespace hccl
