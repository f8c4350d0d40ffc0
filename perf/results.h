// What a run measured, in a form that the table, CSV and JSON share.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "call.h"
#include "comparison.h"
#include "job.h"

namespace hccl::perf {

// Summarizes the times of single iterations, each taken on its slowest rank.
struct Latency {
  uint64_t samples;
  double min_us;
  double median_us;
  double p99_us;
  double max_us;
  double cv_percent;
  // The rank of the job that spent longest in its calls, and its mean.
  int slowest_rank;
  double slowest_rank_us;
};

// What a lossy format costs and saves, over all ranks.
struct Loss {
  double l2_error;  // The norm of the error over that of the exact result.
  // The bytes sent over those of the exact call. It is empty if that call sends none.
  std::optional<double> byte_share;
};

struct Measurement {
  double time_us;
  std::optional<uint64_t> wrong;  // Elements, over all ranks; empty if unchecked.
  std::optional<Comparison> comparison;
  std::optional<Latency> latency;
  std::optional<double> cpu_time_us;     // The time to submit a call.
  std::optional<double> messages_per_s;  // The sum over all ranks.
  std::optional<Loss> loss;
  double algbw_gbps = 0;
  double busbw_gbps = 0;
};

struct Row : Case {
  uint64_t bytes;
  // Indexed by whether the call is in place.
  std::array<std::optional<Measurement>, 2> placements;
};

// Totals over one collective's rows.
class Summary {
 public:
  struct Ratios {
    double geometric_mean;
    double step_geometric_mean;
    double worst;
    uint64_t worst_bytes;
    size_t rows;
  };

  void Add(const Row& row);

  // Counts the wrong elements of both libraries.
  uint64_t wrong() const { return wrong_; }
  double average_busbw_gbps() const { return busbw_sum_ / static_cast<double>(measurements_); }
  std::optional<Ratios> ratios(bool in_place) const { return overall_[in_place].ratios(); }
  std::optional<Ratios> ratios(bool in_place, bool far) const {
    return by_distance_[in_place][far].ratios();
  }

 private:
  struct RatioSums {
    void Add(const PairMedians& medians, uint64_t bytes);
    std::optional<Ratios> ratios() const;

    size_t count = 0;
    double log = 0;
    double step_log = 0;
    double worst = 0;
    uint64_t worst_bytes = 0;
  };

  uint64_t wrong_ = 0;
  size_t measurements_ = 0;
  double busbw_sum_ = 0;
  std::array<RatioSums, 2> overall_;
  std::array<std::array<RatioSums, 2>, 2> by_distance_;
};

struct Section {
  Kind collective;
  std::string algorithm;  // Empty without --algo.
  std::vector<Row> rows;
  Summary summary;

  // Returns text such as "allreduce" or "allreduce/ring".
  std::string Title() const;
  // Returns whether the average is at least this. A barrier moves no data, and always passes.
  bool Reaches(double busbw_gbps) const;
};

// Holds the largest resident memory of any rank, at three moments.
struct MemoryUse {
  uint64_t started;
  uint64_t allocated;  // After the buffers have been allocated.
  uint64_t finished;
};

struct Results {
  std::string hccl_version;
  std::string baseline;  // What hccl is compared with. It is empty without --compare.
  std::vector<Process> processes;
  std::vector<Section> sections;
  std::optional<MemoryUse> memory;
  std::optional<double> memory_load_ns;  // It is empty unless the cores' distance is measured.

  int groups() const;
};

}  // namespace hccl::perf
