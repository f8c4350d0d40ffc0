// Bounds from cuts: what must cross between some ranks and the rest, over the links that do.
#include <algorithm>

#include "compiler/sim/simulate.h"

namespace hccl {
namespace {

struct Cut {
  double inside;  // Ranks.
  double rate;    // Bytes a second, each way.
  bool has_root;
};

// In blocks, in the direction that has more.
double MustCross(Kind kind, const Cut& cut, double ranks) {
  switch (kind) {
    case Kind::kAllGather:
    case Kind::kReduceScatter:
      return std::max(cut.inside, ranks - cut.inside);
    case Kind::kAllToAll:
      return cut.inside * (ranks - cut.inside);
    case Kind::kGather:
    case Kind::kScatter:
      return cut.has_root ? ranks - cut.inside : cut.inside;
    default:
      return 1;
  }
}

// Seconds for a block of one byte.
double AroundGroups(const Collective& call, const Routes& routes, int tier) {
  const Fabric& fabric = routes.fabric();
  const std::vector<Interval> groups = fabric.Groups(tier);
  if (groups.size() == 1) return 0;
  double bound = 0;
  double all_rates = 0;
  for (const Interval& group : groups) {
    const Cut cut = {static_cast<double>(group.size),
                     static_cast<double>(routes.RateOutOf(tier, group.begin)),
                     group.Has(fabric.PositionOf(call.root))};
    bound = std::max(bound, MustCross(call.kind, cut, fabric.ranks()) / cut.rate);
    all_rates += cut.rate;
  }
  // Each element needs a message from all groups but one before any has the sum, and as many after.
  const double sends = 2 * (static_cast<double>(groups.size()) - 1);
  return call.kind == Kind::kAllReduce ? std::max(bound, sends / all_rates) : bound;
}

double AcrossAxis(const Collective& call, const Fabric& fabric, int axis) {
  const Grid& grid = *fabric.grid();
  const LinkSpec& link = fabric.tiers()[0].link;
  const int half = grid.extents[axis] / 2;
  const auto is_inside = [&](int rank) {
    return grid.CoordinateOf(fabric.NodeOf(rank), axis) < half;
  };
  const auto inside = std::count_if(fabric.order().begin(), fabric.order().end(), is_inside);
  if (inside == 0 || inside == fabric.ranks()) return 0;
  const int lines = grid.nodes() / grid.extents[axis];
  const double rate =
      static_cast<double>(link.bandwidth) * link.count * lines * (grid.wraps ? 2 : 1);
  return MustCross(call.kind, {static_cast<double>(inside), rate, is_inside(call.root)},
                   fabric.ranks()) /
         rate;
}

}  // namespace

double LowerBoundPs(const Collective& call, const Routes& routes) {
  const Fabric& fabric = routes.fabric();
  double bound = 0;
  for (int tier = -1; tier + 1 < std::ssize(fabric.tiers()); ++tier) {
    bound = std::max(bound, AroundGroups(call, routes, tier));
  }
  for (int axis = 0; fabric.grid() && axis < fabric.grid()->axes(); ++axis) {
    bound = std::max(bound, AcrossAxis(call, fabric, axis));
  }
  // Any cut may be crossed on the way to an encoded tier, so all count the encoded bytes.
  const auto grain_bytes =
      static_cast<double>(BytesOf(call, {.encoded = Encodes(call)}, GrainOf(call)));
  return bound * 1e12 * (static_cast<double>(call.count) * grain_bytes / GrainOf(call));
}

double BusBytes(const Collective& call, int ranks) {
  const auto block = static_cast<double>(call.count * SizeOf(call.type));
  if (call.kind == Kind::kAllReduce) return block * 2 * (ranks - 1) / ranks;
  const BlockCounts blocks = BlocksOf(call, call.root, ranks);
  return std::max(blocks.input, blocks.output) > 1 ? block * (ranks - 1) : block;
}

}  // namespace hccl
