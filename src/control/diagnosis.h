// Finds the culprit of a failure or a stall from the reports of all ranks. It does no I/O.
#pragma once

#include <chrono>
#include <span>

#include "control/ballot_tree.h"

namespace hccl {

// What one rank has noticed.
struct Symptom {
  // A later kind explains an earlier one, so the diagnosis starts from the greatest.
  enum class Kind : uint8_t { kNone, kLoss, kStall, kMismatch, kFault };
  Kind kind = Kind::kNone;
  int32_t rank = -1;
  // This is from EncodeError. For a stall, the diagnosis appends the "for rank 3".
  std::string error;
  std::vector<int32_t> peers;  // These are the ranks that it lost, or waits for.
  bool about_call = false;
  Label call;
  bool leaving = false;  // The rank at fault gives up the communicator.
  // A rank may take this long to answer, unless it is in `silent_before`.
  int32_t patience_ms = 1000;
  std::vector<int32_t> silent_before;

  auto Fields() {
    return std::tie(kind, rank, error, peers, about_call, call, leaving, patience_ms,
                    silent_before);
  }
};

// An operation that has begun.
struct Pending {
  std::string operation;
  uint32_t collective = 0;  // This is the collective's sequence number, or 0 for other operations.
  std::string entry;
  std::vector<int32_t> peers;
  int64_t stalled_ms = 0;

  auto Fields() { return std::tie(operation, collective, entry, peers, stalled_ms); }
};

struct RankReport {
  static constexpr size_t kMostPending = 8;

  // This is the sequence number of the last collective that the rank called.
  uint32_t collectives = 0;
  std::string last_finished;
  std::vector<Pending> pending;
  uint64_t queued = 0;  // This counts the operations that are not listed in `pending`.
  // If ranks disagree on a call, this describes the call that this rank made.
  std::string counterpart;
  Symptom symptom;
  std::vector<int32_t> departed;     // Ranks that it knows to have left on purpose.
  std::vector<int32_t> lost;         // Ranks whose connection it, or a neighbour, has seen end.
  std::vector<int32_t> unreachable;  // Ranks that it needs, and to which it has no network path.
  std::string error;

  auto Fields() {
    return std::tie(collectives, last_finished, pending, queued, counterpart, symptom, departed,
                    lost, unreachable, error);
  }
};

struct Diagnosis {
  int32_t result = hcclRemoteError;
  std::string message;
  std::vector<int32_t> failed;
  int32_t suspect = -1;     // Recovery drops this live rank if the same failure keeps happening.
  bool on_request = false;  // A rank has aborted or replaced the communicator.

  static Diagnosis Of(const Status& error) {
    return {ResultOf(error), std::string(error.message())};
  }
  Status error() const { return MakeError(static_cast<hcclResult_t>(result), message); }
  auto Fields() { return std::tie(result, message, failed, suspect, on_request); }
};

// Returns nullopt while more answers are worth waiting for. `answers` has one for each contact.
std::optional<Diagnosis> Diagnose(const Symptom& symptom, const Answers& answers,
                                  std::span<const Contact> contacts,
                                  std::chrono::milliseconds elapsed);

// Adapts a diagnosis for `rank`. One side of a partition may still deliver its diagnosis, as over a
// path that works one way. If that side blames `rank` but is too small to go on, `rank` blames that
// side instead.
Diagnosis AsSeenBy(int rank, int ranks, Diagnosis diagnosis);

// "rank 3 died (process 17 on host a) and rank 5 died (...)", with `verb` as " died" or nothing.
std::string NameRanks(std::span<const int32_t> ranks, std::span<const Contact> contacts,
                      absl::string_view verb = "");

}  // namespace hccl
