#include "comm/communicator.h"

#include <sched.h>

#include <algorithm>
#include <bit>
#include <thread>

#include "base/log.h"
#include "comm/capture_ledger.h"
#include "comm/links.h"

namespace hccl {
namespace {

Group GroupOf(const Topology& topology, int rank) {
  return {topology.order(), topology.fabric().PositionOf(rank), &topology.fabric()};
}

// Two ranks' inputs and outputs of this size fill the last cache.
uint64_t StreamingBytes() {
  const uint64_t cache = Machine::Local()->LastCacheBytes();
  return cache > 0 ? cache / 4 : std::numeric_limits<uint64_t>::max();
}

}  // namespace

Communicator::Communicator(Parts parts)
    : rank_(parts.rank),
      settings_(std::move(parts.settings)),
      config_(std::move(parts.config)),
      address_(parts.address),
      negotiated_(std::move(parts.negotiated)),
      plans_(negotiated_.profile, GroupOf(negotiated_.topology, rank_), settings_.plan_cache,
             StreamingBytes()),
      session_(std::move(parts.session)),
      worker_(MakeWorker()),
      observer_(*worker_, settings_, {rank_, negotiated_.profile.ranks, config_.name},
                negotiated_.topology),
      submitter_({worker_}, settings_.mode, parts.may_spin),
      registrations_(*worker_),
      watchdog_(*worker_, rank_, settings_) {}

Communicator::~Communicator() {
  if (own_twin_ != nullptr) {
    session_->Run([&](Member& /*member*/) { fails_with_ = own_twin_->fails_with_ = nullptr; });
    own_twin_.reset();
  }
  worker_->Fail(Error(hcclAborted, "the communicator was destroyed"));
  session_->Leave();
}

// A worker that has failed calls nothing, so it can outlive this object.
std::shared_ptr<Worker> Communicator::MakeWorker() {
  const Target& target = negotiated_.profile.target;
  const auto want = [this](int peer) {
    session_->Post([peer](Member& member) { member.Connect(peer); });
  };
  const auto report = [this](const Status& error) {
    session_->Post([error](Member& member) { member.Fail(error); });
  };
  const LinkShape shape = {kLanesPerLink, target.slots, target.slot_bytes};
  return std::make_shared<Worker>(rank_, std::make_unique<LinkSet>(rank_, ranks(), shape, want),
                                  report);
}

std::optional<TransportKind> Communicator::TransportTo(int peer) const {
  const uint8_t kinds = worker_->TransportsTo(peer);
  if (!std::has_single_bit(kinds)) return std::nullopt;
  return static_cast<TransportKind>(std::countr_zero(kinds));
}

Status Communicator::Start() {
  const Status status = WithContext(SetUp(), FormatText("rank %d cannot start", rank_));
  if (!status.ok()) session_->Run([&](Member& member) { member.Fail(status); });
  return session_->Start(this, config_.name);
}

Status Communicator::SetUp() {
  Status status;
  WithLinks([&](LinkSet& links) {
    status = PrepareLinks(links, negotiated_, rank_, settings_, [this] { return timeout(); });
  });
  HCCL_RETURN_IF_ERROR(status);
  HCCL_RETURN_IF_ERROR(observer_.Start(session_->CommunicatorId()));
  const auto place = [cpus = negotiated_.topology.AffinityOf(rank_).cpus, near = sched_getcpu(),
                      to_itself = negotiated_.topology.HasCpusToItself(rank_)](int index) {
    BindThisThread(Machine::Local()->EngineCpus(cpus, to_itself, index, near));
  };
  return submitter_.AttachEngine({settings_.engines, may_spin().engine, place});
}

Status Communicator::FillLaunch(Collective& call, const BlockArrays& input,
                                const BlockArrays& output, Launch& launch) {
  launch.blocks = BorrowTable();
  launch.blocks->dynamic.reset();
  HCCL_RETURN_IF_ERROR(CheckBlocks(call, input, output, rank_, ranks(), *launch.blocks));
  return FillLaunch(call, input.buffer, const_cast<void*>(output.buffer), launch);
}

Status Communicator::FillLaunch(Collective& call, const void* input, void* output,
                                BlockLayout::Dynamic dynamic, Launch& launch) {
  HCCL_RETURN_IF_ERROR(CheckDynamicBlocks(call, input, output, dynamic, ranks()));
  HCCL_RETURN_IF_ERROR(plans_.Find({.count = 1, .kind = Kind::kAllToAll, .type = DataType::kUint64},
                                   dynamic.exchange));
  launch.blocks = BorrowTable();
  launch.blocks->dynamic = std::move(dynamic);
  return FillLaunch(call, input, output, launch);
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

void Communicator::AdoptTwin(std::unique_ptr<Communicator> twin) {
  own_twin_ = std::move(twin);
  observer_.Include(own_twin_->observer_);
  registrations_.Extend(*own_twin_->worker_);
  twin_.store(own_twin_.get());
  SetTimeout(watchdog_.timeout());
  session_->Run([&](Member& member) {
    fails_with_ = own_twin_.get();
    own_twin_->fails_with_ = this;
    own_twin_->session_->member().LeaveLossesTo(member);
    if (!own_twin_->error().ok()) member.Conclude(Diagnosis::Of(own_twin_->error()));
    if (!error().ok()) own_twin_->session_->member().Conclude(Diagnosis::Of(error()));
  });
}

void Communicator::SetTimeout(std::chrono::milliseconds timeout) {
  watchdog_.set_timeout(timeout);
  if (Communicator* twin = twin_.load()) twin->SetTimeout(timeout);
}

// Tables come back in about the order in which they were lent, so the search starts after the last.
BlockTable::Handle Communicator::BorrowTable() {
  const MutexLock lock(tables_mutex_);
  for (size_t tried = 0; tried < std::min<size_t>(tables_.size(), 16); ++tried) {
    if (next_table_ >= tables_.size()) next_table_ = 0;
    BlockTable& table = *tables_[next_table_++];
    if (!table.in_use.exchange(true, std::memory_order_acquire)) return BlockTable::Handle(&table);
  }
  tables_.emplace_back(std::make_unique<BlockTable>())->in_use = true;
  return BlockTable::Handle(tables_.back().get());
}

Status Communicator::CompareCall(int peer, const Label& call) {
  const std::optional<Label> mine = worker_->CounterpartOf(call);
  return !mine || *mine == call ? OkStatus() : MismatchError(peer, call, rank_, *mine);
}

RankReport Communicator::ReportState(const Label* call) {
  Worker::Activity activity = worker_->Inspect();
  RankReport rank_report = {.collectives = activity.collectives,
                            .last_finished = std::move(activity.last_finished),
                            .queued = activity.queued};
  std::sort(activity.running.begin(), activity.running.end(),
            [](const auto& a, const auto& b) { return a.duration > b.duration; });
  for (const Worker::Stall& each : activity.running) {
    if (rank_report.pending.size() == RankReport::kMostPending) {
      ++rank_report.queued;
      continue;
    }
    rank_report.pending.push_back(
        {each.description, each.collective ? each.call.number : 0, each.entry, each.peers,
         std::chrono::ceil<std::chrono::milliseconds>(each.duration).count()});
  }
  if (call != nullptr) {
    if (const auto mine = worker_->CounterpartOf(*call)) rank_report.counterpart = Describe(*mine);
  }
  return rank_report;
}

void Communicator::Fail(const Diagnosis& diagnosis) {
  if (!worker_->error().ok()) return;
  const Status error = diagnosis.error();
  const Status named =
      config_.name.empty() ? error : WithContext(error, "communicator \"" + config_.name + "\"");
  if (fails_with_ != nullptr) {
    // Whoever sees the error of either twin may then reuse the memory that the other was using.
    worker_->Stop();
    fails_with_->session_->member().Conclude(diagnosis);
  }
  if (ResultOf(error) != hcclAborted && (fails_with_ == nullptr || twin_.load() != nullptr)) {
    Log(LogLevel::kWarn, "rank %d: %s", rank_, named.message());
  }
  observer_.OnFailure(named);
  worker_->Fail(named);
}

Status Communicator::Drain() {
  // An earlier error has been reported by the launches that it failed.
  if (!error().ok()) return OkStatus();
  CaptureLedger& graphs = *submitter_.ledger();
  // A paused receive may have been posted in vain. Dropping it spares the peers an abort.
  bool needed = graphs.HasPendingLaunch();
  worker_->ForEachPending([&](const Launch& launch, Worker::Stage stage) {
    needed |= !launch.IsReceive() || stage == Worker::Stage::kMovingData ||
              !launch.completions->timeout_paused();
  });
  if (needed) {
    worker_->ForEachPending([](const Launch& launch, Worker::Stage /*stage*/) {
      launch.completions->set_timeout_paused(false);
    });
    // The watchdog bounds this wait.
    WaitUntil([&] { return !graphs.HasPendingLaunch() && !worker_->HasLaunches(); },
              submitter_.WaitStyle(/*blocking=*/false));
    HCCL_RETURN_IF_ERROR(error());
  }
  if (Communicator* twin = twin_.load()) HCCL_RETURN_IF_ERROR(twin->Drain());
  AwaitDelivery(Worker::Clock::now() + watchdog_.timeout());
  Status left = worker_->CheckNothingIsLeft();
  if (!left.ok()) session_->Run([&](Member& member) { member.Fail(left); });
  return left;
}

void Communicator::AwaitDelivery(Worker::Clock::time_point deadline) {
  for (bool delivered = false; Worker::Clock::now() < deadline;) {
    WithLinks([&](LinkSet& links) { delivered = links.Delivered(); });
    if (delivered) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

void Communicator::Abort(const char* what) {
  session_->Run(
      [&](Member& member) { member.Fail(Error(hcclAborted, "rank %d %s", rank_, what)); });
}

void Communicator::AbortIfUsing(absl::FunctionRef<bool(const void*)> matches, const char* what) {
  bool uses = false;
  ForEachPending([&](const Launch& launch, Worker::Stage /*stage*/) {
    uses = uses || launch.UsesMemory(matches);
  });
  if (!uses) return;
  Abort(what);
  Log(LogLevel::kWarn, "rank %d %s", rank_, what);
}

bool Communicator::IsHeldByThisThread() const {
  const Communicator* twin = twin_.load();
  return worker_->IsHeldByThisThread() || (twin != nullptr && twin->IsHeldByThisThread());
}

bool Communicator::HasPendingWork() {
  Communicator* twin = twin_.load();
  return submitter_.ledger()->HasPendingLaunch() || worker_->HasPendingLaunch() ||
         (twin != nullptr && twin->HasPendingWork());
}

void Communicator::ForEachPending(absl::FunctionRef<void(const Launch&, Worker::Stage)> visit) {
  worker_->ForEachPending(visit);
  if (Communicator* twin = twin_.load()) twin->ForEachPending(visit);
}

void Communicator::AnnounceLeave(Worker::Clock::time_point deadline) {
  AwaitDelivery(deadline);
  if (const Status left = worker_->CheckNothingIsLeft(); !left.ok()) {
    Log(LogLevel::kWarn, "rank %d: a call that returned success was wrong: %s", rank_,
        left.message());
    session_->Run([&](Member& member) { member.Fail(left); });
  }
  observer_.OnExit();
  session_->Run([](Member& member) { member.AnnounceLeave(); });
  const Status exiting = Error(hcclAborted, "the process is exiting");
  if (Communicator* twin = twin_.load()) {
    twin->AnnounceLeave(deadline);
    twin->worker_->Fail(exiting);
  }
  if (worker_->HasPendingLaunch()) worker_->Fail(exiting);
}

}  // namespace hccl
