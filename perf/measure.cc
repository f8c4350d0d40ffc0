#include "measure.h"

#include <algorithm>

#include "latencies.h"
#include "layout.h"
#include "timing.h"

namespace hccl::perf {
namespace {

// A batch is far shorter than any drift in the machine's speed, and most see no interrupt.
constexpr double kBatchUs = 1000;
constexpr double kComparisonUs = 250'000;
constexpr int kFewestPairs = 10;
constexpr int kMostPairs = 200;
// From this size, ranks may drift further apart while rewriting than they do leaving a barrier.
constexpr size_t kAlignFromBytes = 16 << 10;

// One library's side of a comparison. Both sides run this same code.
class Side {
 public:
  // The times of one call on the slowest rank. A step is a call with its rewriting and reading.
  struct Times {
    double call_us;
    double step_us;
  };

  Side(Backend& backend, Workload& workload, MpiBackend& mpi, const Job& job)
      : backend_(backend),
        workload_(workload),
        mpi_(mpi),
        job_(job),
        // Left alone, a root that only sends would run ahead, and hide the latency.
        align_(HasRoot(workload.call().collective) ||
               Bytes(workload.call(), job.ranks()) >= kAlignFromBytes) {
    backend.Prepare(workload.call());
  }

  Times RunBatch(int calls) {
    mpi_.Barrier();
    // Untimed calls warm the caches after the other library's batch, and bring the ranks into step.
    for (int i = 0; i < calls / 8; ++i) Step();
    Clock::duration in_calls{};
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < calls; ++i) in_calls += Step();
    const double step_us = Microseconds(Clock::now() - start) / calls;
    const double call_us = NetMicroseconds(in_calls, calls);
    mpi_.Barrier();
    return {job_.Combine(RankStatistic::kMax, call_us), job_.Combine(RankStatistic::kMax, step_us)};
  }

  uint64_t TotalWrong() const { return job_.Total(wrong_); }

 private:
  Clock::duration Step() {
    workload_.RewriteInput();
    if (align_) mpi_.Barrier();
    const Clock::time_point start = Clock::now();
    backend_.Run();
    const Clock::duration elapsed = Clock::now() - start;
    wrong_ += workload_.CountWrong(backend_.Result());
    return elapsed;
  }

  Backend& backend_;
  Workload& workload_;
  MpiBackend& mpi_;
  const Job& job_;
  bool align_;
  size_t wrong_ = 0;
};

struct Schedule {
  int calls;  // The number of calls in a batch.
  int pairs;  // The number of pairs of batches. It is even, so each library goes first as often.
};

Schedule WarmUpAndSchedule(Side& ours, Side& theirs, const Options& options) {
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
  for (int i = 0; i < options.warmups && i * step_pair_us < kComparisonUs / 4; ++i) {
    step_pair_us = std::min(step_pair_us, both_us(calls_to_fill(step_pair_us)));
  }
  const int calls = options.iterations.value_or(calls_to_fill(step_pair_us));
  if (options.iterations) return {calls, kFewestPairs};
  const double pairs =
      std::clamp<double>(kComparisonUs / (calls * step_pair_us), kFewestPairs, kMostPairs);
  return {calls, static_cast<int>(pairs) / 2 * 2};
}

// This rank's mean times for one call.
struct OwnTimes {
  double whole_us;
  double submit_us;
  std::optional<Latency> latency;
};

// `submit` is called `times`, and starts `calls` each time.
OwnTimes TimeTogether(HcclBackend& hccl, const Job& job, const auto& submit, int times,
                      double calls) {
  job.world().Barrier();
  const Clock::time_point start = Clock::now();
  for (int i = 0; i < times; ++i) {
    submit();
    hccl.WaitIfBlocking();
  }
  const Clock::time_point submitted = Clock::now();
  hccl.Wait();
  return {Microseconds(Clock::now() - start) / times / calls,
          Microseconds(submitted - start) / times / calls};
}

OwnTimes TimeEach(HcclBackend& hccl, const Job& job, const Options& options, int iterations) {
  std::vector<double> us(options.per_iteration ? iterations : 0);
  Clock::duration whole{};
  Clock::duration submitting{};
  for (int i = 0; i < iterations; ++i) {
    if (i == 0 || options.barriers) job.world().Barrier();
    const Clock::time_point start = Clock::now();
    hccl.SubmitGroup(options.aggregated);
    if (options.reports_cpu_time) submitting += Clock::now() - start;
    hccl.Wait();
    const Clock::duration elapsed = Clock::now() - start;
    whole += elapsed;
    if (options.per_iteration) us[i] = NetMicroseconds(elapsed) / options.aggregated;
  }
  OwnTimes times = {NetMicroseconds(whole, iterations) / options.aggregated,
                    NetMicroseconds(submitting, iterations) / options.aggregated};
  if (options.per_iteration) {
    Latencies latencies;
    latencies.Add(std::span(us).subspan(options.skipped), job);
    times.latency = latencies.Summarize(job);
  }
  return times;
}

OwnTimes WarmUpAndTime(HcclBackend& hccl, const Job& job, const Options& options) {
  const int iterations = options.iterations.value_or(kDefaultIterations);
  if (options.graph_launches > 0) {
    for (int i = 0; i < options.warmups; ++i) hccl.Run();
    const std::function<void()> launch = hccl.Capture(iterations, options.aggregated);
    // CUDA uploads a graph at its first launch.
    if (options.warmups > 0) launch();
    hccl.Wait();
    return TimeTogether(hccl, job, launch, options.graph_launches, iterations * options.aggregated);
  }
  const auto submit = [&] { hccl.SubmitGroup(options.aggregated); };
  for (int i = 0; i < options.warmups; ++i) submit();
  hccl.Wait();
  return options.per_iteration || options.barriers
             ? TimeEach(hccl, job, options, iterations)
             : TimeTogether(hccl, job, submit, iterations, options.aggregated);
}

}  // namespace

Measurement Measure(Workload& workload, HcclBackend& hccl, const Job& job, const Options& options) {
  hccl.Prepare(workload.call());
  workload.RewriteInput();
  const OwnTimes times = WarmUpAndTime(hccl, job, options);
  Measurement measurement = {.time_us = job.Combine(options.average, times.whole_us),
                             .latency = times.latency};
  if (options.reports_cpu_time) {
    measurement.cpu_time_us = job.Combine(options.average, times.submit_us);
  }

  size_t wrong = 0;
  for (int i = 0; i < options.checks; ++i) {
    workload.RewriteInput();
    hccl.Run();
    wrong += workload.CountWrong(hccl.Result());
  }
  if (options.checks > 0) measurement.wrong = job.Total(wrong);
  return measurement;
}

Measurement Compare(Workload& workload, HcclBackend& hccl, MpiBackend& mpi, const Job& job,
                    const Options& options) {
  Side ours(hccl, workload, mpi, job);
  Side theirs(mpi, workload, mpi, job);
  const Schedule schedule = WarmUpAndSchedule(ours, theirs, options);

  std::vector<double> our_us, their_us, ratios, step_ratios;
  for (int pair = 0; pair < schedule.pairs; ++pair) {
    const bool ours_first = pair % 2 == 0;
    const Side::Times first = (ours_first ? ours : theirs).RunBatch(schedule.calls);
    const Side::Times second = (ours_first ? theirs : ours).RunBatch(schedule.calls);
    const Side::Times& our = ours_first ? first : second;
    const Side::Times& their = ours_first ? second : first;
    our_us.push_back(our.call_us);
    their_us.push_back(their.call_us);
    ratios.push_back(their.call_us / our.call_us);
    step_ratios.push_back(their.step_us / our.step_us);
  }
  // Both were held to the same expected bits, so with nothing wrong they also equal each other.
  return {Median(our_us), ours.TotalWrong(),
          Comparison{Median(their_us), Median(ratios), Median(step_ratios), theirs.TotalWrong()}};
}

void AddRates(Measurement& m, const Case& c, const Job& job, const Options& options) {
  m.algbw_gbps = static_cast<double>(BusiestBytes(c, job.ranks())) / m.time_us / 1e3;
  m.busbw_gbps = m.algbw_gbps * BusFactor(c.collective, job.ranks());
  if (options.reports_rate) m.messages_per_s = job.world().size() * 1e6 / m.time_us;
}

}  // namespace hccl::perf
