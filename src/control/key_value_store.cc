#include "control/key_value_store.h"

#include <unistd.h>

#include <mutex>

#include "base/process.h"
#include "control/interfaces.h"
#include "control/own_address.h"
#include "control/packing.h"
#include "control/private_file.h"

namespace hccl {
namespace store_rendezvous {
namespace {

constexpr size_t kMostAddresses = 32;
// These are below Linux's ephemeral ports, one of which an outgoing connection might take before
// the rendezvous opens.
constexpr PortChoice kQuietPorts = {20000, 29999};

// What each rank publishes in the store.
struct HostRecord {
  uint64_t host = 0;
  std::array<char, 32> secret{};  // Only rank 0 sets this and the port.
  uint16_t port = 0;
  std::vector<AddressInSubnet> addresses;
  std::string error;  // This says why the rank has no addresses.

  auto Fields() { return std::tie(host, secret, port, addresses, error); }
};

StatusOr<HostRecord> OwnRecord(const Settings& settings, bool first) {
  HCCL_ASSIGN_OR_RETURN(std::vector<LocalInterface> interfaces, AllowedInterfaces(settings));
  interfaces.resize(std::min(interfaces.size(), kMostAddresses));
  HostRecord record = {.host = HostKey({}), .addresses = {interfaces.begin(), interfaces.end()}};
  if (first) {
    if (getentropy(record.secret.data(), record.secret.size()) != 0) {
      return SystemError("getentropy");
    }
    const PortChoice allowed = {settings.first_port, settings.last_port};
    HCCL_ASSIGN_OR_RETURN(const Fd trial,
                          interfaces[0]
                              .address.OnAllInterfaces(settings.socket_family)
                              .WithPortChoice(allowed.first != 0 ? allowed : kQuietPorts)
                              .Listen());
    HCCL_ASSIGN_OR_RETURN(const Address bound, Address::OfSocket(trial.get()));
    record.port = bound.port();
  }
  return record;
}

StatusOr<HostRecord> ReadRecord(KeyValueStore& store, int rank) {
  HCCL_ASSIGN_OR_RETURN(const std::string bytes, store.Read(rank));
  const std::optional<HostRecord> record = Unpack<HostRecord>(bytes);
  if (!record) return Error(hcclInvalidUsage, "the ranks run different builds of hccl");
  if (!record->addresses.empty()) return *record;
  return Error(hcclRemoteError, "rank %d cannot start: %s", rank, record->error);
}

// Every rank reads the same records, and so comes to the same address.
StatusOr<StoreRendezvous> Choose(KeyValueStore& store, const Settings& settings) {
  HCCL_ASSIGN_OR_RETURN(const HostRecord first, ReadRecord(store, 0));
  StoreRendezvous rendezvous_id = {.secret = first.secret};
  for (int rank = store.ranks() - 1; rank > 0; --rank) {
    HCCL_ASSIGN_OR_RETURN(const HostRecord other, ReadRecord(store, rank));
    if (other.host == first.host) continue;
    if (const Address* address = AddressToCall(first.addresses, other.addresses)) {
      rendezvous_id.address = address->WithPort(first.port);
      break;
    }
    std::string tried;
    for (const AddressInSubnet& each : first.addresses) tried += " " + each.address.Host();
    return Error(hcclInvalidUsage, "rank %d can call none of rank 0's addresses:%s; check %s", rank,
                 tried, settings.VariableOf("HCCL_SOCKET_IFNAME"));
  }
  return rendezvous_id;
}

StatusOr<StoreRendezvous> Meet(KeyValueStore& store, const Settings& settings) {
  const std::string file = store.FileForLaterPrograms();
  const std::string saved = ReadPrivateFile(file, sizeof(StoreRendezvous));
  if (absl::string_view bytes = saved; const auto earlier = Take<StoreRendezvous>(bytes)) {
    store.Release();
    return *earlier;
  }
  // A rank that has failed still publishes its error, so that the others do not wait for it.
  const StatusOr<HostRecord> record = OwnRecord(settings, store.rank() == 0);
  Status status = store.Exchange(
      Pack(record.value_or(HostRecord{.error = std::string(record.status().message())})),
      settings.timeout);
  if (ResultOf(status) == hcclTimeout) {
    status =
        Error(hcclTimeout, "not all ranks called hcclCommInitFromEnv within %g s (HCCL_TIMEOUT)",
              std::chrono::duration<double>(settings.timeout).count());
  }
  StatusOr<StoreRendezvous> rendezvous_id = status.ok() ? Choose(store, settings) : status;
  if (status.ok()) store.Release();
  if (rendezvous_id.ok()) WritePrivateFile(file, BytesOf(*rendezvous_id));
  if (!rendezvous_id.ok() && !record.ok()) return record.status();
  return rendezvous_id;
}

}  // namespace
}  // namespace store_rendezvous

StatusOr<StoreRendezvous> RendezvousThroughStore(KeyValueStore& store, const Settings& settings) {
  struct Once {
    std::once_flag flag;
    StatusOr<StoreRendezvous> rendezvous_id;
  };
  Once& once = PerProcess<Once>();
  std::call_once(once.flag, [&] { once.rendezvous_id = store_rendezvous::Meet(store, settings); });
  return once.rendezvous_id;
}

}  // namespace hccl
