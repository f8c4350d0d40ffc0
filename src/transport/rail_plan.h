// What a network transport is told of its rank's place, so that it can choose NICs for each peer.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "base/ip_address.h"
#include "base/listening.h"

namespace hccl {

struct TcpInterface {
  std::string name;
  IpAddress address{};
  int64_t megabits = 0;         // The speed in Mb/s, or 0 if unknown.
  bool control = false;         // The rank listens for its peers here.
  bool only_for_tiers = false;  // HCCL_TIER_NICS names it, and HCCL_SOCKET_IFNAME does not.
};

struct RailPlan {
  int rank = 0;
  // The process's place among its job's on this host, which is the same in all its communicators.
  int local_rank = 0;
  // The shared lane has this many times the slots of another.
  int shared_windows = 1;
  // Each of the communicator's workers has a transport, and they divide the budgets of memory.
  size_t workers = 1;
  // The memlock limit, of which the buffers that are registered in advance take only a part.
  size_t pinnable_bytes = SIZE_MAX;
  // The interfaces that TCP may use. With none, a link uses only the socket that it is given.
  std::vector<TcpInterface> interfaces;
  PortChoice ports;
  // The names of the NICs that serve a peer's tier, with commas between, or empty for any.
  std::function<std::string(int peer)> nics_for;
  // How far a NIC is from the rank's GPU or CPUs, or -1 if that is not known.
  std::function<int(const std::string& nic)> distance;
  // A simulation gives its own clock here, by which links then time their round trips.
  std::function<int64_t()> simulated_ns;
};

}  // namespace hccl
