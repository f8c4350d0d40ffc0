// Decides the membership of the next communicator from the requests of this one's ranks and spares.
// It does no I/O.
#pragma once

#include <chrono>

#include "control/ballot_tree.h"
#include "control/peers.h"

namespace hccl {

struct Reconfiguration {
  enum class Way : uint8_t { kShrink, kShrinkBroken, kRecover };
  Way way = Way::kShrink;
  std::vector<int32_t> excluded;  // These are sorted.
  std::vector<int32_t> failed;    // These are the failed ranks that the requesting rank knows of.
  int32_t ranks = 0;
  int64_t timeout_ms = 0;

  auto Fields() { return std::tie(way, excluded, failed, ranks, timeout_ms); }
};

// What a rank knows of the communicator that is to be replaced.
struct Evidence {
  bool started = false;
  std::vector<int32_t> witnessed;  // Ranks that it saw end. See control/lease.h.
  std::vector<int32_t> fenced;     // Frozen ranks that it has told that they are dropped.
  // This is the error message, if the communicator failed so early that the recovery before it was
  // of no use.
  std::string early_failure;
  int32_t suspect = -1;  // This is Diagnosis::suspect of that failure.

  auto Fields() { return std::tie(started, witnessed, fenced, early_failure, suspect); }
};

// A process that is ready to be a rank of the next communicator, where it will have `contact`.
struct JoinRequest {
  Reconfiguration reconfiguration;
  Contact contact;
  std::string peer_info;
  std::string error;  // This is an encoded error if the process cannot take part after all.
  Evidence evidence;
  // If true, the rank is excluded or too late, and does not ask to join. It promises not to go on
  // unless this reconfiguration is refused.
  bool yields = false;

  auto Fields() { return std::tie(reconfiguration, contact, peer_info, error, evidence, yields); }
};

struct MemberInfo {
  Contact contact;
  std::string peer_info;
  int32_t place = 0;
  bool was_spare = false;

  auto Fields() { return std::tie(contact, peer_info, place, was_spare); }
};

struct Membership {
  std::string error;  // This is an encoded error if the reconfiguration was refused.
  std::vector<int32_t> lost;
  uint64_t generation = 0;
  int32_t place_count = 0;
  std::vector<MemberInfo> members;  // By new rank.
  std::vector<Contact> spares;
  JointQuorum joint_quorum;
  int32_t futile_recoveries = 0;

  // The new rank of the process that will have this contact.
  std::optional<int> RankOf(const Contact& contact) const;
  auto Fields() {
    return std::tie(error, lost, generation, place_count, members, spares, joint_quorum,
                    futile_recoveries);
  }
};

// Returns nullopt while more answers are worth waiting for. In `answers`, spares follow the ranks.
std::optional<Membership> DecideMembership(const Reconfiguration& reconfiguration,
                                           const Answers& answers, const Peers& peers,
                                           std::chrono::milliseconds elapsed);

}  // namespace hccl
