#include "regressions.h"

#include <cmath>
#include <stdexcept>

#include "base/printable.h"
#include "options.h"
#include "output_file.h"
#include "table.h"

namespace hccl::perf {
namespace {

size_t CasesIn(const Record& record) {
  size_t cases = 0;
  for (const auto& [case_key, by_algorithm] : record.readings) {
    for (const auto& [algorithm, by_size] : by_algorithm) cases += by_size.size();
  }
  return cases;
}

class RecordComparison {
 public:
  RecordComparison(const Record& before, const Record& after, const FileOptions& options)
      : before_(before), after_(after), options_(options) {}

  bool Print() {
    if (before_.ranks != after_.ranks) {
      throw std::invalid_argument(absl::StrFormat("%s is of %d ranks, and %s of %d", before_.name,
                                                  before_.ranks, after_.name, after_.ranks));
    }
    AddLine(absl::StrFormat("# old: %s, hccl %s", before_.name, before_.hccl_version));
    AddLine(absl::StrFormat("# new: %s, hccl %s", after_.name, after_.hccl_version));
    for (const auto& [key, value] : before_.method) {
      if (after_.method.at(key) == value) continue;
      AddLine(absl::StrFormat("# The runs differ in \"%s\": %s, then %s", key, value,
                              after_.method.at(key)));
    }
    for (const auto& [case_key, by_algorithm] : before_.readings) {
      const auto others = after_.readings.find(case_key);
      if (others == after_.readings.end()) continue;
      for (const auto& [algorithm, by_size] : by_algorithm) {
        const auto other = others->second.find(algorithm);
        if (other == others->second.end()) continue;
        AddSizes(case_key.Describe() + (algorithm == kLibraryChoice ? "" : ", by " + algorithm),
                 by_size, other->second);
      }
    }
    if (cases_ == 0) {
      throw std::invalid_argument(
          absl::StrFormat("%s and %s have no case in common", before_.name, after_.name));
    }
    AddClosing();
    WriteOutput(kStandardOutput, text_);
    return slower_ + wrong_ == 0;
  }

 private:
  void AddLine(const std::string& line) { text_ += Printable(line) + '\n'; }

  double TimeIn(const Record& record, const Reading& reading) const {
    if (options_.metric == Metric::kTime) return reading.time_us;
    const std::optional<double> us =
        options_.metric == Metric::kMedian ? reading.median_us : reading.p99_us;
    if (!us) {
      throw std::invalid_argument(record.name + " has no percentiles; they come from --latency");
    }
    return *us;
  }

  void AddSizes(const std::string& title, const Record::BySize& before,
                const Record::BySize& after) {
    const size_t earlier = cases_;
    for (const auto& [bytes, old_reading] : before) {
      const auto found = after.find(bytes);
      if (found == after.end()) continue;
      if (cases_++ == earlier) {
        AddLine("#");
        AddLine("# " + title);
        AddLine("#   size (B)    old (us)    new (us)    change");
      }
      const double old_us = TimeIn(before_, old_reading);
      const double new_us = TimeIn(after_, found->second);
      log_ratios_ += std::log(new_us / old_us);
      AddLine(absl::StrFormat("%12d  %10s  %10s  %+7.1f%%%s", bytes, FormatTime(old_us),
                              FormatTime(new_us), 100 * (new_us / old_us - 1),
                              Classify(old_us, new_us, found->second.wrong)));
    }
  }

  const char* Classify(double old_us, double new_us, uint64_t wrong) {
    const auto exceeds = [&](double us, double other_us) {
      return us * 100 > other_us * (100 + options_.tolerance_percent) &&
             us - other_us > options_.noise_us;
    };
    if (wrong > 0) {
      ++wrong_;
      return "  WRONG";
    }
    if (exceeds(new_us, old_us)) {
      ++slower_;
      return "  SLOWER";
    }
    if (!exceeds(old_us, new_us)) return "";
    ++faster_;
    return "  faster";
  }

  void AddClosing() {
    AddLine("#");
    for (const Record* record : {&before_, &after_}) {
      if (CasesIn(*record) == cases_) continue;
      AddLine(absl::StrFormat("# Not compared: %d that only %s has", CasesIn(*record) - cases_,
                              record->name));
    }
    AddLine(absl::StrFormat(
        "# Of %d cases, %d are slower and %d faster by more than %g%%, and %d wrong", cases_,
        slower_, faster_, options_.tolerance_percent, wrong_));
    AddLine(absl::StrFormat("# Geometric mean of the changes: %+.1f%%",
                            100 * std::expm1(log_ratios_ / static_cast<double>(cases_))));
  }

  const Record& before_;
  const Record& after_;
  const FileOptions& options_;
  std::string text_;
  size_t cases_ = 0;
  size_t slower_ = 0;
  size_t faster_ = 0;
  size_t wrong_ = 0;
  double log_ratios_ = 0;
};

}  // namespace

bool PrintComparison(const Record& before, const Record& after, const FileOptions& options) {
  return RecordComparison(before, after, options).Print();
}

}  // namespace hccl::perf
