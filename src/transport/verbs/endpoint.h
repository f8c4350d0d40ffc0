// What one end of a path tells the other, so that their queue pairs can connect.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "transport/rails/link_params.h"

namespace hccl::verbs {

struct Endpoint {
  ibv_gid gid;
  uint32_t queue_pair;  // 0 in a greeting that offers no path.
  uint32_t first_psn;
  uint16_t lid;
  uint8_t mtu;           // An ibv_mtu.
  uint8_t reads_served;  // How many RDMA READs this end can answer at once.
  uint16_t needs_global_route;
  uint16_t partition_key;
};
static_assert(sizeof(Endpoint) == sizeof(rails::PrivateData));

}  // namespace hccl::verbs
