// Hierarchical allreduce and broadcast. Allreduce is a direct reduce-scatter at each level going
// up, and a direct allgather at each coming down. Each byte thus leaves a group once on the way up
// and enters it once on the way down, and every rank carries a share. Each level of each direction
// is a subgraph, so all of them work at once. Broadcast scatters from the root on its way up.
#include <numeric>

#include "algos/catalog.h"
#include "algos/tiers.h"

namespace hccl {
namespace hierarchical {
namespace {

constexpr int kUp = 0;  // Channels.
constexpr int kDown = 1;

// The data is cut into pieces at level 0, each of those into pieces at level 1, and so on. A group
// deals the pieces of its level to its members in turn. Level -1 has one piece.
//
// In a broadcast, the member with the root would send all pieces but its own, and then its own to
// everybody: nearly twice the data. So in a group of three or more, one member is dealt none.
class Pieces {
 public:
  // A level has a multiple of each group's hands, so that shares are equal, as far as that does
  // not multiply the messages beyond kFiner. `root` is a position.
  Pieces(const Hierarchy& tree, int ranks, int root) : tree_(tree), root_(root) {
    constexpr int64_t kFiner = 8;
    int64_t finer = kFiner;
    for (int level = 0; level < tree.levels(); ++level) {
      const int64_t most = Hands(tree.MostMembers(level));
      int64_t even = 1;
      for (const Interval& members : tree.Members(level)) {
        if (even <= most * finer) even = std::lcm(even, Hands(members.size));
      }
      const int64_t cuts = std::min(even, most * finer);
      finer /= cuts / most;
      cuts_.push_back(std::clamp<int64_t>(2 * kFiner * ranks / parts_, 1, cuts));
      parts_ *= cuts_.back();
    }
    widths_ = {parts_};
    for (const int cuts : cuts_) widths_.push_back(widths_.back() / cuts);
  }

  Division division() const { return {parts_, Width(std::min(tree_.levels() - 1, 0)), 2, true}; }
  int Cuts(int level) const { return cuts_[level]; }
  int Width(int level) const { return widths_[level + 1]; }
  // Of a range that holds a whole block.
  Chunks In(const Chunks& whole, int level, int piece) const {
    return whole.Parts(piece * Width(level), Width(level));
  }
  // The pieces of `level` that one of the level before is cut into.
  Interval Within(int level, int piece) const { return {piece * cuts_[level], cuts_[level]}; }

  // How many of a group's members get pieces.
  int Hands(int members) const { return root_ != kNoRank && members > 2 ? members - 1 : members; }
  // The member that gets none, or else the one after the last.
  int Skipped(int level, const Interval& members) const {
    if (Hands(members.size) == members.size) return members.end();
    const int with_root = tree_.GroupOf(level - 1, root_);
    return members.Has(with_root) ? with_root : members.begin;
  }
  int MemberFor(int level, const Interval& members, int piece) const {
    const int member = members.begin + piece % Hands(members.size);
    return member < Skipped(level, members) ? member : member + 1;
  }
  // A position.
  int Owner(int level, int group, int piece) const {
    for (; level >= 0; piece /= cuts_[level--])
      group = MemberFor(level, tree_.Members(level)[group], piece);
    return group;
  }

 private:
  const Hierarchy& tree_;
  const int root_;
  int parts_ = 1;
  std::vector<int> cuts_;
  std::vector<int> widths_;
};

// One rank's steps.
class Stages {
 public:
  Stages(Schedule& s, const Group& group, const Hierarchy& tree, int root = kNoRank)
      : s_(s),
        group_(group),
        tree_(tree),
        root_(root),
        pieces_(tree, group.size(), root),
        owned_{{0}} {
    s.Divide(pieces_.division());
    for (int level = 0; level < tree.levels(); ++level) {
      std::vector<int> mine;
      for (const int outer : owned_.back()) {
        const Interval pieces = pieces_.Within(level, outer);
        for (int piece = pieces.begin; piece < pieces.end(); ++piece) {
          if (OwnerAround(level, piece) == group.me) mine.push_back(piece);
        }
      }
      owned_.push_back(std::move(mine));
    }
  }

  // A rank's own share of a partial sum goes to the next level's subgraph on a local lane.
  void AllReduce() {
    if (tree_.levels() == 0) s_.Copy(s_.Input(), s_.Output());
    if (tree_.levels() > 0) Scatter(0, 0, s_.Input());
    for (int level = 0; level < tree_.levels(); ++level) {
      s_.BeginSubgraph(kUp);
      for (const int piece : Owned(level)) {
        const Chunks output = pieces_.In(s_.Output(), level, piece);
        const auto room_for = [&](int position) {
          const int member = tree_.GroupOf(level - 1, position);
          return s_.Reduction(output, tree_.PositionsIn(level - 1, member).size);
        };
        std::vector<Chunks> terms = {level == 0
                                         ? pieces_.In(s_.Input(), 0, piece)
                                         : s_.ReceiveLocally(level - 1, room_for(group_.me))};
        s_.UseChannel(kUp);
        for (const int peer : Peers(level, piece, -1)) {
          terms.push_back(s_.Receive(group_.At(peer), room_for(peer)));
        }
        if (level + 1 == tree_.levels()) {
          s_.Reduce(terms, output);
          Share(level, piece);
        } else {
          const Chunks sum = terms.size() == 1 ? terms[0] : s_.Reduce(terms, s_.Partial(output));
          Scatter(level + 1, piece, sum);
        }
      }
    }
    ComeDown();
  }

  // At each level, the member that holds the root has the data already.
  void Broadcast() {
    if (group_.me == root_) {
      if (tree_.levels() > 0) Scatter(0, 0, s_.Input());
      s_.BeginSubgraph(kUp);
      s_.Copy(s_.Input(), s_.Output());
    }
    for (int level = 0; level < tree_.levels(); ++level) {
      if (!HoldsRoot(level)) continue;
      s_.BeginSubgraph(kUp);
      for (const int piece : Owned(level)) {
        const Chunks data = pieces_.In(s_.Output(), level, piece);
        s_.UseChannel(kUp);
        if (!HoldsRoot(level - 1)) {
          const int from = OwnerInMember(level, tree_.GroupOf(level - 1, root_), piece);
          s_.Receive(group_.At(from), data);
        }
        if (level + 1 < tree_.levels()) Scatter(level + 1, piece, data);
        Share(level, piece);
      }
    }
    ComeDown();
  }

 private:
  const std::vector<int>& Owned(int level) const { return owned_[level + 1]; }
  bool HoldsRoot(int level) const {
    return root_ != kNoRank && tree_.GroupOf(level, root_) == tree_.GroupOf(level, group_.me);
  }
  int OwnerAround(int level, int piece) const {
    return pieces_.Owner(level, tree_.GroupOf(level, group_.me), piece);
  }
  int OwnerInMember(int level, int member, int piece) const {
    return pieces_.Owner(level - 1, member, piece / pieces_.Cuts(level));
  }

  // The positions of the piece's owners in the other members, going around in one direction. The
  // root's is not one.
  std::vector<int> Peers(int level, int piece, int way) const {
    const Interval members = tree_.MembersAround(level, group_.me);
    std::vector<int> peers;
    for (int step = 1; step < members.size; ++step) {
      const int member = After(members, tree_.GroupOf(level - 1, group_.me), way * step);
      if (root_ != kNoRank && member == tree_.GroupOf(level - 1, root_)) continue;
      peers.push_back(OwnerInMember(level, member, piece));
    }
    return peers;
  }

  // The pieces of `outer`, a round of one for each hand at a time. Each member starts a round
  // with a different one, so that none is everyone's first.
  std::vector<int> InRounds(int level, int outer, int way) const {
    const Interval members = tree_.MembersAround(level, group_.me);
    const Interval pieces = pieces_.Within(level, outer);
    const int hands = pieces_.Hands(members.size);
    const int skipped = pieces_.Skipped(level, members);
    std::vector<int> order;
    for (int round = pieces.begin / hands; round * hands < pieces.end(); ++round) {
      for (int step = 1; step <= members.size; ++step) {
        const int member = After(members, tree_.GroupOf(level - 1, group_.me), way * step);
        const int piece = round * hands + member - members.begin - (member > skipped ? 1 : 0);
        if (member != skipped && pieces.Has(piece)) order.push_back(piece);
      }
    }
    return order;
  }

  // Sends the pieces of `outer`, which is in `data`, to their owners. This rank's own are already
  // in place at level 0, and in a broadcast.
  void Scatter(int level, int outer, const Chunks& data) {
    for (const int piece : InRounds(level, outer, 1)) {
      const Chunks place = pieces_.In(s_.Output(), level, piece);
      const Chunks share = data.Parts(place.part - data.part, place.parts);
      const int owner = OwnerAround(level, piece);
      if (owner != group_.me) {
        s_.Send(group_.At(owner), share);
      } else if (level > 0 && root_ == kNoRank) {
        s_.SendLocally(level - 1, share);
      }
    }
  }

  void Share(int level, int piece) {
    s_.UseChannel(kDown);
    for (const int peer : Peers(level, piece, 1)) {
      s_.Send(group_.At(peer), pieces_.In(s_.Output(), level, piece));
    }
  }

  void ComeDown() {
    for (int level = tree_.levels() - 1; level >= 0; --level) {
      if (HoldsRoot(level - 1)) continue;
      s_.BeginSubgraph(kDown);
      for (const int outer : Owned(level - 1)) {
        for (const int piece : InRounds(level, outer, -1)) {
          const int owner = OwnerAround(level, piece);
          if (owner != group_.me)
            s_.Receive(group_.At(owner), pieces_.In(s_.Output(), level, piece));
        }
        if (level > 0) Share(level - 1, outer);
      }
    }
  }

  Schedule& s_;
  const Group& group_;
  const Hierarchy& tree_;
  const int root_;  // A position.
  const Pieces pieces_;
  std::vector<std::vector<int>> owned_;  // By level, from -1.
};

void AllReduce(Schedule& s, const Collective& /*call*/, const Group& group) {
  const auto fabric = FabricOf(group);
  Stages(s, group, fabric->narrow_hierarchy()).AllReduce();
}

void Broadcast(Schedule& s, const Collective& call, const Group& group) {
  const auto fabric = FabricOf(group);
  Stages(s, group, fabric->narrow_hierarchy(), fabric->PositionOf(call.root)).Broadcast();
}

}  // namespace
}  // namespace hierarchical

std::vector<Algorithm> HierarchicalAlgorithms() {
  using namespace hierarchical;
  return {{"hierarchical", Kind::kAllReduce, AllReduce, false, Suits::kTiers},
          {"hierarchical", Kind::kBroadcast, Broadcast, false, Suits::kTiers}};
}

}  // namespace hccl
