#include "comparer.h"

#include <algorithm>
#include <vector>

#include "affinity.h"
#include "comparison.h"
#include "timing.h"

namespace hccl::perf {
namespace {

// A batch is far shorter than any drift in the machine's speed, and most see no interrupt.
constexpr double kBatchUs = 1000;
// From this size, ranks may drift further apart while rewriting than they do leaving a barrier.
constexpr size_t kAlignFromBytes = 16 << 10;
// From this size one step fills a batch, so no estimate of its time is needed.
constexpr size_t kSingleCallFromBytes = 8 << 20;
// Both sides connect and start threads in their first calls. Where ranks share CPUs, the kernel
// also takes a while to spread them evenly.
constexpr double kStartUpUs = 50'000;
constexpr double kCrowdedStartUpUs = 500'000;

}  // namespace

// One side of a comparison. Both sides run this same code.
class Comparer::Side {
 public:
  Side(const Comparer& comparer, Backend& backend, Workload& workload)
      : comparer_(comparer),
        job_(comparer.job_),
        backend_(backend),
        workload_(workload),
        // Left alone, a root that only sends would run ahead, and hide the latency. A put or a get
        // would reach a buffer that its owner is still reading or rewriting.
        align_(HasRoot(workload.call().collective) || comparer.options_.via != Via::kSend ||
               Bytes(workload.call(), job_.ranks()) >= kAlignFromBytes) {
    backend.Prepare(workload.call());
  }

  BatchTimes RunBatch(int calls) {
    comparer_.Barrier();
    // Untimed calls warm the caches after the other side's batch, and bring the ranks into step.
    for (int i = 0; i < calls / 8; ++i) Step();
    Clock::duration in_calls{};
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < calls; ++i) in_calls += Step();
    const double step_us = Microseconds(Clock::now() - start) / calls;
    const double call_us = NetMicroseconds(in_calls, calls);
    comparer_.Barrier();
    return {job_.Combine(RankStatistic::kMax, call_us), job_.Combine(RankStatistic::kMax, step_us)};
  }

  uint64_t TotalWrong() const { return job_.Total(wrong_); }

 private:
  Clock::duration Step() {
    workload_.RewriteInput();
    if (align_) comparer_.Barrier();
    const Clock::time_point start = Clock::now();
    backend_.Run();
    const Clock::duration elapsed = Clock::now() - start;
    wrong_ += workload_.CountWrong(backend_.Result());
    return elapsed;
  }

  const Comparer& comparer_;
  const Job& job_;
  Backend& backend_;
  Workload& workload_;
  bool align_;
  size_t wrong_ = 0;
};

Comparer::Comparer(const Job& job, const Options& options, MpiBackend* mpi)
    : job_(job),
      options_(options),
      mpi_(mpi),
      probe_(DistanceProbe::Open(job)),
      start_up_us_(RanksShareCpus(job) ? kCrowdedStartUpUs : kStartUpUs) {}

void Comparer::Barrier() const {
  if (mpi_ != nullptr) {
    mpi_->Barrier();
  } else {
    job_.world().Barrier();
  }
}

Comparer::Schedule Comparer::WarmUpAndSchedule(Side& ours, Side& theirs, size_t bytes) {
  const auto both_us = [&](int calls) {
    const double first = ours.RunBatch(calls).step_us;
    return first + theirs.RunBatch(calls).step_us;
  };
  const auto calls_to_fill = [](double pair_us) {
    return static_cast<int>(std::clamp(2 * kBatchUs / pair_us, 1.0, 1e5));
  };
  // The first calls connect, compile and fault pages in; the fastest of the rest is the best
  // estimate.
  double step_pair_us = both_us(1);
  const auto warm_up = [&] {
    const int calls = calls_to_fill(step_pair_us);
    const double us = both_us(calls);
    step_pair_us = std::min(step_pair_us, us);
    return calls * us;
  };
  while (options_.warmups > 0 && start_up_us_ > 0) start_up_us_ -= warm_up();
  const double allowed_us = options_.compare_s * 1e6;
  const int warmups = bytes < kSingleCallFromBytes ? options_.warmups : 0;
  double spent_us = 0;
  for (int i = 0; i < warmups && spent_us < allowed_us / 4; ++i) spent_us += warm_up();

  const int calls = options_.iterations.value_or(calls_to_fill(step_pair_us));
  const double fitting = options_.iterations ? 0 : allowed_us / (calls * step_pair_us);
  const int pairs = static_cast<int>(std::clamp<double>(fitting, options_.pairs, kMostPairs));
  return {calls, pairs + pairs % 2};
}

Measurement Comparer::Compare(Workload& workload, Backend& our_backend, Workload& their_workload,
                              Backend& their_backend) {
  Side ours(*this, our_backend, workload);
  Side theirs(*this, their_backend, their_workload);
  const Schedule schedule = WarmUpAndSchedule(ours, theirs, Bytes(workload.call(), job_.ranks()));

  const auto round_trip = [&] { return probe_ ? probe_->RoundTripNs() : std::nullopt; };
  std::vector<BatchPair> pairs(schedule.pairs);
  std::optional<double> latest_ns = round_trip();
  bool ours_first = true;
  for (BatchPair& pair : pairs) {
    pair.before_ns = latest_ns;
    if (ours_first) pair.ours = ours.RunBatch(schedule.calls);
    pair.theirs = theirs.RunBatch(schedule.calls);
    if (!ours_first) pair.ours = ours.RunBatch(schedule.calls);
    pair.after_ns = latest_ns = round_trip();
    ours_first = !ours_first;
  }
  Comparison comparison = SumUpPairs(pairs, memory_load_ns().value_or(0));
  // Exact calls are held to the same expected bits, so with nothing wrong they equal each other.
  comparison.their_wrong = theirs.TotalWrong();
  return {comparison.all.our_us, ours.TotalWrong(), comparison};
}

}  // namespace hccl::perf
