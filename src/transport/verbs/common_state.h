// What all the devices and links of one verbs transport share.
#pragma once

#include <algorithm>

#include "base/settings.h"
#include "transport/rails/bond.h"
#include "transport/route.h"
#include "transport/verbs/memory.h"

namespace hccl::verbs {

struct CommonState {
  static constexpr size_t kLeastSendBudget = 8 << 20;

  CommonState(const Library& verbs, const LinkShape& links, const Settings& chosen,
              const RailPlan& plan)
      : library(verbs),
        shape(links),
        settings(chosen),
        body_bytes(std::max(shape.slot_bytes, kSmallMessageBytes)),
        bonding{plan, settings.link_timeout},
        domains(library, settings.ib_relaxed_ordering),
        regions(domains),
        // The budget lets one peer have a window in flight on every channel.
        send_pool(domains, body_bytes,
                  std::max(kLeastSendBudget, body_bytes * shape.slots * plan.shared_windows)),
        receive_pool(domains, body_bytes) {}
  CommonState(const CommonState&) = delete;

  const Library library;
  const LinkShape shape;
  const Settings settings;
  const size_t body_bytes;  // The size of a buffer's body.
  rails::BondContext bonding;
  // Each is destroyed before those above it, which it uses.
  Domains domains;
  Regions regions;
  SendPool send_pool;
  BufferPool receive_pool;
  int connecting = 0;  // Counts the threads that are connecting queue pairs.
};

}  // namespace hccl::verbs
