// The scheduler alone, with no engine: nothing moves unless the test advances it.
#include "scheduler/scheduler.h"

#include <gmock/gmock.h>

#include "scheduler/graph_commands.h"
#include "scheduler/stream_commands.h"

namespace hccl {
namespace {

class SchedulerTest : public testing::Test {
 protected:
  struct MockStream {
    uint64_t pending() const { return submitted - completions->finished(); }

    CompletionCounter::Handle completions = CompletionCounter::Take();
    uint64_t submitted = completions->finished();
  };

  // A counter must have nothing pending when it is recycled.
  ~SchedulerTest() override { scheduler_->Fail(Error(hcclAborted, "the test is over")); }

  static Launch WaitFor(const uint64_t& word) {
    return LaunchOf(std::make_shared<ValueWait>(&word, 1, std::chrono::hours(1)));
  }
  static Launch Write(uint64_t& word) { return LaunchOf(std::make_shared<ValueWrite>(&word, 1)); }
  // Each node follows the one before it.
  std::shared_ptr<GraphCommands> GraphOf(const std::vector<Launch>& launches) {
    std::deque<Graph::Node> nodes;
    for (const Launch& launch : launches) {
      Graph::Node& node = nodes.emplace_back();
      node.runner = scheduler_;
      node.launch = launch;
      if (nodes.size() > 1) node.after = {static_cast<uint32_t>(nodes.size() - 2)};
    }
    return std::make_shared<GraphCommands>(std::move(nodes));
  }

  void Submit(MockStream& stream, Launch launch) {
    launch.completions = stream.completions.get();
    launch.after = stream.submitted++;
    scheduler_->Submit(launch);
  }
  void AdvanceUntilIdle() {
    while (scheduler_->TryAdvance(1) == Runner::Attempt::kMoved) {
    }
  }

  std::array<MockStream, 2> streams_;
  const std::shared_ptr<Scheduler> scheduler_ = std::make_shared<Scheduler>();
  std::array<uint64_t, 3> words_{};
};

TEST_F(SchedulerTest, HoldsUpOnlyTheStreamThatWaits) {
  Submit(streams_[0], WaitFor(words_[0]));
  Submit(streams_[0], Write(words_[1]));
  Submit(streams_[1], Write(words_[2]));
  AdvanceUntilIdle();
  EXPECT_THAT(words_, testing::ElementsAre(0, 0, 1));
  words_[0] = 1;
  AdvanceUntilIdle();
  EXPECT_THAT(words_, testing::Each(1));
}

TEST_F(SchedulerTest, PassesAFailureDownItsOwnStreamAlone) {
  words_[0] = kFailedValue;
  Submit(streams_[0], WaitFor(words_[0]));
  Submit(streams_[0], Write(words_[1]));
  Submit(streams_[1], Write(words_[2]));
  AdvanceUntilIdle();
  EXPECT_THAT(words_, testing::ElementsAre(kFailedValue, kFailedValue, 1));
  EXPECT_THAT(streams_[0].completions->TakeError().message(), testing::HasSubstr("waitvalue("));
  EXPECT_EQ(scheduler_->error(), OkStatus());
}

TEST_F(SchedulerTest, RunsAGraphOnceForEachLaunchOnAnyStream) {
  const auto graph = GraphOf({WaitFor(words_[0]), Write(words_[1])});
  for (MockStream& stream : streams_) Submit(stream, graph->MakeLaunch(/*blocking=*/false));
  AdvanceUntilIdle();
  EXPECT_EQ(words_[1], 0);
  EXPECT_TRUE(graph->HasPendingRun());
  words_[0] = 1;
  AdvanceUntilIdle();
  EXPECT_EQ(words_[1], 1);
  EXPECT_EQ(streams_[0].pending() + streams_[1].pending(), 0);
  EXPECT_FALSE(graph->HasPendingRun());
}

TEST_F(SchedulerTest, RunsAnArmedGraphForEachIncrementBeforeItIsDisarmed) {
  uint64_t trigger = 7;
  uint64_t done = 99;
  const auto graph = GraphOf({Write(words_[0])});
  Submit(streams_[0], graph->Arm(&trigger, &done));
  AdvanceUntilIdle();
  EXPECT_EQ(done + words_[0], 0);
  trigger += 3;
  graph->Disarm();
  trigger += 5;
  AdvanceUntilIdle();
  EXPECT_EQ(done, 3);
  EXPECT_EQ(streams_[0].pending(), 0);
}

// Otherwise the destruction of a communicator would wait for the run for ever.
TEST_F(SchedulerTest, CountsAGraphsLaunchAsEndedIfItFailsWithoutRunning) {
  const auto graph = GraphOf({});
  Submit(streams_[0], WaitFor(words_[0]));
  Submit(streams_[0], graph->MakeLaunch(/*blocking=*/false));
  scheduler_->Fail(Error(hcclAborted, "stopped"));
  EXPECT_EQ(streams_[0].pending(), 0);
  EXPECT_FALSE(graph->HasPendingRun());
}

}  // namespace
}  // namespace hccl
