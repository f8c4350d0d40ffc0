// The entry points that make communicators.
#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstring>
#include <optional>
#include <span>
#include <string>

#include "base/process.h"
#include "hccl/cuda.h"
#include "nccl/group.h"
#include "nccl/variables.h"

namespace hccl::nccl {
namespace {

static_assert(sizeof(ncclUniqueId) == sizeof(hcclUniqueId));

// This timeout is for an id that no rank will use, whose process may be gone or unreachable.
constexpr int64_t kUseUpTimeoutMs = 10'000;

// Holds the fields of an ncclConfig_t that hccl can use.
struct Choices {
  bool blocking = true;
  std::string name;

  std::shared_ptr<Communicator> MakeOn(const Gpu& gpu) const {
    return std::make_shared<Communicator>(gpu, ChosenBlocking().value_or(blocking), name);
  }
};

StatusOr<Choices> ChoicesIn(const ncclConfig_t* given, const Choices& otherwise) {
  if (given == nullptr) return otherwise;
  ncclConfig_t config = {.blocking = kNcclUndefined};
  std::memcpy(&config, given, std::min(given->size, sizeof(config)));
  if (config.magic != kNcclConfigMagic) {
    return Error(hcclInvalidArgument, "the config must start from NCCL_CONFIG_INITIALIZER");
  }
  if (config.blocking != kNcclUndefined && config.blocking != 0 && config.blocking != 1) {
    return Error(hcclInvalidArgument, "the config's blocking is %d, not 0 or 1", config.blocking);
  }
  const bool named = given->size >= sizeof(config) && config.commName != nullptr;
  return Choices{config.blocking != 0, named ? config.commName : ""};
}

Status Empty(ncclComm_t* place) {
  if (place != nullptr) *place = nullptr;
  return Required(place, "the place for the new communicator");
}

// The caller has the handle from now on, so that it can poll it and abort it.
Status Begin(StartUp start_up) {
  if (start_up.made != nullptr) start_up.handle = PerProcess<Registry>().Add(start_up.made);
  *start_up.place = start_up.handle;
  return ThisThreadsGroup().Add(std::move(start_up));
}

// The process that made an id listens, and keeps its control thread, until a communicator has used
// it.
void UseUp(const hcclUniqueId& id) {
  hcclConfig_t config = HCCL_CONFIG_INITIALIZER;
  config.timeoutMs = kUseUpTimeoutMs;
  hcclComm_t alone = nullptr;
  if (hcclCommInitRankConfig(&alone, 1, id, 0, &config) == hcclSuccess) hcclCommDestroy(alone);
}

// All ranks pass the same ids. The communicator uses the first, and each rank uses up its share of
// the rest.
Status Join(ncclComm_t* place, int ranks, std::span<const ncclUniqueId> ids, int rank,
            const ncclConfig_t* config, std::optional<Gpu> gpu = {}) {
  Announce();
  HCCL_RETURN_IF_ERROR(Empty(place));
  if (rank < 0 || rank >= ranks) {
    return Error(hcclInvalidArgument, "there is no rank %d among %d", rank, ranks);
  }
  HCCL_ASSIGN_OR_RETURN(const Choices choices, ChoicesIn(config, {}));
  if (!gpu) {
    HCCL_ASSIGN_OR_RETURN(gpu, CurrentGpu());
  }
  std::vector<hcclUniqueId> unused;
  for (size_t index = rank; index < ids.size(); index += ranks) {
    if (std::memcmp(&ids[index], ids.data(), sizeof(ncclUniqueId)) == 0) continue;
    unused.push_back(std::bit_cast<hcclUniqueId>(ids[index]));
  }
  const auto make = [=, id = std::bit_cast<hcclUniqueId>(ids[0])](hcclComm_t* inner,
                                                                  hcclConfig_t* chosen) {
    for (const hcclUniqueId& each : unused) UseUp(each);
    return Outcome(hcclCommInitRankConfig(inner, ranks, id, rank, chosen));
  };
  return Begin({make, nullptr, choices.MakeOn(*gpu), place});
}

// `make(parent, parent's handle in hccl, new handle, config)` calls hccl.
template <typename Make>
Status Derive(ncclComm_t comm, ncclComm_t* place, const ncclConfig_t* config, bool gets_one,
              const Make& make) {
  HCCL_ASSIGN_OR_RETURN(const std::shared_ptr<Communicator> parent, Find(comm));
  HCCL_ASSIGN_OR_RETURN(hcclComm* const from, parent->Use());
  HCCL_ASSIGN_OR_RETURN(const Choices choices,
                        ChoicesIn(config, {parent->blocking(), parent->name()}));
  const auto derive = [=](hcclComm_t* inner, hcclConfig_t* chosen) {
    return ReleaseIfItReports(make(*parent, from, inner, chosen), from);
  };
  return Begin({derive, parent, gets_one ? choices.MakeOn(parent->gpu()) : nullptr, place});
}

Status NewId(ncclUniqueId* id) {
  Announce();
  HCCL_RETURN_IF_ERROR(Required(id, "the place for the id"));
  hcclUniqueId made;
  HCCL_RETURN_IF_ERROR(Outcome(hcclGetUniqueId(&made)));
  std::memcpy(id, &made, sizeof(made));
  return OkStatus();
}

}  // namespace
}  // namespace hccl::nccl

using namespace hccl;
using namespace hccl::nccl;

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return Enter(__func__, [&] {
    WarnOfCommId();
    return NewId(id);
  });
}
HCCL_NCCL_ALIAS(ncclGetUniqueId);

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  return EnterInGroup(__func__, [&] { return Join(comm, ranks, {&id, 1}, rank, nullptr); });
}
HCCL_NCCL_ALIAS(ncclCommInitRank);

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return EnterInGroup(__func__, [&] { return Join(comm, ranks, {&id, 1}, rank, config); });
}
HCCL_NCCL_ALIAS(ncclCommInitRankConfig);

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int ranks, int rank, int id_count,
                                      ncclUniqueId* ids, ncclConfig_t* config) {
  return EnterInGroup(__func__, [&] {
    HCCL_RETURN_IF_ERROR(Empty(comm));
    if (id_count < 1 || ids == nullptr)
      return Error(hcclInvalidArgument, "it needs at least one id");
    return Join(comm, ranks, {ids, static_cast<size_t>(id_count)}, rank, config);
  });
}
HCCL_NCCL_ALIAS(ncclCommInitRankScalable);

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int ranks, const int* devices) {
  return EnterInGroup(__func__, [&] {
    HCCL_RETURN_IF_ERROR(Required(comms, "the place for the new communicators"));
    if (ranks < 1) return Error(hcclInvalidArgument, "it needs at least one device, not %d", ranks);
    std::vector<Gpu> gpus;
    for (int rank = 0; rank < ranks; ++rank) {
      HCCL_ASSIGN_OR_RETURN(const Gpu gpu, GpuNumbered(devices != nullptr ? devices[rank] : rank));
      gpus.push_back(gpu);
    }
    ncclUniqueId id;
    HCCL_RETURN_IF_ERROR(NewId(&id));
    Group& group = ThisThreadsGroup();
    HCCL_RETURN_IF_ERROR(group.Start());
    for (int rank = 0; rank < ranks; ++rank) {
      const Status added = Guarded([&] {
        return Join(&comms[rank], ranks, {&id, 1}, rank, nullptr, gpus[rank]);
      });
      if (!added.ok()) group.Fail(added);
    }
    return group.End();
  });
}
HCCL_NCCL_ALIAS(ncclCommInitAll);

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child,
                           ncclConfig_t* config) {
  return EnterInGroup(__func__, [&] {
    HCCL_RETURN_IF_ERROR(Empty(child));
    const auto split = [=](Communicator& /*parent*/, hcclComm_t from, hcclComm_t* inner,
                           hcclConfig_t* chosen) {
      return Outcome(hcclCommSplit(from, color, key, inner, chosen));
    };
    return Derive(comm, child, config, color != HCCL_SPLIT_NOCOLOR, split);
  });
}
HCCL_NCCL_ALIAS(ncclCommSplit);

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int count, ncclComm_t* child,
                            ncclConfig_t* config, int flags) {
  return EnterInGroup(__func__, [&] {
    HCCL_RETURN_IF_ERROR(Empty(child));
    if (count < 1 || excluded == nullptr)
      return Error(hcclInvalidArgument, "it needs at least one rank to exclude");
    const auto shrink = [=, kept = std::vector<int>(excluded, excluded + count)](
                            Communicator& parent, hcclComm_t from, hcclComm_t* inner,
                            hcclConfig_t* chosen) {
      std::vector<int> list = kept;
      HCCL_RETURN_IF_ERROR(Outcome(hcclCommShrink(from, list.data(), count, inner, chosen, flags)));
      if (flags != HCCL_SHRINK_ABORT) return OkStatus();
      parent.Supersede();
      hcclCommReleaseStreams(from);
      return OkStatus();
    };
    return Derive(comm, child, config, true, shrink);
  });
}
HCCL_NCCL_ALIAS(ncclCommShrink);
