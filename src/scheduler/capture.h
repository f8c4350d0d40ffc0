// Records a stream's calls, and works out which of them must keep their order.
#pragma once

#include <bitset>
#include <deque>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "scheduler/exposed_memory.h"
#include "scheduler/graph_commands.h"
#include "scheduler/submitter.h"

namespace hccl {

class Capture {
 public:
  static constexpr size_t kMostCalls = 4096;
  // A call follows the one this far before it, whatever their memory. Engines look at every running
  // call in each pass, so more at once would only be slower.
  static constexpr size_t kMostAtOnce = 64;

  // Why no graph can hold the launch, if none can.
  static Status CheckKind(const Launch& launch);
  // Why the launch cannot be one of `calls` more in this graph, if it cannot.
  Status Check(const Launch& launch, size_t calls) const;
  // The calls that are added from now on form one group, until it is called again.
  void StartGroup() { group_ = nodes_.size(); }
  Status Add(const Submitter& submitter, Launch& launch);

  // These two suit all of its communicators. The mode is empty if it has none.
  std::optional<Mode> mode() const { return mode_; }
  MaySpin may_spin() const { return may_spin_; }
  std::shared_ptr<GraphCommands> Finish(const Submitter& scheduler);

 private:
  struct Range : ExposedMemory::Range {
    bool written;
  };
  // What the order depends on.
  struct Call {
    absl::InlinedVector<Range, 5> ranges;
    bool follows_all = false;
    bool precedes_all = false;
    std::bitset<kMostCalls> ancestors;
  };

  static Call Examine(const Launch& launch);
  bool MustFollow(size_t later, size_t earlier) const;

  std::deque<Graph::Node> nodes_;
  std::deque<Call> calls_;
  size_t group_ = 0;  // The first node of the current group.
  std::optional<Mode> mode_;
  MaySpin may_spin_ = {true, true};
  std::vector<std::shared_ptr<CaptureLedger>> ledgers_;
};

}  // namespace hccl
