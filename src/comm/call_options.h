// Checks an hcclCollConfig_t against a call and its communicator.
#pragma once

#include "compiler/profile.h"
#include "hccl/hccl.h"

namespace hccl {

// The call's type and operation must be set. Equal requests give equal options, however spelled.
StatusOr<CollectiveOptions> OptionsOf(const hcclCollConfig_t& config, const Collective& call,
                                      const Profile& profile);

}  // namespace hccl
