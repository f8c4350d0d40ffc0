// A run's times as `compare` and plots need them, from a result file or from the run itself.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace hccl::perf {

// Raise it when a field of result files changes its meaning or goes away.
inline constexpr int kResultsVersion = 1;

// Identifies a case, apart from its algorithm and size.
struct CaseKey {
  std::string collective;
  std::string type;
  std::string op;
  int root = -1;
  std::string skew;  // Empty if there is none.
  bool in_place = false;

  auto operator<=>(const CaseKey&) const = default;
  // Returns text such as "reduce float sum, root 0, in place".
  std::string Describe() const;
};

struct Reading {
  double time_us = 0;
  double busbw_gbps = 0;
  std::optional<double> median_us;
  std::optional<double> p99_us;
  std::optional<double> mpi_time_us;
  uint64_t wrong = 0;
};

struct Record {
  // A case that was run several times has the median of each figure.
  using BySize = std::map<uint64_t, Reading>;
  using ByAlgorithm = std::map<std::string, BySize>;

  std::string name;  // The path of its file, if it has one.
  std::string hccl_version;
  std::string mpi_version;
  std::string command;
  int ranks = 0;
  int hosts = 0;
  // Holds the options that affect the times, such as "blocking" with the value "true".
  std::map<std::string, std::string> method;
  std::map<CaseKey, ByAlgorithm> readings;
};

// Throws std::invalid_argument, naming the place, unless it is a result file.
Record ReadRecord(const std::string& path);
// Does the same for a result file's text.
Record ParseRecord(const std::string& json);

}  // namespace hccl::perf
