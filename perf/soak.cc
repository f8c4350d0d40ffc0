#include "soak.h"

#include <cmath>

#include "base/parse.h"
#include "latencies.h"
#include "layout.h"
#include "measure.h"
#include "table.h"
#include "timing.h"
#include "workload.h"

namespace hccl::perf {
namespace {

std::string FormatElapsed(double seconds) {
  const auto whole = static_cast<int64_t>(seconds);
  return absl::StrFormat("%d:%02d:%02d", whole / 3600, whole / 60 % 60, whole % 60);
}

class SoakRun {
 public:
  SoakRun(double seconds, HcclBackend& hccl, Job& job, const Options& options, std::FILE* progress)
      : seconds_(seconds), hccl_(hccl), job_(job), options_(options), progress_(progress) {}

  std::vector<Section> Run(const std::vector<std::vector<Series>>& sweeps) {
    while (Cycle(sweeps)) ++cycles_;
    ShowProgress();
    std::vector<Section> sections;
    for (const CaseTotals& totals : totals_) {
      if (sections.empty() || sections.back().collective != totals.c.collective) {
        sections.push_back({totals.c.collective});
      }
      Measurement m = {job_.Combine(options_.average, totals.latencies.own_mean_us()),
                       totals.wrong};
      m.latency = totals.latencies.Summarize(job_);
      AddRates(m, totals.c, job_, options_);
      std::vector<Row>& rows = sections.back().rows;
      if (!totals.in_place) rows.push_back({totals.c, Bytes(totals.c, job_.ranks())});
      rows.back().placements[totals.in_place] = m;
    }
    return sections;
  }

 private:
  struct CaseTotals {
    Case c;
    bool in_place;
    Latencies latencies;
    uint64_t wrong = 0;
  };
  // The totals since the last line of progress.
  struct ProgressInterval {
    double bus_bytes = 0;
    double busy_us = 0;
    double worst_us = 0;
  };

  // Returns whether to go on.
  bool Cycle(const std::vector<std::vector<Series>>& sweeps) {
    size_t next = 0;
    for (const std::vector<Series>& sweep : sweeps) {
      for (const Series& series : sweep) {
        Case c = series.largest;
        const Pattern pattern(c, job_.ranks());
        for (const size_t count : series.counts) {
          c.count = count;
          for (const bool in_place : {false, true}) {
            if (in_place && !HasInPlaceForm(c)) break;
            if (cycles_ > 0 && elapsed_s_ >= seconds_) return false;
            if (cycles_ == 0) totals_.push_back({c, in_place});
            Visit(totals_[next++], pattern);
            if (wrong_ > 0) return false;
          }
        }
      }
    }
    return true;
  }

  void Visit(CaseTotals& totals, const Pattern& pattern) {
    if (elapsed_s_ >= next_progress_s_) ShowProgress();
    Workload workload(totals.c, totals.in_place, pattern, job_, options_.unalign);
    hccl_.Prepare(workload.call());
    const int warmups = cycles_ == 0 ? options_.warmups : 0;
    std::vector<double> us;
    size_t wrong = 0;
    for (int i = -warmups; i < options_.iterations.value_or(kDefaultIterations); ++i) {
      workload.RewriteInput();
      job_.world().Barrier();
      const Clock::time_point start = Clock::now();
      hccl_.Run();
      if (i >= 0) us.push_back(NetMicroseconds(Clock::now() - start));
      wrong += workload.CountWrong(hccl_.Result());
    }
    totals.latencies.Add(us, job_);
    wrong_ = totals.wrong = job_.Total(wrong);
    calls_ += warmups + us.size();
    const double bus_bytes = static_cast<double>(BusiestBytes(totals.c, job_.ranks())) *
                             BusFactor(totals.c.collective, job_.ranks());
    for (const double each : us) {
      interval_ = {interval_.bus_bytes + bus_bytes, interval_.busy_us + each,
                   std::max(interval_.worst_us, each)};
    }
    // All ranks use rank 0's clock, so that they stop at the same case.
    elapsed_s_ = job_.Combine(RankStatistic::kRankZero, Microseconds(Clock::now() - start_) / 1e6);
  }

  void ShowProgress() {
    const uint64_t resident = job_.ResidentBytes();
    const ProgressInterval lately = std::exchange(interval_, {});
    next_progress_s_ = (std::floor(elapsed_s_ / options_.progress_s) + 1) * options_.progress_s;
    if (!job_.is_first()) return;
    absl::FPrintF(progress_,
                  "# %s%s of %s (%3.0f%%): %d cycles, %d calls, %d wrong; lately %.2f GB/s, "
                  "worst call %s; %s resident\n",
                  options_.timestamps ? Timestamp() + "  " : "", FormatElapsed(elapsed_s_),
                  FormatElapsed(seconds_), std::min(100 * elapsed_s_ / seconds_, 100.0), cycles_,
                  calls_, wrong_, lately.bus_bytes / lately.busy_us / 1e3,
                  FormatLatency(lately.worst_us * 1e6), FormatBytes(resident));
    std::fflush(progress_);
  }

  const double seconds_;
  HcclBackend& hccl_;
  Job& job_;
  const Options& options_;
  std::FILE* const progress_;
  const Clock::time_point start_ = Clock::now();
  double elapsed_s_ = 0;
  double next_progress_s_ = options_.progress_s;
  std::vector<CaseTotals> totals_;  // In the order of a cycle.
  ProgressInterval interval_;
  uint64_t cycles_ = 0;
  uint64_t calls_ = 0;
  uint64_t wrong_ = 0;
};

}  // namespace

std::vector<Section> Soak(const std::vector<std::vector<Series>>& sweeps, double seconds,
                          HcclBackend& hccl, Job& job, const Options& options,
                          std::FILE* progress) {
  return SoakRun(seconds, hccl, job, options, progress).Run(sweeps);
}

}  // namespace hccl::perf
