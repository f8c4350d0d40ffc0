#include "scheduler/capture.h"

#include <algorithm>

#include "scheduler/capture_ledger.h"

namespace hccl {
namespace {

bool AreMessagesOfOneQueue(const Graph::Node& a, const Graph::Node& b) {
  const OpDescriptor& first = a.launch.op;
  const OpDescriptor& second = b.launch.op;
  return a.runner == b.runner && first.IsMessage() && first.type == second.type &&
         first.peer == second.peer && first.index == second.index;
}

// As outside a graph, a group orders collectives among themselves, and one-sided operations among
// themselves.
bool AreOrderedInAGroup(const Graph::Node& a, const Graph::Node& b) {
  const OpDescriptor& first = a.launch.op;
  const OpDescriptor& second = b.launch.op;
  return a.runner == b.runner && ((first.IsCollective() && second.IsCollective()) ||
                                  (first.IsAccess() && second.IsAccess()));
}

void AssignRunner(Graph::Node& node, const Submitter& submitter) {
  node.runner = submitter.runner();
  node.for_engine = {submitter.IsForEngine(false), submitter.IsForEngine(true)};
}

}  // namespace

Status Capture::CheckKind(const Launch& launch) {
  if (launch.command() != nullptr) return launch.command()->CheckCapturable();
  if (launch.op.IsReceive() && launch.op.peer == OpDescriptor::kAnyPeer) {
    return Error(hcclInvalidUsage,
                 "a receive from any peer cannot be captured, since a captured receive is paired "
                 "with one captured send");
  }
  return OkStatus();
}

Status Capture::Check(const Launch& launch, size_t calls) const {
  HCCL_RETURN_IF_ERROR(CheckKind(launch));
  if (nodes_.size() + calls > kMostCalls) {
    return Error(hcclInvalidUsage, "a graph holds at most %d calls", kMostCalls);
  }
  return OkStatus();
}

Status Capture::Add(const Submitter& submitter, Launch& launch) {
  if (launch.plan != nullptr) HCCL_RETURN_IF_ERROR(submitter.ledger()->AssignRoute(launch.op));
  Call& call = calls_.emplace_back(Examine(launch));
  Graph::Node& node = nodes_.emplace_back();
  node.launch = std::move(launch);
  // A command goes to the graph's own scheduler, which its communicators' modes decide.
  if (node.launch.command() == nullptr) {
    AssignRunner(node, submitter);
    // Host mode asks that no engine is needed, and offload mode that callers run nothing.
    if (mode_ != Mode::kHost && (!mode_ || submitter.mode() != Mode::kAuto)) {
      mode_ = submitter.mode();
    }
    may_spin_ = {may_spin_.caller && submitter.may_spin().caller,
                 may_spin_.engine && submitter.may_spin().engine};
    if (std::ranges::count(ledgers_, submitter.ledger()) == 0) {
      ledgers_.push_back(submitter.ledger());
    }
  }

  // Going backwards leaves out each edge that others imply.
  const size_t index = nodes_.size() - 1;
  node.group_begin = static_cast<uint32_t>(group_);
  for (size_t earlier = index; earlier-- > 0;) {
    if (earlier >= group_ && !node.previous_in_group && AreOrderedInAGroup(nodes_[earlier], node)) {
      node.previous_in_group = earlier;
    }
    if (call.ancestors[earlier] || !MustFollow(index, earlier)) continue;
    node.after.insert(node.after.begin(), static_cast<uint32_t>(earlier));
    call.ancestors |= calls_[earlier].ancestors;
    call.ancestors.set(earlier);
  }
  return OkStatus();
}

bool Capture::MustFollow(size_t later, size_t earlier) const {
  // They would only compete for one link.
  if (AreMessagesOfOneQueue(nodes_[earlier], nodes_[later])) return true;
  if (earlier >= group_ && !AreOrderedInAGroup(nodes_[earlier], nodes_[later])) return false;
  if (calls_[earlier].precedes_all || calls_[later].follows_all) return true;
  if (later - earlier == kMostAtOnce) return true;
  for (const Range& a : calls_[earlier].ranges) {
    for (const Range& b : calls_[later].ranges) {
      if ((a.written || b.written) && a.Overlaps(b)) return true;
    }
  }
  return false;
}

Capture::Call Capture::Examine(const Launch& launch) {
  Call call;
  ForEachRegion(launch, [&](const Region& region) {
    const auto begin = reinterpret_cast<uintptr_t>(region.start);
    call.ranges.push_back({{begin, begin + region.bytes}, region.written});
  });
  if (launch.command() != nullptr) {
    // A write to a word reports all work before it, and a wait for one holds up all work after it.
    call.follows_all = call.ranges[0].written;
    call.precedes_all = !call.follows_all;
    return call;
  }
  // One-sided operations and barriers order what peers do to memory, which no buffer shows.
  call.follows_all = call.precedes_all =
      launch.plan == nullptr || launch.plan->call.kind == Kind::kBarrier ||
      std::ranges::any_of(call.ranges,
                          [](const Range& range) { return ExposedMemory::Get().Overlaps(range); });
  return call;
}

std::shared_ptr<GraphCommands> Capture::Finish(const Submitter& scheduler) {
  for (Graph::Node& node : nodes_) {
    if (node.runner == nullptr) AssignRunner(node, scheduler);
  }
  auto commands = std::make_shared<GraphCommands>(std::move(nodes_));
  for (const std::shared_ptr<CaptureLedger>& ledger : ledgers_) ledger->Add(commands);
  std::vector<ExposedMemory::Range> unordered;
  for (const Call& call : calls_) {
    if (call.follows_all && call.precedes_all) continue;
    unordered.insert(unordered.end(), call.ranges.begin(), call.ranges.end());
  }
  ExposedMemory::Get().Watch({commands, &commands->graph()}, std::move(unordered));
  return commands;
}

}  // namespace hccl
