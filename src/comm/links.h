// Chooses what carries one rank's links.
#pragma once

#include "comm/negotiation.h"
#include "transport/link_set.h"
#include "transport/rail_plan.h"

namespace hccl {

// What HCCL_TIER_NICS gives each of the fabric's tiers: names with commas between, or nothing.
StatusOr<std::vector<std::string>> NicsOfTiers(const std::string& setting, const Fabric& fabric);

// TCP's interfaces are not in it.
StatusOr<RailPlan> PlanRails(const NegotiatedConfig& negotiated, int rank,
                             const Settings& settings);

// `agreement` and `settings` must last until the links are closed. `timeout` gives that of
// operations, which the user may change at any time. A worker that `may_stay_idle` makes only the
// transports that need memory registered, and the others when it first links.
Status PrepareLinks(LinkSet& links, const NegotiatedConfig& negotiated, int rank,
                    const Settings& settings,
                    const std::function<std::chrono::milliseconds()>& timeout, bool may_stay_idle);

}  // namespace hccl
