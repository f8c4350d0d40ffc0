// Makes each kind of transport.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/settings.h"
#include "transport/link.h"
#include "transport/rail_plan.h"

struct sockaddr;

namespace hccl {

StatusOr<std::unique_ptr<Transport>> MakeShmTransport(const LinkShape& shape);
StatusOr<std::unique_ptr<Transport>> MakeTcpTransport(const LinkShape& shape,
                                                      const Settings& settings = DefaultSettings(),
                                                      const RailPlan& plan = {});
// The interface of the `control` address, and then the others that `filter` or `tier_nics` names.
StatusOr<std::vector<TcpInterface>> FindInterfaces(const sockaddr* control,
                                                   const std::string& filter,
                                                   const std::string& tier_nics);
// Fails, and says why, where there is no libibverbs or no usable port.
StatusOr<std::unique_ptr<Transport>> MakeVerbsTransport(const LinkShape& shape,
                                                        const Settings& settings,
                                                        const RailPlan& plan = {});

// Fails, and says why, where there is no libfabric or no provider that suits.
StatusOr<std::unique_ptr<Transport>> MakeOfiTransport(const LinkShape& shape,
                                                      const Settings& settings,
                                                      const RailPlan& plan = {});
// Whether the user asks for libfabric, or the host has a NIC that needs it.
bool IsOfiWanted(const Settings& settings);
// Names the provider and the domain that would be used, or fails as MakeOfiTransport would.
StatusOr<std::string> DescribeOfiProvider(const Settings& settings);

// A lane on which a rank receives what it sends.
StatusOr<std::shared_ptr<Lane>> MakeSelfLane(const LinkShape& shape);

struct RdmaPort {
  std::string device;
  int port = 0;            // 0 if the device as a whole cannot be used.
  std::string state;       // "active", "down", "initializing" or "armed".
  std::string link_layer;  // "Ethernet" or "InfiniBand".
  int64_t megabits = 0;    // The speed in Mb/s, or 0 if unknown.
  int mtu = 0;             // The active MTU, in bytes.
  int gid_index = -1;      // The index of the GID that would be used, or -1.
  std::string gid;
  std::string fault;  // Why it cannot be used, such as "is not active". Empty if it can.
  int largest_mtu = 0;
  int roce_version = 0;   // The GID's RoCE version, or 0.
  std::string interface;  // On RoCE, the interface that the GID belongs to.
  std::string firmware;
};
// Every port that HCCL_IB_HCA allows, usable or not. Fails if there is no libibverbs or no device.
StatusOr<std::vector<RdmaPort>> ListRdmaPorts(const Settings& settings);

// One line for each usable RDMA port that the settings allow.
// Fails as MakeVerbsTransport would if there is none.
StatusOr<std::vector<std::string>> DescribeVerbsPorts(const Settings& settings);

}  // namespace hccl
