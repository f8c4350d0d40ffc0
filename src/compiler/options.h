// What a caller asks of one call: an algorithm, and a wire format.
#pragma once

#include "absl/strings/string_view.h"
#include "compiler/profile.h"

namespace hccl {

// Empty names ask for nothing. It fails if the call, whose type and operation must be set, cannot
// be served so. Equal requests give equal options, however they are spelled.
StatusOr<CollectiveOptions> ParseOptions(absl::string_view algorithm, WireFormat wire,
                                         absl::string_view tier, const Collective& call,
                                         const Profile& profile);

// The call as it is selected, compiled and priced on this network. Its wire tier is the first one
// that is encoded, or 0 if all hops are. If none would be, its format is exact.
Collective ResolveOptions(Collective call, const Profile& profile);

// The same for a fabric whose ranks do not all share memory.
CollectiveOptions ResolveOptions(CollectiveOptions options, const Fabric& fabric);

// The name that CollectiveOptions::algorithm stands for, which is not 0.
const char* AlgorithmNamed(const CollectiveOptions& options);

}  // namespace hccl
