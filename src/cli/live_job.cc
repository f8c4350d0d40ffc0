#include "cli/live_job.h"

#include "cli/status_of.h"
#include "comm/negotiation.h"
#include "control/own_address.h"

namespace hccl {

StatusOr<std::unique_ptr<LiveJob>> LiveJob::Join() {
  std::unique_ptr<LiveJob> job(new LiveJob);
  HCCL_RETURN_IF_ERROR(job->Start());
  return job;
}

LiveJob::~LiveJob() {
  if (comm_ != nullptr) hcclCommDestroy(comm_);
}

// The public API does not expose the agreed topology, so the ranks repeat that agreement here.
Status LiveJob::Start() {
  HCCL_RETURN_IF_ERROR(StatusOf(hcclCommInitFromEnv(&comm_)));
  int ranks = 0;
  HCCL_RETURN_IF_ERROR(StatusOf(hcclCommCount(comm_, &ranks)));
  HCCL_RETURN_IF_ERROR(StatusOf(hcclCommUserRank(comm_, &rank_)));
  HCCL_ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
  HCCL_ASSIGN_OR_RETURN(const NetworkConfig network_config, ReadNetworkConfig(settings));
  HCCL_ASSIGN_OR_RETURN(
      const PeerInfo peer_info,
      MakePeerInfo(settings, InterfaceAddress(settings).value_or(Address()), network_config));
  std::vector<PeerInfo> peer_infos(ranks);
  HCCL_RETURN_IF_ERROR(StatusOf(
      hcclAllGather(&peer_info, peer_infos.data(), sizeof(peer_info), hcclUint8, comm_, nullptr)));
  HCCL_ASSIGN_OR_RETURN(const NegotiatedConfig negotiated, Negotiate(peer_infos, network_config));
  for (const PeerInfo& each : peer_infos) locations_.push_back(each.location);
  network_ = {network_config.description, negotiated.profile};
  return OkStatus();
}

}  // namespace hccl
