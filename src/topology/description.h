// The network that HCCL_TOPOLOGY describes, before a job's ranks are placed in it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "topology/fabric.h"
#include "topology/location.h"

namespace hccl {

inline constexpr int kMaxDescribedRanks = 1 << 19;
inline constexpr int kMaxLinkCount = 4096;

// Names of ranks, hosts or groups, in lower case, and what each belongs to.
using GroupByMember = std::map<std::string, int>;

// How a tier groups its members: by host, by `size`, by name, or else all in one.
struct TierRule : TierSpec {
  int size = 0;
  std::vector<std::string> names;
  GroupByMember group_of;
};

// One of a preset's figures.
struct Figure {
  std::string text;
  bool published = false;
};

struct Description {
  std::string name;     // Empty if nothing is described.
  int ranks = 0;        // 0 if it fits any number.
  int usual_ranks = 0;  // If it fits any number, tools show it with this many ranks.
  std::vector<TierRule> tiers;
  // A torus has one tier, for its links. That tier's `group_of` gives the node of each rank or
  // host, if they are not in order.
  std::optional<Grid> grid;
  bool names_hosts = false;  // Whether a torus lists its nodes by host name, not by rank.
  std::vector<Figure> figures;
};

// A shape, a preset or a file's path. Empty text describes nothing.
StatusOr<Description> ReadDescription(absl::string_view text);

// Descriptions that mean the same have the same digest, however they were written.
uint64_t Digest(const Description& description);

// Puts ranks where the description says, or where discovery does if it is empty. Ranks that are
// some of a launcher's job get their part of a description of that job. An error names what does
// not fit.
StatusOr<Fabric> Place(const Description& description, std::span<const Location> locations);

// Locations for a job that is not running: `ranks_per_host` on each host, on the hosts that the
// description names if it does. Either number may be 0, to take it from the description.
StatusOr<std::vector<Location>> SyntheticLocations(const Description& description, int ranks,
                                                   int ranks_per_host);

// The tier of discovered hosts, with links that are still unknown.
TierRule HostTier();

}  // namespace hccl
