// What all the devices and links of one verbs transport share.
#pragma once

#include "transport/network/context.h"
#include "transport/verbs/domains.h"

namespace hccl::verbs {

// Every message takes a whole receive buffer. These are small, so that thousands can be posted and
// a late receiver does not run out.
inline constexpr size_t kEagerBytes = 4 << 10;
inline constexpr size_t kMessageBytes = sizeof(network::Header) + kEagerBytes;
// A message of this kind, or one that is too short for a header, only shows that its path works.
inline constexpr network::Kind kProbe = network::Kind::kFirstOfWire;

struct CommonState {
  CommonState(const Library& verbs, const LinkShape& shape, const Settings& chosen,
              const RailPlan& plan)
      : library(verbs),
        settings(chosen),
        domains(library, settings.ib_relaxed_ordering),
        network({.name = "verbs", .eager_bytes = kEagerBytes, .can_write = true}, shape, settings,
                plan, &domains) {}
  CommonState(const CommonState&) = delete;

  const Library library;
  const Settings settings;
  // Each is destroyed before those above it, which it uses.
  Domains domains;
  network::Context network;
  network::BufferPool receive_buffers{kMessageBytes, &domains, {.local_write = true}};
  // These hold the messages that do not go inline.
  network::BufferPool send_buffers{kMessageBytes, &domains, {.local_write = true}};
  // Probes are sent from it, and GPUDirect flushes read into its last byte.
  network::Buffer filler;
  int connecting = 0;  // Counts the threads that are connecting queue pairs.
};

}  // namespace hccl::verbs
