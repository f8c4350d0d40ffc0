// The workers of two ranks alone, with no engine: nothing moves unless the test advances it.
#include "offload/worker.h"

#include <gmock/gmock.h>

#include "offload/local_job.h"
#include "offload/worker_set.h"

namespace hccl {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

// A stream, as far as a worker knows one.
struct MockStream {
  uint64_t finished() const { return completions->finished() - start; }

  CompletionCounter::Handle completions = CompletionCounter::Take();
  uint64_t start = completions->finished();
};

class WorkerTest : public testing::Test {
 protected:
  WorkerTest() {
    std::array links = {MakeLinks(0, 2), MakeLinks(1, 2)};
    Connect(*links[0], 0, *links[1], 1);
    for (const int rank : {0, 1}) {
      workers_[rank] =
          std::make_shared<Worker>(std::move(links[rank]), sets_[rank].latch(),
                                   [this](Status error) { reported_.push_back(std::move(error)); });
      sets_[rank].Add(workers_[rank]);
    }
    RunEachCallOnce();
  }
  // A counter must have nothing pending when it is recycled.
  ~WorkerTest() override {
    for (WorkerSet& set : sets_) set.Fail(Error(hcclAborted, "the test is over"));
  }

  Launch LaunchOf(int rank, const Collective& call, std::vector<int32_t>& values, uint64_t after) {
    Launch launch = LaunchFor(PlanFor(call, rank, 2), call.count, BytesIn(values), BytesIn(values));
    launch.completions = streams_[rank].completions.get();
    launch.after = streams_[rank].start + after;
    return launch;
  }
  Launch Sum(int rank, std::vector<int32_t>& values, uint64_t after = 0) {
    Collective call = SumOf(values.size());
    call.in_place = true;
    return LaunchOf(rank, call, values, after);
  }
  Launch Message(int rank, bool sends, std::vector<int32_t>& values, uint64_t after = 0) {
    Collective call = {.count = values.size(), .kind = Kind::kSendRecv, .type = DataType::kInt32};
    (sends ? call.to : call.from) = 1 - rank;
    Launch launch = LaunchOf(rank, call, values, after);
    launch.op.route = MessageRoute(0);
    launch.op.peer = 1 - rank;
    launch.op.type = sends ? OpDescriptor::Type::kSend : OpDescriptor::Type::kReceive;
    return launch;
  }

  // Binds the plans of the calls that the tests start in line.
  void RunEachCallOnce() {
    std::vector<std::vector<int32_t>> values(6, {0});
    for (const int rank : {0, 1}) {
      Submit(rank, Message(rank, /*sends=*/true, values[rank]));
      Submit(rank, Message(rank, /*sends=*/false, values[2 + rank]));
      Submit(rank, Sum(rank, values[4 + rank]));
    }
    AdvanceUntilIdle();
    for (MockStream& stream : streams_) stream.start = stream.completions->finished();
  }

  void Submit(int rank, Launch launch) { workers_[rank]->Submit(launch); }
  enum class InLine : uint8_t { kRefused, kQueued, kEnded };
  InLine TryInLine(int rank, const Launch& launch) {
    Worker::InLine hold(*workers_[rank], *launch.completions, launch.after);
    InLineCall call = {launch};
    if (!hold.TryStart(std::span(&call, 1), /*spins=*/false)) return InLine::kRefused;
    return hold.queued() > 0 ? InLine::kQueued : InLine::kEnded;
  }
  void AdvanceUntilIdle() {
    const auto moves = [&](int rank) {
      return workers_[rank]->TryAdvance(1) == Worker::Attempt::kMoved;
    };
    for (bool moved = true; moved;) {
      moved = moves(0);
      moved |= moves(1);
    }
  }

  std::array<MockStream, 2> streams_;
  std::vector<Status> reported_;
  std::array<WorkerSet, 2> sets_;
  std::array<std::shared_ptr<Worker>, 2> workers_;
};

TEST_F(WorkerTest, QueuesACallThatStartsInLineOnlyIfItHasToWait) {
  std::vector<int32_t> sent = {5};
  std::vector<int32_t> received = {0};
  EXPECT_EQ(TryInLine(1, Message(1, /*sends=*/false, received)), InLine::kQueued);
  EXPECT_EQ(TryInLine(0, Message(0, /*sends=*/true, sent)), InLine::kEnded);
  EXPECT_FALSE(workers_[0]->HasLaunches());
  EXPECT_TRUE(workers_[1]->HasLaunches());
  AdvanceUntilIdle();
  EXPECT_THAT(received, ElementsAre(5));
  EXPECT_EQ(streams_[0].finished(), 0);
  EXPECT_EQ(streams_[1].finished(), 1);
}

TEST_F(WorkerTest, StartsNoCallOfAGroupInLineUnlessAllTheirPlansAreBound) {
  std::vector<int32_t> bound = {5};
  std::vector<int32_t> unbound(100);
  {
    std::array<InLineCall, 2> calls = {{{Message(0, true, bound)}, {Message(0, false, unbound)}}};
    Worker::InLine hold(*workers_[0], *streams_[0].completions, streams_[0].start);
    EXPECT_FALSE(hold.TryStart(std::span(calls), /*spins=*/false));
  }
  EXPECT_FALSE(workers_[0]->HasLaunches());
  workers_[1]->WithLinks([](LinkSet& links) { EXPECT_FALSE(links.HasFrame(0, MessageRoute(0))); });
}

TEST_F(WorkerTest, StartsMessagesOfSeveralSizeClassesInLineInTurn) {
  for (const bool bound : {false, true}) {
    for (const size_t count : {2, 3, 5, 8, 13, 21}) {
      std::vector<int32_t> sent(count, static_cast<int32_t>(count));
      std::vector<int32_t> received(count);
      const Launch send = Message(0, /*sends=*/true, sent);
      ASSERT_EQ(TryInLine(0, send), bound ? InLine::kEnded : InLine::kRefused);
      if (!bound) Submit(0, send);
      Submit(1, Message(1, /*sends=*/false, received));
      AdvanceUntilIdle();
      EXPECT_EQ(received, sent);
    }
  }
}

TEST_F(WorkerTest, AdvancesQueuedLaunchesDuringACallThatEndsInLine) {
  std::vector<int32_t> values = {5};
  std::vector<int32_t> received = {0};
  EXPECT_EQ(TryInLine(1, Message(1, /*sends=*/true, values)), InLine::kEnded);
  Submit(0, Message(0, /*sends=*/false, received));
  EXPECT_EQ(TryInLine(0, Message(0, /*sends=*/true, values)), InLine::kEnded);
  EXPECT_THAT(received, ElementsAre(5));
}

TEST_F(WorkerTest, LetsNoCallInLineOvertakeOneInTheDoorbell) {
  std::array<std::vector<int32_t>, 2> first = {{{1}, {2}}};
  std::array<std::vector<int32_t>, 2> second = {{{10}, {20}}};
  Submit(0, Sum(0, first[0]));
  EXPECT_EQ(TryInLine(0, Sum(0, second[0])), InLine::kQueued);
  Submit(1, Sum(1, first[1]));
  Submit(1, Sum(1, second[1]));
  AdvanceUntilIdle();
  EXPECT_THAT(first, testing::Each(ElementsAre(3)));
  EXPECT_THAT(second, testing::Each(ElementsAre(30)));
}

TEST_F(WorkerTest, HoldsALaunchBackUntilThoseBeforeItOnItsStreamHaveFinished) {
  std::array<std::vector<int32_t>, 2> values = {{{1}, {2}}};
  std::vector<int32_t> received = {0};
  Submit(0, Sum(0, values[0]));
  Submit(0, Message(0, /*sends=*/true, values[0], /*after=*/1));
  Submit(1, Message(1, /*sends=*/false, received));
  AdvanceUntilIdle();
  EXPECT_EQ(streams_[1].finished(), 0);
  Submit(1, Sum(1, values[1]));
  AdvanceUntilIdle();
  EXPECT_THAT(received, ElementsAre(3));
}

TEST_F(WorkerTest, TakesMoreLaunchesThanItsDoorbellHolds) {
  constexpr int kMessages = 300;
  std::vector<std::vector<int32_t>> sent;
  std::vector<std::vector<int32_t>> received(kMessages, {-1});
  sent.reserve(kMessages);
  for (int i = 0; i < kMessages; ++i) Submit(0, Message(0, true, sent.emplace_back(1, i)));
  for (std::vector<int32_t>& each : received) Submit(1, Message(1, false, each));
  AdvanceUntilIdle();
  EXPECT_EQ(received, sent);
}

TEST_F(WorkerTest, HasOneHolderAtATime) {
  EXPECT_FALSE(workers_[0]->IsHeldByThisThread());
  const Worker::InLine first(*workers_[0], *streams_[0].completions, streams_[0].start);
  EXPECT_TRUE(workers_[0]->IsHeldByThisThread());
  std::vector<int32_t> sent = {5};
  EXPECT_EQ(TryInLine(0, Message(0, /*sends=*/true, sent)), InLine::kRefused);
  EXPECT_EQ(workers_[0]->TryAdvance(1), Worker::Attempt::kContended);
}

TEST_F(WorkerTest, ReportsAMismatchOnceAndEndsNothingUntilItIsFailed) {
  std::vector<int32_t> one = {1};
  std::vector<int32_t> two = {1, 1};
  Submit(1, Sum(1, two));
  workers_[1]->TryAdvance(1);
  workers_[1]->Pause();
  EXPECT_EQ(TryInLine(0, Sum(0, one)), InLine::kQueued);
  AdvanceUntilIdle();
  ASSERT_EQ(reported_.size(), 1);
  EXPECT_THAT(reported_[0].message(), AllOf(HasSubstr("rank 1 called allreduce(2 int32"),
                                            HasSubstr("rank 0 called allreduce(1 int32")));
  EXPECT_EQ(streams_[0].finished(), 0);
  sets_[0].Fail(reported_[0]);
  EXPECT_EQ(streams_[0].finished(), 1);
  EXPECT_EQ(ResultOf(streams_[0].completions->TakeError()), hcclMismatch);
}

TEST_F(WorkerTest, FailsLaterLaunchesWithTheFirstErrorAndTouchesNoBuffer) {
  std::vector<int32_t> sent = {5};
  std::vector<int32_t> received = {0};
  EXPECT_EQ(TryInLine(0, Message(0, /*sends=*/true, sent)), InLine::kEnded);
  sets_[1].Fail(Error(hcclTimeout, "first"));
  sets_[1].Fail(Error(hcclAborted, "second"));
  EXPECT_EQ(TryInLine(1, Message(1, /*sends=*/false, received)), InLine::kRefused);
  Submit(1, Message(1, /*sends=*/false, received));
  AdvanceUntilIdle();
  EXPECT_EQ(streams_[1].finished(), 1);
  EXPECT_EQ(ResultOf(streams_[1].completions->TakeError()), hcclTimeout);
  EXPECT_THAT(received, ElementsAre(0));
}

TEST_F(WorkerTest, FailsTheLaunchesOfEveryWorkerOfASetAndOfOneThatIsAddedLater) {
  std::vector<int32_t> received = {0};
  Submit(0, Message(0, /*sends=*/false, received));
  sets_[0].Fail(Error(hcclTimeout, "late"));
  const auto second = std::make_shared<Worker>(MakeLinks(0, 2), sets_[0].latch(), nullptr);
  sets_[0].Add(second);
  EXPECT_EQ(ResultOf(second->error()), hcclTimeout);
  Launch launch = Message(0, /*sends=*/false, received);
  EXPECT_TRUE(second->TrySubmitAndWake(launch));
  EXPECT_EQ(streams_[0].finished(), 2);
  EXPECT_EQ(sets_[1].latch()->error(), OkStatus());
}

}  // namespace
}  // namespace hccl
