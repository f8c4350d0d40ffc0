// The first and the last stage of making a communicator. Between them the ranks meet: at a
// rendezvous, or through the communicator that they have.
#pragma once

#include <memory>

#include "comm/communicator.h"

namespace hccl {

using NewCommunicator = StatusOr<std::unique_ptr<Communicator>>;

// One process, ready to meet the others.
struct Arrival {
  Settings settings;
  Config config;
  std::unique_ptr<Session> session;
  Address address;
  NetworkConfig network_config;
  // A rank with a fault of its own still goes to the meeting, to tell the others.
  StatusOr<std::string> card = std::string();
};

struct Approach {
  int rank = 0;  // Only for messages, where the meeting decides the ranks.
  int ranks = 1;
  Meeting meeting;
  Status fault;
  // The communicator whose address it takes if there is no meeting, and part of whose network.
  const Communicator* parent = nullptr;
  bool reads_network_config = true;  // Whether it reads the description of the network.
};

StatusOr<Arrival> Arrive(const Approach& approach, const Config& config);

// It is still to be started. Without a `parent`, the network config gives its network.
NewCommunicator Assemble(Arrival arrival, int rank, const std::vector<Card>& cards,
                         const Communicator* parent);
// The same from a seating that includes this process.
NewCommunicator Assemble(Arrival arrival, const Seating& seating, const Communicator* parent);

}  // namespace hccl
