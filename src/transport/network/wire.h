// What TCP, verbs and libfabric each implement for a network link: sending a message on a path, and
// reading or writing the peer's memory. It relates to the link as UCX's UCT does to UCP.
#pragma once

#include <span>

#include "absl/functional/function_ref.h"
#include "transport/network/message.h"
#include "transport/network/registration.h"

namespace hccl::network {

struct WireTraits {
  const char* name;
  // The largest body of a message. Larger frames are read or written.
  size_t eager_bytes;
  // A stream takes frames of any size, from any memory. It is never asked to read or write.
  bool is_stream = false;
  bool can_write = false;
};

// A wire gives this back to NetworkLink::OnCompleted.
struct Request {
  enum class Kind : uint8_t { kControl, kFrame, kRead };
  Kind kind = Kind::kControl;
  bool has_awaited_ack = false;  // The peer waits for the ack in the header.
  uint16_t lane = 0;
  uint64_t number = 0;
};

// The two ends of a read or a write, with the keys of the path's NICs.
struct Transfer {
  std::span<std::byte> local;
  uintptr_t local_key;
  uint64_t remote_address;
  uint64_t remote_key;
  Region* region = nullptr;  // It is null if `local` is a buffer of the transport's.
};

class Wire {
 public:
  enum class Posted : uint8_t {
    kNoRoom,
    kDone,     // The message will leave with no further call at this end, once it is flushed.
    kPending,  // OnCompleted will follow, even if the path fails, but not from within this call.
  };

  // None of the next three may fail a path, which must wait for FlushPaths.

  // Only a stream may keep `body`, until the request completes. Other wires copy it.
  virtual Posted Send(int path, const Header& header, std::span<const std::byte> body,
                      const Request& request) = 0;
  // These two return false if there is no room, and are otherwise pending. A write is followed by
  // `header`, which arrives after the bytes. Both must leave with no further call at this end.
  virtual bool Read(int /*path*/, const Transfer& /*transfer*/, const Request& /*request*/) {
    return false;
  }
  virtual bool Write(int /*path*/, const Transfer& /*transfer*/, const Header& /*header*/,
                     const Request& /*request*/) {
    return false;
  }
  // If this is false, the frame is read into a buffer of the transport's instead.
  virtual bool CanReadInto(int /*path*/, const Region& /*region*/) { return true; }
  // If this is false, the peer is never sent a reference to the user's memory.
  virtual bool LetsPeerReadUserMemory() { return true; }

  // Hands over what the calls above have batched. Returns false if it must be called again.
  virtual bool FlushPaths() = 0;
  // A wire that can look at one link alone does so here, until `satisfied` or nothing more has
  // come. It saves waiting for the transport's Poll.
  virtual void ReceiveUntil(absl::FunctionRef<bool()> /*satisfied*/) {}

  // The pending requests of a closed path must complete, and the peer can no longer write on it.
  virtual void ClosePath(int path) = 0;
  // The link has broken. It allocates nothing.
  virtual void CloseAllPaths() = 0;

 protected:
  ~Wire() = default;
};

}  // namespace hccl::network
