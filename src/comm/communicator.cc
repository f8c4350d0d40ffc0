#include "comm/communicator.h"

#include <sched.h>

#include <algorithm>
#include <bit>
#include <thread>

#include "base/log.h"
#include "comm/links.h"
#include "scheduler/capture_ledger.h"

namespace hccl {
namespace {

Group GroupOf(const Topology& topology, int rank) {
  return {topology.order(), topology.fabric().PositionOf(rank), &topology.fabric()};
}

// Buffers of this size fill a rank's part of the last cache. A rank that seems to be alone there
// counts on half, since its application and unbound peers use it too.
uint64_t StreamingBytes(const Topology& topology, int rank) {
  const uint64_t cache = Machine::Local()->LastCacheBytes();
  if (cache == 0) return std::numeric_limits<uint64_t>::max();
  return cache / std::max(topology.RanksInCacheOf(rank), 2);
}

}  // namespace

Communicator::Communicator(Parts parts)
    : rank_(parts.rank),
      settings_(std::move(parts.settings)),
      config_(std::move(parts.config)),
      address_(parts.address),
      negotiated_(std::move(parts.negotiated)),
      plans_(negotiated_.profile, GroupOf(negotiated_.topology, rank_), settings_.plan_cache,
             StreamingBytes(negotiated_.topology, rank_)),
      session_(std::move(parts.session)),
      submitter_({MakeWorker()}, settings_.mode, parts.may_spin, std::make_shared<CaptureLedger>()),
      observer_(settings_, {rank_, negotiated_.profile.ranks, config_.name}, negotiated_.topology),
      watchdog_(workers_, rank_, settings_) {
  while (std::cmp_less(workers_.size(), negotiated_.sharing.workers)) {
    const std::shared_ptr<Worker> worker = MakeWorker();
    workers_[0].AddSharer(worker);
    sharers_.emplace_back(Runners{worker}, settings_.mode, may_spin());
  }
}

Communicator::~Communicator() {
  workers_.Fail(Error(hcclAborted, "the communicator was destroyed"));
  session_->Leave();
}

// A worker that has failed calls nothing, so it can outlive this object.
std::shared_ptr<Worker> Communicator::MakeWorker() {
  const Target& target = negotiated_.profile.target;
  const int index = workers_.size();
  const auto want = [this, index](int peer) {
    session_->Post([=](Member& member) { member.Connect(index, peer); });
  };
  const auto report = [this](const Status& error) {
    session_->Post([error](Member& member) { member.Fail(error); });
  };
  const LinkShape shape = {kLanesPerLink, target.slots, target.slot_bytes};
  const bool shares = std::cmp_less(index, negotiated_.sharing.workers);
  auto worker = std::make_shared<Worker>(
      std::make_unique<LinkSet>(rank_, ranks(), shape, want), workers_.latch(), report,
      shares ? negotiated_.sharing : Sharing(), shares ? index : 0);
  workers_.Add(worker);
  return worker;
}

std::unique_ptr<Submitter> Communicator::AddWorker() try {
  return std::make_unique<Submitter>(Runners{MakeWorker()}, settings_.mode, may_spin(),
                                     submitter_.ledger());
} catch (const std::bad_alloc&) {
  // The set may have the worker already, and the ranks' sets would differ after a second try.
  Abort("ran out of memory");
  throw;
}

std::optional<TransportKind> Communicator::TransportTo(int peer, const Launch& launch) const {
  const Slicing slicing = launch.plan->SlicingFor(launch.op.count);
  const uint64_t longest = launch.blocks() != nullptr ? launch.blocks()->longest : launch.op.count;
  const Share share(*launch.plan, slicing, negotiated_.sharing, 0);
  uint8_t kinds = 0;
  for (int i = static_cast<int>(share.WorkersAmong(slicing.IterationsFor(longest))); i-- > 0;) {
    kinds |= workers_[i].TransportsTo(peer);
  }
  if (!std::has_single_bit(kinds)) return std::nullopt;
  return static_cast<TransportKind>(std::countr_zero(kinds));
}

Status Communicator::Start() {
  StartWorker(submitter_).IgnoreError();  // The session gives that error to every rank.
  return session_->Start(this, config_.name);
}

Status Communicator::StartWorker(Submitter& submitter) {
  Status status = WithContext(SetUp(submitter), FormatText("rank %d cannot start", rank_));
  if (!status.ok()) session_->Run([&](Member& member) { member.Fail(status); });
  return status;
}

Status Communicator::SetUp(Submitter& submitter) {
  HCCL_RETURN_IF_ERROR(SetUpWorker(submitter, nullptr));
  for (size_t i = 0; &submitter == &submitter_ && i < sharers_.size(); ++i) {
    HCCL_RETURN_IF_ERROR(SetUpWorker(sharers_[i], i > 0 ? &sharers_[i - 1] : &submitter_));
  }
  observer_.Watch(static_cast<Worker&>(*submitter.runner()), session_->CommunicatorId());
  return OkStatus();
}

Status Communicator::SetUpWorker(Submitter& submitter, const Submitter* previous_sharer) {
  auto& worker = static_cast<Worker&>(*submitter.runner());
  Status status;
  worker.WithLinks([&](LinkSet& links) {
    status = PrepareLinks(
        links, negotiated_, rank_, settings_, [this] { return timeout(); },
        /*may_stay_idle=*/previous_sharer != nullptr);
  });
  HCCL_RETURN_IF_ERROR(status);
  registrations_.Extend(worker);
  const auto place = [cpus = negotiated_.topology.AffinityOf(rank_).cpus, near = sched_getcpu(),
                      to_itself = negotiated_.topology.HasCpusToItself(rank_)](int index) {
    BindThisThread(Machine::Local()->EngineCpus(cpus, to_itself, index, near));
  };
  return submitter.AttachEngine({settings_.engines, may_spin().engine, place,
                                 previous_sharer != nullptr ? previous_sharer->engine() : nullptr});
}

void Communicator::RegisterAllocation(std::span<std::byte> allocation) {
  if ((negotiated_.TransportsOf(rank_) & (Bit(TransportKind::kVerbs) | Bit(TransportKind::kOfi))) !=
      0) {
    registrations_.AddAllocation(allocation);
  }
}

// A registration that outlived its memory would send the old pages from a new buffer's address.
Status Communicator::DeregisterAllocation(std::span<std::byte> allocation) {
  windows_.Release(allocation);
  HCCL_RETURN_IF_ERROR(registrations_.Revoke(allocation));
  const auto is_inside = [&](const void* address) {
    return address >= allocation.data() && address < allocation.data() + allocation.size();
  };
  AbortIfUsing(is_inside, "freed the buffer of a pending operation");
  return OkStatus();
}

Status Communicator::CompareCall(int peer, const Label& call) {
  const std::optional<Label> mine = workers_[0].CounterpartOf(call);
  return !mine || *mine == call ? OkStatus() : MismatchError(peer, call, rank_, *mine);
}

RankReport Communicator::ReportState(const Label* call) {
  RankReport report;
  std::vector<Worker::Pending> pending;
  for (const std::shared_ptr<Worker>& worker : workers_) {
    if (worker->runs_only_shares()) continue;
    const Worker::Snapshot snapshot = worker->TakeSnapshot();
    report.collectives += snapshot.collectives;
    report.queued += snapshot.left_out;
    if (report.last_finished.empty() && !snapshot.finished.empty()) {
      report.last_finished = DescribeInFull(snapshot.finished.back().operation);
    }
    pending.insert(pending.end(), snapshot.pending.begin(), snapshot.pending.end());
  }
  std::ranges::stable_sort(pending, std::greater(), &Worker::Pending::stalled);
  for (const Worker::Pending& each : pending) {
    if (!each.running || report.pending.size() == RankReport::kMostPending) {
      ++report.queued;
      continue;
    }
    report.pending.push_back({DescribeInFull(each.op), each.op.number, each.entry, each.peers,
                              std::chrono::ceil<std::chrono::milliseconds>(each.stalled).count()});
  }
  if (call != nullptr) {
    if (const auto mine = workers_[0].CounterpartOf(*call)) report.counterpart = Describe(*mine);
  }
  return report;
}

void Communicator::Pause() {
  for (const std::shared_ptr<Worker>& worker : workers_) worker->Pause();
}

void Communicator::Fail(const Diagnosis& diagnosis) {
  if (failed()) return;
  const Status error = diagnosis.error();
  const Status named =
      config_.name.empty() ? error : WithContext(error, "communicator \"" + config_.name + "\"");
  if (ResultOf(error) != hcclAborted) Log(LogLevel::kWarn, "rank %d: %s", rank_, named.message());
  observer_.OnFailure(named);
  workers_.Fail(named);
}

Status Communicator::Drain() {
  // An earlier error has been reported by the launches that it failed.
  if (failed()) return OkStatus();
  // A receive whose timeout is paused may never be matched, so it is not waited for. Dropping it
  // spares the peers an abort.
  CaptureLedger& graphs = *submitter_.ledger();
  bool needed = graphs.HasPendingLaunch();
  workers_[0].ForEachPending([&](const Launch& launch, Runner::Stage stage) {
    needed |= !launch.op.IsReceive() || stage == Runner::Stage::kMovingData ||
              !launch.completions->timeout_paused();
  });
  workers_.ForEachPending([&](const Launch& launch, Runner::Stage /*stage*/) {
    if (needed || !launch.op.IsReceive()) launch.completions->set_timeout_paused(false);
  });
  const auto is_drained = [&] {
    return !graphs.HasPendingLaunch() && !windows_.HasLaunches() &&
           !(needed && workers_[0].HasLaunches());
  };
  // A peer's failure is this call's only if it costs this rank some pending work.
  if (!is_drained()) {
    WaitUntil(is_drained, submitter_.WaitStyle());  // The watchdog bounds it.
    HCCL_RETURN_IF_ERROR(error());
  }
  AwaitDelivery(Worker::Clock::now() + timeout());
  Status left = workers_[0].CheckNothingIsLeft();
  if (!left.ok()) session_->Run([&](Member& member) { member.Fail(left); });
  return left;
}

void Communicator::AwaitDelivery(Worker::Clock::time_point deadline) {
  for (const std::shared_ptr<Worker>& worker : workers_) {
    for (bool delivered = false; !delivered && Worker::Clock::now() < deadline;) {
      worker->WithLinks([&](LinkSet& links) { delivered = links.Delivered(); });
      if (!delivered) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
}

void Communicator::Abort(const char* what) {
  session_->Run(
      [&](Member& member) { member.Fail(Error(hcclAborted, "rank %d %s", rank_, what)); });
}

void Communicator::AbortIfUsing(absl::FunctionRef<bool(const void*)> matches, const char* what) {
  bool uses = false;
  workers_.ForEachPending([&](const Launch& launch, Runner::Stage /*stage*/) {
    uses = uses || UsesMemory(launch, matches);
  });
  if (!uses) return;
  Abort(what);
  Log(LogLevel::kWarn, "rank %d %s", rank_, what);
}

bool Communicator::HasPendingWork() {
  bool any = submitter_.ledger()->HasPendingLaunch();
  workers_.ForEachPending([&](const Launch& /*launch*/, Runner::Stage /*stage*/) { any = true; });
  return any;
}

void Communicator::AnnounceLeave(Worker::Clock::time_point deadline) {
  AwaitDelivery(deadline);
  if (const Status left = workers_[0].CheckNothingIsLeft(); !left.ok()) {
    Log(LogLevel::kWarn, "rank %d: a call that returned success was wrong: %s", rank_,
        left.message());
    session_->Run([&](Member& member) { member.Fail(left); });
  }
  observer_.OnExit();
  session_->Run([](Member& member) { member.AnnounceLeave(); });
  windows_.Stop();  // Their memory is about to go.
  if (HasPendingWork()) workers_.Fail(Error(hcclAborted, "the process is exiting"));
}

}  // namespace hccl
