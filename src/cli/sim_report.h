// Shows what `hccl sim` has found.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/network.h"
#include "compiler/sim/simulate.h"

namespace hccl {

// One size.
struct SimRow {
  Collective call;
  uint64_t bytes;  // Of the larger buffer.
  double bound_ps;
  const Algorithm* chosen;          // The one that the library would select.
  std::vector<Forecast> forecasts;  // The fastest first.
  std::optional<Forecast> exact;    // For a wire format: the library's choice without it.
};

struct SimReport {
  const Network& network;
  int64_t codec_speed;
  std::vector<SimRow> rows;

  std::string Title() const;
  // In GB/s.
  double BusBandwidth(const SimRow& row, double time_ps) const;
};

// One forecast in full, and several as a table.
std::string SimAsText(const SimReport& report);
std::string SimAsJson(const SimReport& report);
// Time and bus bandwidth against size.
std::string SimAsSvg(const SimReport& report);

}  // namespace hccl
