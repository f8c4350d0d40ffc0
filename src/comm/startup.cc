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

// What a process brings to the meeting of a job that has spares.
struct Application {
  Card card;
  Contact contact;
  int32_t spares;
};

StatusOr<std::vector<std::string>> Meet(Session& session, const Meeting& meeting,
                                        const StatusOr<std::string>& card) {
  StatusOr<std::vector<std::string>> rows = session.Join(card);
  if (!rows.ok() && ResultOf(rows.status()) != hcclAborted)
    LingerForRendezvous(meeting, kLingerAfterFailure);
  return rows;
}

// A rank of `watched` that dies before it registers is missed only by that communicator.
NewCommunicator Join(Approach approach, const Config& config, const Communicator* watched) {
  if (approach.ranks < 1 || approach.ranks > kMaxRanks) {
    return Error(hcclInvalidArgument, "a communicator has 1 to %d ranks, not %d", kMaxRanks,
                 approach.ranks);
  }
  if (approach.rank < 0 || approach.rank >= approach.ranks) {
    approach.fault = Error(hcclInvalidArgument, "the ranks are 0 to %d", approach.ranks - 1);
  }
  HCCL_ASSIGN_OR_RETURN(Arrival arrival, Arrive(approach, config));
  // With nobody to tell, the unique id stays good for another try.
  if (approach.ranks == 1 && !approach.meeting.opens_late) {
    HCCL_RETURN_IF_ERROR(arrival.card.status());
  }
  if (watched != nullptr || config.abort_flag != nullptr) {
    arrival.session->SetCancellation([watched, flag = config.abort_flag, rank = approach.rank] {
      if (flag != nullptr && __atomic_load_n(flag, __ATOMIC_RELAXED) != 0) {
        return Error(hcclAborted, "rank %d aborted its start-up", rank);
      }
      return watched != nullptr ? watched->error() : OkStatus();
    });
  }
  HCCL_ASSIGN_OR_RETURN(const auto rows, Meet(*arrival.session, approach.meeting, arrival.card));
  std::vector<Card> cards;
  for (absl::string_view row : rows) cards.push_back(Take<Card>(row).value_or(Card{}));
  HCCL_ASSIGN_OR_RETURN(std::unique_ptr<Communicator> communicator,
                        Assemble(std::move(arrival), approach.rank, cards, approach.parent));
  HCCL_RETURN_IF_ERROR(communicator->Start());
  return communicator;
}

StatusOr<Seating> FirstSeating(const std::vector<std::string>& rows, int spares) {
  Seating seating = {.generation = 1, .place_count = static_cast<int>(rows.size()) - spares};
  for (int rank = 0; rank < std::ssize(rows); ++rank) {
    absl::string_view row = rows[rank];
    const Application each = Take<Application>(row).value_or(Application{});
    if (each.spares != spares) {
      return Error(hcclInvalidUsage,
                   "HCCL_SPARES is %d here but %d on rank %d; set it alike on all", spares,
                   each.spares, rank);
    }
    if (rank < seating.place_count) {
      seating.seats.push_back({each.contact, BytesOf(each.card), rank});
    } else {
      seating.spares.push_back(each.contact);
    }
  }
  return seating;
}

// All processes meet, and then the ranks form the communicator apart, so that the death of a spare
// does not break it.
NewCommunicator JoinWithSpares(const LaunchedJob& job, int spares) {
  Approach approach = {job.rank, job.ranks, job.meeting};
  if (spares >= job.ranks) {
    approach.fault =
        Error(hcclInvalidArgument, "HCCL_SPARES is %d, but the job has only %d processes", spares,
              job.ranks);
  }
  HCCL_ASSIGN_OR_RETURN(Arrival arrival, Arrive(approach, {}));
  approach.fault = OkStatus();
  HCCL_ASSIGN_OR_RETURN(Arrival lobby, Arrive(approach, {}));
  StatusOr<std::string> application = arrival.card.ok() ? lobby.card : arrival.card;
  if (application.ok()) {
    absl::string_view card = *arrival.card;
    application =
        BytesOf(Application{Take<Card>(card).value_or(Card{}), arrival.session->contact(), spares});
  }
  HCCL_ASSIGN_OR_RETURN(const auto rows, Meet(*lobby.session, job.meeting, application));
  // No rank goes further until this one has called Start.
  if (job.rank < job.ranks - spares) {
    arrival.session->Run([](Member& member) { member.StartLeaseAt(Lease::Now()); });
  }
  HCCL_RETURN_IF_ERROR(lobby.session->Start(nullptr, ""));
  lobby.session.reset();

  HCCL_ASSIGN_OR_RETURN(Seating seating, FirstSeating(rows, spares));
  const bool is_spare = job.rank >= seating.place_count;
  if (is_spare) {
    HCCL_ASSIGN_OR_RETURN(seating, arrival.session->WaitAsSpare(*arrival.card, seating));
    if (!seating.RankOf(arrival.session->contact())) return nullptr;
  }
  HCCL_ASSIGN_OR_RETURN(std::unique_ptr<Communicator> communicator,
                        Assemble(std::move(arrival), seating, nullptr));
  return StartOrRecover(std::move(communicator));
}

}  // namespace

StatusOr<Meeting> NewMeeting() {
  // Other bad settings are for the ranks to report, to one another too.
  Settings settings;
  ReadSettingsInto(settings).IgnoreError();
  HCCL_ASSIGN_OR_RETURN(const Address address, InterfaceAddress(settings));
  return OpenRendezvous(address);
}

NewCommunicator JoinMeeting(const Meeting& meeting, int rank, int ranks, const Config& config) {
  return Join({rank, ranks, meeting}, config, nullptr);
}

NewCommunicator JoinJobFromEnvironment() {
  struct Rounds {
    std::atomic<uint32_t> count{0};
  };
  Settings settings;
  ReadSettingsInto(settings).IgnoreError();  // JoinMeeting reports it.
  SetLogLevel(settings.log_level);
  HCCL_ASSIGN_OR_RETURN(LaunchedJob job,
                        JobFromEnvironment(settings, PerProcess<Rounds>().count++));
  std::optional<SealedKey> sealed;
  if (job.opens && job.meeting.sealed) {
    if (getentropy(&job.meeting.key, sizeof(MeetingKey)) != 0) return SystemError("getentropy");
    sealed.emplace(job.meeting);
  }
  if (job.opens) HCCL_RETURN_IF_ERROR(OpenRendezvous(job.meeting, sealed ? sealed->bytes() : ""));
  if (settings.spares > 0) return JoinWithSpares(job, settings.spares);
  return JoinMeeting(job.meeting, job.rank, job.ranks, {});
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
  const StatusOr<Meeting> opened = opens ? OpenRendezvous(parent.address()) : Meeting{};
  const StatusOr<std::vector<Meeting>> meetings = AllGather(parent, opened.value_or(Meeting{}));
  if (!meetings.ok() && opens && opened.ok()) CloseRendezvous(*opened);
  HCCL_RETURN_IF_ERROR(meetings.status());
  HCCL_RETURN_IF_ERROR(opened.status());
  if (color < 0) return nullptr;
  if ((*meetings)[members[0]].address.length() == 0) {
    return Error(hcclRemoteError, "rank %d could not open a rendezvous for the split", members[0]);
  }
  return Join({.rank = rank,
               .ranks = static_cast<int>(members.size()),
               .meeting = (*meetings)[members[0]],
               .parent = &parent,
               .reads_network_config = false},
              config, &parent);
}

NewCommunicator Grow(Communicator& parent, const std::optional<Meeting>& meeting, int ranks,
                     const Config& config) {
  HCCL_ASSIGN_OR_RETURN(const std::vector<Meeting> meetings,
                        AllGather(parent, meeting.value_or(Meeting{})));
  const auto known = std::find_if(meetings.begin(), meetings.end(),
                                  [](const Meeting& each) { return each.address.length() > 0; });
  if (known == meetings.end()) {
    return Error(hcclInvalidArgument, "no rank passed the id from hcclCommGetUniqueId");
  }
  Approach approach = {parent.rank(), ranks, *known};
  if (ranks < parent.ranks()) {
    approach.fault =
        Error(hcclInvalidArgument, "%d ranks cannot grow to %d", parent.ranks(), ranks);
  }
  return Join(approach, config, &parent);
}

}  // namespace hccl
