#include "comm/recovery.h"

#include <algorithm>
#include <mutex>

#include "absl/cleanup/cleanup.h"

namespace hccl {
namespace {

Status CheckExcluded(const Communicator& parent, const std::vector<int32_t>& excluded) {
  for (const int rank : excluded) {
    if (rank < 0 || rank >= parent.ranks()) {
      return Error(hcclInvalidArgument, "rank %d cannot be excluded: the ranks are 0 to %d", rank,
                   parent.ranks() - 1);
    }
    if (rank == parent.rank()) {
      return Error(hcclInvalidArgument, "rank %d is excluded, and must not make this call", rank);
    }
  }
  return OkStatus();
}

// Returns a communicator that is still to be started.
NewCommunicator AgreeOnSuccessor(Communicator& parent, Reconfiguration::Way way,
                                 std::vector<int32_t> excluded, const Config& config) {
  bool has_spares = false;
  parent.session().Run([&](Member& member) { has_spares = !member.peers().spares.empty(); });
  HCCL_ASSIGN_OR_RETURN(
      Bootstrap bootstrap,
      BeginBootstrap({.rank = parent.rank(), .parent = &parent, .reads_network_config = has_spares},
                     config));
  JoinRequest request = {.contact = bootstrap.session->contact(),
                         .peer_info = bootstrap.peer_info.value_or("")};
  request.reconfiguration.way = way;
  request.reconfiguration.excluded = std::move(excluded);
  request.reconfiguration.timeout_ms = bootstrap.settings.timeout.count();
  if (!bootstrap.peer_info.ok()) request.error = EncodeError(bootstrap.peer_info.status());
  const StatusOr<Membership> membership = parent.session().Reconfigure(request);
  HCCL_RETURN_IF_ERROR(bootstrap.peer_info.status());
  HCCL_RETURN_IF_ERROR(membership.status());
  // A rank that was frozen may find both one side's outcome and a fence from the other side. The
  // other side may have won a tie because of that fence, so the fence prevails.
  bool is_fenced = false;
  parent.session().Run([&](Member& member) { is_fenced = member.is_fenced(); });
  if (is_fenced || !membership->RankOf(request.contact)) return Dropped(parent.rank());
  return Assemble(std::move(bootstrap), *membership, &parent);
}

// Runs `wait`, which ends early once the application aborts `original`, unless that is null.
template <typename Wait>
auto UnlessAborted(Communicator* original, Communicator& current, const Wait& wait) {
  if (original != nullptr) {
    current.session().SetCancellation([original] {
      Status aborted;
      original->session().Run([&](Member& member) { aborted = member.aborted(); });
      return aborted;
    });
  }
  const absl::Cleanup reset = [&] { current.session().SetCancellation(nullptr); };
  return wait();
}

// A quicker rank's program may already be replacing `next` in turn. That is no failure, and this
// rank's program is about to make the same call.
Status StartSuccessor(Communicator& next, Communicator* original) {
  Status status = UnlessAborted(original, next, [&] { return next.Start(); });
  next.session().Run([&](Member& member) {
    status.Update(next.error());
    if (member.ended_on_request()) status = OkStatus();
  });
  return status;
}

// A rank with a fault of its own leaves instead, so that the others can go on without it.
bool IsFaultOfOthers(const Status& error) {
  return ResultOf(error) == hcclRemoteError || ResultOf(error) == hcclTimeout;
}

// Other ranks may have returned a communicator before it broke, and will recover it. So these must
// do the same, and not fall back on its parent. The leader ends a series of failures that drop no
// rank, which bounds the loop.
NewCommunicator RecoverUntilStarted(std::unique_ptr<Communicator> next, Communicator* original) {
  while (true) {
    const Status started = StartSuccessor(*next, original);
    if (started.ok()) return next;
    if (!IsFaultOfOthers(started)) return started;
    HCCL_ASSIGN_OR_RETURN(next, UnlessAborted(original, *next, [&] {
                            return AgreeOnSuccessor(*next, Reconfiguration::Way::kRecover, {},
                                                    next->ConfigToInherit());
                          }));
  }
}

// By rank. A rank keeps its place through any number of shrinks.
std::vector<int32_t> PlacesOf(const Communicator& communicator) {
  std::vector<int32_t> places;
  communicator.session().Run([&](Member& member) { places = member.peers().places; });
  return places;
}

// Leaves out the ranks that `to` does not have.
std::vector<int32_t> Renumber(const std::vector<int32_t>& ranks, const Communicator& from,
                              const Communicator& to) {
  const std::vector<int32_t> old_places = PlacesOf(from);
  const std::vector<int32_t> new_places = PlacesOf(to);
  std::vector<int32_t> renumbered;
  for (const int rank : ranks) {
    const auto found = std::lower_bound(new_places.begin(), new_places.end(), old_places.at(rank));
    if (found == new_places.end() || *found != old_places[rank]) continue;
    renumbered.push_back(static_cast<int32_t>(found - new_places.begin()));
  }
  return renumbered;
}

// The application knows only `parent`, so that is where it asks for the failed ranks.
void ReportFailedRanks(const Communicator& successor, const Communicator& parent) {
  std::vector<int32_t> failed;
  successor.session().Run([&](Member& member) { failed = member.failed(); });
  failed = Renumber(failed, successor, parent);
  parent.session().Run([&](Member& member) {
    for (const int rank : failed) member.NoteFailed(rank);
  });
}

// AgreeOnSuccessor for a `parent` whose last shrink has left `broken`. `excluded` are its ranks.
NewCommunicator AgreeAgain(Communicator& parent, Communicator& broken, Reconfiguration::Way way,
                           const std::vector<int32_t>& excluded, const Config& config) {
  std::vector<int32_t> renumbered = Renumber(excluded, parent, broken);
  if (way == Reconfiguration::Way::kShrinkBroken &&
      std::ssize(excluded) - std::ssize(renumbered) != parent.ranks() - broken.ranks()) {
    return Error(hcclInvalidArgument,
                 "the last shrink has dropped ranks that this one keeps; exclude them again");
  }
  NewCommunicator next = UnlessAborted(
      &parent, broken, [&] { return AgreeOnSuccessor(broken, way, renumbered, config); });
  ReportFailedRanks(broken, parent);
  return next;
}

}  // namespace

NewCommunicator Reconfigure(Communicator& parent, Reconfiguration::Way way,
                            std::vector<int32_t> excluded, const Config& config) {
  HCCL_RETURN_IF_ERROR(CheckExcluded(parent, excluded));
  std::sort(excluded.begin(), excluded.end());
  excluded.erase(std::unique(excluded.begin(), excluded.end()), excluded.end());
  const std::unique_lock lock(parent.successor().mutex, std::try_to_lock);
  if (!lock) return Error(hcclInvalidUsage, "another thread is already reconfiguring it");
  if (way == Reconfiguration::Way::kShrink) {
    HCCL_RETURN_IF_ERROR(
        WithContext(parent.error(), "a broken communicator needs HCCL_SHRINK_ABORT"));
  }

  std::unique_ptr<Communicator>& broken = parent.successor().communicator;
  HCCL_ASSIGN_OR_RETURN(std::unique_ptr<Communicator> next,
                        broken != nullptr ? AgreeAgain(parent, *broken, way, excluded, config)
                                          : AgreeOnSuccessor(parent, way, excluded, config));
  broken.reset();
  if (way == Reconfiguration::Way::kRecover) return RecoverUntilStarted(std::move(next), &parent);
  const Status started = StartSuccessor(*next, &parent);
  if (started.ok()) return next;
  if (way == Reconfiguration::Way::kShrinkBroken && IsFaultOfOthers(started)) {
    ReportFailedRanks(*next, parent);
    broken = std::move(next);
  }
  return WithContext(started,
                     "the new communicator, with its own rank numbers, broke as it started");
}

NewCommunicator StartOrRecover(std::unique_ptr<Communicator> communicator) {
  return RecoverUntilStarted(std::move(communicator), nullptr);
}

}  // namespace hccl
