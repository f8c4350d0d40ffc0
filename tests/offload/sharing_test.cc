// What several workers, or several readers of one buffer, do for a call. One thread advances all
// ranks' workers, in an order that a seed gives.
#include <gmock/gmock.h>
#include <sys/resource.h>

#include <deque>
#include <random>

#include "base/shared_heap.h"
#include "offload/local_job.h"
#include "offload/worker_set.h"
#include "transport/shm/peer_distance.h"

namespace hccl {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

const Algorithm& AlgorithmNamed(Kind kind, absl::string_view name) {
  return *std::ranges::find_if(
      Algorithms(), [&](const Algorithm& each) { return each.kind == kind && each.name == name; });
}

class SharingJob {
 public:
  SharingJob(int ranks, uint32_t workers, const LinkShape& shape = kSmallSlots)
      : shape_(shape), ranks_(ranks) {
    for (uint32_t index = 0; index < workers; ++index) {
      std::vector<std::unique_ptr<LinkSet>> links;
      for (int rank = 0; rank < ranks; ++rank) {
        links.push_back(MakeLinks(
            rank, ranks, [](int /*peer*/) {}, shape));
        for (int peer = 0; peer < rank; ++peer) Connect(*links[peer], peer, *links[rank], rank);
      }
      for (int rank = 0; rank < ranks; ++rank) {
        WorkerSet& set = ranks_[rank].workers;
        const auto worker = std::make_shared<Worker>(
            std::move(links[rank]), set.latch(),
            [](const Status& error) { ADD_FAILURE() << error; }, Sharing{workers}, index);
        if (index > 0) set[0].AddSharer(worker);
        set.Add(worker);
      }
    }
  }
  ~SharingJob() {
    for (Rank& rank : ranks_) {
      rank.workers.Fail(Error(hcclAborted, "the test is over"));
      if (rank.allocated != nullptr) SharedHeap::Get().Free(rank.allocated);
    }
  }

  // Later calls have their inputs in memory as from hcclMemAlloc.
  void AllocateInputs(size_t bytes) {
    for (Rank& rank : ranks_) rank.allocated = SharedHeap::Get().Allocate(bytes)->data();
  }

  int ranks() const { return static_cast<int>(ranks_.size()); }
  WorkerSet& workers(int rank) { return ranks_[rank].workers; }
  CompletionCounter& completions(int rank) { return *ranks_[rank].completions; }

  // The inputs are floats whose sum depends on its order, and the same in every job.
  void Submit(int rank, const Collective& call, const Algorithm& algorithm) {
    Rank& me = ranks_[rank];
    const BlockCounts blocks = BlocksOf(call, rank, ranks());
    me.input.resize(call.count * blocks.input);
    for (size_t i = 0; i < me.input.size(); ++i)
      me.input[i] = 1.0F / static_cast<float>(1 + rank + 7 * i);
    me.output.assign(call.count * blocks.output, -1);
    const std::span input = std::as_bytes(std::span(me.input));
    if (me.allocated != nullptr) std::ranges::copy(input, me.allocated);
    HCCL_CHECK(!call.in_place || me.allocated != nullptr);
    Launch launch =
        LaunchFor(PlanFor(call, rank, ranks(), &algorithm, shape_), call.count,
                  me.allocated != nullptr ? me.allocated : input.data(),
                  call.in_place ? me.allocated : reinterpret_cast<std::byte*>(me.output.data()));
    launch.completions = me.completions.get();
    me.workers[0].Submit(launch);
  }
  void Advance(int rank, int worker) {
    while (workers(rank)[worker].TryAdvance(1) == Worker::Attempt::kMoved) {
    }
  }
  // Returns each rank's output, as it is when its first worker ends the call.
  std::vector<std::vector<float>> Run(const Collective& call, const Algorithm& algorithm) {
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) Submit(rank, call, algorithm);
    std::vector<std::vector<float>> outputs(ranks_.size());
    for (size_t left = ranks_.size(), passes = 0; left > 0; ++passes) {
      HCCL_CHECK(passes < 10'000'000);
      const size_t rank = random_() % ranks_.size();
      WorkerSet& set = ranks_[rank].workers;
      const bool was_pending = set[0].HasLaunches();
      set[static_cast<int>(random_() % set.size())].TryAdvance(1);
      if (!was_pending || set[0].HasLaunches()) continue;
      outputs[rank] = ranks_[rank].output;
      --left;
    }
    return outputs;
  }
  uint64_t Read(int rank, int worker, absl::FunctionRef<uint64_t(Recorder&)> counter) {
    uint64_t value = 0;
    workers(rank)[worker].WithRecorder([&](Recorder& recorder) { value = counter(recorder); });
    return value;
  }

 private:
  struct Rank {
    WorkerSet workers;
    CompletionCounter::Handle completions = CompletionCounter::Take();
    std::vector<float> input;
    std::vector<float> output;
    std::byte* allocated = nullptr;
  };

  const LinkShape shape_;
  std::deque<Rank> ranks_;
  std::mt19937 random_{1};
};

uint64_t BytesSent(Recorder& recorder) { return recorder.Total().bytes_sent; }

TEST(Shares, CoverEachIterationOnceInWholeBatchesOrWithinOne) {
  const Plan plan = {.ranks = 4};
  for (const uint32_t workers : {1, 2, 5, 16}) {
    for (const uint64_t least_bytes : {0, 1000, 9000}) {
      for (uint64_t iterations = 1; iterations < 150; ++iterations) {
        const Slicing slicing = {.slice = 64, .window = 4, .iterations = iterations};
        std::vector<int> runs(iterations);
        for (uint32_t worker = 0; worker < workers; ++worker) {
          const Share share(plan, slicing, {workers, least_bytes}, worker);
          const uint64_t count = share.CountAmong(iterations);
          ASSERT_EQ(count > 0, worker < share.WorkersAmong(iterations));
          for (uint64_t own = 0; own < count; ++own) {
            ++runs.at(share.IterationAt(own));
            // A device's segments end between the plan's batches, and must not cut a worker's.
            ASSERT_EQ(share.IterationAt(own) / 4, share.IterationAt(own / 4 * 4) / 4);
          }
        }
        ASSERT_THAT(runs, testing::Each(1));
      }
    }
  }
}

TEST(Shares, GiveTheBitsOfOneWorkerWithEveryAlgorithm) {
  constexpr int kRanks = 3;
  SharingJob alone(kRanks, 1);
  for (const uint32_t workers : {2, 5, 16}) {
    SharingJob job(kRanks, workers);
    for (const Algorithm& algorithm : Algorithms()) {
      if (algorithm.kind == Kind::kAllToAllV || algorithm.kind >= Kind::kSendRecv) continue;
      for (const uint64_t count : {500, 7001}) {
        const Collective call = {
            .count = count, .root = HasRoot(algorithm.kind) ? 1 : 0, .kind = algorithm.kind};
        ASSERT_TRUE(job.Run(call, algorithm) == alone.Run(call, algorithm))
            << Describe(call) << " by " << algorithm.name << " on " << workers << " workers";
      }
    }
    for (int worker = 0; std::cmp_less(worker, workers); ++worker) {
      EXPECT_GT(job.Read(0, worker, BytesSent), 0) << "worker " << worker;
    }
  }
}

TEST(Shares, AreReportedAsOneCallThatWaitsForWhatAnyOfThemDoes) {
  SharingJob job(2, 2);
  const Algorithm& ring = AlgorithmNamed(Kind::kAllReduce, "ring");
  for (const int rank : {0, 1}) job.Submit(rank, {.count = 4000}, ring);
  // Rank 1's second engine never runs.
  for (int round = 0; round < 100; ++round) {
    job.Advance(0, 0);
    job.Advance(0, 1);
    job.Advance(1, 0);
  }
  WorkerSet& workers = job.workers(0);
  const std::vector<Worker::Pending> pending = workers[0].TakeSnapshot().pending;
  ASSERT_EQ(pending.size(), 1);
  EXPECT_THAT(pending[0].peers, ElementsAre(1));
  EXPECT_THAT(pending[0].entry, HasSubstr("iteration 5 of 32"));
  EXPECT_EQ(job.workers(1)[0].TakeSnapshot().pending.at(0).entry, "waiting for its other engines");

  const auto stalls = [&](int worker) { return workers[worker].FindStalls(Worker::Clock::now()); };
  for (const int worker : {0, 1}) EXPECT_THAT(stalls(worker), IsEmpty());
  EXPECT_THAT(stalls(0), IsEmpty());
  EXPECT_GT(stalls(1).at(0).stalled.count(), 0);
  job.completions(0).set_timeout_paused(true);
  stalls(0);
  EXPECT_EQ(stalls(1).at(0).stalled.count(), 0);

  const uint64_t finished = job.completions(0).finished();
  workers.Fail(Error(hcclAborted, "stopped"));
  EXPECT_EQ(job.completions(0).finished(), finished + 1);
  EXPECT_THAT(job.completions(0).TakeError().message(), HasSubstr("stopped"));
  EXPECT_FALSE(workers[1].HasLaunches());
}

// The bytes that a rank copies into shared memory, and out of it.
struct Copied {
  uint64_t written;
  uint64_t read;
};

// By rank.
std::vector<Copied> CopiedBy(SharingJob& job, const Collective& call, const Algorithm& algorithm) {
  const auto so_far = [&](int rank) {
    const auto written = [](Recorder& r) { return BytesSent(r) - r.bytes_not_copied(); };
    const auto read = [](Recorder& r) { return r.Total().bytes_received; };
    return Copied{job.Read(rank, 0, written), job.Read(rank, 0, read)};
  };
  std::vector<Copied> copied(job.ranks());
  for (int rank = 0; rank < job.ranks(); ++rank) copied[rank] = so_far(rank);
  const auto outputs = job.Run(call, algorithm);
  EXPECT_EQ(std::ranges::count(outputs, outputs[0]), job.ranks());
  EXPECT_EQ(std::ranges::count(outputs[0], -1), 0);
  for (int rank = 0; rank < job.ranks(); ++rank) {
    const Copied now = so_far(rank);
    copied[rank] = {now.written - copied[rank].written, now.read - copied[rank].read};
  }
  return copied;
}

// A peer cannot read private memory, so a rank must write each distinct byte that leaves it, and
// read each one that it lacks. In an allreduce, an element takes n - 1 transfers to be summed and
// n - 1 to be spread, which the ranks share evenly.
Copied LeastCopied(const Collective& call, int rank, int ranks) {
  const uint64_t bytes = call.count * sizeof(float);
  if (call.kind == Kind::kAllGather) return {bytes, bytes * (ranks - 1)};
  if (call.kind == Kind::kAllReduce) return {bytes, 2 * bytes * (ranks - 1) / ranks};
  return rank == call.root ? Copied{bytes, 0} : Copied{0, bytes};
}

void ExpectLeastCopied(SharingJob& job, const Collective& call, const Algorithm& algorithm) {
  const std::vector<Copied> copied = CopiedBy(job, call, algorithm);
  for (int rank = 0; rank < job.ranks(); ++rank) {
    SCOPED_TRACE(testing::Message() << Describe(call) << " on rank " << rank << " of "
                                    << job.ranks() << " by " << algorithm.name);
    const Copied least = LeastCopied(call, rank, job.ranks());
    ASSERT_EQ(copied[rank].written, least.written);
    ASSERT_EQ(copied[rank].read, least.read);
  }
}

TEST(Multicast, CopiesTheLeastPossibleHoweverManyPeersRead) {
  constexpr LinkShape kShape = {kLanesPerLink, 8, 1024};
  constexpr uint64_t kBlock = 6 * 256;  // It takes more than one batch.
  for (const int ranks : {8, 32, 64}) {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    if (std::cmp_less(limit.rlim_cur, 2 * ranks * ranks)) GTEST_SKIP() << "too few descriptors";
    SharingJob job(ranks, 1, kShape);
    for (const Kind kind : {Kind::kAllGather, Kind::kBroadcast, Kind::kAllReduce}) {
      const uint64_t count = kind == Kind::kAllReduce ? kBlock * ranks : kBlock;
      ExpectLeastCopied(job, {.count = count, .kind = kind}, AlgorithmNamed(kind, "direct"));
    }
  }
}

// These run on the library's own slots, and the largest calls use each shared buffer several times.
TEST(Multicast, LeadsToTheAllreduceThatCopiesLeast) {
  constexpr int kRanks = 8;
  const auto profile = [](bool crowded) {
    return MakeProfile(kRanks, true, TransportKind::kShm, crowded, {}).value();
  };
  const Target target = profile(false).target;
  SharingJob job(kRanks, 1, {kLanesPerLink, target.slots, target.slot_bytes});
  constexpr uint64_t kFirst = (256 << 10) / sizeof(float);
  constexpr uint64_t kLast = (4 << 20) / sizeof(float);
  const Algorithm& chosen = Select({.count = kFirst}, profile(false));
  for (const Profile& each : {profile(false), profile(true)}) {
    for (uint64_t count = kFirst; count <= kLast; count = SizeClassOf(count + 1)) {
      EXPECT_STREQ(Select({.count = count}, each).name, chosen.name) << count;
    }
  }
  for (const uint64_t count : {kFirst, 3 * kFirst, kLast}) {
    ExpectLeastCopied(job, {.count = count}, chosen);
  }

  const Collective call = {.count = kFirst};
  const Copied least = LeastCopied(call, 0, kRanks);
  for (const Algorithm& other : Algorithms()) {
    if (other.kind != call.kind || &other == &chosen) continue;
    if (Objection(other, call, profile(false)) != nullptr) continue;
    uint64_t total = 0;
    for (const Copied& each : CopiedBy(job, call, other)) total += each.written + each.read;
    EXPECT_GT(total, kRanks * (least.written + least.read)) << other.name;
  }
}

// The limit stands in for the distance, since one thread runs both ranks.
TEST(ZeroCopyChoice, IsForLargeBlocksOfNearPeersAndKeepsTheBits) {
  const Target target = MakeProfile(2, true, TransportKind::kShm, false, {})->target;
  SharingJob job(2, 1, {kLanesPerLink, target.slots, target.slot_bytes});
  const Collective large = {.count = 256 << 10};
  const Algorithm& direct = AlgorithmNamed(large.kind, "direct");
  const auto expected = job.Run(large, direct);
  job.AllocateInputs(large.count * sizeof(float));
  const auto not_copied = [&] {
    return job.Read(0, 0, [](Recorder& recorder) { return recorder.bytes_not_copied(); });
  };
  // The earlier calls give the ranks time to take their samples.
  const auto reads_in_place = [&](const Collective& call, int64_t far_above_ns) {
    const int64_t measured = PeerDistance::FarAboveNs().exchange(far_above_ns);
    for (int i = 0; i < 12; ++i) EXPECT_TRUE(job.Run(large, direct) == expected);
    const uint64_t before = not_copied();
    job.Run(call, direct);
    PeerDistance::FarAboveNs() = measured;
    return not_copied() > before;
  };
  EXPECT_TRUE(reads_in_place(large, INT64_MAX));
  EXPECT_FALSE(reads_in_place(large, -1));
  EXPECT_TRUE(reads_in_place(large, INT64_MAX));
  if (sysconf(_SC_LEVEL1_DCACHE_SIZE) > 0) {
    EXPECT_FALSE(reads_in_place({.count = 2 * kMinZeroCopyBytes / sizeof(float)}, INT64_MAX));
  }
}

TEST(ZeroCopyChoice, CopiesWhatTheCallOverwritesWhileItFitsTheSecondLevelCache) {
  const int64_t cache_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (cache_bytes <= 4 * sysconf(_SC_LEVEL1_DCACHE_SIZE)) GTEST_SKIP() << "no large L2 is known";
  const Target target = MakeProfile(2, true, TransportKind::kShm, false, {})->target;
  SharingJob job(2, 1, {kLanesPerLink, target.slots, target.slot_bytes});
  job.AllocateInputs(cache_bytes);
  const int64_t measured = PeerDistance::FarAboveNs().exchange(INT64_MAX);
  const auto not_copied_in_place = [&](uint64_t bytes) {
    const auto counter = [](Recorder& recorder) { return recorder.bytes_not_copied(); };
    const uint64_t before = job.Read(0, 0, counter);
    job.Run({.count = bytes / sizeof(float), .in_place = true},
            AlgorithmNamed(Kind::kAllReduce, "direct"));
    return job.Read(0, 0, counter) - before;
  };
  // The half that a rank reduces is always read in place. The peer's result overwrites the other.
  EXPECT_EQ(not_copied_in_place(cache_bytes / 2), cache_bytes / 4);
  EXPECT_EQ(not_copied_in_place(cache_bytes), cache_bytes);
  PeerDistance::FarAboveNs() = measured;
}

}  // namespace
}  // namespace hccl
