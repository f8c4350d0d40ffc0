#include "cli/network.h"

#include <bit>

#include "cli/options.h"
#include "topology/network_config.h"

namespace hccl {
namespace {

constexpr int kUsualRanks = 8;

StatusOr<int> CountOr(const char* option, const std::optional<std::string>& text, int usual) {
  return text ? ParseInt(option, *text, 1, kMaxDescribedRanks) : usual;
}

bool HasHosts(const Description& description) {
  return description.names_hosts || (description.tiers.size() > 1 && description.tiers[0].is_host);
}

// The description and the rank count came from the user, so a mismatch is a usage error.
Status AsUsageError(const Status& status) {
  return MakeError(hcclInvalidArgument, std::string(status.message()));
}

}  // namespace

StatusOr<Network> SyntheticNetwork(const NetworkOptions& options, bool obey_hccl_algo) {
  HCCL_ASSIGN_OR_RETURN(Settings settings, ReadSettings());
  if (!obey_hccl_algo) settings.algorithm.clear();
  NetworkConfig config;
  HCCL_ASSIGN_OR_RETURN(config.description,
                        ForOption(options.topology ? "--topology" : "HCCL_TOPOLOGY",
                                  ReadDescription(options.topology.value_or(settings.topology))));
  HCCL_ASSIGN_OR_RETURN(
      config.calibration,
      ForOption(options.calibration ? "--calibration" : "HCCL_CALIBRATION",
                ReadCalibration(options.calibration.value_or(settings.calibration))));
  const bool described = !config.description.name.empty();

  std::optional<TransportKind> transport;
  if (options.transport) {
    HCCL_ASSIGN_OR_RETURN(
        transport, ParseEnum<TransportKind>("--transport", *options.transport, kTransportNames));
  }
  HCCL_ASSIGN_OR_RETURN(const int ranks,
                        CountOr("--ranks", options.ranks, described ? 0 : kUsualRanks));
  HCCL_ASSIGN_OR_RETURN(int per_host, CountOr("--ranks-per-host", options.ranks_per_host, 0));
  if (!transport && (settings.transports != 0 || !described)) {
    unsigned allowed = settings.AllowedTransports();
    if ((described || (per_host != 0 && per_host < ranks)) && allowed != Bit(TransportKind::kShm)) {
      allowed &= ~Bit(TransportKind::kShm);
    }
    transport = static_cast<TransportKind>(std::countr_zero(allowed));
  }
  const bool on_shm = transport == TransportKind::kShm;
  if (on_shm && per_host == 0 && !HasHosts(config.description)) per_host = kMaxDescribedRanks;

  HCCL_ASSIGN_OR_RETURN(const auto locations,
                        SyntheticLocations(config.description, ranks, per_host));
  if (on_shm && locations.back().host != 0) {
    return Error(hcclInvalidArgument,
                 "%s allows only shm, which cannot join ranks on %d hosts; name the transport "
                 "between hosts, and those within one use shm",
                 options.transport ? "--transport" : "HCCL_TRANSPORT", locations.back().host + 1);
  }
  StatusOr<Fabric> fabric = Place(config.description, locations);
  if (!fabric.ok()) return AsUsageError(fabric.status());
  if (const Status fits = Calibrate(config.calibration, *fabric); !fits.ok()) {
    return AsUsageError(fits);
  }
  HCCL_ASSIGN_OR_RETURN(Profile profile, MakeProfile(*std::move(fabric), locations.back().host == 0,
                                                     transport, /*crowded=*/false, settings));
  return Network{std::move(config.description), std::move(profile)};
}

}  // namespace hccl
