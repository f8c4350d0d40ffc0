// What is made and destroyed in a loop gives its memory back at once, and not at the timeout.
#include <malloc.h>

#include "failure/jobs.h"

namespace hccl::failure {
namespace {

void Split(Rank& me) {
  hcclComm_t part = nullptr;
  ASSERT_TRUE(Ok(hcclCommSplit(me.comm, 0, me.rank, &part, nullptr)));
  ASSERT_TRUE(Ok(hcclCommDestroy(part)));
}

void Shrink(Rank& me) {
  hcclComm_t part = nullptr;
  ASSERT_TRUE(Ok(hcclCommShrink(me.comm, nullptr, 0, &part, nullptr, HCCL_SHRINK_DEFAULT)));
  ASSERT_TRUE(Ok(hcclCommDestroy(part)));
}

void Recover(Rank& me) { ASSERT_TRUE(Ok(me.TryRecover())); }

void UseAnId(Rank& /*me*/) {
  hcclUniqueId id;
  hcclComm_t comm = nullptr;
  ASSERT_TRUE(Ok(hcclGetUniqueId(&id)));
  ASSERT_TRUE(Ok(hcclCommInitRank(&comm, 1, id, 0)));
  ASSERT_TRUE(Ok(hcclCommDestroy(comm)));
}

void UseAStreamAndAGraph(Rank& me) {
  hcclStream_t stream = nullptr;
  hcclGraph_t graph = nullptr;
  int32_t value = 0;
  ASSERT_TRUE(Ok(hcclStreamCreate(&stream)));
  ASSERT_TRUE(Ok(hcclStreamBeginCapture(stream)));
  ASSERT_TRUE(Ok(hcclAllReduce(&value, &value, 1, hcclInt32, hcclSum, me.comm, stream)));
  ASSERT_TRUE(Ok(hcclStreamEndCapture(stream, &graph)));
  ASSERT_TRUE(Ok(hcclGraphLaunch(graph, stream)));
  ASSERT_TRUE(Ok(hcclStreamSynchronize(stream)));
  ASSERT_TRUE(Ok(hcclGraphDestroy(graph)));
  ASSERT_TRUE(Ok(hcclStreamDestroy(stream)));
}

TEST(Memory, StaysFlatInLoops) {
  struct Loop {
    const char* name;
    void (*cycle)(Rank&);
    int cycles;
  };
  Jobs jobs;
  // A worker keeps the queues of up to 1,024 graphs, so that loop must be longer.
  for (const Loop& loop :
       {Loop{"splits", Split, 150}, Loop{"shrinks", Shrink, 150}, Loop{"recoveries", Recover, 150},
        Loop{"unique ids", UseAnId, 150}, Loop{"streams and graphs", UseAStreamAndAGraph, 3000}}) {
    jobs.Start({2, {}, loop.name}, [&](Rank& me) {
      const auto heap_after = [&](int cycles) {
        for (int i = 0; i < cycles; ++i) loop.cycle(me);
        return mallinfo2().uordblks;
      };
      me.JoinAndSum();
      const size_t before = heap_after(30);
      // A communicator's control state alone takes several KiB.
      EXPECT_LE(heap_after(loop.cycles), before + size_t{1024} * loop.cycles);
      me.Barrier();
    });
  }
}

}  // namespace
}  // namespace hccl::failure
