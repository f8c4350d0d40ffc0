// Collectives on a torus or mesh, which talk to neighbours only. The data is cut into shares that
// run side by side. Each share works along one axis after another, with rings or lines. Shares
// start on different axes and go in both directions, which keeps every port busy.
#include <numeric>
#include <optional>

#include "algos/catalog.h"
#include "algos/phases.h"
#include "algos/tiers.h"

namespace hccl {
namespace torus {
namespace {

// A pair of shares, one in each direction, for each entry: the axis on which it starts.
using FirstAxes = std::vector<int>;

int AxesOf(const Box& box) { return static_cast<int>(box.axes().size()); }

// The first axis of a reduce-scatter carries the most. Where extents differ widely, it evens out
// the load to start more shares on some axes than on others.
FirstAxes Balance(const Box& box) {
  constexpr int kMostPairs = std::min(6, kChannels / 2);
  constexpr int kScale = 60;  // Every number of pairs divides it, so loads stay exact.
  const int axes = AxesOf(box);
  const auto load_of = [&](const FirstAxes& pairs) {
    std::array<int64_t, kMaxAxes> load{};
    for (const int first : pairs) {
      for (int turn = 0, cells = box.size(); turn < axes; ++turn) {
        const Box::Axis& axis = box.axes()[(first + turn) % axes];
        cells /= axis.extent;
        load[(first + turn) % axes] += int64_t{cells} * (axis.extent - 1) * (axis.wraps ? 1 : 2);
      }
    }
    return *std::max_element(load.begin(), load.end()) * kScale / std::ssize(pairs);
  };
  FirstAxes best(std::max(axes, 1));
  std::iota(best.begin(), best.end(), 0);
  for (FirstAxes pairs = best; std::ssize(pairs) < kMostPairs;) {
    FirstAxes next;
    for (int axis = 0; axis < std::max(axes, 1); ++axis) {
      FirstAxes more = pairs;
      more.push_back(axis);
      if (next.empty() || load_of(more) < load_of(next)) next = more;
    }
    pairs = next;
    // More shares are more messages, so they must gain something.
    if (load_of(pairs) * 21 < load_of(best) * 20) best = pairs;
  }
  return best;
}

FirstAxes PairsFor(Kind kind, const Box& box) {
  if (kind != Kind::kAllToAll) return Balance(box);
  FirstAxes each(std::max(AxesOf(box), 1));
  std::iota(each.begin(), each.end(), 0);
  return each;
}

// How far an alltoall's blocks go forwards.
int Reach(const Box::Axis& axis) { return axis.wraps ? axis.extent / 2 : axis.extent - 1; }

// The two shares of a pair need a channel each unless they always send to different neighbours.
Division DivisionFor(Kind kind, const Box& box) {
  const int pairs = static_cast<int>(PairsFor(kind, box).size());
  Division division = {2 * pairs * (kind == Kind::kAllReduce ? box.size() : 1), 1, pairs};
  for (const Box::Axis& axis : box.axes()) {
    const int parcels = kind == Kind::kAllToAll ? Reach(axis) : 1;
    division.widest = std::max(division.widest, box.size() / axis.extent * parcels);
    if (kind == Kind::kAllToAll || !axis.wraps || axis.extent == 2) division.channels = 2 * pairs;
  }
  return division;
}

// One share of one rank's data: a cell for each rank. In allreduce a cell is a part, and they are
// ordered by the share's first axis, then by its second. Otherwise it is a block, and they keep the
// box's order, within messages too, so that most copies move long runs of them.
class Share {
 public:
  Share(Schedule& s, const Box& box, int rank, int first_axis, int index)
      : s_(s), box_(box), rank_(rank), index_(index) {
    for (int turn = 0; turn < AxesOf(box); ++turn)
      axes_.push_back((first_axis + turn) % AxesOf(box));
  }

  void AllReduce() {
    Chunks sum = s_.Input().Parts(index_ * box_.size(), box_.size());
    const Chunks output = s_.Output().Parts(index_ * box_.size(), box_.size());
    if (axes_.empty()) s_.Copy(sum, output);
    for (const int axis : axes_) {
      // A batch ends on the axis on which the next one starts.
      if (axis != axes_[0] && axis == axes_[1]) Align();
      const int cells = sum.parts / ExtentOf(axis);
      const auto piece = [&](int rank) {
        return sum.Parts(box_.CoordinateOf(rank, axis) * cells, cells);
      };
      const Chunks next = cells == 1 ? output.Parts(PartOf(rank_)) : s_.Partial(piece(rank_));
      SumAlong(axis, piece, next);
      sum = next;
    }
    int cells = 1;
    for (auto axis = axes_.rbegin(); axis != axes_.rend(); ++axis) {
      if (*axis == axes_[0]) Align();
      GatherAlong(*axis,
                  [&](int rank) { return output.Parts(PartOf(rank) / cells * cells, cells); });
      cells *= ExtentOf(*axis);
    }
  }

  void ReduceScatter() {
    const Chunks result = s_.Output().Parts(index_);
    std::vector<Chunks> held = BlocksIn(s_.Input());
    if (axes_.empty()) s_.Copy(held[0], result);
    for (size_t turn = 0; turn < axes_.size(); ++turn) {
      if (turn < 2) Align();
      const int axis = axes_[turn];
      const Planes planes = PlanesAt(turn);
      const auto piece = [&](int rank) {
        return Pack(s_, planes.Read(held, box_.CoordinateOf(rank, axis)));
      };
      const Chunks sum = planes.cells == 1 ? result : s_.Partial(result.Blocks(0, planes.cells));
      SumAlong(axis, piece, sum);
      held = EachBlock(sum);
    }
  }

  void AllGather() {
    const std::vector<Chunks> blocks = BlocksIn(s_.Output());
    std::vector<Chunks> held = {s_.Input().Parts(index_)};
    for (size_t turn = axes_.size(); turn-- > 0;) {
      const int axis = axes_[turn];
      const Planes planes = PlanesAt(turn);
      Chunks all = s_.Output().Parts(index_).Blocks(0, planes.extent * planes.cells);
      // A share that could do without the copy would fall out of step with the others.
      if (axes_.size() > 1 || EachBlock(all) != blocks) all = s_.Temporary(all);
      const auto piece = [&](int rank) {
        return all.Blocks(box_.CoordinateOf(rank, axis) * planes.cells, planes.cells);
      };
      CopyBlocks(s_, held, EachBlock(piece(rank_)));
      if (turn == 0 || turn + 1 == axes_.size()) Align();
      GatherAlong(axis, piece);
      held.resize(all.blocks);
      for (int at = 0; at < planes.extent; ++at) {
        planes.Write(held, at, all.Blocks(at * planes.cells, planes.cells));
      }
    }
    CopyBlocks(s_, held, blocks);
  }

  // Along each axis, a cell's coordinate changes from its block's destination to its source.
  void AllToAll() {
    std::vector<Chunks> held = BlocksIn(s_.Input());
    for (const int axis : axes_) Relay(axis, held);
    CopyBlocks(s_, held, BlocksIn(s_.Output()));
  }

 private:
  // Blocks in the box's order, cut into the planes that have one coordinate on an axis.
  struct Planes {
    int extent;
    int stride;
    int cells;  // In each.

    std::vector<Chunks> Read(const std::vector<Chunks>& blocks, int coordinate) const {
      std::vector<Chunks> plane;
      plane.reserve(cells);
      for (int run = coordinate * stride; run < extent * cells; run += extent * stride) {
        for (int i = 0; i < stride; ++i) plane.push_back(blocks[run + i]);
      }
      return plane;
    }
    void Write(std::vector<Chunks>& blocks, int coordinate, const Chunks& plane) const {
      for (int run = coordinate * stride, done = 0; done < cells; run += extent * stride) {
        for (int i = 0; i < stride; ++i) blocks[run + i] = plane.Blocks(done++);
      }
    }
  };

  int ExtentOf(int axis) const { return box_.axes()[axis].extent; }

  // Across the axis of a turn, when those of the earlier turns are summed away.
  Planes PlanesAt(size_t turn) const {
    Planes planes = {ExtentOf(axes_[turn]), 1, 1};
    for (const int later : std::span(axes_).subspan(turn + 1)) {
      planes.cells *= ExtentOf(later);
      if (later > axes_[turn]) planes.stride *= ExtentOf(later);
    }
    return planes;
  }

  // Shares go through their first axes together. A short message along a later axis would otherwise
  // wait behind another share's long ones, at every step. With two axes, waiting costs more.
  void Align() {
    if (axes_.size() > 2) s_.Align();
  }

  int PartOf(int rank) const {
    int part = 0;
    for (const int axis : axes_) part = part * ExtentOf(axis) + box_.CoordinateOf(rank, axis);
    return part;
  }

  std::vector<Chunks> BlocksIn(const Chunks& buffer) const {
    std::vector<Chunks> blocks(box_.size(), buffer.Parts(index_));
    for (int cell = 0; cell < box_.size(); ++cell) blocks[cell].block = box_.RankIn(cell);
    return blocks;
  }

  // The ranks along an axis, in this share's direction. It lasts until the next call.
  Group Along(int axis) {
    const int extent = box_.axes()[axis].extent;
    const auto place = [&](int coordinate) {
      return index_ % 2 == 0 ? coordinate : extent - 1 - coordinate;
    };
    line_.resize(extent);
    for (int i = 0; i < extent; ++i) line_[place(i)] = box_.Along(rank_, axis, i);
    return {line_, place(box_.CoordinateOf(rank_, axis))};
  }

  void SumAlong(int axis, ChunksOf piece, const Chunks& sum) {
    (box_.axes()[axis].wraps ? RingReduceScatter : LineReduceScatter)(s_, Along(axis), piece, sum);
  }

  // This rank's own piece is in place.
  void GatherAlong(int axis, ChunksOf piece) {
    (box_.axes()[axis].wraps ? RingAllGather : LineAllGather)(s_, Along(axis), piece(rank_), piece);
  }

  // Sends a parcel to each rank along the axis, the shorter way. A message holds the parcels for
  // all the ranks ahead, the nearest first, and each rank takes off its own and sends on the rest.
  void Relay(int axis, std::vector<Chunks>& held) {
    const Group line = Along(axis);
    const bool wraps = box_.axes()[axis].wraps;
    const int parcel = box_.size() / line.size();
    const Planes planes = {line.size(), box_.axes()[axis].stride, parcel};
    const auto coordinate = [&](int distance) {
      return box_.CoordinateOf(line.At(line.me + distance), axis);
    };
    // The ranks to which one sends, in a direction.
    const auto reach = [&](int position, int way) {
      if (wraps) return (line.size() - (way > 0 ? 0 : 1)) / 2;
      if (position < 0 || position >= line.size()) return 0;
      return way > 0 ? line.size() - 1 - position : position;
    };
    struct Stream {
      int way;
      std::optional<Chunks> cargo;
    };
    std::array<Stream, 2> streams = {{{1}, {-1}}};
    for (const int way : {1, -1}) {
      std::vector<Chunks> blocks;
      blocks.reserve(reach(line.me, way) * parcel);
      for (int distance = 1; distance <= reach(line.me, way); ++distance) {
        const std::vector<Chunks> plane = planes.Read(held, coordinate(way * distance));
        blocks.insert(blocks.end(), plane.begin(), plane.end());
      }
      if (!blocks.empty()) s_.Send(line.At(line.me + way), Pack(s_, blocks));
    }
    for (int step = 1; step < line.size(); ++step) {
      for (auto& [way, cargo] : streams) {
        if (cargo) s_.Send(line.At(line.me + way), *std::exchange(cargo, std::nullopt));
      }
      for (auto& [way, cargo] : streams) {
        const int parcels = reach(line.me - way * step, way) - step + 1;
        if (parcels <= 0) continue;
        const Chunks arrived =
            s_.Receive(line.At(line.me - way), s_.Temporary(held[0].Blocks(0, parcels * parcel)));
        planes.Write(held, coordinate(-way * step), arrived.Blocks(0, parcel));
        if (parcels > 1) cargo = arrived.Blocks(parcel, (parcels - 1) * parcel);
      }
    }
  }

  Schedule& s_;
  const Box& box_;
  const int rank_;
  const int index_;  // Odd shares go backwards.
  std::vector<int> axes_;
  std::vector<int> line_;
};

template <void (Share::*kRun)()>
void InShares(Schedule& s, const Collective& call, const Group& group) {
  const auto fabric = FabricOf(group);
  const FirstAxes pairs = PairsFor(call.kind, fabric->box());
  s.Divide(DivisionFor(call.kind, fabric->box()));
  const int shares = 2 * static_cast<int>(pairs.size());
  for (int index = 0; index < shares; ++index) {
    s.BeginSubgraph(index * s.division().channels / shares);
    (Share(s, fabric->box(), group.rank(), pairs[index / 2], index).*kRun)();
  }
}

}  // namespace
}  // namespace torus

std::vector<Algorithm> TorusAlgorithms() {
  using namespace torus;
  return {{"torus", Kind::kAllReduce, InShares<&Share::AllReduce>, false, Suits::kGrids},
          {"torus", Kind::kReduceScatter, InShares<&Share::ReduceScatter>, false, Suits::kGrids},
          {"torus", Kind::kAllGather, InShares<&Share::AllGather>, false, Suits::kGrids},
          {"torus", Kind::kAllToAll, InShares<&Share::AllToAll>, false, Suits::kGrids}};
}

}  // namespace hccl
