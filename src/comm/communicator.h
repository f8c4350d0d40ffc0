// One rank of a communicator. It joins the parts: a session on the control plane, a set of workers
// with their links, and a cache of plans.
#pragma once

#include <chrono>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "comm/buffers.h"
#include "comm/negotiation.h"
#include "comm/observer.h"
#include "comm/plan_cache.h"
#include "comm/registrations.h"
#include "comm/scalars.h"
#include "comm/watchdog.h"
#include "comm/windows.h"
#include "compiler/options.h"
#include "control/session.h"
#include "offload/worker_set.h"
#include "scheduler/submitter.h"

namespace hccl {

// What an hcclConfig_t says.
struct Config {
  std::string name;
  std::chrono::milliseconds timeout{0};  // 0 leaves it to the settings.
  const int* abort_flag = nullptr;       // Read only during start-up, and not inherited.
};

class Communicator final : private DataPlane {
 public:
  // What start-up has learned once all ranks have met.
  struct Parts {
    int rank;
    Settings settings;
    Config config;
    Address address;
    MaySpin may_spin;
    NegotiatedConfig negotiated;
    std::unique_ptr<Session> session;
  };

  explicit Communicator(Parts parts);
  // Pending launches fail.
  ~Communicator();

  // Sets up this rank's side, and waits until every rank has.
  Status Start();

  int rank() const { return rank_; }
  int ranks() const { return negotiated_.profile.ranks; }
  // The result has the timeout as it now is.
  Config ConfigToInherit() const { return {config_.name, timeout()}; }
  const Settings& settings() const { return settings_; }
  const Profile& profile() const { return negotiated_.profile; }
  bool on_one_host() const { return negotiated_.profile.one_host; }
  // The transport of the links that would carry the launch's data to a peer. It is empty while one
  // may yet fall back to another, or if they differ.
  std::optional<TransportKind> TransportTo(int peer, const Launch& launch) const;
  const Address& address() const { return address_; }
  MaySpin may_spin() const { return submitter_.may_spin(); }
  Session& session() const { return *session_; }
  const WorkerSet& workers() const { return workers_; }
  // It submits to the first worker, which runs collectives and messages, and shares out large ones.
  Submitter& submitter() { return submitter_; }
  PlanCache& plans() { return plans_; }
  Windows& windows() { return windows_; }
  const Topology& topology() const { return negotiated_.topology; }
  Observer& observer() { return observer_; }
  Scalars& scalars() { return scalars_; }
  Registrations& registrations() { return registrations_; }
  // What the layer above keeps for the communicator's devices. It ends with the communicator.
  std::shared_ptr<void>& device_state() { return device_state_; }
  // The result of an aborting shrink that broke while it started. A retry goes on from there.
  struct Successor {
    std::mutex mutex;  // Held throughout a recovery or a shrink.
    std::unique_ptr<Communicator> communicator;
  };
  Successor& successor() { return successor_; }

  // Checks a call's buffers, and puts them and the collective in `call`.
  Status FillCall(Collective collective, const void* input, void* output, Call& call) const {
    HCCL_RETURN_IF_ERROR(CheckBuffers(collective, input, output, rank_, ranks()));
    call.op.count = collective.count;
    call.op.signature = LabelOf(collective, 0).signature;
    call.op.packed_options = collective.options.Pack();
    call.op.in_place = collective.in_place ? 1 : 0;
    call.input = static_cast<const std::byte*>(input);
    call.output = static_cast<std::byte*>(output);
    return OkStatus();
  }
  // Gives the launch of a collective or a message its plan.
  Status FindPlan(Launch& launch) {
    Collective collective = CallOf(launch.op.label());
    collective.in_place = launch.op.in_place != 0;
    if (launch.op.IsMessage()) {
      // A receive from any peer takes the plan of one from this rank.
      (launch.op.IsReceive() ? collective.from : collective.to) =
          launch.op.peer != OpDescriptor::kAnyPeer ? launch.op.peer : rank_;
    }
    if (Encodes(collective)) [[unlikely]]
      collective = ResolveOptions(collective, profile());
    return plans_.Find(collective, launch.plan);
  }

  // These are called after hcclMemAlloc has made a block, and before hcclMemFree removes it.
  void RegisterAllocation(std::span<std::byte> allocation);
  Status DeregisterAllocation(std::span<std::byte> allocation);
  // Adds a worker, which no call may use until every rank has returned from StartWorker.
  std::unique_ptr<Submitter> AddWorker();
  Status StartWorker(Submitter& submitter);

  std::chrono::milliseconds timeout() const { return watchdog_.timeout(); }
  void SetTimeout(std::chrono::milliseconds timeout) { watchdog_.set_timeout(timeout); }

  // The first error. After one, nothing more can be done.
  Status error() const { return workers_.latch()->error(); }
  bool failed() const { return workers_.latch()->failed(); }

  // Waits until no launch is pending and peers have all that was sent. Returns the error of those
  // launches, or of a mismatch that no call has noticed.
  Status Drain();
  // Fails the communicator on all ranks. `what` completes the message "rank 3 ...".
  void Abort(const char* what);
  // Aborts it, with a warning, if a pending launch has a buffer at such an address.
  void AbortIfUsing(absl::FunctionRef<bool(const void*)> matches, const char* what);
  bool HasPendingWork();
  // For the exit of the process. Once peers have all that was sent, it logs a mismatch that no call
  // has noticed, tells them that this rank is leaving on purpose, and fails what is still pending.
  void AnnounceLeave(Worker::Clock::time_point deadline);

 private:
  int worker_count() const override { return workers_.size(); }
  void WithLinks(int worker, absl::FunctionRef<void(LinkSet&)> use) override {
    workers_[worker].WithLinks(use);
  }
  Status CompareCall(int peer, const Label& call) override;
  RankReport ReportState(const Label* call) override;
  void Pause() override;
  void Fail(const Diagnosis& diagnosis) override;
  void Tick() override { watchdog_.Tick(session_->member()); }

  std::shared_ptr<Worker> MakeWorker();
  Status SetUp(Submitter& submitter);
  Status SetUpWorker(Submitter& submitter, const Submitter* previous_sharer);
  void AwaitDelivery(Worker::Clock::time_point deadline);

  const int rank_;
  const Settings settings_;
  const Config config_;
  const Address address_;
  const NegotiatedConfig negotiated_;

  PlanCache plans_;
  Scalars scalars_;

  const std::unique_ptr<Session> session_;
  WorkerSet workers_;
  Submitter submitter_;
  std::deque<Submitter> sharers_;  // They keep the other workers of `submitter_` on their engines.
  Observer observer_;
  Registrations registrations_;
  Watchdog watchdog_;
  Windows windows_{*this};
  std::shared_ptr<void> device_state_;
  Successor successor_;
};

}  // namespace hccl
