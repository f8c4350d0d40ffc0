// hcclStreamPauseTimeout, with a receive that is posted long before its message.
#include <utility>

#include "failure/jobs.h"

namespace hccl::failure {
namespace {

TEST(PausedTimeout, SparesAReceiveUntilItIsResumedOrItsPeerLeaves) {
  Jobs jobs;
  for (const bool peer_leaves : {false, true}) {
    jobs.Start({2, {.on_stream = true}}, [peer_leaves](Rank& me) {
      me.JoinAndSum();
      int value = 0;
      if (me.rank == 0) {
        EXPECT_EQ(hcclStreamPauseTimeout(nullptr, 1), hcclInvalidArgument);
        EXPECT_TRUE(Ok(hcclStreamPauseTimeout(me.stream, 1)));
        EXPECT_TRUE(Ok(hcclCommSetTimeout(me.comm, 100)));
        EXPECT_TRUE(Ok(hcclRecv(&value, 1, hcclInt32, 1, me.comm, me.stream)));
        Sleep(800ms);
        EXPECT_EQ(hcclStreamQuery(me.stream), hcclInProgress);
      }
      me.Barrier();
      if (me.rank == 0) {
        EXPECT_TRUE(Ok(hcclStreamPauseTimeout(me.stream, peer_leaves ? 1 : 0)));
        EXPECT_TRUE(Failed(hcclStreamSynchronize(me.stream),
                           peer_leaves ? hcclRemoteError : hcclTimeout, {Named(1)}));
      } else if (!peer_leaves) {
        EXPECT_EQ(me.AwaitAsyncError(), hcclTimeout);
      }
      me.Leave();
    });
  }
}

TEST(PausedTimeout, DestroyDropsAReceiveAndGivesASendItsTimeout) {
  Jobs jobs;
  for (const bool sends : {false, true}) {
    jobs.Start({2, {.on_stream = true}}, [sends](Rank& me) {
      me.JoinAndSum();
      std::vector<int> values(16 * kLarge);
      if (me.rank == 0) {
        EXPECT_TRUE(Ok(hcclStreamPauseTimeout(me.stream, 1)));
        if (sends) {
          EXPECT_TRUE(Ok(hcclCommSetTimeout(me.comm, 100)));
        }
        EXPECT_TRUE(
            Ok(sends ? hcclSend(values.data(), values.size(), hcclInt32, 1, me.comm, me.stream)
                     : hcclRecv(values.data(), 1, hcclInt32, 1, me.comm, me.stream)));
        EXPECT_EQ(hcclCommDestroy(std::exchange(me.comm, nullptr)),
                  sends ? hcclTimeout : hcclSuccess);
        EXPECT_EQ(hcclStreamSynchronize(me.stream), sends ? hcclTimeout : hcclAborted);
      }
      me.Barrier();
      me.Leave();
    });
  }
}

}  // namespace
}  // namespace hccl::failure
