#include "compiler/passes/drafts.h"

namespace hccl {
namespace {

class Fuse : public testing::Test {
 protected:
  Chunks Receive(int peer) { return s_.Receive(peer, s_.Temporary(s_.Input())); }
  std::string Fused() {
    FuseReceives(draft_);
    FuseSends(draft_);
    return Text(s_);
  }

  Draft draft_ = DraftOf();
  Schedule& s_ = draft_.schedule;
};

TEST_F(Fuse, ARingsStepGoesFromSlotToSlot) {
  const Chunks theirs = Receive(0);
  s_.Send(2, s_.Reduce(theirs, s_.Input(), s_.Partial(theirs)));
  EXPECT_EQ(Fused(), "@0 in0>@2");
}

TEST_F(Fuse, AReceiveDoesNotMovePastASend) {
  const Chunks theirs = Receive(0);
  s_.Send(2, s_.Input());
  s_.Reduce(theirs, s_.Input(), s_.Output());
  EXPECT_EQ(Fused(), "@0>t0; in0>@2; t0 in0>out0");
}

TEST_F(Fuse, AReceiveDoesNotMovePastOneFromTheSamePeer) {
  s_.Reduce(std::array{Receive(0), Receive(2), Receive(0)}, s_.Output());
  EXPECT_EQ(Fused(), "@0>t0; t0 @2 @0>out0");
}

TEST_F(Fuse, ATemporaryThatIsReadAgainStays) {
  const Chunks theirs = Receive(0);
  s_.Send(2, theirs);
  s_.Copy(theirs, s_.Output());
  EXPECT_EQ(Fused(), "@0>t0 @2; t0>out0");
}

TEST_F(Fuse, AStepSendsOnceToEachPeer) {
  s_.Receive(0, s_.Output());
  for (const int peer : {2, 3, 3}) s_.Send(peer, s_.Output());
  EXPECT_EQ(Fused(), "@0>out0 @2 @3; out0>@3");
}

TEST_F(Fuse, ASendStaysInItsSubgraph) {
  s_.Receive(0, s_.Output());
  s_.BeginSubgraph(1);
  s_.Send(2, s_.Output());
  EXPECT_EQ(Fused(), "@0>out0; out0>@2");
}

}  // namespace
}  // namespace hccl
