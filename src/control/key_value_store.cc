#include "control/key_value_store.h"

#include <unistd.h>

#include <mutex>

#include "base/process.h"
#include "control/interfaces.h"
#include "control/message.h"
#include "control/own_address.h"
#include "control/private_file.h"

namespace hccl {
namespace store_rendezvous {
namespace {

constexpr size_t kMostAddresses = 32;
// Below the ports that Linux hands out by itself, which a rank's own calls might take meanwhile.
constexpr PortChoice kQuietPorts = {20000, 29999};

// What a rank publishes, followed by its Attachments. With none, an error's text follows instead.
struct Notice {
  uint64_t host = 0;
  std::array<char, 32> secret{};  // This and the port are only rank 0's.
  uint32_t port = 0;
  uint32_t addresses = 0;
};
struct Host {
  Notice notice;
  std::vector<Attachment> addresses;
};

StatusOr<std::string> WriteNotice(const Settings& settings, bool first) {
  HCCL_ASSIGN_OR_RETURN(std::vector<LocalInterface> interfaces, AllowedInterfaces(settings));
  interfaces.resize(std::min(interfaces.size(), kMostAddresses));
  Notice notice = {.host = HostKey({}), .addresses = static_cast<uint32_t>(interfaces.size())};
  if (first) {
    if (getentropy(notice.secret.data(), notice.secret.size()) != 0) {
      return SystemError("getentropy");
    }
    const PortChoice allowed = {settings.first_port, settings.last_port};
    HCCL_ASSIGN_OR_RETURN(const Fd trial,
                          interfaces[0]
                              .address.OnAllInterfaces(settings.socket_family)
                              .WithPortChoice(allowed.first != 0 ? allowed : kQuietPorts)
                              .Listen());
    HCCL_ASSIGN_OR_RETURN(const Address bound, Address::OfSocket(trial.get()));
    notice.port = bound.port();
  }
  std::string bytes = BytesOf(notice);
  for (const Attachment& each : interfaces) bytes += BytesOf(each);
  return bytes;
}

StatusOr<Host> ReadNotice(KeyValueStore& store, int rank) {
  HCCL_ASSIGN_OR_RETURN(const std::string copy, store.Read(rank));
  absl::string_view bytes = copy;
  Host host = {Take<Notice>(bytes).value_or(Notice{})};
  if (host.notice.addresses == 0) {
    return Error(hcclRemoteError, "rank %d cannot start: %s", rank, bytes);
  }
  while (const auto each = Take<Attachment>(bytes)) host.addresses.push_back(*each);
  if (host.addresses.size() != host.notice.addresses) {
    return Error(hcclInvalidUsage, "the ranks run different builds of hccl");
  }
  return host;
}

// Every rank reads the same notices, and so comes to the same address.
StatusOr<StoreRendezvous> Choose(KeyValueStore& store, const Settings& settings) {
  HCCL_ASSIGN_OR_RETURN(const Host first, ReadNotice(store, 0));
  StoreRendezvous rendezvous_id = {.secret = first.notice.secret};
  for (int rank = store.ranks() - 1; rank > 0; --rank) {
    HCCL_ASSIGN_OR_RETURN(const Host other, ReadNotice(store, rank));
    if (other.notice.host == first.notice.host) continue;
    if (const Address* address = AddressToCall(first.addresses, other.addresses)) {
      rendezvous_id.address = address->WithPort(first.notice.port);
      break;
    }
    std::string tried;
    for (const Attachment& each : first.addresses) tried += " " + each.address.Host();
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
  // A rank with a fault of its own takes part all the same, so that nobody waits for it.
  const StatusOr<std::string> notice = WriteNotice(settings, store.rank() == 0);
  Status status =
      store.Exchange(notice.value_or(BytesOf(Notice{}) + std::string(notice.status().message())),
                     settings.timeout);
  if (ResultOf(status) == hcclTimeout) {
    status =
        Error(hcclTimeout, "not all ranks called hcclCommInitFromEnv within %g s (HCCL_TIMEOUT)",
              std::chrono::duration<double>(settings.timeout).count());
  }
  StatusOr<StoreRendezvous> rendezvous_id = status.ok() ? Choose(store, settings) : status;
  if (status.ok()) store.Release();
  if (rendezvous_id.ok()) WritePrivateFile(file, BytesOf(*rendezvous_id));
  if (!rendezvous_id.ok() && !notice.ok()) return notice.status();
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
