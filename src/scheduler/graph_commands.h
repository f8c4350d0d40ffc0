// The two ways in which a graph runs: once for each launch, or once for each increment of a word.
#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "base/mutex.h"
#include "scheduler/graph.h"

namespace hccl {

// The commands are parts of this object, so that a launch allocates nothing. A launch of either
// keeps all of it alive.
class GraphCommands : public std::enable_shared_from_this<GraphCommands> {
 public:
  explicit GraphCommands(std::deque<Graph::Node> nodes) : graph_(std::move(nodes)) {}

  // Any thread may call any of these.

  Graph& graph() { return graph_; }
  // Whether a launch or an increment of the trigger has yet to be run.
  bool HasPendingRun() const { return ended_.load() < launched_.load() || trigger_.IsPending(); }

  // The launch counts as pending from now on. If it is not submitted, call CancelLaunch.
  Launch MakeLaunch(bool blocking) {
    launched_.fetch_add(1);
    return LaunchOf({shared_from_this(), &runs_[blocking ? 1 : 0]});
  }
  void CancelLaunch() { launched_.fetch_sub(1); }

  // A graph is armed at most once. The launch serves the trigger until Disarm.
  Launch Arm(const uint64_t* trigger, uint64_t* done) {
    trigger_.Arm(trigger, done);
    return LaunchOf({shared_from_this(), &trigger_});
  }
  // The increments so far are the last that count. Waits for words are cancelled.
  void Disarm() { trigger_.Disarm(); }

 private:
  class RunOnce final : public Command {
   public:
    RunOnce(GraphCommands& owner, bool blocking) : owner_(owner), blocking_(blocking) {}

    StatusOr<Progress> Advance(Run& run) override { return owner_.graph_.Advance(run, blocking_); }
    void OnEnd() override { owner_.ended_.fetch_add(1); }
    void Watch(Run& /*run*/, Sleeper& sleeper) override { owner_.graph_.Watch(sleeper); }
    std::string Describe() const override { return "a graph"; }
    void ForEachRegion(RegionVisitor visit) const override { owner_.graph_.ForEachRegion(visit); }
    Status CheckCapturable() const override;
    Status FindBrokenCommunicator() const override {
      return owner_.graph_.FindBrokenCommunicator();
    }

   private:
    GraphCommands& owner_;
    const bool blocking_;
  };

  class Trigger final : public Command {
   public:
    explicit Trigger(Graph& graph) : graph_(graph) {}

    void Arm(const uint64_t* trigger, uint64_t* done);
    void Disarm();
    bool IsPending() const;

    StatusOr<Progress> Advance(Run& run) override;
    void Watch(Run& run, Sleeper& sleeper) override;
    void OnEnd() override;
    std::string Describe() const override { return "an armed graph"; }
    void ForEachRegion(RegionVisitor visit) const override;

   private:
    Status GiveUp(const Status& error);

    Graph& graph_;
    // These are written before the launch is submitted.
    const uint64_t* trigger_ = nullptr;
    uint64_t* done_ = nullptr;
    uint64_t start_ = 0;  // The trigger's value when it was armed.

    std::atomic<uint64_t> runs_{0};  // Those that have ended.
    std::atomic<bool> disarming_{false};
    uint64_t last_trigger_ = 0;  // It is written before disarming_ is set.
    // The program may free the words once it is not armed.
    mutable Mutex mutex_;
    bool armed_ ABSL_GUARDED_BY(mutex_) = false;
  };

  Graph graph_;
  std::array<RunOnce, 2> runs_ = {{{*this, false}, {*this, true}}};
  Trigger trigger_{graph_};
  std::atomic<uint64_t> ended_{0};
  alignas(64) std::atomic<uint64_t> launched_{0};
};

}  // namespace hccl
