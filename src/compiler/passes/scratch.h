// Gives a schedule's temporaries places in scratch that they share over time.
#pragma once

#include <vector>

#include "ir/collective.h"
#include "ir/schedule.h"

namespace hccl {

class ScratchLayout {
 public:
  ScratchLayout(const Schedule& schedule, const Collective& call);

  Operand OperandOf(const Chunks& chunks) const;
  // Operands are only right if this fits 32 bits.
  uint64_t units() const { return units_; }

 private:
  struct Temporary {
    Chunks whole;
    bool partial;
    uint64_t element_bytes;
    int last_step = -1;
    int subgraph = -1;
    uint64_t offset = 0;

    // Rounded up, so that every temporary is aligned for any type.
    uint64_t units() const { return (whole.size() * element_bytes + 7) / 8 * 8; }
  };

  void Place(const Schedule& schedule);

  std::vector<Temporary> temporaries_;
  uint64_t units_ = 0;
};

}  // namespace hccl
