#include "benchmark.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "algos/names.h"
#include "export.h"
#include "layout.h"
#include "measure.h"
#include "output_file.h"
#include "plot.h"
#include "soak.h"
#include "studies.h"
#include "table.h"

namespace hccl::perf {
namespace {

std::string LibraryVersion() {
  int code = 0;
  Check(hcclGetVersion(&code));
  return std::to_string(code / 10000) + '.' + std::to_string(code / 100 % 100) + '.' +
         std::to_string(code % 100);
}

bool CanRun(Kind collective, const std::string& algorithm) {
  return algorithm.empty() || algorithm == kLibraryChoice ||
         HasAlgorithm(Name(collective), algorithm);
}

std::string DescribeBaseline(const Options& options, const MpiBackend* mpi) {
  if (mpi) return mpi->Version();
  if (options.baseline == Baseline::kExact) return "hccl's exact calls";
  if (options.baseline == Baseline::kMalloc) return "hccl's blocking calls on malloc memory";
  return options.baseline ? "hccl's blocking calls" : "";
}

Case ExactForm(Case c) {
  c.wire = {};
  return c;
}

Comm Join(MpiBackend* mpi) {
  if (!mpi) return Comm::FromEnv();
  hcclComm_t comm = nullptr;
  Check(mpi->InitComm(&comm));
  return Comm(comm);
}

}  // namespace

Benchmark::Benchmark(Options options, MpiBackend* mpi)
    : options_(std::move(options)),
      mpi_(mpi),
      job_(Join(mpi), options_.split, options_.device),
      prints_table_(job_.is_first() && options_.json != kStandardOutput &&
                    options_.csv != kStandardOutput),
      results_{LibraryVersion(), DescribeBaseline(options_, mpi), job_.processes()} {}

// All ranks learn the answer, so that none reports rank 0's absence as another error.
bool Benchmark::CanWriteFiles() const {
  size_t refusals = 0;
  for (const std::string& path : {options_.json, options_.csv, options_.plot}) {
    try {
      if (job_.is_first() && !path.empty()) RequireWritable(path, options_.force);
    } catch (const std::runtime_error& error) {
      std::fprintf(stderr, "hccl-perf: %s\n", error.what());
      ++refusals;
    }
  }
  return job_.Total(refusals) == 0;
}

bool Benchmark::Run() {
  if (!CanWriteFiles()) return false;
  const std::vector<Round> rounds = PlanRounds();
  size_t bytes = 0;
  for (const Round& round : rounds) {
    for (const std::vector<Series>& sweep : round.sweeps) {
      for (const Series& series : sweep) {
        bytes = std::max(bytes, BusiestBytes(series.largest, job_.ranks()) +
                                    options_.unalign * series.largest.type.size);
      }
    }
  }
  MemoryUse memory = {};
  if (options_.reports_memory) memory.started = job_.ResidentBytes();
  job_.Allocate(bytes, options_.memory, /*as_windows=*/options_.via != Via::kSend,
                /*also_malloc=*/options_.baseline == Baseline::kMalloc);
  if (options_.reports_memory) memory.allocated = job_.ResidentBytes();

  if (options_.baseline && options_.measure == Quantity::kTime) {
    results_.memory_load_ns = comparer_.emplace(job_, options_, mpi_).memory_load_ns();
  }

  if (prints_table_) PrintPreamble(options_, results_);
  if (job_.is_first()) WarnOfCollectivesLeftOut();
  for (const Round& round : rounds) {
    UseAlgorithm(round.algorithm);
    if (options_.measure != Quantity::kTime) {
      RunStudies(round);
    } else if (options_.soak_s > 0) {
      if (wrong_ == 0) RunSoak(round, options_.soak_s / static_cast<double>(rounds.size()));
    } else {
      for (const std::vector<Series>& sweep : round.sweeps) {
        results_.sections.push_back(RunSweep(sweep, round.algorithm));
      }
    }
  }
  if (options_.reports_memory) {
    memory.finished = job_.ResidentBytes();
    results_.memory = memory;
  }
  const bool fast_enough = ReachesBandwidth();
  if (job_.is_first()) Report();
  // A launcher ends all ranks when one fails, so none leaves until the report is out.
  job_.world().Barrier();
  return wrong_ == 0 && fast_enough;
}

std::vector<Benchmark::Round> Benchmark::PlanRounds() const {
  std::vector<Round> rounds;
  for (const std::string& algorithm :
       options_.algorithms.empty() ? std::vector<std::string>{""} : options_.algorithms) {
    Round round = {algorithm};
    for (const Kind collective : options_.collectives) {
      if (CanRun(collective, algorithm)) {
        round.sweeps.push_back(PlanSweep(collective, options_, job_.ranks(), mpi_));
      }
    }
    rounds.push_back(std::move(round));
  }
  return rounds;
}

void Benchmark::WarnOfCollectivesLeftOut() const {
  if (options_.algorithms.empty()) return;
  for (const Kind collective : options_.collectives) {
    const auto runs = [&](const std::string& algorithm) { return CanRun(collective, algorithm); };
    if (std::any_of(options_.algorithms.begin(), options_.algorithms.end(), runs)) continue;
    std::fprintf(stderr, "hccl-perf: %s is left out, as it has none of these algorithms\n",
                 Name(collective));
  }
}

// A communicator reads HCCL_ALGO when it is made.
void Benchmark::UseAlgorithm(const std::string& algorithm) {
  hccl_.reset();
  other_hccl_.reset();
  if (!algorithm.empty()) {
    setenv("HCCL_ALGO", algorithm == kLibraryChoice ? "" : algorithm.c_str(), 1);
    job_.Renew();
  }
  hccl_.emplace(job_, options_.blocking, options_.launch, options_.via);
  if (options_.baseline == Baseline::kExact) {
    other_hccl_.emplace(job_, options_.blocking, options_.launch, options_.via);
  } else if (options_.baseline && options_.baseline != Baseline::kMpi) {
    other_hccl_.emplace(job_, /*blocking=*/true, Launch::kCall, Via::kSend);
  }
}

Section Benchmark::RunSweep(const std::vector<Series>& sweep, const std::string& algorithm) {
  Section section = {sweep.front().largest.collective, algorithm};
  if (prints_table_) PrintHeading(options_, section);
  const bool endless = options_.cycles == 0;
  for (int64_t cycle = 0; endless || cycle < options_.cycles; ++cycle) {
    for (const Series& series : sweep) {
      Case c = series.largest;
      const Pattern pattern(c, job_.ranks());
      const Pattern exact_pattern(ExactForm(c), job_.ranks());
      for (const size_t count : series.counts) {
        c.count = count;
        const Row row = RunCase(c, pattern, exact_pattern);
        if (prints_table_) PrintRow(options_, row);
        section.summary.Add(row);
        if (!endless) section.rows.push_back(row);
      }
    }
  }
  if (prints_table_) PrintClosing(options_, section);
  wrong_ += section.summary.wrong();
  return section;
}

Row Benchmark::RunCase(const Case& c, const Pattern& pattern, const Pattern& exact_pattern) {
  Row row = {c, Bytes(c, job_.ranks())};
  Backend* theirs = mpi_;
  if (other_hccl_) theirs = &*other_hccl_;
  const Buffers their_buffers =
      options_.baseline == Baseline::kMalloc ? job_.malloc_buffers() : job_.buffers();
  const bool against_exact = mpi_ != nullptr || options_.baseline == Baseline::kExact;
  for (const bool in_place : {false, true}) {
    if (in_place && !HasInPlaceForm(c)) break;
    Workload workload(c, in_place, pattern, job_, options_.unalign);
    Workload exact(ExactForm(c), in_place, exact_pattern, job_, options_.unalign);
    Workload their_workload(c, in_place, pattern, job_, options_.unalign, their_buffers);
    Measurement m = comparer_ ? comparer_->Compare(workload, *hccl_,
                                                   against_exact ? exact : their_workload, *theirs)
                              : Measure(workload, *hccl_, job_, options_);
    if (c.wire.is_lossy() && m.wrong) AddLoss(m, workload, exact, *hccl_, job_);
    AddRates(m, c, job_, options_);
    row.placements[in_place] = m;
  }
  return row;
}

void Benchmark::RunSoak(const Round& round, double seconds) {
  std::FILE* progress = prints_table_ ? stdout : stderr;
  if (job_.is_first() && !round.algorithm.empty()) {
    std::fprintf(progress, "# Algorithm: %s\n", round.algorithm.c_str());
  }
  for (Section& section : Soak(round.sweeps, seconds, *hccl_, job_, options_, progress)) {
    section.algorithm = round.algorithm;
    if (prints_table_) PrintHeading(options_, section);
    for (const Row& row : section.rows) {
      if (prints_table_) PrintRow(options_, row);
      section.summary.Add(row);
    }
    if (prints_table_) PrintClosing(options_, section);
    wrong_ += section.summary.wrong();
    results_.sections.push_back(std::move(section));
  }
}

void Benchmark::RunStudies(const Round& round) {
  Study study(options_, *hccl_, mpi_, job_);
  for (const std::vector<Series>& sweep : round.sweeps) {
    study.PrintHeading(sweep.front().largest.collective);
    for (const Series& series : sweep) {
      Case c = series.largest;
      const Pattern pattern(c, job_.ranks());
      for (const size_t count : series.counts) {
        c.count = count;
        Workload workload(c, /*in_place=*/false, pattern, job_, options_.unalign);
        wrong_ += study.Run(workload);
      }
    }
  }
}

bool Benchmark::ReachesBandwidth() const {
  bool all_reach = true;
  for (const Section& section : results_.sections) {
    if (section.Reaches(options_.min_busbw_gbps)) continue;
    all_reach = false;
    if (!job_.is_first()) continue;
    std::fprintf(stderr, "hccl-perf: %s averages %g GB/s, which is below %g GB/s\n",
                 section.Title().c_str(), section.summary.average_busbw_gbps(),
                 options_.min_busbw_gbps);
  }
  return all_reach;
}

void Benchmark::Report() const {
  if (prints_table_ && wrong_ == 0) PrintRanking(results_);
  if (prints_table_ && results_.memory) PrintMemory(*results_.memory);
  if (wrong_ > 0) {
    std::fprintf(stderr, "hccl-perf: %s elements were wrong\n", std::to_string(wrong_).c_str());
  }
  const auto is_due = [&](const std::string& path) {
    if (path.empty()) return false;
    if (wrong_ == 0 || path == kStandardOutput) return true;
    std::fprintf(stderr, "hccl-perf: %s was not written, as the run failed\n", path.c_str());
    return false;
  };
  if (is_due(options_.json)) WriteOutput(options_.json, ToJson(options_, results_), options_.force);
  if (is_due(options_.csv)) WriteOutput(options_.csv, ToCsv(options_, results_), options_.force);
  if (is_due(options_.plot)) {
    const Record record = ParseRecord(ToJson(options_, results_));
    WriteOutput(options_.plot, Plot(options_.plot, {&record, 1}), options_.force);
  }
  if (std::ferror(stdout)) throw std::runtime_error("cannot write standard output");
}

}  // namespace hccl::perf
