// Chooses the GID and the partition key that a port's queue pairs use.
#pragma once

#include "transport/verbs/port.h"

namespace hccl::verbs {

// These need the port's attributes. An error reads on from the port's name.
StatusOr<ibv_gid_entry> ChooseGid(const Library& library, const Port& port,
                                  const Settings& settings);
StatusOr<Partition> ChoosePartition(const Library& library, const Port& port,
                                    const Settings& settings);

// Empty at a hole in the table.
std::optional<ibv_gid_entry> ReadGid(const Library& library, const Port& port, int index);
// Whether packets pass between ports with these partition keys.
bool PartitionsMeet(uint16_t a, uint16_t b);

}  // namespace hccl::verbs
