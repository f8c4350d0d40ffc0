// Ranks make different calls.
#include <algorithm>

#include "failure/jobs.h"

namespace hccl::failure {
namespace {

constexpr int32_t kUntouched = -7;
constexpr size_t kGuard = 4096;

int32_t ValueOf(int rank) { return 100 + rank; }

// Memory for `count` elements, with a guard after it.
class Output {
 public:
  explicit Output(size_t count) : count_(count), values_(count + kGuard, kUntouched) {}

  int32_t* data() { return values_.data(); }
  bool Holds(int32_t value) const { return Count(0, count_, value) == count_; }
  bool GuardIsIntact() const { return Count(count_, kGuard, kUntouched) == kGuard; }

 private:
  size_t Count(size_t first, size_t length, int32_t value) const {
    return std::count(&values_[first], &values_[first] + length, value);
  }

  size_t count_;
  std::vector<int32_t> values_;
};

enum Kind { kAllReduce, kAllGather, kAllToAll, kBroadcast, kReduce, kBarrier };
constexpr int kLast = -1;

struct Call {
  Kind kind;
  size_t count = kSmall;
  int root = 0;
  hcclDataType_t type = hcclInt32;
  hcclRedOp_t op = hcclSum;

  int Root(int ranks) const { return root == kLast ? ranks - 1 : root; }

  std::string Text(int ranks) const {
    const std::string data = std::to_string(count) + (type == hcclInt32 ? " int32" : " float32");
    const std::string reduced = data + (op == hcclSum ? ", sum" : ", max");
    const std::string rooted = ", root " + std::to_string(Root(ranks));
    const std::string texts[] = {
        "allreduce(" + reduced + ")",       "allgather(" + data + ")",
        "alltoall(" + data + ")",           "broadcast(" + data + rooted + ")",
        "reduce(" + reduced + rooted + ")", "barrier"};
    return texts[kind];
  }

  hcclResult_t Submit(const Rank& me, const void* in, void* out) const {
    switch (kind) {
      case kAllReduce:
        return hcclAllReduce(in, out, count, type, op, me.comm, me.stream);
      case kAllGather:
        return hcclAllGather(in, out, count, type, me.comm, me.stream);
      case kAllToAll:
        return hcclAlltoAll(in, out, count, type, me.comm, me.stream);
      case kBroadcast:
        return hcclBroadcast(in, out, count, type, Root(me.ranks), me.comm, me.stream);
      case kReduce:
        return hcclReduce(in, out, count, type, op, Root(me.ranks), me.comm, me.stream);
      default:
        return hcclBarrier(me.comm, me.stream);
    }
  }
};

// A rank that needs nothing from those who differ may succeed, and learns after its next call.
void MakeDifferentCall(Rank& me, const Call& call, const std::vector<std::string>& both) {
  const size_t blocks = call.kind == kAllGather || call.kind == kAllToAll ? me.ranks : 1;
  const std::vector<int32_t> input(call.count * blocks, ValueOf(me.rank));
  Output output(call.count * blocks);
  hcclResult_t result = me.Finish(call.Submit(me, input.data(), output.data()));
  if (result == hcclSuccess) {
    const int root = call.Root(me.ranks);
    EXPECT_TRUE(call.count == 0 || (call.kind == kBroadcast && output.Holds(ValueOf(root))) ||
                (call.kind == kReduce && me.rank != root && output.Holds(kUntouched)))
        << "success with wrong data";
    result = me.Finish(hcclBarrier(me.comm, me.stream));
    if (result == hcclSuccess) result = me.AwaitAsyncError();
  }
  EXPECT_TRUE(Failed(result, hcclMismatch, both, me.comm));
  EXPECT_TRUE(Failed(me.Sum(), hcclMismatch, both));
  me.Barrier();
  EXPECT_TRUE(output.GuardIsIntact());
  me.Leave();
}

// The last rank makes the odd call. Half of the jobs have connected links before it.
void ExpectMismatch(const Call& usual, const Call& odd, const std::vector<Way>& ways = MainWays()) {
  Jobs jobs;
  for (const Way& way : ways) {
    for (const int ranks : {2, 5}) {
      const bool linked = (ranks == 2) == way.on_stream;
      jobs.Start({ranks, way, linked ? "(linked)" : "", /*as_threads=*/true}, [&](Rank& me) {
        linked ? me.JoinAndSum() : me.Join();
        MakeDifferentCall(me, me.rank == ranks - 1 ? odd : usual,
                          {usual.Text(ranks), odd.Text(ranks)});
      });
    }
  }
}

constexpr size_t kMedium = kLarge / 4;

TEST(Mismatch, Collective) { ExpectMismatch({kAllReduce}, {kAllGather}, AllWays()); }
TEST(Mismatch, CollectivesOfOneShape) { ExpectMismatch({kAllToAll}, {kAllGather}); }
TEST(Mismatch, Barrier) { ExpectMismatch({kAllReduce}, {kBarrier}); }
TEST(Mismatch, Count) { ExpectMismatch({kAllReduce, 5}, {kAllReduce, 4}); }
TEST(Mismatch, LargeCount) { ExpectMismatch({kAllReduce, kMedium + 1}, {kAllReduce, kMedium}); }
TEST(Mismatch, Algorithm) { ExpectMismatch({kAllReduce, kMedium}, {kAllReduce}); }
TEST(Mismatch, CountZero) { ExpectMismatch({kAllReduce}, {kAllReduce, 0}, AllWays()); }
TEST(Mismatch, Type) { ExpectMismatch({kAllReduce}, {.kind = kAllReduce, .type = hcclFloat32}); }
TEST(Mismatch, Operation) { ExpectMismatch({kAllReduce}, {.kind = kAllReduce, .op = hcclMax}); }
TEST(Mismatch, BroadcastIsLonger) { ExpectMismatch({kBroadcast, kMedium}, {kBroadcast}); }
TEST(Mismatch, TwoRootsSend) { ExpectMismatch({kBroadcast}, {kBroadcast, kSmall, kLast}); }
TEST(Mismatch, TwoRootsSendMuch) {
  ExpectMismatch({kBroadcast, kLarge}, {kBroadcast, kLarge, kLast});
}
TEST(Mismatch, TwoRootsWait) { ExpectMismatch({kReduce}, {kReduce, kSmall, kLast}); }
TEST(Mismatch, NoRootSends) { ExpectMismatch({kBroadcast, kSmall, kLast}, {kBroadcast}); }
TEST(Mismatch, NoRootWaits) { ExpectMismatch({kReduce, kSmall, kLast}, {kReduce}); }

// Rank 0 sends rank 1 `sent` elements, and rank 1 expects `expected`.
using Transfer = hcclResult_t (*)(Rank& me, const int32_t* input, int32_t* output, size_t count);

void ExpectSizesCompared(Transfer transfer) {
  const std::pair<size_t, size_t> sizes[] = {
      {8, 4}, {4, 8}, {0, 4}, {4, 0}, {kMedium, 4}, {kMedium, 2 * kMedium}, {2 * kMedium, kMedium}};
  Jobs jobs;
  for (const Way& way : MainWays()) {
    for (const auto& pair : sizes) {
      const std::string sent = "sent " + std::to_string(pair.first) + " int32";
      const std::string expected = "expected " + std::to_string(pair.second) + " int32";
      jobs.Start({2, way, sent + ", " + expected, /*as_threads=*/true}, [&](Rank& me) {
        me.Join();
        const std::vector<int32_t> input(pair.first, ValueOf(0));
        Output output(pair.second);
        hcclResult_t result = me.Finish(
            transfer(me, input.data(), output.data(), me.rank == 0 ? pair.first : pair.second));
        if (me.rank == 0 && result == hcclSuccess) result = me.Sum();
        EXPECT_TRUE(Failed(result, hcclMismatch, {sent, expected}));
        me.Barrier();
        EXPECT_TRUE(output.GuardIsIntact());
        me.Leave();
      });
    }
  }
}

TEST(Mismatch, SendAndReceiveSizes) {
  ExpectSizesCompared([](Rank& me, const int32_t* input, int32_t* output, size_t count) {
    return me.rank == 0 ? hcclSend(input, count, hcclInt32, 1, me.comm, me.stream)
                        : hcclRecv(output, count, hcclInt32, 0, me.comm, me.stream);
  });
}

TEST(Mismatch, AllToAllVCounts) {
  ExpectSizesCompared([](Rank& me, const int32_t* input, int32_t* output, size_t count) {
    const size_t sends[] = {0, me.rank == 0 ? count : 0};
    const size_t receives[] = {me.rank == 1 ? count : 0, 0};
    const size_t offsets[] = {0, 0};
    return hcclAlltoAllv(input, sends, offsets, output, receives, offsets, hcclInt32, me.comm,
                         me.stream);
  });
}

TEST(Mismatch, ReachesRanksThatExitAsSoonAsTheyKnow) {
  Jobs jobs;
  for (const Way& way : MainWays()) {
    jobs.Start({6, way}, [](Rank& me) {
      me.Join();
      EXPECT_TRUE(Failed(me.Sum(me.rank == 3 ? kMedium : 4), hcclMismatch,
                         {"rank 3 called allreduce(262144 int32", "allreduce(4 int32"}));
    });
  }
}

}  // namespace
}  // namespace hccl::failure
