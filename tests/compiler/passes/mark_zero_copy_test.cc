#include <gmock/gmock.h>

#include "compiler/passes/drafts.h"

namespace hccl {
namespace {

using testing::ElementsAre;

std::vector<bool> ZeroCopyMarks(Draft& draft) {
  EXPECT_TRUE(Lower(draft).ok());
  DeriveDependencies(draft);
  MarkZeroCopy(draft);
  std::vector<bool> marks;
  for (const Wqe& entry : draft.plan.entries) marks.push_back(entry.zero_copy);
  return marks;
}

TEST(MarkZeroCopy, MarksASendUnlessItsSourceIsOverwrittenBeforeAnyReceive) {
  for (const bool in_place : {false, true}) {
    Draft draft = DraftOf({.in_place = in_place});
    Schedule& s = draft.schedule;
    s.Send(2, s.Input());
    s.Receive(2, s.Output());
    EXPECT_THAT(ZeroCopyMarks(draft), ElementsAre(!in_place, false));
  }
}

TEST(MarkZeroCopy, MarksAStoredResultOnlyIfNothingWritesThereAgain) {
  Draft draft = DraftOf();
  Schedule& s = draft.schedule;
  s.Divide(2);
  for (int part = 0; part < 2; ++part) {
    s.Receive(0, s.Output().Parts(part));
    s.Send(2, s.Output().Parts(part));
  }
  s.Receive(0, s.Output().Parts(1));
  FuseSends(draft);
  EXPECT_THAT(ZeroCopyMarks(draft), ElementsAre(true, false, false));
}

}  // namespace
}  // namespace hccl
