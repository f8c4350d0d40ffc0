// The transport on the mock's EFA profile: its reads, its sleep and its system calls.
#include <poll.h>
#include <sys/socket.h>
#include <sys/timerfd.h>

#include <atomic>

#include "transport/ofi/on_mock.h"

namespace {

std::atomic<int> sends_made{0};
std::atomic<int> polls_made{0};
std::atomic<int> timers_set{0};

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" {
decltype(send) __real_send;
decltype(poll) __real_poll;
decltype(timerfd_settime) __real_timerfd_settime;

ssize_t __wrap_send(int fd, const void* bytes, size_t size, int flags) {
  ++sends_made;
  return __real_send(fd, bytes, size, flags);
}
int __wrap_poll(pollfd* entries, nfds_t count, int timeout) {
  ++polls_made;
  return __real_poll(entries, count, timeout);
}
int __wrap_timerfd_settime(int fd, int flags, const itimerspec* setting, itimerspec* old) {
  ++timers_set;
  return __real_timerfd_settime(fd, flags, setting, old);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace hccl::ofi {
namespace {

class OfiOnEfa : public OfiOnMock {
 protected:
  static constexpr uint32_t kRecent = FI_VERSION(2, 6);

  void Exchange(int rounds, size_t size) {
    for (int i = 0; i < rounds; ++i) {
      ASSERT_TRUE(Send(dialer.lane(), i, size));
      ASSERT_TRUE(Receive(answerer.lane(), i, size));
      ASSERT_TRUE(Send(answerer.lane(), i, size));
      ASSERT_TRUE(Receive(dialer.lane(), i, size));
    }
  }
  // After this, each end has heard that the other is awake.
  void WakeBoth() {
    Exchange(2, 8);
    ASSERT_TRUE(PumpUntil(
        [&] { return dialer.zero_copy().AllCompleted() && answerer.zero_copy().AllCompleted(); }));
    sends_made = polls_made = timers_set = 0;
  }
};

TEST_F(OfiOnEfa, PeersThatAreAwakeNeedNoSystemCalls) {
  for (const size_t size : {size_t{8}, kBytes}) {
    SCOPED_TRACE(size);
    ASSERT_OK(Connect(mock::Efa(kRecent)));
    WakeBoth();
    Exchange(100, size);
    EXPECT_EQ(sends_made, 0);
    EXPECT_EQ(polls_made, 0);
    EXPECT_EQ(timers_set, 0);
  }
}

TEST_F(OfiOnEfa, WakeUpsStartWhenAPeerSleepsAndEndWhenItAnswers) {
  ASSERT_OK(Connect(mock::Efa(kRecent)));
  for (int i = 0; i < 3; ++i) {
    WakeBoth();
    ASSERT_TRUE(answerer.FallAsleep());
    EXPECT_EQ(sends_made, 0);
    // The sender has not polled since the peer fell asleep, and makes no call after this one.
    ASSERT_TRUE(TrySend(dialer.lane(), i, 8));
    dialer.transport->Flush();
    EXPECT_GT(sends_made, 0);
    ASSERT_TRUE(Readable(answerer.transport->wake_fd(), kTestTimeout));
    ASSERT_TRUE(Receive(answerer.lane(), i, 8));
  }
}

// The sender's one Flush comes after each number of the sleeper's steps towards sleep.
TEST_F(OfiOnEfa, AFrameThatCrossesASleepNoticeIsNotMissed) {
  ASSERT_OK(Connect(mock::Efa(kRecent)));
  for (int steps = 0; steps < 12; ++steps) {
    WakeBoth();
    bool asleep = false;
    for (int i = 0; i < steps; ++i) asleep = answerer.transport->PrepareToSleep();
    ASSERT_TRUE(TrySend(dialer.lane(), steps, 8));
    dialer.transport->Flush();
    while (answerer.lane().Peek() == nullptr) {
      ASSERT_TRUE(!asleep || Readable(answerer.transport->wake_fd(), kTestTimeout)) << steps;
      asleep = answerer.transport->PrepareToSleep();
    }
    ASSERT_TRUE(Receive(answerer.lane(), steps, 8));
  }
}

// The sender hears of the sleep only after its frame has been posted.
TEST_F(OfiOnEfa, ASleeperIsWokenForAMessageThatItsNoticeDoesNotCount) {
  ASSERT_OK(Connect(mock::Efa(kRecent)));
  WakeBoth();
  mock::faults().holds_messages = true;
  ASSERT_TRUE(TrySend(dialer.lane(), 0, 8));
  ASSERT_TRUE(dialer.PumpUntil([&] { return dialer.zero_copy().AllCompleted(); }));
  ASSERT_TRUE(answerer.FallAsleep());
  ASSERT_EQ(sends_made, 0);
  mock::faults().holds_messages = false;
  dialer.transport->Poll();
  ASSERT_TRUE(Readable(answerer.transport->wake_fd(), kTestTimeout));
  ASSERT_TRUE(Receive(answerer.lane(), 0, 8));
}

// The sender makes no further call, so only the sleeper's own timer can find the frame.
TEST_F(OfiOnEfa, ASleeperLooksAgainForMessagesThatWereUnderWay) {
  ASSERT_OK(Connect(mock::Efa(kRecent)));
  // It comes to be awake without a wake-up, which would start the same timer.
  ASSERT_TRUE(answerer.FallAsleep());
  ASSERT_TRUE(Send(answerer.lane(), 0, 8));
  ASSERT_TRUE(Receive(dialer.lane(), 0, 8));
  PumpAWhile();
  sends_made = 0;
  mock::faults().holds_messages = true;
  ASSERT_TRUE(TrySend(dialer.lane(), 0, 8));
  dialer.transport->Flush();
  ASSERT_TRUE(answerer.PumpUntil([&] { return answerer.transport->PrepareToSleep(); }));
  mock::faults().holds_messages = false;
  ASSERT_TRUE(Readable(answerer.transport->wake_fd(), kTestTimeout));
  EXPECT_EQ(sends_made, 0);
  ASSERT_TRUE(Receive(answerer.lane(), 0, 8));
}

// One thread may send while another sleeps, and that tells the peer to stop its wake-ups.
TEST_F(OfiOnEfa, SendingWakesTheOwnSleeper) {
  ASSERT_OK(Connect(mock::Efa(kRecent)));
  ASSERT_TRUE(answerer.FallAsleep());
  ASSERT_TRUE(TrySend(answerer.lane(), 0, 8));
  answerer.transport->Flush();
  EXPECT_TRUE(Readable(answerer.transport->wake_fd(), kTestTimeout));
}

TEST_F(OfiOnEfa, TheDeviceServesReadsWhileTheSenderMakesNoCall) {
  ASSERT_OK(Connect(mock::Efa(kRecent)));
  WakeBoth();
  PostHalf();
  dialer.transport->Flush();
  int polls = 0;
  answerer.PumpUntil([&] { return ++polls > 100; });
  EXPECT_TRUE(IsFrame(answerer.lane().Peek(), 1, kBytes));
}

TEST_F(OfiOnEfa, ItsSharedMemoryIsOnOnlyIfItServesThisHost) {
  ASSERT_OK(Connect(mock::Efa(kRecent)));
  EXPECT_EQ(mock::counts().domains_with_shm, 0);

  ASSERT_OK(Connect(mock::Efa(kRecent), 1, {.transports = Bit(TransportKind::kOfi)}));
  EXPECT_EQ(mock::counts().domains_with_shm, 2);
  // Reads may then go through the shm provider, so each is followed by a check of the socket.
  WakeBoth();
  Exchange(10, kBytes);
  EXPECT_EQ(polls_made, 20);
}

}  // namespace
}  // namespace hccl::ofi
