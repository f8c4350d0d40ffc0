// A rail is one NIC's port or interface. This chooses a link's rails, and pairs them with the
// peer's.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "transport/rail_plan.h"

namespace hccl::rails {

inline constexpr size_t kMostRails = 12;

// A far or slow rail stands by, and is used where better ones do not meet or have failed.
enum class Standing : uint8_t { kNear, kFar, kSlow };

// This struct is sent on the wire as it is.
struct Rail {
  std::array<char, 68> name{};
  IpAddress address{};
  uint32_t megabits = 0;  // The speed in Mb/s, or 0 if unknown.
  uint16_t port = 0;      // Where TCP listens.
  uint8_t network = 0;    // Two rails can be paired only if this is equal.
  Standing standing = Standing::kNear;
};

// A NIC that a transport could use.
struct Nic {
  std::string device;
  std::optional<int> port;
  IpAddress address{};
  int64_t megabits = 0;
  uint8_t network = 0;
  bool only_for_tiers = false;
  // The user has not asked for this very NIC, so it may be that of a management or storage network.
  bool only_if_fastest = false;
  // Greater for a kind of NIC that is likelier to be on the compute network. A faster NIC displaces
  // this one only if its precedence is no lower.
  int precedence = 0;
};

struct Choice {
  std::vector<Rail> rails;  // The best first.
  std::vector<int> nics;    // Each rail's index in the transport's list of NICs.
};
StatusOr<Choice> ChooseRails(std::span<const Nic> nics, const RailPlan& plan, int peer);

// Indices into the two ends' lists of rails.
struct Pair {
  uint8_t own = 0;
  uint8_t peer = 0;

  bool operator==(const Pair&) const = default;
};

// The fewest pairs that use every near rail of both ends, with the likeliest partner for each.
std::vector<Pair> MatchRails(std::span<const Rail> own, std::span<const Rail> peer);
// Returns the pairs to try if `pair` does not work, the likeliest first. Unless `any` is set, each
// shares a rail with `pair`.
std::vector<Pair> BackupsFor(Pair pair, std::span<const Rail> own, std::span<const Rail> peer,
                             bool any);

}  // namespace hccl::rails
