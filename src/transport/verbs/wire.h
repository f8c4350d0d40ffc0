// What the two ends of a verbs link say to each other.
//
// Every message is a SEND whose immediate is a Tag. A frame is a Header followed by its bytes, or
// by a Reference to them.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>

#include "base/label.h"
#include "transport/rails/link_params.h"
#include "transport/rails/sliding_window.h"

namespace hccl::verbs {

// One end of a path.
struct Endpoint {
  ibv_gid gid;
  uint32_t queue_pair;  // 0 in a greeting that offers no path.
  uint32_t first_psn;
  uint16_t lid;
  uint8_t mtu;           // An ibv_mtu.
  uint8_t reads_served;  // How many RDMA READs this end can answer at once.
  uint16_t needs_global_route;
  uint16_t partition_key;
};
static_assert(sizeof(Endpoint) == sizeof(rails::PrivateData));

enum class Body : uint16_t {
  kBytes = 1,
  kReference,
  kAck,        // The message is only an Ack.
  kProbe,      // Its bytes, if any, mean nothing.
  kLossCheck,  // The message is a LossCheck.
};

struct Tag {
  uint16_t lane;
  Body body;
};
static_assert(sizeof(Tag) == sizeof(ibv_wc::imm_data));

struct Header {
  // A piggybacked ack for the lane's frames in the other direction.
  rails::Ack ack;
  Label label;
  uint32_t number;  // The frame's sequence number, modulo 2^32.
  uint32_t size;
};

// A NIC acknowledges a message before it has stored it, so it may die with one that the sender has
// already freed. After a path has failed, this message tells the receiver which frames it should
// have.
struct LossCheck {
  rails::Ack ack;
  uint32_t frames;  // How many of the lane's frames the receiver's devices have acknowledged.
};

// The address and rkeys of a rendezvous frame. The reader chooses the path, so there is a key for
// each of the sender's rails. Unused keys are not sent.
struct Reference {
  uint64_t address;
  std::array<uint32_t, rails::kMostRails> keys;

  static constexpr size_t BytesFor(size_t count) { return sizeof address + count * sizeof keys[0]; }
};

// Messages up to this size need no pinned buffer on a device that sends them inline.
inline constexpr size_t kSmallMessageBytes = 256;

}  // namespace hccl::verbs
