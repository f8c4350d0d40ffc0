#include <algorithm>

#include "base/hash_map.h"
#include "compiler/passes/footprint.h"
#include "compiler/passes/passes.h"
#include "ir/relations.h"

namespace hccl {
namespace {

using Entries = absl::InlinedVector<int32_t, 2>;

// For each entry, the earlier ones that must be complete before it starts, in rising order. A plan
// may have some 100,000 entries, so all lists share one array.
class Hazards {
 public:
  explicit Hazards(const Plan& plan) : footprints_(plan), cells_(footprints_.size()) {
    starts_.reserve(plan.entries.size() + 1);
    earlier_.reserve(plan.entries.size());
    reads_.reserve(plan.operands.size());
    for (int32_t index = 0; index < std::ssize(plan.entries); ++index) {
      const Wqe& entry = plan.entries[index];
      for (const Operand& source : plan.Sources(entry)) Read(index, footprints_.Of(entry, source));
      Write(index, footprints_.Of(entry, plan.Destinations(entry)[0]));
      if (earlier_.size() > starts_.back() + 1) {
        const auto first = earlier_.begin() + starts_.back();
        if (!std::is_sorted(first, earlier_.end())) std::sort(first, earlier_.end());
        earlier_.erase(std::unique(first, earlier_.end()), earlier_.end());
      }
      starts_.push_back(static_cast<uint32_t>(earlier_.size()));
    }
  }

  std::span<const int32_t> Of(uint32_t index) const {
    return {earlier_.data() + starts_[index], starts_[index + 1] - starts_[index]};
  }

 private:
  struct History {
    int32_t writer = kNoEntry;
    int32_t last_read = -1;  // Since that write, in reads_.
  };
  struct Reading {
    int32_t reader;
    int32_t previous;
  };

  void Follow(int32_t index, int32_t other) {
    if (other == kNoEntry || other == index) return;
    if (earlier_.size() == starts_.back() || earlier_.back() != other) earlier_.push_back(other);
  }
  void Read(int32_t index, const Footprint& cells) {
    // Neighbouring cells mostly have the same readers, and then share their list.
    const size_t known = reads_.size();
    for (size_t cell = cells.begin; cell < cells.end; cell += cells.step) {
      History& history = cells_[cell];
      Follow(index, history.writer);
      if (reads_.size() == known || reads_.back().previous != history.last_read) {
        reads_.push_back({index, history.last_read});
      }
      history.last_read = static_cast<int32_t>(reads_.size()) - 1;
    }
  }
  void Write(int32_t index, const Footprint& cells) {
    for (size_t cell = cells.begin; cell < cells.end; cell += cells.step) {
      const History history = std::exchange(cells_[cell], {index});
      if (history.last_read < 0) Follow(index, history.writer);
      for (int32_t read = history.last_read; read >= 0; read = reads_[read].previous) {
        Follow(index, reads_[read].reader);
      }
    }
  }

  const Footprints footprints_;
  std::vector<History> cells_;
  std::vector<Reading> reads_;
  std::vector<int32_t> earlier_;
  std::vector<uint32_t> starts_ = {0};
};

// Appends entries to one subgraph, each with the weakest flow control that covers its hazards.
class FlowControl {
 public:
  explicit FlowControl(Plan& plan) : plan_(plan), begin_(Next()), synced_(begin_) {}

  int32_t Append(Wqe entry, Entries&& after) {
    // Entries start in order, so what an earlier one has waited for is complete.
    after.erase(std::remove_if(after.begin(), after.end(),
                               [&](int32_t other) { return other < synced_ || Awaited(other); }),
                after.end());
    if (after.size() == 2 && after[1] == Next() - 1) {
      plan_.entries.back().fence = true;
      awaited_.back() = true;
      after.pop_back();
    }
    if (after.size() == 1) {
      entry.wqe_sync = after[0];
      awaited_[after[0] - begin_] = true;
    } else if (after.size() > 1 &&
               std::all_of(after.begin(), after.end(), [&](int32_t i) { return Receives(i); })) {
      entry.rx_sync = true;
      for (const int32_t other : after) awaited_[other - begin_] = true;
    } else if (after.size() > 1) {
      entry.sync = true;
      synced_ = Next();
    }
    plan_.entries.push_back(entry);
    awaited_.push_back(entry.fence);
    return Next() - 1;
  }

  Subgraph subgraph() const {
    return {static_cast<uint32_t>(begin_), static_cast<uint32_t>(Next())};
  }

 private:
  int32_t Next() const { return static_cast<int32_t>(plan_.entries.size()); }
  bool Awaited(int32_t index) const { return awaited_[index - begin_]; }
  bool Receives(int32_t index) const { return AnyLane(plan_.Sources(plan_.entries[index])); }

  Plan& plan_;
  const int32_t begin_;
  int32_t synced_;  // All entries before this are complete.
  std::vector<bool> awaited_;
};

// A subgraph that enters an era raises a signal, and waits for those of the others that have it.
class Alignment {
 public:
  explicit Alignment(Draft& draft) {
    Plan& plan = draft.plan;
    const std::vector<Step>& steps = draft.schedule.steps();
    if (SlicingFor(plan.call, draft.schedule.division(), draft.target).iterations < 2) return;
    for (const Subgraph& subgraph : plan.subgraphs) {
      const auto end = steps.begin() + subgraph.end;
      int era = 0;
      const auto is_past = [&](const Step& step) { return step.era <= era; };
      for (auto step = steps.begin() + subgraph.begin;
           (step = std::partition_point(step, end, is_past)) != end;) {
        era = step->era;
        era_starts_.push_back({static_cast<uint32_t>(step - steps.begin()), era, plan.signals++});
      }
    }
  }

  size_t most_waits() const { return era_starts_.size() * era_starts_.size(); }

  // For each entry in turn.
  void Before(uint32_t index, FlowControl& flow) {
    if (next_ == era_starts_.size() || era_starts_[next_].index != index) return;
    const EraStart& own = era_starts_[next_++];
    flow.Append({.opcode = Opcode::kSet, .signal = own.signal}, {});
    for (const EraStart& other : era_starts_) {
      if (other.era != own.era || &other == &own) continue;
      flow.Append({.opcode = Opcode::kWait, .signal = other.signal}, {});
    }
  }

 private:
  struct EraStart {
    uint32_t index;
    int era;
    uint32_t signal;
  };

  std::vector<EraStart> era_starts_;
  size_t next_ = 0;
};

}  // namespace

void DeriveDependencies(Draft& draft) {
  Plan& plan = draft.plan;
  // A lone entry, as in the plan of a send or a receive, has nothing to depend on.
  if (plan.entries.size() < 2) return;
  const Hazards hazards(plan);
  const std::vector<Wqe> entries = std::exchange(plan.entries, {});

  // An entry that another subgraph depends on raises a signal of its own.
  std::vector<int32_t> signal_of(entries.size(), -1);
  for (const Subgraph& subgraph : plan.subgraphs) {
    for (uint32_t index = subgraph.begin; index < subgraph.end; ++index) {
      for (const uint32_t other : hazards.Of(index)) {
        if (other < subgraph.begin && signal_of[other] < 0) {
          signal_of[other] = static_cast<int32_t>(plan.signals++);
        }
      }
    }
  }

  Alignment alignment(draft);
  std::vector<int32_t> moved_to(entries.size());
  // The start of the last subgraph that waited for each entry. The first never waits.
  std::vector<uint32_t> awaited_in(entries.size());
  // Most signals have one SET and one WAIT, but all subgraphs wait at a gate.
  plan.entries.reserve(entries.size() + 2 * size_t{plan.signals} + alignment.most_waits());
  for (Subgraph& subgraph : plan.subgraphs) {
    FlowControl flow(plan);
    std::vector<uint32_t> unraised;
    HashSet<uint32_t> sent_to;
    for (uint32_t index = subgraph.begin; index < subgraph.end; ++index) {
      alignment.Before(index, flow);
      Entries after;
      for (const uint32_t other : hazards.Of(index)) {
        if (other >= subgraph.begin) {
          after.push_back(moved_to[other]);
        } else if (std::exchange(awaited_in[other], subgraph.begin) != subgraph.begin) {
          const uint32_t signal = signal_of[other];
          flow.Append({.opcode = Opcode::kWait, .fence = true, .signal = signal}, {});
        }
      }
      moved_to[index] = flow.Append(entries[index], std::move(after));
      if (signal_of[index] >= 0) unraised.push_back(index);
      // A send may take a round trip to complete, so sends to different peers all start before any
      // of them signals. A second one to a peer could wait for credit on what the signal holds up.
      if (index + 1 < subgraph.end && plan.signals > 0 && entries[index].opcode == Opcode::kSend &&
          entries[index + 1].opcode == Opcode::kSend) {
        sent_to.insert(plan.Destinations(entries[index])[0].index);
        if (!sent_to.contains(plan.Destinations(entries[index + 1])[0].index)) continue;
      }
      sent_to = HashSet<uint32_t>();  // clear() would visit every bucket that it ever had.
      for (const uint32_t done : std::exchange(unraised, {})) {
        const uint32_t signal = signal_of[done];
        flow.Append({.opcode = Opcode::kSet, .signal = signal}, {moved_to[done]});
      }
    }
    subgraph = flow.subgraph();
  }
}

}  // namespace hccl
