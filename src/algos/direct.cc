// Direct exchange: data goes straight to the rank that needs it, in one round. Each rank starts
// with a different peer, so that none is everyone's first.
#include <algorithm>

#include "algos/catalog.h"
#include "algos/phases.h"
#include "base/status.h"

namespace hccl {
namespace {

// The farthest tier goes first. Its peers take turns among themselves, since they may have links of
// their own.
void SendToAll(Schedule& s, const Group& group, ChunksOf from) {
  const Fabric* fabric = group.fabric;
  Interval outer = {0, group.size()};
  for (int tier = fabric != nullptr ? std::ssize(fabric->tiers()) - 1 : 0; tier >= 0; --tier) {
    const Interval inner =
        tier > 0 ? fabric->GroupAround(tier - 1, group.me) : Interval{group.me, 1};
    const int peers = outer.size - inner.size;
    for (int step = 0; step < peers; ++step) {
      const int after = inner.end() + (group.me - inner.begin + step) % peers;
      const int peer = group.At(outer.begin + (after - outer.begin) % outer.size);
      s.Send(peer, from(peer));
    }
    outer = inner;
  }
}

void ReceiveFromAll(Schedule& s, const Group& group, ChunksOf into) {
  for (int step = 1; step < group.size(); ++step) {
    const int peer = group.At(group.me - step);
    s.Receive(peer, into(peer));
  }
}

}  // namespace

void FoldFromAll(Schedule& s, const Group& group, const Chunks& mine, const Chunks& result) {
  std::vector<int> ranks(group.ranks.begin(), group.ranks.end());
  std::sort(ranks.begin(), ranks.end());
  std::vector<Chunks> terms;
  terms.reserve(ranks.size());
  for (const int rank : ranks) {
    terms.push_back(rank == group.rank() ? mine : s.Receive(rank, s.Temporary(mine)));
  }
  s.Reduce(terms, result);
}

void DirectReduceScatter(Schedule& s, const Group& group, ChunksOf input, const Chunks& result) {
  SendToAll(s, group, input);
  FoldFromAll(s, group, input(group.rank()), result);
}

void DirectAllGather(Schedule& s, const Group& group, const Chunks& mine, ChunksOf output) {
  SendToAll(s, group, [&](int /*rank*/) { return mine; });
  s.Copy(mine, output(group.rank()));
  ReceiveFromAll(s, group, output);
}

namespace direct {
namespace {

void AllReduce(Schedule& s, const Collective& /*call*/, const Group& group) {
  s.Divide(group.size());
  const auto input = [&](int rank) { return s.Input().Parts(rank); };
  const auto output = [&](int rank) { return s.Output().Parts(rank); };
  DirectReduceScatter(s, group, input, output(group.rank()));
  DirectAllGather(s, group, output(group.rank()), output);
}

void ReduceScatter(Schedule& s, const Collective& /*call*/, const Group& group) {
  const auto input = [&](int rank) { return s.Input(rank); };
  DirectReduceScatter(s, group, input, s.Output());
}

void AllGather(Schedule& s, const Collective& /*call*/, const Group& group) {
  DirectAllGather(s, group, s.Input(), [&](int rank) { return s.Output(rank); });
}

void AllToAll(Schedule& s, const Collective& /*call*/, const Group& group) {
  SendToAll(s, group, [&](int rank) { return s.Input(rank); });
  s.Copy(s.Input(group.rank()), s.Output(group.rank()));
  ReceiveFromAll(s, group, [&](int rank) { return s.Output(rank); });
}

// The root sends each rank source(rank).
void FromRoot(Schedule& s, const Group& group, int root, ChunksOf source) {
  if (group.rank() == root) {
    SendToAll(s, group, source);
    s.Copy(source(root), s.Output());
  } else {
    s.Receive(root, s.Output());
  }
}

void Broadcast(Schedule& s, const Collective& call, const Group& group) {
  FromRoot(s, group, call.root, [&](int /*rank*/) { return s.Input(); });
}

void Scatter(Schedule& s, const Collective& call, const Group& group) {
  FromRoot(s, group, call.root, [&](int rank) { return s.Input(rank); });
}

void Reduce(Schedule& s, const Collective& call, const Group& group) {
  if (group.rank() == call.root) {
    FoldFromAll(s, group, s.Input(), s.Output());
  } else {
    s.Send(call.root, s.Input());
  }
}

void Gather(Schedule& s, const Collective& call, const Group& group) {
  if (group.rank() == call.root) {
    s.Copy(s.Input(), s.Output(call.root));
    ReceiveFromAll(s, group, [&](int rank) { return s.Output(rank); });
  } else {
    s.Send(call.root, s.Input());
  }
}

// A send and its receive are separate calls, each with a plan of its own.
void SendOrReceive(Schedule& s, const Collective& call, const Group& /*group*/) {
  HCCL_CHECK(call.to == kNoRank || call.from == kNoRank);
  if (call.to != kNoRank) s.Send(call.to, s.Input());
  if (call.from != kNoRank) s.Receive(call.from, s.Output());
}

}  // namespace
}  // namespace direct

std::vector<Algorithm> DirectAlgorithms() {
  using namespace direct;
  return {{"direct", Kind::kAllReduce, AllReduce, kFoldsInRankOrder},
          {"direct", Kind::kReduceScatter, ReduceScatter, kFoldsInRankOrder},
          {"direct", Kind::kReduce, Reduce, kFoldsInRankOrder},
          {"direct", Kind::kAllGather, AllGather},
          {"direct", Kind::kAllToAll, AllToAll},
          {"direct", Kind::kAllToAllV, AllToAll},
          {"direct", Kind::kBroadcast, Broadcast},
          {"direct", Kind::kGather, Gather},
          {"direct", Kind::kScatter, Scatter},
          {"direct", Kind::kSendRecv, SendOrReceive}};
}

}  // namespace hccl
