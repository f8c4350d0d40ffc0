// Credentials of MUNGE, the service by which Slurm's hosts prove to each other which user speaks.
// Its library is loaded at run time.
#pragma once

#include <string>

#include "base/status.h"

namespace hccl {

// A credential that holds `payload`, and that only this user can decode, on any host of the
// cluster.
StatusOr<std::string> EncodeWithMunge(const std::string& payload);
// It fails unless this user made the credential.
StatusOr<std::string> DecodeWithMunge(const std::string& credential);

}  // namespace hccl
