#include "transport/verbs/address.h"

#include <endian.h>
#include <sys/socket.h>

#include <bit>
#include <tuple>

namespace hccl::verbs {
namespace {

// The other bits of a key name the partition, and are 0 in an unused entry.
constexpr uint16_t kFullMember = 0x8000;

// Greater is better. A container is shown the GIDs of its host and of other containers too, but
// cannot connect from those.
auto MeritOf(const IpAddress& address, const Settings& settings) {
  return std::tuple(IsInThisNamespace(address) && !IsLinkLocal(address), !IsLinkLocal(address),
                    IsIpv4(address) == (settings.ib_address_family != AF_INET6));
}

// It is 0 for an entry that is unused or cannot be read.
uint16_t ReadPartitionKey(const Library& library, const Port& port, int index) {
  __be16 key = 0;
  const bool is_read = index < port.attributes.pkey_tbl_len &&
                       library.query_pkey(port.context.get(), port.number, index, &key) == 0;
  return is_read && (be16toh(key) & ~kFullMember) != 0 ? be16toh(key) : 0;
}

}  // namespace

std::optional<ibv_gid_entry> ReadGid(const Library& library, const Port& port, int index) {
  ibv_gid_entry entry{};
  if (index >= port.attributes.gid_tbl_len ||
      library.query_gid_ex(port.context.get(), port.number, index, &entry, 0, sizeof entry) != 0) {
    return std::nullopt;
  }
  return entry;
}

StatusOr<ibv_gid_entry> ChooseGid(const Library& library, const Port& port,
                                  const Settings& settings) {
  // As in NCCL, the settings are for RoCE alone. Job scripts carry them to InfiniBand, which has
  // one GID.
  if (!port.roce()) {
    if (const auto entry = ReadGid(library, port, 0)) return *entry;
    return Error(hcclSystemError, "has no GID");
  }
  if (const std::optional<int> wanted = settings.ib_gid_index) {
    if (const auto entry = ReadGid(library, port, *wanted)) return *entry;
    return Error(hcclSystemError, "has no GID at index %d (see %s)", *wanted,
                 settings.VariableOf("HCCL_IB_GID_INDEX"));
  }
  const std::optional<IpRange>& range = settings.ib_address_range;
  std::optional<ibv_gid_entry> best;
  decltype(MeritOf({}, settings)) best_merit;
  for (int index = 0; index < port.attributes.gid_tbl_len; ++index) {
    const auto entry = ReadGid(library, port, index);
    if (!entry || entry->gid_type != IBV_GID_TYPE_ROCE_V2) continue;
    const auto address = std::bit_cast<IpAddress>(entry->gid);
    if (range && !range->Contains(address)) continue;
    if (const auto merit = MeritOf(address, settings); !best || merit > best_merit) {
      best = entry;
      best_merit = merit;
    }
  }
  if (best) return *best;
  return range ? Error(hcclSystemError, "has no RoCE v2 GID within %s",
                       settings.VariableOf("HCCL_IB_ADDR_RANGE"))
               : Error(hcclSystemError, "has no RoCE v2 GID (give its interface an address)");
}

// Two limited members cannot talk. Where a fabric has tenants, entry 0 is such a key, and the
// tenant's own comes later.
StatusOr<Partition> ChoosePartition(const Library& library, const Port& port,
                                    const Settings& settings) {
  if (const std::optional<int> wanted = settings.ib_pkey_index; wanted && !port.roce()) {
    if (const uint16_t key = ReadPartitionKey(library, port, *wanted)) {
      return Partition{static_cast<uint16_t>(*wanted), key};
    }
    return Error(hcclSystemError, "has no partition key at index %d (see %s)", *wanted,
                 settings.VariableOf("HCCL_IB_PKEY"));
  }
  for (uint16_t index = 0; index < port.attributes.pkey_tbl_len; ++index) {
    const uint16_t key = ReadPartitionKey(library, port, index);
    if ((key & kFullMember) != 0) return Partition{index, key};
  }
  return Partition{0, ReadPartitionKey(library, port, 0)};
}

// A key that could not be read is given the benefit of the doubt.
bool PartitionsMeet(uint16_t a, uint16_t b) {
  return a == 0 || b == 0 || (((a ^ b) & ~kFullMember) == 0 && ((a | b) & kFullMember) != 0);
}

}  // namespace hccl::verbs
