#include "api/start_up.h"

#include <cstring>

#include "api/exit.h"
#include "api/memory.h"

namespace hccl {
namespace {

constexpr uint64_t kUniqueIdMagic = 0x3164696c636368;  // "hcclid1"

struct UniqueId {
  uint64_t magic;
  RendezvousId rendezvous_id;
};
static_assert(sizeof(UniqueId) <= sizeof(hcclUniqueId));

}  // namespace

StatusOr<Config> ConfigOf(const hcclConfig_t* given, const Config& otherwise) {
  if (given == nullptr) return otherwise;
  if (given->size < sizeof(given->size) || given->size > 4096) {
    return Error(hcclInvalidArgument, "the config's size is %d; start from HCCL_CONFIG_INITIALIZER",
                 given->size);
  }
  hcclConfig_t config = HCCL_CONFIG_INITIALIZER;
  std::memcpy(&config, given, std::min(given->size, sizeof(config)));
  const std::chrono::milliseconds timeout(config.timeoutMs);
  if (timeout.count() < 0 || timeout > kLongestTimeout) {
    return Error(hcclInvalidArgument, "timeoutMs is %d, but must be from 0 to a year",
                 timeout.count());
  }
  return Config{config.commName != nullptr ? config.commName : "", timeout, config.abortFlag};
}

hcclUniqueId UniqueIdOf(const RendezvousId& rendezvous_id) {
  hcclUniqueId id = {};
  BytesOf(UniqueId{kUniqueIdMagic, rendezvous_id}).copy(id.internal, sizeof(UniqueId));
  return id;
}

StatusOr<RendezvousId> RendezvousIdIn(const hcclUniqueId& id) {
  absl::string_view bytes(id.internal, sizeof(id.internal));
  const UniqueId read = Take<UniqueId>(bytes).value_or(UniqueId{});
  if (read.magic == kUniqueIdMagic) return read.rendezvous_id;
  return Error(hcclInvalidArgument, "the unique id does not come from hcclGetUniqueId");
}

Status StartUp(hcclComm_t* comm, uint64_t sequence, std::function<NewCommunicator()> make) {
  const auto start_up = [comm, make = std::move(make)] {
    // A handler that is first registered while another thread exits would run after the destructors
    // of shared libraries. This earlier one then takes its place.
    RegisterExitHandler<RendezvousId>();
    HCCL_ASSIGN_OR_RETURN(std::unique_ptr<Communicator> communicator, make());
    if (communicator == nullptr) return OkStatus();
    RegisterExitHandler<Communicator>();
    HCCL_ASSIGN_OR_RETURN(const uint64_t handle,
                          PerProcess<Communicators>().Add(std::move(communicator)));
    if (const Communicators::Pin added = PerProcess<Communicators>().Use(handle)) {
      RegisterAllocations(*added);
    }
    *comm = HandleOf<hcclComm_t>(handle);
    return OkStatus();
  };
  if (CallGroup::Open() == nullptr) return start_up();
  CallGroup::Open()->Add(sequence, start_up);
  return OkStatus();
}

Status Clear(hcclComm_t* comm) {
  if (comm != nullptr) *comm = nullptr;
  return NotNull(comm, "the place for the new communicator");
}

Status InitRank(hcclComm_t* comm, int ranks, const hcclUniqueId& id, int rank,
                const hcclConfig_t* given_config) {
  HCCL_RETURN_IF_ERROR(Clear(comm));
  HCCL_ASSIGN_OR_RETURN(const RendezvousId rendezvous_id, RendezvousIdIn(id));
  HCCL_ASSIGN_OR_RETURN(const Config config, ConfigOf(given_config, {}));
  return StartUp(comm, ValueOf(comm),
                 [=] { return JoinRendezvous(rendezvous_id, rank, ranks, config); });
}

}  // namespace hccl
