// Prices an algorithm on a fabric's links, from its traffic, without building any plan.
#pragma once

#include <vector>

#include "algos/algorithm.h"
#include "base/hash_map.h"
#include "base/mutex.h"
#include "compiler/compile.h"
#include "topology/routes.h"

namespace hccl {

// What a call puts on the links.
struct Load {
  std::vector<double> bytes;  // By class of link.
  int busiest_link = -1;
  double busiest_ps = 0;  // How long that one is in use.
};

// Any thread may use it. Its fabric must have at least two ranks for anything to be priced.
class LinkModel {
 public:
  explicit LinkModel(Fabric fabric) : fabric_(std::move(fabric)), routes_(fabric_) {}

  const Fabric& fabric() const { return fabric_; }
  const Routes& routes() const { return routes_; }

  // Worked out on first use, in time that grows with the ranks.
  const Traffic& TrafficOf(const Algorithm& algorithm) const;
  // The most messages that a rank has under way in a step.
  int64_t FanOf(const Algorithm& algorithm) const;

  Wide Picoseconds(const Algorithm& algorithm, const Collective& call, const Target& target) const;
  Load LoadOf(const Algorithm& algorithm, const Collective& call) const;

 private:
  const Fabric fabric_;
  const Routes routes_;
  mutable Mutex mutex_;
  mutable HashMap<Traffic (*)(Meter&), Traffic> traffic_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace hccl
