// Finds the RDMA ports that can carry links, and the address to use on each.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/settings.h"
#include "transport/rails/rail.h"
#include "transport/transports.h"
#include "transport/verbs/library.h"

namespace hccl::verbs {

struct Partition {
  uint16_t index = 0;
  uint16_t key = 0;  // 0 if it could not be read.
};

struct Port {
  std::string name;  // "mlx5_0:1".
  std::string device;
  // Each port opens its own context, to get its own async events.
  std::shared_ptr<ibv_context> context;
  uint8_t number = 0;
  ibv_device_attr limits{};
  ibv_port_attr attributes{};
  uint32_t extended_speed = 0;  // The attributes' active_speed_ex, which older headers lack.
  ibv_gid_entry gid{};
  Partition partition;
  int bond_members = 1;

  bool roce() const { return attributes.link_layer == IBV_LINK_LAYER_ETHERNET; }
  int64_t megabits() const;
};

// The active ports that the settings allow, in libibverbs's order. If there is none, the error
// says what is wrong with each.
StatusOr<std::vector<Port>> FindPorts(const Library& library, const Settings& settings);
// Implements ListRdmaPorts.
StatusOr<std::vector<RdmaPort>> ListPorts(const Library& library, const Settings& settings);

// Reads the port anew, and fails unless it is active. After an outage its address may be at another
// index, and its LID and MTU may have changed.
Status Refresh(const Library& library, Port& port);

rails::Nic NicOf(const Port& port, const Settings& settings);

// "rxe0:1 RoCE v2, GID 1 (10.0.0.1), MTU 4096".
std::string Describe(const Port& port);
std::string FormatGid(const ibv_gid& gid);

}  // namespace hccl::verbs
