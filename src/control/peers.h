// The ranks of a communicator, as the control plane knows them.
#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "control/message.h"

namespace hccl {

// Until a recovered communicator has started, its ranks also need a quorum of the last one that
// did, which this describes. See control/quorum.h.
struct JointQuorum {
  // This counts the earlier communicator's ranks that might go on by themselves.
  int32_t absent = 0;
  bool loses_ties = false;
  std::vector<int32_t> newcomers;  // These ranks were spares of the earlier communicator.

  bool IsNewcomer(int rank) const {
    return std::count(newcomers.begin(), newcomers.end(), rank) > 0;
  }
  auto Fields() { return std::tie(absent, loses_ties, newcomers); }
};

struct Peers {
  int rank = -1;
  std::vector<Contact> contacts;  // By rank. Empty until all have met.
  // The high half counts the reconfigurations that have led to the communicator. The low half tells
  // it from one that a rival leader has made of some of the same processes.
  uint64_t generation = 0;
  std::vector<Contact> spares;
  // By rank, this is its rank at the start of the job. A spare inherits that of the rank it
  // replaces.
  std::vector<int32_t> places;
  int32_t place_count = 0;
  JointQuorum joint_quorum;
  // This counts the consecutive earlier communicators that failed early and were replaced with the
  // same ranks.
  int32_t futile_recoveries = 0;
};

}  // namespace hccl
