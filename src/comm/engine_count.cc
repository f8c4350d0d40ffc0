#include "comm/engine_count.h"

#include <sys/resource.h>

#include <algorithm>

namespace hccl {
namespace {

// That many cores reduce as fast as a NIC or a package's memory delivers, and each costs links.
constexpr rlim_t kMostByDefault = 8;
// Each engine has a socket for each peer. The limit must last for this many communicators.
constexpr rlim_t kCommunicatorsExpected = 32;

rlim_t SoftLimitOf(int resource) {
  rlimit limit{};
  return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : 0;
}

}  // namespace

int EngineBounds::Count(const Topology& topology, int rank) const {
  return least >= most ? least : std::clamp(topology.SpareCores(rank), least, most);
}

EngineBounds BoundsOfEngines(const Settings& settings, int ranks, bool offers_rdma, int inherited) {
  // In host mode the caller alone runs a call.
  if (settings.mode == Mode::kHost) return {};
  if (settings.engines > 0) return {settings.engines, settings.engines};
  // Each engine pins buffers of its own, and registers the user's again.
  if (offers_rdma && SoftLimitOf(RLIMIT_MEMLOCK) != RLIM_INFINITY) return {};
  const rlim_t by_descriptors =
      SoftLimitOf(RLIMIT_NOFILE) / kCommunicatorsExpected / std::max(ranks, 1);
  const rlim_t most = inherited > 0 ? inherited : kMostByDefault;
  return {.most = static_cast<int32_t>(std::clamp<rlim_t>(by_descriptors, 1, most))};
}

}  // namespace hccl
