// The call that `hccl plan` and `hccl sim` are asked about.
#pragma once

#include <vector>

#include "cli/commands.h"
#include "compiler/profile.h"
#include "ir/collective.h"

namespace hccl {

std::vector<const char*> WireFormatNames();

// It refuses a tier without a lossy format.
StatusOr<WireFormat> ParseWireFormat(const WireOptions& options);

// Its options are resolved, so it is exact if no hop would be encoded.
StatusOr<Collective> ParseCall(const CallOptions& options, int rank, const Profile& profile);

// Says on standard error if the call is exact although the options ask for a format.
void NoteIfLeftExact(const WireOptions& options, const Collective& call);

}  // namespace hccl
