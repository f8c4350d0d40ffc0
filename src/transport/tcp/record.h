// What a TCP link writes to its sockets: streams of records, in the hosts' common byte order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/label.h"

namespace hccl::tcp {

inline constexpr int kMaxLanes = 1024;
inline constexpr int kMaxSlots = 16;
inline constexpr size_t kMaxSlotBytes = size_t{1} << 30;

// The credits that a lane starts with. A receiver may keep those beyond `slots` until it has a
// frame to send them with, so a small collective costs one write and one packet.
constexpr int WindowFor(int slots) { return slots + (slots + 1) / 2; }

// The values are unlikely in text or in cleared memory.
enum class RecordKind : uint16_t {
  kFrame = 0xf7a1,          // `amount` bytes follow the header.
  kZeroCopyFrame = 0xf7a2,  // Like kFrame, but the sender waits for an ack.
  kAck = 0xc7e2,            // `amount` frames have been released, and `number` have arrived.
  kProbe = 0xc7e3,          // Only the kernel's acknowledgement matters.
  // The first record each way on a bonded link's socket. The label holds the reader's secret,
  // `lane` the path, `amount` its generation, `number` the dialer's rail and `attempt` the
  // answerer's.
  kHello = 0xb5d4,
};

// This many zeros follow the dialer's hello. They fill a jumbo packet, because a switch with too
// small an MTU would pass the hello alone.
inline constexpr size_t kHelloPadding = 9216;

struct RecordHeader {
  RecordKind kind{};
  uint16_t lane = 0;
  uint32_t amount = 0;
  Label label;
  uint32_t number = 0;   // The frame's sequence number, modulo 2^32.
  uint32_t attempt = 0;  // How often the frame has been sent before.

  bool is_frame() const { return kind == RecordKind::kFrame || kind == RecordKind::kZeroCopyFrame; }
};
static_assert(sizeof(RecordHeader) == 40);

}  // namespace hccl::tcp
