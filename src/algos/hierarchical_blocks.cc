// Hierarchical reduce-scatter, allgather and alltoall. A block that belongs to a rank has that rank
// as its owner in the groups around it, and the rank in the like place in every other group. So
// each block has a tree of owners. Reduce-scatter sums up that tree, allgather copies down it, and
// alltoall carries blocks up it, packed into one message for each peer.
#include <map>

#include "algos/catalog.h"
#include "algos/phases.h"
#include "algos/tiers.h"

namespace hccl {
namespace hierarchical_blocks {
namespace {

// Blocks are named by the position of their rank.
class Owners {
 public:
  Owners(const Group& group, const Hierarchy& tree) : group_(group), tree_(tree) {}

  int levels() const { return tree_.levels(); }

  int MemberFor(int level, int group, int block) const {
    const Interval members = tree_.Members(level)[group];
    const int home = tree_.GroupOf(level - 1, block);
    return members.Has(home) ? home : members.begin + home % members.size;
  }
  int In(int level, int group, int block) const {
    for (; level >= 0; --level) group = MemberFor(level, group, block);
    return group;
  }
  int Around(int level, int block) const { return In(level, Mine(level), block); }

  // The number of levels at which `position` owns the block.
  int Height(int position, int block) const {
    int level = 0;
    while (level < levels() && MemberFor(level, tree_.GroupOf(level, position), block) ==
                                   tree_.GroupOf(level - 1, position)) {
      ++level;
    }
    return level;
  }

  // The other members of this rank's group at a level, going around in one direction.
  std::vector<int> Others(int level, int way) const {
    const Interval members = tree_.MembersAround(level, group_.me);
    std::vector<int> others(members.size - 1);
    for (int step = 1; step < members.size; ++step) {
      others[step - 1] = After(members, Mine(level - 1), way * step);
    }
    return others;
  }

  std::vector<std::vector<int>> OthersByLevel(int way) const {
    std::vector<std::vector<int>> others(levels());
    for (int level = 0; level < levels(); ++level) others[level] = Others(level, way);
    return others;
  }

  Interval PositionsIn(int level, int group) const { return tree_.PositionsIn(level, group); }

  // The blocks of each stage are a subgraph, and an edge has the channel of the stage at its upper
  // end. So no sum passes from one subgraph to another, and all stages work at once. Each height is
  // a stage, except that those inside a host share one: a core cannot work on them at once, and
  // only two channels have lanes to themselves.
  int StageOf(int height) const {
    const int shared = std::max(std::min(tree_.levels_in_host(), levels() - 1), 1);
    return height == 0 ? 0 : std::max(height - shared, 0) + 1;
  }
  int ChannelOf(int height) const { return std::max(StageOf(height) - 1, 0); }
  Division division() const { return {1, 1, ChannelOf(levels()) + 1, true}; }

  // By this rank's stage, the blocks from the farthest to its own. Each group starts with a
  // different member, so that none is everyone's first. The ranks of a group agree on the order of
  // the blocks outside it.
  std::vector<std::vector<int>> ByStage() const {
    std::vector<std::vector<int>> blocks(StageOf(levels()) + 1);
    for (int level = levels() - 1; level >= 0; --level) {
      for (const int member : Others(level, 1)) {
        const Interval far = PositionsIn(level - 1, member);
        for (int block = far.begin; block < far.end(); ++block) {
          blocks[StageOf(Height(group_.me, block))].push_back(block);
        }
      }
    }
    blocks.back().push_back(group_.me);
    return blocks;
  }

  int Mine(int level) const { return tree_.GroupOf(level, group_.me); }

 private:
  const Group& group_;
  const Hierarchy& tree_;
};

// Reorders sends to the ranks of the innermost group, so that each rank starts a round of them with
// a different one. Those to one rank keep their order.
void Stagger(std::vector<int>& blocks, const Owners& owners, const Group& group) {
  std::map<int, std::vector<int>> by_distance;
  for (const int block : blocks) {
    const int ahead = owners.Around(0, block) - group.me;
    by_distance[ahead < 0 ? ahead + group.size() : ahead].push_back(block);
  }
  for (size_t round = 0, placed = 0; placed < blocks.size(); ++round) {
    for (const auto& [distance, its] : by_distance) {
      if (round < its.size()) blocks[placed++] = its[round];
    }
  }
}

void ReduceScatter(Schedule& s, const Collective& /*call*/, const Group& group) {
  const auto fabric = FabricOf(group);
  const Owners owners(group, fabric->narrow_hierarchy());
  s.Divide(owners.division());
  std::vector<std::vector<int>> blocks = owners.ByStage();
  if (owners.levels() > 0) Stagger(blocks[0], owners, group);
  const std::vector<std::vector<int>> others = owners.OthersByLevel(-1);
  std::vector<Chunks> terms;
  for (const std::vector<int>& stage : blocks) {
    s.BeginSubgraph(0);
    for (const int block : stage) {
      const int height = owners.Height(group.me, block);
      terms = {s.Input(group.At(block))};
      s.UseChannel(owners.ChannelOf(height));
      for (int level = 0; level < height; ++level) {
        for (const int member : others[level]) {
          const int child = owners.In(level - 1, member, block);
          const int ranks = owners.PositionsIn(level - 1, member).size;
          terms.push_back(s.Receive(group.At(child), s.Reduction(terms[0], ranks)));
        }
      }
      if (height == owners.levels()) {
        s.Reduce(terms, s.Output());
        continue;
      }
      const Chunks sum = terms.size() == 1 ? terms[0] : s.Reduce(terms, s.Partial(terms[0]));
      const int parent = owners.Around(height, block);
      s.UseChannel(owners.ChannelOf(owners.Height(parent, block)));
      s.Send(group.At(parent), sum);
    }
  }
}

void AllGather(Schedule& s, const Collective& /*call*/, const Group& group) {
  const auto fabric = FabricOf(group);
  const Owners owners(group, fabric->narrow_hierarchy());
  s.Divide(owners.division());
  const std::vector<std::vector<int>> blocks = owners.ByStage();
  const std::vector<std::vector<int>> others = owners.OthersByLevel(1);
  for (auto stage = blocks.rbegin(); stage != blocks.rend(); ++stage) {
    s.BeginSubgraph(0);
    for (auto block = stage->rbegin(); block != stage->rend(); ++block) {
      const int height = owners.Height(group.me, *block);
      Chunks data = s.Input();
      if (height < owners.levels()) {
        const int parent = owners.Around(height, *block);
        s.UseChannel(owners.ChannelOf(owners.Height(parent, *block)));
        data = s.Receive(group.At(parent), s.Output(group.At(*block)));
      }
      for (int level = height - 1; level >= 0; --level) {
        s.UseChannel(owners.ChannelOf(height));
        for (const int member : others[level]) {
          s.Send(group.At(owners.In(level - 1, member, *block)), data);
        }
      }
      s.Copy(data, s.Output(group.At(*block)));
    }
  }
}

// Blocks in one message. More are cut into several, so that one element of each fits any slot.
int WidestParcel(const Hierarchy& tree, int ranks) {
  int widest = 1;
  for (int level = 0; level < tree.levels(); ++level) {
    widest = std::max(widest, (ranks - 1) / tree.MostMembers(level) + 1);
  }
  return std::min(widest, 512);
}

// The blocks of an alltoall that a rank holds between two levels: those from every rank of its
// group, for every rank whose blocks it owns there.
class Holdings {
 public:
  Holdings(const Interval& sources, std::vector<int> destinations)
      : sources_(sources),
        destinations_(std::move(destinations)),
        blocks_(destinations_.size() * sources.size) {}

  const Interval& sources() const { return sources_; }
  const std::vector<int>& destinations() const { return destinations_; }
  // For destinations()[index].
  std::span<Chunks> From(const Interval& sources, size_t index) {
    return {&blocks_[index * sources_.size + sources.begin - sources_.begin],
            static_cast<size_t>(sources.size)};
  }

 private:
  Interval sources_;
  std::vector<int> destinations_;
  std::vector<Chunks> blocks_;
};

// The blocks that pass between this rank and each peer, in the order of the peers' turns.
template <typename Block>
class Parcels {
 public:
  std::vector<Block>& For(int peer) {
    const auto [entry, is_new] = index_of_.try_emplace(peer, parcels_.size());
    if (is_new) parcels_.push_back({peer, {}});
    return parcels_[entry->second].second;
  }
  // Visits the blocks of each peer's message in a round. Returns whether there are any.
  template <typename Visit>
  bool Round(size_t round, size_t widest, const Visit& visit) {
    bool any = false;
    for (auto& [peer, blocks] : parcels_) {
      if (round * widest >= blocks.size()) continue;
      any = true;
      visit(peer, std::span(blocks).subspan(round * widest,
                                            std::min(widest, blocks.size() - round * widest)));
    }
    return any;
  }

 private:
  std::map<int, size_t> index_of_;
  std::vector<std::pair<int, std::vector<Block>>> parcels_;
};

Holdings Exchange(Schedule& s, const Group& group, const Owners& owners, int level, Holdings held) {
  std::vector<int> kept;
  std::vector<std::pair<int, size_t>> leaving;  // How far ahead the owner is, and the index.
  for (size_t i = 0; i < held.destinations().size(); ++i) {
    const int owner = owners.Around(level, held.destinations()[i]);
    if (owner == group.me) kept.push_back(held.destinations()[i]);
    leaving.emplace_back(group.Wrap(owner - group.me), i);
  }
  std::sort(leaving.begin(), leaving.end());
  Holdings next(owners.PositionsIn(level, owners.Mine(level)), kept);
  Parcels<Chunks> outgoing;
  for (size_t i = 0; i < leaving.size(); ++i) {
    const std::span<Chunks> blocks = held.From(held.sources(), leaving[i].second);
    if (i < kept.size()) {
      std::copy(blocks.begin(), blocks.end(), next.From(held.sources(), i).begin());
    } else {
      std::vector<Chunks>& parcel = outgoing.For(group.At(group.me + leaving[i].first));
      parcel.insert(parcel.end(), blocks.begin(), blocks.end());
    }
  }
  Parcels<Chunks*> incoming;
  for (const int member : owners.Others(level, -1)) {
    const Interval sources = owners.PositionsIn(level - 1, member);
    for (size_t i = 0; i < kept.size(); ++i) {
      std::vector<Chunks*>& parcel = incoming.For(group.At(owners.In(level - 1, member, kept[i])));
      for (Chunks& block : next.From(sources, i)) parcel.push_back(&block);
    }
  }

  const auto send = [&](int peer, std::span<Chunks> blocks) { s.Send(peer, Pack(s, blocks)); };
  const auto receive = [&](int peer, std::span<Chunks*> places) {
    const Chunks like = s.Input().Blocks(0, static_cast<int>(places.size()));
    const Chunks parcel = s.Receive(peer, s.Temporary(like));
    for (int i = 0; i < parcel.blocks; ++i) *places[i] = parcel.Blocks(i);
  };
  // The first level's sends read only the input, so they can run ahead of all the rest.
  if (level == 0) {
    for (size_t round = 0; outgoing.Round(round, s.widest(), send);) ++round;
    outgoing = {};
    s.BeginSubgraph(0);
  }
  for (size_t round = 0, busy = 1; busy != 0; ++round) {
    busy = outgoing.Round(round, s.widest(), send) ? 1 : 0;
    busy += incoming.Round(round, s.widest(), receive) ? 1 : 0;
  }
  return next;
}

// It keeps to whole tiers, since each further level would take the blocks across a tier again.
void AllToAll(Schedule& s, const Collective& /*call*/, const Group& group) {
  const auto fabric = FabricOf(group);
  const Owners owners(group, fabric->hierarchy());
  s.Divide({1, WidestParcel(fabric->hierarchy(), group.size()), 1});
  std::vector<int> everyone(group.size());
  for (int position = 0; position < group.size(); ++position) everyone[position] = position;
  Holdings held({group.me, 1}, everyone);
  std::vector<Chunks> outputs;
  for (const int position : everyone) {
    held.From(held.sources(), position)[0] = s.Input(group.At(position));
    outputs.push_back(s.Output(group.At(position)));
  }
  for (int level = 0; level < owners.levels(); ++level) {
    held = Exchange(s, group, owners, level, std::move(held));
  }
  CopyBlocks(s, held.From(held.sources(), 0), outputs);
}

}  // namespace
}  // namespace hierarchical_blocks

std::vector<Algorithm> HierarchicalBlockAlgorithms() {
  using namespace hierarchical_blocks;
  return {{"hierarchical", Kind::kReduceScatter, ReduceScatter, false, Suits::kTiers},
          {"hierarchical", Kind::kAllGather, AllGather, false, Suits::kTiers},
          {"hierarchical", Kind::kAllToAll, AllToAll, false, Suits::kTiers}};
}

}  // namespace hccl
