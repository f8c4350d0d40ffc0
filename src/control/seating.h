// Decides who makes up the next communicator, from what the ranks and spares of this one offer.
#pragma once

#include <chrono>

#include "control/peers.h"
#include "control/roll_call.h"

namespace hccl {

struct Regrouping {
  enum class Way : uint8_t { kShrink, kShrinkBroken, kRecover };
  Way way = Way::kShrink;
  std::vector<int32_t> excluded;  // In order.
  std::vector<int32_t> failed;    // As far as the asking rank knows.
  int32_t ranks = 0;
  int64_t timeout_ms = 0;

  auto Fields() { return std::tie(way, excluded, failed, ranks, timeout_ms); }
};

// What a rank knows of the communicator that is to be replaced.
struct Evidence {
  bool started = false;
  std::vector<int32_t> witnessed;  // Ranks that it saw end. See control/lease.h.
  std::vector<int32_t> fenced;     // Frozen ranks that it has told that they are dropped.
  // The sentence, if the communicator failed so early that the recovery before it was of no use.
  std::string early_failure;
  int32_t suspect = -1;  // That of the verdict.

  auto Fields() { return std::tie(started, witnessed, fenced, early_failure, suspect); }
};

// A process that is ready to be a rank of the next communicator, where it will have `contact`.
struct Bid {
  Regrouping regrouping;
  Contact contact;
  std::string card;
  std::string error;  // Encoded, if it cannot take part after all.
  Evidence evidence;
  // It is not ready, but excluded or too late. It will not go on unless this regrouping is refused.
  bool yields = false;

  auto Fields() { return std::tie(regrouping, contact, card, error, evidence, yields); }
};

struct Seated {
  Contact contact;
  std::string card;
  int32_t place = 0;
  bool was_spare = false;

  auto Fields() { return std::tie(contact, card, place, was_spare); }
};

struct Seating {
  std::string error;  // Encoded.
  std::vector<int32_t> lost;
  uint64_t generation = 0;
  int32_t place_count = 0;
  std::vector<Seated> seats;  // By new rank.
  std::vector<Contact> spares;
  JointQuorum joint_quorum;
  int32_t futile_recoveries = 0;

  // The new rank of the process that will have this contact.
  std::optional<int> RankOf(const Contact& contact) const;
  auto Fields() {
    return std::tie(error, lost, generation, place_count, seats, spares, joint_quorum,
                    futile_recoveries);
  }
};

// Nothing while more answers are worth waiting for. In the roll, spares follow the ranks.
std::optional<Seating> Arrange(const Regrouping& regrouping, const Roll& roll, const Peers& peers,
                               std::chrono::milliseconds elapsed);

}  // namespace hccl
