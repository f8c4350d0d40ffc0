// A work packet: captured launches, on any workers, and the order that they must keep.
//
// A sequencer runs it. It rings each node's worker once the nodes before that one have finished.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "base/mutex.h"
#include "offload/worker.h"

namespace hccl {

class Graph : public std::enable_shared_from_this<Graph> {
 public:
  struct Node {
    std::shared_ptr<Worker> worker;
    BlockTable table;
    Launch launch;  // Its blocks are in `table`.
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

  const std::deque<Node>& nodes() const { return nodes_; }
  // The workers of its nodes, each listed once.
  const std::vector<std::shared_ptr<Worker>>& workers() const { return workers_; }

  // Any thread may call these.

  // A launch of the whole graph, which keeps it alive.
  Launch MakeLaunch(const Operation& operation);
  void CountLaunches(int added) { launched_.fetch_add(added); }
  // From now on, nodes overlap no more than their calls would have outside a graph.
  void KeepCaptureOrder() { keeps_capture_order_.store(true); }
  // Whether a launch or an increment of the trigger has yet to be run.
  bool HasPendingRun();
  Trigger Arm(const uint64_t* trigger, uint64_t* done);
  void ForgetTrigger();
  // The runs up to this value of the trigger are the last. Waits for words are cancelled.
  void Disarm(uint64_t last_trigger);

  // Only the thread that holds the sequencer calls these.

  // Returns false while another run is in progress. After an `earlier` error every node fails, and
  // breaks its communicator, since peers would otherwise wait for it.
  bool TryBegin(const Status& earlier, bool blocking);
  Progress Advance();
  // The first error of the run.
  Status End(bool launched);
  void Watch(Sleeper& sleeper);

  Status FindBrokenCommunicator() const;
  bool disarming() const { return disarming_.load(); }
  uint64_t last_trigger() const { return last_trigger_; }

 private:
  bool IsHeldByCaptureOrder(const Node& node) const;
  bool SubmitReady();
  bool CollectFinished();

  std::deque<Node> nodes_;
  std::vector<std::shared_ptr<Worker>> workers_;

  bool in_run_ = false;
  bool blocking_ = false;
  Status error_;
  std::vector<uint32_t> ready_;
  std::vector<uint32_t> running_;
  size_t finished_ = 0;  // Nodes, in this run.
  std::atomic<bool> keeps_capture_order_{false};
  std::atomic<bool> waits_cancelled_{false};
  std::atomic<bool> disarming_{false};
  uint64_t last_trigger_ = 0;  // Written before disarming_ is set.
  Mutex trigger_mutex_;
  std::optional<Trigger> trigger_ ABSL_GUARDED_BY(trigger_mutex_);
  std::atomic<uint64_t> triggered_and_ended_{0};
  std::atomic<uint64_t> ended_{0};
  alignas(64) std::atomic<uint64_t> launched_{0};
};

}  // namespace hccl
