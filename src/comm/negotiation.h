// The peer info that ranks exchange at start-up, and the configuration that each of them derives
// from it. The derivation is deterministic, so all ranks get the same without further messages.
#pragma once

#include <array>
#include <vector>

#include "base/settings.h"
#include "comm/engine_count.h"
#include "compiler/cost_model.h"
#include "control/address.h"
#include "ir/share.h"
#include "topology/network_config.h"
#include "topology/topology.h"

namespace hccl {

// Ranks send it as it lies in memory.
struct PeerInfo {
  Location location;
  uint8_t transports = 0;  // Bits of those that the rank may and can use.
  // The settings that shape plans.
  bool reproducible = false;
  std::array<char, 32> algorithm{};
  NetworkConfig::Digests network_config;
  int32_t parent_rank = 0;    // In the communicator that this one is split from.
  Address address;            // Where it listens.
  int64_t rdma_megabits = 0;  // Of the ports that it may use, together.
  EngineBounds engines;

  bool OffersRdma() const {
    return (transports & (Bit(TransportKind::kVerbs) | Bit(TransportKind::kOfi))) != 0;
  }
};

// Returns an error that says why, if this rank cannot offer verbs or ofi.
Status CheckRdma(TransportKind kind, const Settings& settings);

// This rank's peer info, if its settings can be met. It listens on `address`.
StatusOr<PeerInfo> MakePeerInfo(const Settings& settings, const Address& address,
                                const NetworkConfig& network_config = {});

struct NegotiatedConfig {
  Topology topology;
  Profile profile;
  std::vector<uint8_t> transports;  // By rank.
  std::vector<Address> addresses;
  Sharing sharing;

  // These return the bits of the transports that both ranks can use, and the best of them.
  uint8_t TransportsBetween(int a, int b) const;
  TransportKind TransportBetween(int a, int b) const;
  // Returns the bits of the transports that `rank` needs for any of its peers.
  uint8_t TransportsOf(int rank) const;
};

// Makes a lane hold enough in flight for NICs that move `rate` bytes a second.
void WidenFor(int64_t rate, Target& target);

// Fails alike on all ranks, if their settings differ, the network config does not fit them, or some
// two of them have no transport. With a `parent`, they have their part of its fabric in place of a
// network config.
StatusOr<NegotiatedConfig> Negotiate(const std::vector<PeerInfo>& peer_infos,
                                     const NetworkConfig& network_config = {},
                                     const Topology* parent = nullptr);

}  // namespace hccl
