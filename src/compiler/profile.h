// What the ranks of a communicator agree on at start-up, and so may choose and compile plans by.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/settings.h"
#include "base/status.h"
#include "compiler/compile.h"
#include "compiler/link_model.h"

namespace hccl {

struct Profile {
  int ranks = 1;
  bool one_host = true;
  // The inner tiers whose hops are all on shared memory, whatever links the fabric gives them.
  int shared_memory_tiers = 0;
  Target target;
  std::shared_ptr<const LinkModel> links;

  bool reproducible = false;
  std::string algorithm;  // Forced where it applies, unless empty.
};

// HCCL_ALGO in its one spelling, or empty. Fails if it is unknown, or not reproducible as it must
// be.
StatusOr<std::string> ForcedAlgorithm(const Settings& settings);

// The profile of ranks whose slowest transport is `slowest`. It supplies the figures that the
// fabric lacks, and the least that a message takes. Without one, only links count. `crowded` says
// that some host has more ranks than CPUs. Fails as ForcedAlgorithm does.
StatusOr<Profile> MakeProfile(Fabric fabric, bool one_host, std::optional<TransportKind> slowest,
                              bool crowded, const Settings& settings);
// The same for `ranks` on one switch.
StatusOr<Profile> MakeProfile(int ranks, bool one_host, TransportKind slowest, bool crowded,
                              const Settings& settings);

}  // namespace hccl
