// Numbers a fabric's one-way links, and finds the ones that a message crosses.
//
// In tiers, a message climbs to the first group that holds both ranks, and comes down again.
// Switches never block. A rank spreads its bytes over links of its own, but keeps to one of those
// that it shares. In a torus, a message goes the shorter way along each axis in turn.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "topology/fabric.h"

namespace hccl {

struct Path {
  absl::InlinedVector<int, 8> links;
  int64_t latency_ps = 0;
  int64_t message_ps = 0;
  // It has two links, which are the sender's writes to shared memory and the receiver's reads.
  bool is_memory = false;
  int read_cost = 1;  // The second link carries each byte this many times. See HostLevel.
};

class Routes {
 public:
  // The fabric must outlive this.
  explicit Routes(const Fabric& fabric);

  const Fabric& fabric() const { return fabric_; }
  // Links come in classes: one for each tier, or for each axis of a torus.
  int classes() const { return classes_; }
  std::string NameOfClass(int link_class) const;

  int links() const { return static_cast<int>(rates_.size()); }
  int ClassOf(int link) const { return link / 2 % classes_; }
  // Bytes a second, or 0 for a number that stands for no link.
  int64_t RateOf(int link) const { return rates_[link]; }
  // The link's share of a route's latency.
  int64_t LatencyOf(int link) const;
  // A message enters each tier that it crosses by one link and leaves by another. This is true of
  // the first, and of every link of a torus.
  bool Counts(int link) const { return fabric_.grid() || link % 2 == 0; }
  // "rack 0 -> cluster", "(0,1) -> (0,2)".
  std::string NameOf(int link) const;

  Path Between(int from, int to) const;
  // Bytes a second that can leave the group in `tier` around `position`, or a rank in tier -1.
  int64_t RateOutOf(int tier, int position) const;

 private:
  int Number(int place, int link_class, bool backwards) const {
    return (place * classes_ + link_class) * 2 + (backwards ? 1 : 0);
  }
  // The positions that share links to a tier with this one.
  Interval Sharers(int tier, int position) const;
  int PlaceOf(int tier, int position) const;
  void AddTierLinks();
  void AddGridLinks();
  Path ThroughTiers(int from, int to) const;
  Path ThroughGrid(int from, int to) const;

  const Fabric& fabric_;
  const int classes_;
  std::vector<int64_t> rates_;
};

}  // namespace hccl
