#include "comm/call_options.h"

#include <cstring>

namespace hccl {

StatusOr<CollectiveOptions> OptionsOf(const hcclCollConfig_t& config, const Collective& call,
                                      const Profile& profile) {
  if (config.size < sizeof(hcclCollConfig_t)) {
    return Error(hcclInvalidArgument, "the config was not made with HCCL_COLLCONFIG_INITIALIZER");
  }
  // A C caller may have stored any number there.
  unsigned wire = 0;
  static_assert(sizeof(wire) == sizeof(config.wire));
  std::memcpy(&wire, &config.wire, sizeof(wire));
  if (wire >= kWireFormats.size()) {
    return Error(hcclInvalidArgument, "%d is not a wire format", static_cast<int>(wire));
  }
  const auto text = [](const char* given) { return given != nullptr ? given : ""; };
  return ParseOptions(text(config.algorithm), static_cast<WireFormat>(wire), text(config.wireTier),
                      call, profile);
}

}  // namespace hccl
