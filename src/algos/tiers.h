// What the hierarchical algorithms share. In each group, every piece of the data has one owner: the
// group hands it to one member, which hands it on to one of its own, down to a rank. A level's
// messages run between the owners of a piece in the members of a group.
#pragma once

#include <memory>

#include "algos/algorithm.h"

namespace hccl {

// The group's fabric, or else one switch that lasts as long as the result.
inline std::shared_ptr<const Fabric> FabricOf(const Group& group) {
  if (group.fabric != nullptr) return {std::shared_ptr<void>(), group.fabric};
  return std::make_shared<const Fabric>(Fabric::Flat(group.ranks));
}

// The member that is `step` places after `member`, wrapped around.
inline int After(const Interval& members, int member, int step) {
  return members.begin + (member - members.begin + step + members.size) % members.size;
}

}  // namespace hccl
