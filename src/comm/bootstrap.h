// The first and the last stage of making a communicator. Between them the ranks exchange their peer
// info, through a rendezvous or through the communicator that they already have.
#pragma once

#include <memory>

#include "comm/communicator.h"

namespace hccl {

using NewCommunicator = StatusOr<std::unique_ptr<Communicator>>;

// What one process has prepared before it contacts the others.
struct Bootstrap {
  Settings settings;
  Config config;
  std::unique_ptr<Session> session;
  Address address;
  NetworkConfig network_config;
  // This holds an error if the rank cannot start. It still joins, to tell the others.
  StatusOr<std::string> peer_info = std::string();
};

struct BootstrapOptions {
  int rank = 0;  // If a reconfiguration decides the ranks, this is used only in error messages.
  int ranks = 1;
  RendezvousId rendezvous_id;
  Status fault;
  // The new communicator takes its part of this one's network, and its address if there is no
  // rendezvous.
  const Communicator* parent = nullptr;
  bool reads_network_config = true;  // Whether it reads the description of the network.
};

StatusOr<Bootstrap> BeginBootstrap(const BootstrapOptions& options, const Config& config);

// Returns a communicator that is still to be started. Without a `parent`, the survey gives its
// network.
NewCommunicator Assemble(Bootstrap bootstrap, int rank, const std::vector<PeerInfo>& peer_infos,
                         const Communicator* parent);
// This overload takes the ranks from a membership that includes this process.
NewCommunicator Assemble(Bootstrap bootstrap, const Membership& membership,
                         const Communicator* parent);

}  // namespace hccl
