#include "comm/capture.h"

#include <algorithm>

#include "comm/capture_ledger.h"

namespace hccl {
namespace {

template <typename... Kinds>
bool IsOneOf(const Launch& launch) {
  return (std::holds_alternative<Kinds>(launch.operation) || ...);
}

bool AreMessagesOfOneQueue(const Graph::Node& a, const Graph::Node& b) {
  if (!IsOneOf<PointToPoint>(a.launch) || !IsOneOf<PointToPoint>(b.launch)) return false;
  const Collective& first = a.launch.plan->call;
  const Collective& second = b.launch.plan->call;
  return a.worker == b.worker && first.to == second.to && first.from == second.from &&
         TagOf(a.launch.route) == TagOf(b.launch.route);
}

// As outside a graph, a group orders only collectives among themselves, and so accesses.
bool AreOrderedInAGroup(const Graph::Node& a, const Graph::Node& b) {
  return a.launch.operation.index() == b.launch.operation.index() &&
         IsOneOf<Scalar, Access>(a.launch) && a.worker == b.worker;
}

// From the first block to the end of the last.
Extent HullOf(const std::vector<Extent>& blocks) {
  uint64_t begin = UINT64_MAX;
  uint64_t end = 0;
  for (const Extent& block : blocks) {
    if (block.length == 0) continue;
    begin = std::min(begin, block.offset);
    end = std::max(end, block.offset + block.length);
  }
  return end > 0 ? Extent{begin, end - begin} : Extent{0, 0};
}

}  // namespace

Status Capture::CheckKind(const Launch& launch) {
  if (IsOneOf<Callback>(launch)) {
    return Error(hcclInvalidUsage,
                 "a callback cannot be captured, since a graph runs none of the application's "
                 "code; hcclStreamWriteValue can report progress");
  }
  if (IsOneOf<GraphRun>(launch)) {
    return Error(hcclInvalidUsage,
                 "a graph's launch cannot be captured, since graphs do not nest; make its calls "
                 "again instead");
  }
  const auto* message = std::get_if<PointToPoint>(&launch.operation);
  if (message != nullptr && message->peer == PointToPoint::kAnyPeer) {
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

Status Capture::Add(const Submitter* submitter, Launch& launch) {
  if (IsOneOf<Scalar, PointToPoint>(launch)) {
    HCCL_ASSIGN_OR_RETURN(launch.route, submitter->ledger()->NextRoute(launch));
  }
  Call& call = calls_.emplace_back(Examine(launch));
  Graph::Node& node = nodes_.emplace_back();
  node.launch = std::move(launch);
  node.launch.KeepBlocksIn(node.table);
  if (submitter != nullptr) {
    node.worker = submitter->worker();
    node.for_engine = {submitter->IsForEngine(false), submitter->IsForEngine(true)};
    // Host mode asks that no engine is needed, and offload mode that callers run nothing.
    if (mode_ != Mode::kHost && (!mode_ || submitter->mode() != Mode::kAuto))
      mode_ = submitter->mode();
    may_spin_ = {may_spin_.caller && submitter->may_spin().caller,
                 may_spin_.engine && submitter->may_spin().engine};
    if (std::ranges::count(ledgers_, submitter->ledger()) == 0)
      ledgers_.push_back(submitter->ledger());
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
  const auto touch = [&](const void* start, uint64_t offset, uint64_t bytes, bool written) {
    const uintptr_t begin = reinterpret_cast<uintptr_t>(start) + offset;
    if (start != nullptr && bytes > 0) call.ranges.push_back({{begin, begin + bytes}, written});
  };
  if (const auto* wait = std::get_if<ValueWait>(&launch.operation)) {
    touch(wait->word, 0, sizeof *wait->word, false);
    call.precedes_all = true;
    return call;
  }
  if (const auto* write = std::get_if<ValueWrite>(&launch.operation)) {
    touch(write->word, 0, sizeof *write->word, true);
    call.follows_all = true;
    return call;
  }
  // These order what peers do to memory, which no buffer shows.
  if (IsOneOf<Access, SignalWait>(launch) || launch.plan->call.kind == Kind::kBarrier) {
    call.follows_all = call.precedes_all = true;
    return call;
  }

  const Plan& plan = *launch.plan;
  const uint64_t size = SizeOf(plan.call.type);
  const BlockCounts blocks = BlocksOf(plan.call, plan.rank, plan.ranks);
  Extent input = {0, launch.count * blocks.input};
  Extent output = {0, launch.count * blocks.output};
  if (launch.blocks != nullptr && launch.blocks->dynamic) {
    const BlockLayout::Dynamic& dynamic = *launch.blocks->dynamic;
    input = {0, dynamic.send_capacity};
    output = {0, dynamic.receive_capacity};
    touch(dynamic.send_counts, 0, plan.ranks * sizeof(size_t), false);
    touch(dynamic.send_offsets, 0, plan.ranks * sizeof(size_t), false);
    touch(dynamic.receive_counts, 0, plan.ranks * sizeof(size_t), true);
  } else if (launch.blocks != nullptr) {
    input = HullOf(launch.blocks->input);
    output = HullOf(launch.blocks->output);
  }
  touch(launch.input, input.offset * size, input.length * size, false);
  touch(launch.output, output.offset * size, output.length * size, true);
  if (const auto* scalar = std::get_if<Scalar>(&launch.operation)) {
    touch(scalar->address, 0, size, false);
  }
  call.follows_all = call.precedes_all = std::ranges::any_of(
      call.ranges, [](const Range& range) { return ExposedMemory::Get().Overlaps(range); });
  return call;
}

std::shared_ptr<Graph> Capture::Finish(const Submitter& sequencer) {
  for (Graph::Node& node : nodes_) {
    if (node.worker != nullptr) continue;
    node.worker = sequencer.worker();
    node.for_engine = {sequencer.IsForEngine(false), sequencer.IsForEngine(true)};
  }
  auto graph = std::make_shared<Graph>(std::move(nodes_));
  for (const std::shared_ptr<CaptureLedger>& ledger : ledgers_) ledger->Add(graph);
  std::vector<ExposedMemory::Range> unordered;
  for (const Call& call : calls_) {
    if (call.follows_all && call.precedes_all) continue;
    unordered.insert(unordered.end(), call.ranges.begin(), call.ranges.end());
  }
  ExposedMemory::Get().Watch(graph, std::move(unordered));
  return graph;
}

}  // namespace hccl
