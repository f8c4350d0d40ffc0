// The messages that the two ends of a network link send each other, on any wire.
//
// Messages may be lost with their path, duplicated or reordered. So frames have sequence numbers,
// acks are cumulative, and the rest is only advice. All numbers are modulo 2^32.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/label.h"
#include "transport/rails/rail.h"

namespace hccl::network {

// The credits that a lane starts with. A receiver may keep those beyond `slots` until it has a
// frame to send them with, so a small collective costs one packet.
constexpr int WindowFor(int slots) { return slots + (slots + 1) / 2; }

// Extends a 32-bit sequence number to the 64-bit value that is nearest to `near`.
constexpr int64_t Widen(uint32_t bits, uint64_t near) {
  return static_cast<int64_t>(near) + static_cast<int32_t>(bits - static_cast<uint32_t>(near));
}

// The values are unlikely in text or in cleared memory.
enum class Kind : uint8_t {
  // The first four carry or announce a frame.
  kBytes = 0xa1,    // Its bytes follow.
  kReference,       // A Reference to its bytes follows, and the receiver reads them.
  kWritten,         // The sender has written it to the receive that was advertised.
  kWrittenToGrant,  // The sender has written it to the buffer that was granted.
  // These two are followed by a Reference to where the sender may write a frame.
  kAdvertisement,  // A posted receive, with its frame's number, label and size.
  kGrant,          // A buffer for the frame with this number, whatever its label and size.
  kAck,
  kAckRequest,  // Asks for an ack once the frame with this number has arrived.
  kPing,        // These two measure the round trip.
  kPong,
  kFirstOfWire,  // A wire may use the values from here on for messages of its own.
};

struct Ack {
  uint32_t released = 0;
  uint32_t arrived = 0;  // The frames that have fully arrived, with no gap before them.
};

// One life of a path. No generation is 0.
struct PathId {
  uint16_t index = 0;
  uint16_t unused = 0;
  uint32_t generation = 0;
};

struct Header {
  Kind kind{};
  bool wants_ack : 1 = false;     // The sender waits for the frame's ack.
  bool wants_grant : 1 = false;   // The frame comes from ordinary memory, and so may later ones.
  bool lacked_grant : 1 = false;  // It had none when it was ready to be sent.
  uint8_t unused : 5 = 0;
  uint16_t lane = 0;
  uint32_t attempt = 0;  // How often the frame has been sent before.
  Ack ack;               // It is for the lane's frames in the other direction.
  uint32_t number = 0;
  uint32_t size = 0;
  Label label;
  // A retransmission names the path on which the frame was first written, if it was. The receiver
  // closes that path, or a late packet could overwrite the frame's memory after it has been reused.
  PathId written_on;

  bool is_frame() const { return kind >= Kind::kBytes && kind <= Kind::kWrittenToGrant; }
};
static_assert(sizeof(Header) == 56);

// Registered memory. The peer chooses the path, so there is a key for each of the owner's rails.
// Unused keys are not sent.
struct Reference {
  uint64_t address;
  std::array<uint64_t, rails::kMostRails> keys;

  static constexpr size_t BytesFor(size_t rails) { return sizeof address + rails * sizeof keys[0]; }
};

// Says which frame a posted receive is for. Both ends match by it, and so come to the same frame.
struct Expected {
  uint64_t number = 0;
  Label label;
  size_t size = 0;

  // On the shared lane other routes' frames may come first, so `number` is only the lowest that
  // the frame can have, and the route tells it. Frames must then be tried in order.
  bool Names(uint64_t frame, const Label& its_label, bool is_shared_lane) const {
    return is_shared_lane ? frame >= number && its_label.route == label.route : frame == number;
  }
  bool Fits(const Label& its_label, size_t its_size) const {
    return its_label == label && its_size == size;
  }
};

}  // namespace hccl::network
