// Seeded random traffic between two threads that sleep whenever they can, as the executor would.
// A lost wake-up shows as a thread that is never woken.
#include <chrono>
#include <random>
#include <thread>
#include <vector>

#include "transport/conformance.h"

namespace hccl {
namespace {

constexpr LinkShape kStressShape{.lanes = 3, .slots = 4, .slot_bytes = 40000};
constexpr int kLinks = 2;

size_t SizeOf(uint64_t number) {
  const uint64_t hash = (number + 1) * 0x9e3779b97f4a7c15 >> 20;
  return hash / 4 % (hash % 4 == 0 ? kStressShape.slot_bytes + 1 : 200);
}

// One end's traffic. Both ends send the same frames.
class TrafficEndpoint {
 public:
  TrafficEndpoint(const End& end, int frames, uint32_t seed) : end_(end), random_(seed) {
    uint64_t first = 0;
    for (int link = 0; link < kLinks; ++link) {
      for (int lane = 0; lane < kStressShape.lanes; ++lane, first += frames) {
        flows_.push_back({&end.lane(lane, link), first, first, first + frames});
      }
    }
  }

  void Run() {
    while (!Finished() && !testing::Test::HasFailure()) {
      if (OneIn(40)) std::this_thread::sleep_for(std::chrono::microseconds(200));
      if (Pass() || end_.transport->Poll() || !end_.transport->PrepareToSleep()) continue;
      if (Pass() || Finished()) continue;
      ++sleeps_;
      ASSERT_TRUE(Readable(end_.transport->wake_fd(), kTestTimeout)) << "never woken";
    }
  }

  int sleeps() const { return sleeps_; }

 private:
  struct Flow {
    Lane* lane;
    uint64_t to_send;
    uint64_t to_receive;
    uint64_t end;
    std::vector<std::byte> destination = std::vector<std::byte>(kStressShape.slot_bytes);
  };

  bool OneIn(uint32_t n) { return random_() % n == 0; }

  bool Finished() const {
    for (const Flow& flow : flows_) {
      if (flow.to_send < flow.end || flow.to_receive < flow.end ||
          !flow.lane->zero_copy()->AllCompleted()) {
        return false;
      }
    }
    return true;
  }

  bool Pass() {
    bool moved = false;
    for (Flow& flow : flows_) {
      for (auto n = random_() % 4 + 1; n > 0 && Send(flow); --n) moved = true;
      for (auto n = random_() % 4 + 1; n > 0 && Receive(flow); --n) moved = true;
    }
    end_.transport->Flush();
    return moved;
  }

  bool Send(Flow& flow) {
    const uint64_t number = flow.to_send;
    if (number == flow.end) return false;
    const bool sent = OneIn(2) ? TrySend(*flow.lane, number, SizeOf(number))
                               : flow.lane->zero_copy()->PostSend(
                                     LabelOf(number), PayloadOf(number, SizeOf(number)));
    if (sent) ++flow.to_send;
    return sent;
  }

  bool Receive(Flow& flow) {
    const Frame* frame = flow.lane->Peek();
    if (frame == nullptr) return false;
    EXPECT_TRUE(IsFrame(frame, flow.to_receive, SizeOf(flow.to_receive)));
    flow.lane->Release();
    const uint64_t next = ++flow.to_receive;
    if (next < flow.end && OneIn(2)) {
      PostRecv(*flow.lane, 0, LabelOf(next), std::span(flow.destination).first(SizeOf(next)));
    }
    return true;
  }

  const End& end_;
  std::mt19937 random_;
  std::vector<Flow> flows_;
  std::atomic<int> sleeps_{0};
};

TEST_P(LinkConformance, RandomTrafficBetweenSleepingThreads) {
  ASSERT_OK(Connect(kStressShape, kLinks));
  const int frames = GetParam().slow ? 100 : 2000;
  TrafficEndpoint first(dialer, frames, 1);
  TrafficEndpoint second(answerer, frames, 2);
  std::thread thread([&] {
    // Otherwise the two might keep each other busy, and never sleep.
    while (first.sleeps() == 0) std::this_thread::yield();
    second.Run();
  });
  first.Run();
  thread.join();
  dialer.links.clear();
  answerer.links.clear();
}

}  // namespace
}  // namespace hccl
