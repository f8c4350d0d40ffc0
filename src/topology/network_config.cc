#include "topology/network_config.h"

namespace hccl {

StatusOr<NetworkConfig> ReadNetworkConfig(const Settings& settings) {
  StatusOr<Description> description = ReadDescription(settings.topology);
  if (!description.ok()) return WithContext(description.status(), "HCCL_TOPOLOGY");
  StatusOr<Calibration> calibration = ReadCalibration(settings.calibration);
  if (!calibration.ok()) return WithContext(calibration.status(), "HCCL_CALIBRATION");
  NetworkConfig::Digests digests = {Digest(*description), Digest(*calibration)};
  const std::string& name = description->name;
  const size_t shown = std::min(name.size(), digests.name.size() - 1);
  name.copy(digests.name.data(), shown, name.size() - shown);
  return NetworkConfig{*std::move(description), *std::move(calibration), digests};
}

Status CheckSameNetworkConfig(const NetworkConfig::Digests& first,
                              const NetworkConfig::Digests& other, int rank) {
  if (first.description != other.description) {
    return Error(hcclInvalidUsage,
                 "HCCL_TOPOLOGY describes one network on rank 0 (\"%s\") and another on rank %d "
                 "(\"%s\"); give all ranks the same",
                 first.name.data(), rank, other.name.data());
  }
  if (first.calibration != other.calibration) {
    return Error(hcclInvalidUsage,
                 "HCCL_CALIBRATION gives rank 0 and rank %d different figures; give all ranks the "
                 "same file",
                 rank);
  }
  return OkStatus();
}

StatusOr<Fabric> FabricFor(const NetworkConfig& network_config,
                           std::span<const Location> locations) {
  StatusOr<Fabric> fabric = Place(network_config.description, locations);
  if (!fabric.ok()) return WithContext(fabric.status(), "HCCL_TOPOLOGY");
  HCCL_RETURN_IF_ERROR(
      WithContext(Calibrate(network_config.calibration, *fabric), "HCCL_CALIBRATION"));
  return fabric;
}

}  // namespace hccl
