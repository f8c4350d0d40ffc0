#include "measure.h"

#include <cmath>
#include <functional>
#include <vector>

#include "latencies.h"
#include "layout.h"
#include "timing.h"

namespace hccl::perf {
namespace {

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
    // A put or a get must not reach a buffer that its owner is still reading or rewriting.
    if (options.via != Via::kSend) job.world().Barrier();
    hccl.Run();
    wrong += workload.CountWrong(hccl.Result());
  }
  if (options.checks > 0) measurement.wrong = job.Total(wrong);
  return measurement;
}

void AddLoss(Measurement& m, Workload& lossy, Workload& exact, HcclBackend& hccl, const Job& job) {
  const auto bytes_sent = [&](Workload& workload) {
    hccl.Prepare(workload.call());
    workload.RewriteInput();
    const uint64_t before = job.comm().Counters().bytesSent;
    hccl.Run();
    return static_cast<double>(job.Total(job.comm().Counters().bytesSent - before));
  };
  const double exact_bytes = bytes_sent(exact);
  const double lossy_bytes = bytes_sent(lossy);
  const Deviation deviation = lossy.Compare(hccl.Result());
  const double error = job.Combine(RankStatistic::kSum, deviation.squared_error);
  const double norm = job.Combine(RankStatistic::kSum, deviation.squared_norm);
  m.wrong = m.wrong.value_or(0) + job.Total(deviation.wrong);
  m.loss = {norm > 0 ? std::sqrt(error / norm) : 0,
            exact_bytes > 0 ? std::optional(lossy_bytes / exact_bytes) : std::nullopt};
}

void AddRates(Measurement& m, const Case& c, const Job& job, const Options& options) {
  m.algbw_gbps = static_cast<double>(BusiestBytes(c, job.ranks())) / m.time_us / 1e3;
  m.busbw_gbps = m.algbw_gbps * BusFactor(c.collective, job.ranks());
  if (options.reports_rate) m.messages_per_s = job.world().size() * 1e6 / m.time_us;
}

}  // namespace hccl::perf
