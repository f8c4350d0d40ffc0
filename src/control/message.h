// What control connections carry. Ranks run one version of the library on little-endian machines,
// so values go as they lie in memory.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <type_traits>

#include "base/fd.h"
#include "base/label.h"
#include "base/settings.h"
#include "control/rendezvous_id.h"

namespace hccl {

enum class MessageType : uint32_t {
  // With the rendezvous.
  kRegister,  // RendezvousKey; Registration; the rank's peer info.
  // RendezvousKey; Registration; an encoded error. The rank cannot take part. In a reply from the
  // rendezvous, the body is the sealed key, for a caller that lacks the key.
  kDecline,
  kParent,    // Contact. Whom to attach to, or rank -1 for the rendezvous itself.
  kAttached,  // Also from the parent, as the answer to kAttach.
  kFailure,   // An encoded error.
  // Along the tree.
  kAttach,     // Contact; the generation of the caller's communicator.
  kTable,      // The size of a row; the rows, each a Contact and peer info.
  kReady,      // The sender's subtree has set up.
  kGo,         // Everyone has.
  kSymptom,    // Symptom.
  kDiagnosis,  // Diagnosis.
  kLeave,      // The ranks that have left. The close that follows does not mean a death.
  kDeparted,   // The first ranks that the sender knows to have left.
  // In an agreement.
  kLeaderRequest,  // BallotMessage.
  kPrepare,        // BallotMessage.
  kAnswer,         // Answer.
  kAlive,  // The leader's heartbeat. It also acknowledges a kWatch on the tree, and a kStatus.
  kOutcome,
  // With `hccl status`.
  kStatus,  // Its version; in reply, CommunicatorStatus.
  // Between any two ranks.
  kWatch,      // The caller wants to see this connection end when the rank does.
  kHeartbeat,  // See control/lease.h.
  kProbe,      // Probe, or nothing, to see whether the host answers.
  kLinkOffer,  // LinkOffer; a greeting.
  kLinkAnswer,
  kLinkReady,
  kLinkCrossed,  // The answerer's own offer takes precedence.
  kLinkRefused,  // LinkRefusals. The sender cannot use the transport that was offered.
};

// How to reach a rank's control thread.
struct Contact {
  int32_t rank = -1;
  Address network;
  Address local;
  // Each contact has its own token, so that a caller from an earlier communicator cannot mistake a
  // reused port for it.
  Token token{};
  int32_t pid = 0;
  std::array<char, 65> host{};

  std::string Host() const { return {host.data(), strnlen(host.data(), host.size())}; }
  std::string Whereabouts() const { return FormatText("process %d on %s", pid, Host()); }
};

struct Registration {
  int32_t version = 0;  // First in every version.
  int32_t ranks = 0;
  int64_t timeout_ms = 0;
  Contact contact;
};

// A stalled rank asks whether a peer's call was the same as its own.
struct Probe {
  int32_t rank = 0;
  Label call;
};

template <typename T>
std::string BytesOf(const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  return {reinterpret_cast<const char*>(&value), sizeof(T)};
}

// Removes a T from the front of `bytes`, if they are long enough.
template <typename T>
std::optional<T> Take(absl::string_view& bytes) {
  if (bytes.size() < sizeof(T)) return std::nullopt;
  T value;
  std::memcpy(&value, bytes.data(), sizeof(T));
  bytes.remove_prefix(sizeof(T));
  return value;
}

inline std::string EncodeError(const Status& error) {
  return BytesOf<int32_t>(ResultOf(error)) + std::string(error.message());
}

// A fault of the whole job keeps its result. One rank's own fault is a remote error to the others.
inline Status DecodeError(absl::string_view bytes) {
  const int32_t result = Take<int32_t>(bytes).value_or(hcclRemoteError);
  const bool shared = result == hcclMismatch || result == hcclTimeout || result == hcclInvalidUsage;
  return MakeError(shared ? static_cast<hcclResult_t>(result) : hcclRemoteError,
                   std::string(bytes));
}

struct Message {
  MessageType type;
  absl::string_view body;
  Fd fd;
};

}  // namespace hccl
