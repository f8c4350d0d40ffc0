// What travels with every frame and says which call it belongs to.
#pragma once

#include <cstdint>

namespace hccl {

// Links only carry and compare labels; ir/collective.h gives them meaning.
struct Label {
  uint64_t count = 0;      // Of elements, with the call's options in its high bits.
  uint32_t number = 0;     // The call's place in its communicator's order, modulo 2^32.
  uint32_t signature = 0;  // Collective, type, operation and root.
  uint64_t route = 0;      // Set only on a lane that several routes share.

  bool operator==(const Label&) const = default;
};

}  // namespace hccl
