// The two places where callers and workers meet: the doorbell and the completion counter.
#include <gtest/gtest.h>

#include <thread>

#include "offload/completion_counter.h"
#include "offload/doorbell.h"

namespace hccl {
namespace {

TEST(Doorbell, RefusesWhenFullAndLeavesTheDescriptorAlone) {
  Doorbell<std::unique_ptr<int>, 2> doorbell;
  EXPECT_TRUE(doorbell.empty());
  EXPECT_EQ(doorbell.Front(), nullptr);
  std::array descriptors = {std::make_unique<int>(0), std::make_unique<int>(1),
                            std::make_unique<int>(2)};
  EXPECT_TRUE(doorbell.TryRing(descriptors[0]));
  EXPECT_TRUE(doorbell.TryRing(descriptors[1]));
  EXPECT_FALSE(doorbell.TryRing(descriptors[2]));
  ASSERT_NE(descriptors[2], nullptr);
  EXPECT_EQ(**doorbell.Front(), 0);
  doorbell.Pop();
  EXPECT_TRUE(doorbell.TryRing(descriptors[2]));
  EXPECT_EQ(**doorbell.Front(), 1);
  EXPECT_FALSE(doorbell.empty());
}

TEST(Doorbell, DeliversEachProducersDescriptorsOnceAndInOrder) {
  constexpr int kProducers = 4;
  constexpr int kEach = 5000;
  Doorbell<std::pair<int, int>, 128> doorbell;
  std::array<std::jthread, kProducers> producers;
  for (int producer = 0; producer < kProducers; ++producer) {
    producers[producer] = std::jthread([&, producer] {
      for (std::pair descriptor = {producer, 0}; descriptor.second < kEach; ++descriptor.second) {
        while (!doorbell.TryRing(descriptor)) std::this_thread::yield();
      }
    });
  }
  std::array<int, kProducers> next{};
  for (int taken = 0; taken < kProducers * kEach; ++taken) {
    while (doorbell.Front() == nullptr) std::this_thread::yield();
    const auto [producer, number] = *doorbell.Front();
    doorbell.Pop();
    EXPECT_EQ(number, next.at(producer)++);
  }
  EXPECT_TRUE(doorbell.empty());
}

TEST(CompletionCounter, CountsAFailureOnlyAfterTheLaunchesBeforeIt) {
  const CompletionCounter::Handle completions = CompletionCounter::Take();
  const uint64_t start = completions->finished();
  completions->Fail(start + 3, Error(hcclTimeout, "first"));
  completions->Fail(start + 2, Error(hcclAborted, "second"));
  completions->Finish();
  EXPECT_EQ(completions->finished(), start + 1);
  completions->Finish();
  EXPECT_EQ(completions->finished(), start + 4);
  EXPECT_EQ(completions->TakeError().message(), "first");
  EXPECT_TRUE(completions->TakeError().ok());
}

TEST(CompletionCounter, LosesNoFailureThatRacesWithAFinish) {
  constexpr uint64_t kPairs = 500;
  const CompletionCounter::Handle completions = CompletionCounter::Take();
  const uint64_t start = completions->finished();
  const Status error = Error(hcclRemoteError, "gone");
  // Launches that finish alternate with launches that fail. Both threads start each pair at once.
  const auto each_pair = [&](const auto& act) {
    for (uint64_t count = start; count < start + 2 * kPairs; count += 2) {
      while (completions->finished() < count) std::this_thread::yield();
      act(count);
    }
  };
  std::thread failer(
      [&] { each_pair([&](uint64_t count) { completions->Fail(count + 1, error); }); });
  each_pair([&](uint64_t count) {
    EXPECT_EQ(completions->finished(), count);
    completions->Finish();
  });
  failer.join();
  EXPECT_EQ(completions->finished(), start + 2 * kPairs);
  EXPECT_EQ(completions->TakeError(), error);
}

}  // namespace
}  // namespace hccl
