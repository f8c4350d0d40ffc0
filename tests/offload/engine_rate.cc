// Times one rank's allreduce with one engine and with two, against a mock NIC that completes at
// once, and the same work on two bare threads. These are figures of docs/performance.md.
#include <algorithm>
#include <chrono>
#include <deque>
#include <thread>

#include "offload/engine.h"
#include "offload/kernels/reduce.h"
#include "offload/local_job.h"
#include "offload/wait.h"
#include "offload/worker_set.h"
#include "topology/machine.h"

namespace hccl {
namespace {

using Clock = std::chrono::steady_clock;

// With on-demand paging, a NIC sends ordinary memory without a copy, but does not receive into it.
enum class Memory : uint8_t { kPlain, kOnDemand, kRegistered };

// In an allreduce on two ranks, the peer's frames are like this rank's own. So each frame that is
// sent arrives here at once, in a receive buffer that the NIC is taken to have filled.
class MirrorLane final : public Lane, private ZeroCopy, private PostedReceives {
 public:
  MirrorLane(const LinkShape& shape, Memory memory)
      : shape_(shape),
        memory_(memory),
        buffers_(2 * shape.slots * shape.slot_bytes),
        frames_(shape.slots) {
    zero_copy_ = this;
    receives_ = this;
  }

  std::byte* Reserve(size_t /*size*/) override {
    return sent_ - released_ < frames_.size() ? Buffer(sent_ % shape_.slots) : nullptr;
  }
  void Commit(const Label& label, size_t size) override {
    const size_t slot = sent_++ % shape_.slots;
    frames_[slot] = {label, Buffer(shape_.slots + slot), size};
  }
  const Frame* Peek(PeekMode /*mode*/) override {
    return released_ < sent_ ? &frames_[released_ % shape_.slots] : nullptr;
  }
  void Release() override { ++released_; }

 private:
  bool SavesCopy(std::span<const std::byte> /*buffer*/) override {
    return memory_ != Memory::kPlain;
  }
  bool PostSend(const Label& label, std::span<const std::byte> data) override {
    if (Reserve(data.size()) == nullptr) return false;
    Commit(label, data.size());
    return true;
  }
  uint64_t sent() const override { return sent_; }
  uint64_t completed() override { return sent_; }
  void PostRecv(int ahead, const Label& /*label*/, std::span<std::byte> destination) override {
    if (memory_ != Memory::kRegistered) return;
    frames_[(released_ + ahead) % shape_.slots].data = destination.data();
  }
  bool owes_acks() const override { return false; }
  bool BeatsCopying(uint64_t /*block_bytes*/) override { return true; }
  std::byte* Buffer(size_t index) { return &buffers_[index * shape_.slot_bytes]; }

  const LinkShape shape_;
  const Memory memory_;
  std::vector<std::byte> buffers_;
  std::vector<Frame> frames_;
  uint64_t sent_ = 0;
  uint64_t released_ = 0;
};

class MockNic final : public Transport {
 public:
  MockNic(const LinkShape& shape, Memory memory) : shape_(shape), memory_(memory) {}

  StatusOr<std::unique_ptr<Link>> Open(int /*peer*/, bool /*dialer*/) override {
    struct MirrorLink final : Link {
      MirrorLink(const LinkShape& shape, Memory memory) {
        while (std::ssize(lanes) < shape.lanes) lanes.emplace_back(shape, memory);
      }
      Greeting greeting() const override { return {}; }
      Status Accept(const Greeting& /*peer*/) override { return OkStatus(); }
      Status Start(Fd /*socket*/) override { return OkStatus(); }
      Lane& lane(int index) override { return lanes[index]; }
      Status health() override { return OkStatus(); }
      bool Delivered() override { return true; }

      std::deque<MirrorLane> lanes;
    };
    return std::make_unique<MirrorLink>(shape_, memory_);
  }
  void Flush() override {}
  bool Poll() override { return false; }
  bool PrepareToSleep() override { return true; }
  int wake_fd() const override { return -1; }
  MemoryRegistry* registry() override { return nullptr; }

 private:
  const LinkShape shape_;
  const Memory memory_;
};

void PlaceAsEngine(int index) {
  BindThisThread(Machine::Local()->EngineCpus(LocalAffinity()->cpus, /*to_itself=*/true, index, 0));
}

// Rank 0 of two. As for a blocking call, the calling thread runs the first worker.
class LoneRank {
 public:
  LoneRank(const Profile& profile, uint32_t workers, Memory memory) {
    const LinkShape shape = {kLanesPerLink, profile.target.slots, profile.target.slot_bytes};
    const Sharing sharing = {workers, LeastShareBytes(LocalAffinity()->core_cache_bytes)};
    const auto fail = [](const Status& error) { HCCL_CHECK(error.ok()); };
    for (uint32_t index = 0; index < workers; ++index) {
      auto links = std::make_unique<LinkSet>(0, 2, shape, [](int /*peer*/) {});
      links->Adopt(TransportKind::kVerbs, std::make_unique<MockNic>(shape, memory));
      HCCL_CHECK(links->Open(1, TransportKind::kVerbs, true).ok() && links->Start(1, {}).ok());
      const auto worker =
          std::make_shared<Worker>(std::move(links), workers_.latch(), fail, sharing, index);
      workers_.Add(worker);
      if (index == 0) continue;
      workers_[0].AddSharer(worker);
      engine_ = Engine::Attach(worker, {.spins = true, .place = PlaceAsEngine}).value();
    }
  }

  void Run(Launch launch) {
    const uint64_t before = completions_->finished();
    launch.completions = completions_.get();
    workers_[0].Submit(launch);
    const std::shared_ptr<Runner> first = *workers_.begin();
    WaitUntil([&] { return completions_->finished() > before; },
              {{&first, 1}, /*spins=*/true, &completions_->advanced()});
  }

 private:
  WorkerSet workers_;
  std::shared_ptr<Engine> engine_;
  const CompletionCounter::Handle completions_ = CompletionCounter::Take();
};

// The copies and sums that the allreduce makes on `data`, with no plan and no synchronisation.
void RunBare(std::span<std::byte> data, size_t calls, const Target& target, Memory memory) {
  const size_t bytes = target.slot_bytes;
  const ReduceKernel sum = FindReduceKernel(DataType::kFloat32, ReduceOp::kSum);
  std::vector<std::byte> buffers(2 * target.slots * bytes);
  size_t frames = 0;
  for (size_t call = 0; call < calls; ++call) {
    for (size_t offset = 0; offset < data.size() / 2; offset += bytes) {
      std::byte* const own = &data[offset];
      std::byte* const peers = own + data.size() / 2;
      std::byte* const sent = &buffers[4 * (frames++ % (target.slots / 2)) * bytes];
      const std::byte* const received = sent + 2 * bytes;
      const std::array<const std::byte*, 2> inputs = {own, received};
      const std::array outputs = {own, sent + bytes};
      if (memory == Memory::kPlain) Copy(CopyMethod::kVector, sent, peers, bytes);
      sum({inputs.data(), outputs.data(), bytes / sizeof(float), 2,
           memory == Memory::kPlain ? 2 : 1});
      if (memory != Memory::kRegistered) Copy(CopyMethod::kVector, peers, received + bytes, bytes);
    }
  }
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void Measure(size_t bytes, Memory memory) {
  constexpr size_t kBatchBytes = 1 << 30;
  const Profile profile = MakeProfile(2, false, TransportKind::kVerbs, false, {}).value();
  const Collective call = {.count = bytes / sizeof(float), .in_place = true};
  const std::array order = {0, 1};
  // Its two ranks do the same at each step, as MirrorLane needs.
  const Algorithm& ring = *std::ranges::find_if(Algorithms(), [&](const Algorithm& each) {
    return each.kind == call.kind && each.name == absl::string_view("ring");
  });
  const auto plan = std::make_shared<PreparedPlan>(
      Compile(ring, call, {order, 0}, profile.target).value(), /*streams=*/false);
  std::vector<std::byte> data(bytes);
  std::array ranks = {LoneRank(profile, 1, memory), LoneRank(profile, 2, memory)};
  const size_t calls = kBatchBytes / bytes;
  const auto run_engines = [&](LoneRank& rank) {
    for (size_t i = 0; i < calls; ++i) {
      rank.Run(LaunchFor(plan, call.count, data.data(), data.data()));
    }
  };
  const auto run_bare_threads = [&] {
    const std::jthread second([&] {
      PlaceAsEngine(0);
      RunBare(std::span(data).last(bytes / 2), calls, profile.target, memory);
    });
    RunBare(std::span(data).first(bytes / 2), calls, profile.target, memory);
  };
  std::array<std::vector<double>, 3> rates;
  std::vector<double> speedups;
  std::vector<double> shares;
  for (size_t round = 0; round < 15; ++round) {
    for (size_t turn = 0; turn < rates.size(); ++turn) {
      const size_t side = (round + turn) % rates.size();
      const Clock::time_point start = Clock::now();
      side < ranks.size() ? run_engines(ranks[side]) : run_bare_threads();
      rates[side].push_back(kBatchBytes /
                            std::chrono::duration<double, std::nano>(Clock::now() - start).count());
    }
    speedups.push_back(rates[1].back() / rates[0].back());
    shares.push_back(rates[1].back() / rates[2].back());
  }
  absl::PrintF("%-10s %5d %9.1f %9.1f %9.1f %8.2f %8.2f\n",
               std::array{"malloc", "malloc+ODP", "registered"}[static_cast<size_t>(memory)],
               bytes >> 20, Median(rates[0]), Median(rates[1]), Median(rates[2]), Median(speedups),
               Median(shares));
}

}  // namespace
}  // namespace hccl

int main() {
  absl::PrintF("memory       MiB   1: GB/s   2: GB/s bare GB/s    2 / 1 2 / bare\n");
  using enum hccl::Memory;
  for (const hccl::Memory memory : {kPlain, kOnDemand, kRegistered}) {
    for (const size_t mebibytes : {1, 4, 16, 64, 256}) hccl::Measure(mebibytes << 20, memory);
  }
}
