#include "studies.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "absl/strings/str_format.h"
#include "affinity.h"
#include "timing.h"

namespace hccl::perf {
namespace {

constexpr int kSubmitSamples = 2001;
constexpr int kPairs = 41;
// The engines of all ranks may have to share a core, and then need longer than the call alone.
constexpr double kWorkPerCall = 4;
constexpr int kMostCallsAhead = 20000;

// Three matrices of 256 KiB, as a tile of a larger product would be held in a core's cache.
class MatrixProduct {
 public:
  static constexpr size_t kSide = 256;

  void AddRow() {
    float* const into = &c_[row_ * kSide];
    for (size_t k = 0; k < kSide; ++k) {
      const float factor = a_[row_ * kSide + k];
      const float* const from = &b_[k * kSide];
      for (size_t j = 0; j < kSide; ++j) into[j] += factor * from[j];
    }
    asm volatile("" : : "r"(into) : "memory");  // Nothing else reads the result.
    row_ = (row_ + 1) % kSide;
  }

  double TimeWholeUs() {
    const Clock::time_point start = Clock::now();
    for (size_t row = 0; row < kSide; ++row) AddRow();
    return Microseconds(Clock::now() - start);
  }

 private:
  using Matrix = std::vector<float>;
  Matrix a_ = Matrix(kSide * kSide, 0.5F);
  Matrix b_ = a_;
  Matrix c_ = a_;
  size_t row_ = 0;
};

MatrixProduct& TheProduct() {
  static MatrixProduct product;
  return product;
}

double Quantile(std::vector<double> values, double share) {
  std::sort(values.begin(), values.end());
  return values[static_cast<size_t>(share * static_cast<double>(values.size() - 1))];
}

}  // namespace

Study::Study(const Options& options, HcclBackend& hccl, MpiBackend* mpi, const Job& job)
    : options_(options), hccl_(hccl), mpi_(mpi), job_(job) {
  if (options.measure != Quantity::kSubmit) ReserveCpuForRankZero(job);
}

void Study::PrintHeading(Kind collective) const {
  if (job_.rank() != 0) return;
  std::printf("#\n# %s of %s, out of place, on rank 0\n#%11s", Name(options_.measure),
              Name(collective), "size (B)");
  if (options_.measure == Quantity::kSubmit) {
    std::printf("  %12s  %12s", "median (ns)", "90% (ns)");
  } else if (options_.measure == Quantity::kIsolation) {
    std::printf("  %12s  %12s  %15s", "product (us)", "slowdown (%)", "calls meanwhile");
  } else {
    std::printf("  %12s  %12s  %10s", "alone (us)", "exposed (us)", "hidden (%)");
    if (mpi_ != nullptr) std::printf("  %12s  %12s  %10s", "MPI alone", "exposed", "hidden");
  }
  std::printf("  %6s\n", "#wrong");
}

uint64_t Study::Run(Workload& workload) {
  hccl_.Prepare(workload.call());
  workload.RewriteInput();
  for (int i = 0; i <= options_.warmups; ++i) hccl_.Run();
  workload.RewriteInput();
  const std::string cells = options_.measure == Quantity::kSubmit    ? MeasureSubmit()
                            : options_.measure == Quantity::kOverlap ? MeasureOverlap(workload)
                                                                     : MeasureIsolation();
  workload.RewriteInput();
  hccl_.Run();
  const uint64_t wrong = job_.Total(workload.CountWrong(hccl_.Result()));
  if (job_.rank() == 0) {
    std::puts(
        absl::StrFormat("%12d%s  %6d", Bytes(workload.call(), job_.ranks()), cells, wrong).c_str());
    std::fflush(stdout);
  }
  return wrong;
}

// It polls between calls, since a caller that waits would do the work and let the engine sleep.
std::string Study::MeasureSubmit() {
  std::vector<double> ns;
  for (int i = 0; i < options_.iterations.value_or(kSubmitSamples); ++i) {
    const Clock::time_point start = Clock::now();
    hccl_.Submit();
    ns.push_back(1e3 * std::max(Microseconds(Clock::now() - start) - ClockCostUs(), 0.0));
    while (!hccl_.Done()) sched_yield();
  }
  return absl::StrFormat("  %12.0f  %12.0f", Quantile(ns, 0.5), Quantile(ns, 0.9));
}

// Behind the library's back, the other ranks have been moved to the cores of rank 0's engine. They
// would hold it up if they spun in a wait.
void Study::Wait(Backend& backend) {
  while (&backend == &hccl_ && job_.rank() != 0 && !hccl_.Done()) sched_yield();
  backend.Wait();
}

double Study::TimeAroundWork(Backend& backend, double work_us) {
  if (&backend == mpi_) {
    mpi_->Barrier();
  } else {
    job_.comm().Barrier();
  }
  const Clock::time_point start = Clock::now();
  backend.Submit();
  const Clock::time_point submitted = Clock::now();
  Clock::time_point worked = submitted;
  for (; job_.rank() == 0 && Microseconds(worked - submitted) < work_us; worked = Clock::now()) {
    TheProduct().AddRow();
  }
  Wait(backend);
  return Microseconds((submitted - start) + (Clock::now() - worked));
}

double Study::TimeAlone(Backend& backend) {
  std::vector<double> us(5);
  for (double& each : us) each = TimeAroundWork(backend, 0);
  return job_.Combine(RankStatistic::kRankZero, Median(us));
}

std::string Study::MeasureOverlap(Workload& workload) {
  std::vector<Backend*> backends = {&hccl_};
  if (mpi_ != nullptr) {
    mpi_->Prepare(workload.call());
    backends.push_back(mpi_);
  }
  double work_us = 0;
  for (Backend* each : backends) work_us = std::max(work_us, kWorkPerCall * TimeAlone(*each));

  struct Samples {
    std::vector<double> alone, exposed, hidden;
  };
  std::vector<Samples> samples(backends.size());
  for (int pair = 0; pair < options_.iterations.value_or(kPairs); ++pair) {
    for (size_t i = 0; i < backends.size(); ++i) {
      TimeAroundWork(*backends[i], 0);  // It warms the caches after the other library.
      const double alone = samples[i].alone.emplace_back(TimeAroundWork(*backends[i], 0));
      const double exposed = samples[i].exposed.emplace_back(TimeAroundWork(*backends[i], work_us));
      samples[i].hidden.push_back(100 * (1 - exposed / alone));
    }
  }
  std::string cells;
  for (const Samples& each : samples) {
    absl::StrAppendFormat(&cells, "  %12.1f  %12.1f  %10.1f", Median(each.alone),
                          Median(each.exposed), Median(each.hidden));
  }
  return cells;
}

std::string Study::MeasureIsolation() {
  const auto time_product = [&] { return job_.rank() == 0 ? TheProduct().TimeWholeUs() : 0; };
  constexpr int kProducts = 4;
  const double products_us = job_.Combine(RankStatistic::kRankZero, kProducts * time_product());
  // The calls must outlast the products, even at twice the speed of a call alone.
  const int calls = static_cast<int>(
      std::clamp<double>(std::ceil(2 * products_us / TimeAlone(hccl_)) + 2, 2, kMostCallsAhead));

  std::vector<double> quiet_us, slowdowns, meanwhile;
  for (int pair = 0; pair < options_.iterations.value_or(kPairs); ++pair) {
    std::array<double, 2> us{};  // Quiet, and busy.
    for (const bool busy : {pair % 2 == 0, pair % 2 != 0}) {
      job_.comm().Barrier();
      for (int i = 0; busy && i < calls; ++i) hccl_.SubmitAndCount();
      time_product();  // Submitting has disturbed the cache.
      const uint64_t before = hccl_.counted();
      for (int i = 1; i < kProducts; ++i) us[busy] += time_product() / (kProducts - 1);
      if (busy) meanwhile.push_back(static_cast<double>(hccl_.counted() - before));
      Wait(hccl_);
    }
    quiet_us.push_back(us[0]);
    slowdowns.push_back(job_.rank() == 0 ? 100 * (us[1] / us[0] - 1) : 0);
  }
  return absl::StrFormat("  %12.1f  %12.2f  %15.0f", Median(quiet_us), Median(slowdowns),
                         Median(meanwhile));
}

}  // namespace hccl::perf
