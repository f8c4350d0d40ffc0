// Warns of TCP between hosts where RDMA could be expected. It is only slow, so nothing else would
// tell the user. The connector warns of a link that tries RDMA and then falls back.
#pragma once

#include <string>

#include "comm/negotiation.h"

namespace hccl {

// A process gives each reason once. A rank knows only its own reasons, so one that lacks a
// transport that its peer offers always gives them.
void WarnOfTcp(const NegotiatedConfig& negotiated, int rank, const Settings& settings,
               const std::string& sysfs = "/sys");

}  // namespace hccl
