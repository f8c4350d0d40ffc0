#include "comm/startup.h"

#include <unistd.h>

#include <algorithm>

#include "base/process.h"
#include "comm/all_gather.h"
#include "comm/recovery.h"
#include "control/launcher.h"
#include "control/own_address.h"
#include "control/rendezvous.h"
#include "control/sealed_key.h"

namespace hccl {
namespace {

constexpr std::chrono::milliseconds kLingerAfterFailure{2000};

// What a process sends to the rendezvous of a job that has spares.
struct ProcessInfo {
  PeerInfo peer_info;
  Contact contact;
  int32_t spares;
};

StatusOr<std::vector<std::string>> ExchangeInfo(Session& session, const RendezvousId& rendezvous_id,
                                                const StatusOr<std::string>& peer_info) {
  StatusOr<std::vector<std::string>> rows = session.Join(peer_info);
  if (!rows.ok() && ResultOf(rows.status()) != hcclAborted)
    LingerForRendezvous(rendezvous_id, kLingerAfterFailure);
  return rows;
}

// Start-up also fails if `watched` does, since only that communicator notices a rank of it that
// dies before it registers.
NewCommunicator Join(BootstrapOptions options, const Config& config, const Communicator* watched) {
  if (options.ranks < 1 || options.ranks > kMaxRanks) {
    return Error(hcclInvalidArgument, "a communicator has 1 to %d ranks, not %d", kMaxRanks,
                 options.ranks);
  }
  if (options.rank < 0 || options.rank >= options.ranks) {
    options.fault = Error(hcclInvalidArgument, "the ranks are 0 to %d", options.ranks - 1);
  }
  HCCL_ASSIGN_OR_RETURN(Bootstrap bootstrap, BeginBootstrap(options, config));
  // A lone rank has nobody to tell, so it fails here and leaves the unique id good for another try.
  if (options.ranks == 1 && !options.rendezvous_id.opens_late) {
    HCCL_RETURN_IF_ERROR(bootstrap.peer_info.status());
  }
  if (watched != nullptr || config.abort_flag != nullptr) {
    bootstrap.session->SetCancellation([watched, flag = config.abort_flag, rank = options.rank] {
      if (flag != nullptr && __atomic_load_n(flag, __ATOMIC_RELAXED) != 0) {
        return Error(hcclAborted, "rank %d aborted its start-up", rank);
      }
      return watched != nullptr ? watched->error() : OkStatus();
    });
  }
  HCCL_ASSIGN_OR_RETURN(const auto rows, ExchangeInfo(*bootstrap.session, options.rendezvous_id,
                                                      bootstrap.peer_info));
  std::vector<PeerInfo> peer_infos;
  for (absl::string_view row : rows) peer_infos.push_back(Take<PeerInfo>(row).value_or(PeerInfo{}));
  HCCL_ASSIGN_OR_RETURN(std::unique_ptr<Communicator> communicator,
                        Assemble(std::move(bootstrap), options.rank, peer_infos, options.parent));
  HCCL_RETURN_IF_ERROR(communicator->Start());
  return communicator;
}

StatusOr<Membership> FirstMembership(const std::vector<std::string>& rows, int spares) {
  Membership membership = {.generation = 1, .place_count = static_cast<int>(rows.size()) - spares};
  for (int rank = 0; rank < std::ssize(rows); ++rank) {
    absl::string_view row = rows[rank];
    const ProcessInfo each = Take<ProcessInfo>(row).value_or(ProcessInfo{});
    if (each.spares != spares) {
      return Error(hcclInvalidUsage,
                   "HCCL_SPARES is %d here but %d on rank %d; set it alike on all", spares,
                   each.spares, rank);
    }
    if (rank < membership.place_count) {
      membership.members.push_back({each.contact, BytesOf(each.peer_info), rank});
    } else {
      membership.spares.push_back(each.contact);
    }
  }
  return membership;
}

// All processes meet, and then the ranks form the communicator apart, so that the death of a spare
// does not break it.
NewCommunicator JoinWithSpares(const LaunchedJob& job, int spares) {
  BootstrapOptions options = {job.rank, job.ranks, job.rendezvous_id};
  if (spares >= job.ranks) {
    options.fault =
        Error(hcclInvalidArgument, "HCCL_SPARES is %d, but the job has only %d processes", spares,
              job.ranks);
  }
  HCCL_ASSIGN_OR_RETURN(Bootstrap bootstrap, BeginBootstrap(options, {}));
  options.fault = OkStatus();
  HCCL_ASSIGN_OR_RETURN(Bootstrap whole_job, BeginBootstrap(options, {}));
  StatusOr<std::string> process_info =
      bootstrap.peer_info.ok() ? whole_job.peer_info : bootstrap.peer_info;
  if (process_info.ok()) {
    absl::string_view peer_info = *bootstrap.peer_info;
    process_info = BytesOf(ProcessInfo{Take<PeerInfo>(peer_info).value_or(PeerInfo{}),
                                       bootstrap.session->contact(), spares});
  }
  HCCL_ASSIGN_OR_RETURN(const auto rows,
                        ExchangeInfo(*whole_job.session, job.rendezvous_id, process_info));
  // No rank goes further until this one has called Start.
  if (job.rank < job.ranks - spares) {
    bootstrap.session->Run([](Member& member) { member.StartLeaseAt(Lease::Now()); });
  }
  HCCL_RETURN_IF_ERROR(whole_job.session->Start(nullptr, ""));
  whole_job.session.reset();

  HCCL_ASSIGN_OR_RETURN(Membership membership, FirstMembership(rows, spares));
  const bool is_spare = job.rank >= membership.place_count;
  if (is_spare) {
    HCCL_ASSIGN_OR_RETURN(membership,
                          bootstrap.session->WaitAsSpare(*bootstrap.peer_info, membership));
    if (!membership.RankOf(bootstrap.session->contact())) return nullptr;
  }
  HCCL_ASSIGN_OR_RETURN(std::unique_ptr<Communicator> communicator,
                        Assemble(std::move(bootstrap), membership, nullptr));
  return StartOrRecover(std::move(communicator));
}

}  // namespace

StatusOr<RendezvousId> NewRendezvous() {
  // Other bad settings are for the ranks to report, to one another too.
  Settings settings;
  ReadSettingsInto(settings).IgnoreError();
  HCCL_ASSIGN_OR_RETURN(const Address address, InterfaceAddress(settings));
  return OpenRendezvous(address);
}

NewCommunicator JoinRendezvous(const RendezvousId& rendezvous_id, int rank, int ranks,
                               const Config& config) {
  return Join({rank, ranks, rendezvous_id}, config, nullptr);
}

NewCommunicator JoinJobFromEnvironment() {
  struct Rounds {
    std::atomic<uint32_t> count{0};
  };
  Settings settings;
  ReadSettingsInto(settings).IgnoreError();  // JoinRendezvous reports it.
  SetLogLevel(settings.log_level);
  HCCL_ASSIGN_OR_RETURN(LaunchedJob job,
                        JobFromEnvironment(settings, PerProcess<Rounds>().count++));
  std::optional<SealedKey> sealed;
  if (job.opens && job.rendezvous_id.sealed) {
    if (getentropy(&job.rendezvous_id.key, sizeof(RendezvousKey)) != 0)
      return SystemError("getentropy");
    sealed.emplace(job.rendezvous_id);
  }
  if (job.opens)
    HCCL_RETURN_IF_ERROR(OpenRendezvous(job.rendezvous_id, sealed ? sealed->bytes() : ""));
  if (settings.spares > 0) return JoinWithSpares(job, settings.spares);
  return JoinRendezvous(job.rendezvous_id, job.rank, job.ranks, {});
}

NewCommunicator Split(Communicator& parent, int color, int key, const Config& config) {
  struct Choice {
    int color;
    int key;
  };
  HCCL_ASSIGN_OR_RETURN(const std::vector<Choice> choices, AllGather(parent, Choice{color, key}));
  std::vector<int> members;
  for (int rank = 0; rank < parent.ranks() && color >= 0; ++rank) {
    if (choices[rank].color == color) members.push_back(rank);
  }
  std::stable_sort(members.begin(), members.end(),
                   [&](int a, int b) { return choices[a].key < choices[b].key; });
  const auto rank =
      static_cast<int>(std::find(members.begin(), members.end(), parent.rank()) - members.begin());

  const bool opens = color >= 0 && rank == 0;
  const StatusOr<RendezvousId> opened = opens ? OpenRendezvous(parent.address()) : RendezvousId{};
  const StatusOr<std::vector<RendezvousId>> rendezvous_ids =
      AllGather(parent, opened.value_or(RendezvousId{}));
  if (!rendezvous_ids.ok() && opens && opened.ok()) CloseRendezvous(*opened);
  HCCL_RETURN_IF_ERROR(rendezvous_ids.status());
  HCCL_RETURN_IF_ERROR(opened.status());
  if (color < 0) return nullptr;
  if ((*rendezvous_ids)[members[0]].address.length() == 0) {
    return Error(hcclRemoteError, "rank %d could not open a rendezvous for the split", members[0]);
  }
  return Join({.rank = rank,
               .ranks = static_cast<int>(members.size()),
               .rendezvous_id = (*rendezvous_ids)[members[0]],
               .parent = &parent,
               .reads_network_config = false},
              config, &parent);
}

NewCommunicator Grow(Communicator& parent, const std::optional<RendezvousId>& rendezvous_id,
                     int ranks, const Config& config) {
  HCCL_ASSIGN_OR_RETURN(const std::vector<RendezvousId> rendezvous_ids,
                        AllGather(parent, rendezvous_id.value_or(RendezvousId{})));
  const auto known =
      std::find_if(rendezvous_ids.begin(), rendezvous_ids.end(),
                   [](const RendezvousId& each) { return each.address.length() > 0; });
  if (known == rendezvous_ids.end()) {
    return Error(hcclInvalidArgument, "no rank passed the id from hcclCommGetUniqueId");
  }
  BootstrapOptions options = {parent.rank(), ranks, *known};
  if (ranks < parent.ranks()) {
    options.fault = Error(hcclInvalidArgument, "%d ranks cannot grow to %d", parent.ranks(), ranks);
  }
  return Join(options, config, &parent);
}

}  // namespace hccl
