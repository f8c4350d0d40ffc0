// What the two ends of a libfabric link say to each other.
//
// A message is a Header, followed by a frame's bytes, by a Reference to them, or by nothing.
// Messages may be reordered, so frames have sequence numbers and acks are cumulative. All numbers
// are modulo 2^32.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/label.h"
#include "transport/rails/sliding_window.h"

namespace hccl::ofi {

// The greeting. The endpoint's address follows it.
struct GreetingHeader {
  std::array<char, 32> provider;
  uint64_t link;  // Random, so that only the peer can address this link.
  uint32_t address_format;
  uint32_t slot_bytes;
  uint16_t lanes;
  uint16_t slots;
  uint32_t needs_wakeup;  // Its provider cannot wake it, so the peer must, by a byte on the socket.
};

enum class Body : uint16_t {
  kNone = 1,
  kQuery,  // Asks for an ack, once the frames before `number` have arrived.
  kBytes,
  kReference,
  kSleepNotice,  // Its sender may sleep, having received `number` messages on this link.
};

struct Header {
  uint64_t link;  // The id from the receiver's greeting.
  uint16_t lane;
  Body body;
  uint32_t phase;   // The sender's, as in SleepPhases.
  rails::Ack ack;   // It is for the lane's frames in the other direction.
  uint32_t number;  // The frame's sequence number.
  uint32_t size;
  Label label;
};

// Larger frames are fetched by RMA. Past this size ofi_rxm would cut a message up, and it can crash
// if a connection then closes.
inline constexpr size_t kLargestMessage = 16 << 10;
inline constexpr size_t kLargestBody = kLargestMessage - sizeof(Header);

struct Reference {
  uint64_t address;
  uint64_t key;
};

}  // namespace hccl::ofi
