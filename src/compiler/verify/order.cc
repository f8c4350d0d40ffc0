// The weakest execution that a plan allows: a subgraph's entries start in order, and each completes
// at any later time, unless flow control says otherwise.
#include <optional>

#include "compiler/print/entry.h"
#include "compiler/verify/checks.h"
#include "compiler/verify/layout.h"

namespace hccl {
namespace {

class BitSet {
 public:
  explicit BitSet(size_t size) : words_(size / 64 + 1) {}

  bool Has(size_t i) const { return (words_[i / 64] >> i % 64 & 1) != 0; }
  void Add(size_t i) { words_[i / 64] |= uint64_t{1} << i % 64; }
  void Add(const BitSet& other) {
    for (size_t i = 0; i < words_.size(); ++i) words_[i] |= other.words_[i];
  }

 private:
  std::vector<uint64_t> words_;
};

// What is known to happen before what, on one rank.
class RankOrder {
 public:
  RankOrder(const Job& job, const Plan& plan)
      : job_(job),
        plan_(plan),
        layout_(plan),
        before_start_(plan.entries.size(), BitSet(plan.entries.size())),
        by_completion_(before_start_),
        setters_(plan.signals),
        accesses_(layout_.size()) {}

  // Entries come in an order in which they could run.
  Status Add(uint32_t index) {
    Order(index);
    const Wqe& entry = plan_.entries[index];
    for (const Operand& source : plan_.Sources(entry)) {
      HCCL_RETURN_IF_ERROR(Touch(index, source, /*writes=*/false));
    }
    return IsSignal(entry) ? OkStatus()
                           : Touch(index, plan_.Destinations(entry)[0], /*writes=*/true);
  }

  bool CompleteBefore(uint32_t earlier, uint32_t later) const {
    return before_start_[later].Has(earlier);
  }

 private:
  struct Accesses {
    std::optional<uint32_t> writer;
    std::vector<uint32_t> readers;  // Since the write.
  };

  void Order(uint32_t index) {
    const Subgraph* subgraph = plan_.subgraphs.data();
    while (index >= subgraph->end) ++subgraph;
    BitSet& before = before_start_[index];
    if (index > subgraph->begin) before = before_start_[index - 1];
    for (const uint32_t awaited : AwaitedBy(plan_, *subgraph, index)) {
      before.Add(by_completion_[awaited]);
    }

    const Wqe& entry = plan_.entries[index];
    BitSet& complete = by_completion_[index] = before;
    complete.Add(index);
    if (entry.opcode == Opcode::kSet) setters_[entry.signal] = index;
    if (entry.opcode == Opcode::kWait) complete.Add(by_completion_[setters_[entry.signal]]);
  }

  Status Touch(uint32_t index, const Operand& operand, bool writes) {
    if (IsLane(operand)) return OkStatus();
    const Wqe& entry = plan_.entries[index];
    const uint64_t count = job_.CountOf({plan_.rank, index});
    const auto races = [&](uint32_t other) {
      return other != index && !CompleteBefore(other, index);
    };
    const auto race = [&](uint32_t other, const char* verb) {
      return Counterexample(
          "race: nothing makes the second entry wait for the first\n  %s\n  %s\n"
          "  the second %s %s, which the first may still be %s",
          job_.Show({plan_.rank, other}), job_.Show({plan_.rank, index}),
          writes ? "writes" : "reads", FormatOperand(plan_, entry, operand), verb);
    };
    for (uint32_t number = 0; number < ChunksIn(entry); ++number) {
      if (!job_.HasElements(count, ChunkOf(entry, number).part)) continue;
      const Cells cells = layout_.CellsOf(entry, operand, number);
      for (uint32_t cell = cells.begin; cell < cells.end; ++cell) {
        Accesses& accesses = accesses_[cell];
        if (accesses.writer && races(*accesses.writer)) return race(*accesses.writer, "writing");
        if (!writes) {
          accesses.readers.push_back(index);
          continue;
        }
        for (const uint32_t reader : accesses.readers) {
          if (races(reader)) return race(reader, "reading");
        }
        // Nothing in a plan waits for a peer to have read a stored result in place.
        if (accesses.writer && OffersResult(plan_.entries[*accesses.writer])) {
          return race(*accesses.writer, "letting a peer read");
        }
        accesses.writer = index;
        accesses.readers.clear();
      }
    }
    return OkStatus();
  }

  const Job& job_;
  const Plan& plan_;
  const Layout layout_;
  // By entry: those that are complete when it starts, and when it is complete itself.
  std::vector<BitSet> before_start_;
  std::vector<BitSet> by_completion_;
  std::vector<uint32_t> setters_;
  std::vector<Accesses> accesses_;  // By cell.
};

Status CheckBarrier(const Job& job, const Trace& trace, const std::vector<RankOrder>& orders) {
  // The ranks that must have started before each entry, and each rank, can finish.
  std::vector<std::vector<BitSet>> by_entry;
  std::vector<BitSet> by_rank(job.plans.size(), BitSet(job.plans.size()));
  for (const Plan& plan : job.plans) {
    by_rank[plan.rank].Add(plan.rank);
    by_entry.emplace_back(plan.entries.size(), by_rank[plan.rank]);
  }
  for (const EntryId id : trace.order) {
    const Plan& plan = job.plans[id.rank];
    BitSet& started = by_entry[id.rank][id.index];
    for (uint32_t other = 0; other < plan.entries.size(); ++other) {
      if (orders[id.rank].CompleteBefore(other, id.index)) started.Add(by_entry[id.rank][other]);
    }
    for (const Operand& source : plan.Sources(job.entry(id))) {
      if (!IsLane(source)) continue;
      const EntryId sender = trace.SenderOf(job, id.rank, source);
      started.Add(by_entry[sender.rank][sender.index]);
    }
    by_rank[id.rank].Add(started);
  }
  for (int rank = 0; rank < job.ranks(); ++rank) {
    for (int other = 0; other < job.ranks(); ++other) {
      if (by_rank[rank].Has(other)) continue;
      return Counterexample("leaky barrier: rank %d may leave before rank %d has come", rank,
                            other);
    }
  }
  return OkStatus();
}

}  // namespace

Status CheckOrder(const Job& job, const Trace& trace) {
  std::vector<RankOrder> orders;
  orders.reserve(job.plans.size());
  for (const Plan& plan : job.plans) orders.emplace_back(job, plan);
  for (const EntryId id : trace.order) HCCL_RETURN_IF_ERROR(orders[id.rank].Add(id.index));
  return job.plans[0].call.kind == Kind::kBarrier ? CheckBarrier(job, trace, orders) : OkStatus();
}

}  // namespace hccl
