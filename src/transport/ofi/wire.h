// What the two ends of a libfabric link say to each other, besides the network lane's messages.
#pragma once

#include <array>
#include <cstdint>

#include "transport/network/message.h"

namespace hccl::ofi {

// A greeting is this, an endpoint's address for each rail, and then the rails::LinkParams.
struct GreetingHeader {
  std::array<char, 32> provider;
  uint64_t link;  // Random, so that only the peer can address this link.
  uint32_t address_format;
  uint16_t address_bytes;  // That is for all the addresses, which are of equal length.
  uint16_t needs_wakeup;   // Its provider cannot wake it, so the peer must, on the side channel.
};

// It begins every message. If the kind is kFirstOfWire, the body begins with a Signal.
struct Envelope {
  uint64_t link;   // The id from the receiver's greeting.
  uint32_t phase;  // The sender's, as in SleepPhases.
  uint32_t unused;
  network::PathId path;
  network::Header header;
};

// Larger frames are fetched by RMA. Past this size ofi_rxm would cut a message up, and it can crash
// if a connection then closes.
inline constexpr size_t kLargestMessage = 16 << 10;
inline constexpr size_t kLargestBody = (kLargestMessage - sizeof(Envelope)) / 64 * 64;

inline constexpr int kSideChannel = -1;

struct Signal {
  enum class Kind : uint16_t {
    kWakeUp,
    kSleepNotice,  // Its sender may sleep, having received `number` messages on this link.
    // The dialer makes a path with a hello, gets a welcome, and confirms that by a probe.
    kHello,
    kWelcome,
    kProbe,          // Asks for an echo. `number` is the time on its sender's clock.
    kProbeOfWaiter,  // Also asks the peer to probe, since the peer's frames may be the lost ones.
    kEcho,
  };

  Kind kind{};
  rails::Pair pair;  // As the dialer sees it.
  int32_t path = kSideChannel;
  uint32_t generation = 0;
  uint32_t unused = 0;
  int64_t number = 0;
  int64_t after = 0;  // A probe is answered once this many of the lanes' messages have come.
};

}  // namespace hccl::ofi
