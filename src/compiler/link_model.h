// Predicts the time of a call on a communicator's links. One host is a fabric of one tier.
#pragma once

#include <tuple>

#include "base/hash_map.h"
#include "base/mutex.h"
#include "compiler/compile.h"
#include "compiler/cost.h"

namespace hccl {

// Any thread may use it. Its fabric must have at least two ranks for anything to be priced.
class LinkModel {
 public:
  // `on_cpus` says that the links stand for a host's memory, so the ranks' own cores move the
  // bytes.
  LinkModel(Fabric fabric, bool on_cpus)
      : fabric_(std::move(fabric)), routes_(fabric_), on_cpus_(on_cpus) {}

  const Fabric& fabric() const { return fabric_; }
  const Routes& routes() const { return routes_; }
  bool on_cpus() const { return on_cpus_; }

  // It is derived on first use. The count says only whether frames are large enough to multicast.
  const Cost& CostOf(const Algorithm& algorithm, const Collective& call) const;

  // Picoseconds, by a formula.
  Wide Estimate(const Cost& cost, const Collective& call, const Target& target) const;

  // The estimate, corrected by what the simulator finds at the powers of two around the call's
  // count. Each of those is simulated on first use, unless that would take more than some
  // milliseconds.
  Wide Corrected(const Algorithm& algorithm, const Collective& call, const Target& target) const;

 private:
  // An algorithm, and the bytes of an element: as a result, as an input and as a partial result.
  // Then the wire format and its tier.
  using Key = std::tuple<const Algorithm*, size_t, size_t, size_t, WireFormat, uint8_t>;

  // The simulated time over the estimate, in fixed point.
  Wide CorrectionAt(const Algorithm& algorithm, const Collective& call, const Target& target) const;

  const Fabric fabric_;
  const Routes routes_;
  const bool on_cpus_;
  mutable Mutex mutex_;
  mutable HashMap<Key, Costs> costs_ ABSL_GUARDED_BY(mutex_);
  mutable HashMap<std::pair<Key, uint64_t>, Wide> corrections_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace hccl
