// Finds the culprit of a failure or a stall, from what every rank has to say.
#pragma once

#include <chrono>
#include <span>

#include "control/roll_call.h"

namespace hccl {

// What one rank has noticed.
struct Cause {
  // Of several, the later explains the earlier.
  enum class Kind : uint8_t { kNone, kLoss, kStall, kMismatch, kFault };
  Kind kind = Kind::kNone;
  int32_t rank = -1;
  std::string error;           // Encoded. That of a stall lacks the "for rank 3".
  std::vector<int32_t> peers;  // Whom it lost, or waits for.
  bool about_call = false;
  Label call;
  bool leaving = false;  // The rank at fault gives up the communicator.
  // How long a rank may take to answer, unless it has failed to before.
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
  uint32_t collective = 0;  // Its number, if it has one.
  std::string entry;
  std::vector<int32_t> peers;
  int64_t stalled_ms = 0;

  auto Fields() { return std::tie(operation, collective, entry, peers, stalled_ms); }
};

struct Testimony {
  static constexpr size_t kMostPending = 8;

  uint32_t collectives = 0;  // The number of the last that it called.
  std::string last_finished;
  std::vector<Pending> pending;
  uint64_t queued = 0;      // Further operations.
  std::string counterpart;  // Its call in the place of one that is in dispute.
  Cause cause;
  std::vector<int32_t> departed;     // Ranks that it knows to have left on purpose.
  std::vector<int32_t> lost;         // Ranks whose connection it, or a neighbour, has seen end.
  std::vector<int32_t> unreachable;  // Ranks that it needs, and to which it has no network path.
  std::string error;

  auto Fields() {
    return std::tie(collectives, last_finished, pending, queued, counterpart, cause, departed, lost,
                    unreachable, error);
  }
};

struct Verdict {
  int32_t result = hcclRemoteError;
  std::string sentence;
  std::vector<int32_t> failed;
  int32_t suspect = -1;     // The live rank to drop if the same keeps happening.
  bool on_request = false;  // A rank has aborted or replaced the communicator.

  static Verdict Of(const Status& error) { return {ResultOf(error), std::string(error.message())}; }
  Status error() const { return MakeError(static_cast<hcclResult_t>(result), sentence); }
  auto Fields() { return std::tie(result, sentence, failed, suspect, on_request); }
};

// Nothing while more answers are worth waiting for. The roll has a row for each contact.
std::optional<Verdict> Diagnose(const Cause& cause, const Roll& roll,
                                std::span<const Contact> contacts,
                                std::chrono::milliseconds elapsed);

// A side that was cut off may still get its verdict across, as over a path that works one way. If
// it gives up `rank`, but is too small to go on, then for `rank` it is that side which has failed.
Verdict AsSeenBy(int rank, int ranks, Verdict verdict);

// "rank 3 died (process 17 on host a) and rank 5 died (...)", with `verb` as " died" or nothing.
std::string NameRanks(std::span<const int32_t> ranks, std::span<const Contact> contacts,
                      absl::string_view verb = "");

}  // namespace hccl
