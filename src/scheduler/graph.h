// A work packet: captured launches, on any workers, and the order that they must keep.
//
// A scheduler runs it. It rings each node's runner once the nodes before that one have finished.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "offload/runner_list.h"
#include "scheduler/command.h"

namespace hccl {

class Graph {
 public:
  struct Node {
    std::shared_ptr<Runner> runner;
    Launch launch;
    // Whether an engine must run it, if the graph's caller does not block, and if it does.
    std::array<bool, 2> for_engine{};
    std::vector<uint32_t> after;  // Earlier nodes.
    // What it would follow outside a graph: all nodes before its group, and perhaps one within it.
    uint32_t group_begin = 0;
    std::optional<uint32_t> previous_in_group;

   private:
    friend class Graph;
    std::vector<uint32_t> before;
    CompletionCounter::Handle completions = CompletionCounter::Take();
    uint64_t submitted = completions->finished();
    size_t unfinished = 0;  // How many of the nodes in `after` have yet to finish.
    bool finished = false;  // In this run.
  };

  explicit Graph(std::deque<Node> nodes);

  // Any thread may call these.

  const std::deque<Node>& nodes() const { return nodes_; }
  // The runners of its nodes, each listed once.
  const Runners& runners() const { return runners_; }
  void ForEachRegion(RegionVisitor visit) const;
  Status FindBrokenCommunicator() const;
  // From now on, nodes overlap no more than their calls would have outside a graph.
  void KeepCaptureOrder() { keeps_capture_order_.store(true); }
  // From now on, its waits for words fail instead of going on.
  void CancelWaits();

  // Only the thread that holds the scheduler calls these.

  // Starts or continues the graph for `run`, once no other run is in progress. After an `earlier`
  // error every node fails, and breaks its communicator, since peers would otherwise wait for it.
  StatusOr<Progress> Advance(const Command::Run& run, bool blocking);
  bool IsRunningFor(const Command::Run& run) const { return run_ == &run; }
  void Watch(Sleeper& sleeper);

 private:
  void Begin(const Command::Run& run);
  Status End();
  bool IsHeldByCaptureOrder(const Node& node) const;
  bool SubmitReady(bool blocking);
  bool CollectFinished();

  std::deque<Node> nodes_;
  Runners runners_;
  std::atomic<bool> keeps_capture_order_{false};
  std::atomic<bool> waits_cancelled_{false};
  std::atomic<bool> waits_stay_cancelled_{false};

  // The run in progress.
  const Command::Run* run_ = nullptr;
  Status error_;
  std::vector<uint32_t> ready_;
  std::vector<uint32_t> running_;
  size_t finished_ = 0;
};

}  // namespace hccl
