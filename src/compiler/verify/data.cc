// Runs one iteration on symbolic chunks, and compares the outputs with the collective's definition.
#include "compiler/print/entry.h"
#include "compiler/verify/checks.h"
#include "compiler/verify/expression.h"
#include "compiler/verify/layout.h"

namespace hccl {
namespace {

struct Cell {
  Expression value = kUninitialized;
  Cells chunk{};  // All the cells that were written as one chunk with this one.
  int32_t writer = kNoEntry;
  bool last_use = false;
  bool partial = false;
};

// What an entry makes of one chunk.
struct Result {
  Expression exact = kUninitialized;    // In memory, and on the lanes that are not encoded.
  Expression encoded = kUninitialized;  // As a receiver decodes it.
};

struct RankData {
  Layout layout;
  std::vector<Cell> cells;
  std::vector<std::vector<Result>> results;  // By entry and chunk.
};

class Evaluation {
 public:
  Evaluation(const Job& job, const Trace& trace) : job_(job), trace_(trace) {
    for (const Plan& plan : job.plans) {
      RankData& data = ranks_.emplace_back(RankData{.layout = Layout(plan)});
      data.cells.resize(data.layout.size());
      data.results.resize(plan.entries.size());
      for (int block = 0; block < BlocksOf(plan.call, plan.rank, plan.ranks).input; ++block) {
        for (uint32_t part = 0; part < plan.slicing.parts; ++part) {
          const uint32_t cell = data.layout.CellOf(Space::kInput, block, part);
          data.cells[cell] = {expressions_.Input(plan.rank, block, part), {cell, cell + 1}};
        }
      }
    }
  }

  StatusOr<int> Run() {
    for (const EntryId id : trace_.order) {
      if (!IsSignal(job_.entry(id))) HCCL_RETURN_IF_ERROR(Execute(id));
    }
    int casts = 0;
    for (const Plan& plan : job_.plans) {
      for (int block = 0; block < BlocksOf(plan.call, plan.rank, plan.ranks).output; ++block) {
        const uint64_t count = job_.BlockCount(plan.rank, Space::kOutput, block);
        for (uint32_t part = 0; part < plan.slicing.parts && job_.HasElements(count, part);
             ++part) {
          HCCL_RETURN_IF_ERROR(CheckOutput(plan, block, part));
          casts = std::max(casts, expressions_.CastsOf(Output(plan.rank, block, part).value));
        }
      }
    }
    return casts;
  }

 private:
  Status Execute(EntryId id) {
    const Plan& plan = job_.plans[id.rank];
    const Wqe& entry = job_.entry(id);
    const Operand& destination = plan.Destinations(entry)[0];
    const uint64_t count = job_.CountOf(id);
    RankData& data = ranks_[id.rank];
    data.results[id.index].resize(ChunksIn(entry));
    for (uint32_t number = 0; number < ChunksIn(entry); ++number) {
      if (!job_.HasElements(count, ChunkOf(entry, number).part)) continue;
      Expression sum = kUninitialized;
      for (const Operand& source : plan.Sources(entry)) {
        HCCL_ASSIGN_OR_RETURN(Expression value, Read(id, source, number));
        if (IsScaled(plan.call, source.space)) value = expressions_.Scale(value, id.rank);
        if (source.quantized) value = expressions_.Quantize(value);
        sum = sum == kUninitialized ? value : expressions_.Fold(sum, value);
      }
      const Result result = ResultOf(plan, entry, Divides(plan, entry) ? Average(sum) : sum);
      data.results[id.index][number] = result;
      if (entry.repeats) HCCL_RETURN_IF_ERROR(CheckRepeat(id, number));
      if (IsLane(destination)) continue;
      const Cells cells = data.layout.CellsOf(entry, destination, number);
      std::fill(data.cells.begin() + cells.begin, data.cells.begin() + cells.end,
                Cell{result.exact, cells, static_cast<int32_t>(id.index), destination.last_use,
                     destination.partial});
    }
    return OkStatus();
  }

  // It follows WireReduction. A copy of an encoded value keeps its bytes, and any other result is
  // put in the destinations' type before it is encoded.
  Result ResultOf(const Plan& plan, const Wqe& entry, Expression value) {
    const bool partial = plan.Destinations(entry)[0].partial;
    const Operand& source = plan.Sources(entry)[0];
    if (entry.sources == 1 && !Divides(plan, entry) && (source.encoded || source.quantized)) {
      return {expressions_.StoreQuantized(value, plan.call, partial), value};
    }
    const Expression stored = expressions_.Store(value, plan.call, partial);
    if (!plan.UsesCodec(entry)) return {stored};
    const Expression encoded = expressions_.Quantize(stored);
    return {entry.quantizes ? expressions_.StoreQuantized(encoded, plan.call, partial) : stored,
            encoded};
  }

  // A peer gets either the entry's own bytes or the earlier entry's, depending on where it is.
  Status CheckRepeat(EntryId id, uint32_t number) {
    const auto sent_by = [&](uint32_t index) {
      return ranks_[id.rank].results[index][number].exact;
    };
    if (sent_by(id.index) == sent_by(id.index - 1)) return OkStatus();
    return Counterexample("bad multicast: an entry repeats other data than its own\n  %s\n  %s",
                          job_.Show({id.rank, id.index - 1}), job_.Show(id));
  }

  StatusOr<Expression> Read(EntryId id, const Operand& source, uint32_t number) {
    const Wqe& entry = job_.entry(id);
    const auto bad_read = [&](const char* why, const Cell& cell) {
      return Counterexample("bad read: %s %s\n  %s%s",
                            FormatOperand(job_.plans[id.rank], entry, source), why, job_.Show(id),
                            ShowWriter(id.rank, cell));
    };
    if (IsLane(source)) {
      const EntryId sender = trace_.SenderOf(job_, id.rank, source);
      const Result& sent = ranks_[sender.rank].results[sender.index][number];
      if (sent.exact == kUninitialized) return bad_read("is uninitialized", {});
      return source.encoded ? sent.encoded : sent.exact;
    }
    const RankData& data = ranks_[id.rank];
    const Cells cells = data.layout.CellsOf(entry, source, number);
    for (uint32_t i = cells.begin; i < cells.end; ++i) {
      const Cell& cell = data.cells[i];
      if (cell.value == kUninitialized) return bad_read("is uninitialized", cell);
      if (cell.chunk != cells || cell.partial != source.partial) {
        return bad_read("was written as another type or offset", cell);
      }
      if (cell.last_use) return bad_read("is read after its last use", cell);
    }
    return data.cells[cells.begin].value;
  }

  // Dividing by one changes nothing.
  Expression Average(Expression sum) { return job_.ranks() > 1 ? expressions_.Divide(sum) : sum; }

  // The definition of each collective. A reduction is a left fold in rank order, which is put in
  // the call's type only at the end.
  Expression Expected(const Plan& plan, int block, uint32_t part) {
    const Collective& call = plan.call;
    switch (call.kind) {
      case Kind::kAllGather:
      case Kind::kGather:
        return expressions_.Input(block, 0, part);
      case Kind::kAllToAll:
      case Kind::kAllToAllV:
        return expressions_.Input(block, plan.rank, part);
      case Kind::kBroadcast:
        return expressions_.Input(call.root, 0, part);
      case Kind::kScatter:
        return expressions_.Input(call.root, plan.rank, part);
      case Kind::kSendRecv:
        return expressions_.Input(call.from, 0, part);
      case Kind::kReduceScatter:
        return Reduction(call, plan.rank, part);
      case Kind::kAllReduce:
      case Kind::kReduce:
        return Reduction(call, 0, part);
      case Kind::kBarrier:
        break;
    }
    return kUninitialized;
  }

  Expression Reduction(const Collective& call, uint32_t block, uint32_t part) {
    Expression sum = kUninitialized;
    for (int rank = 0; rank < job_.ranks(); ++rank) {
      Expression term = expressions_.Input(rank, block, part);
      if (call.op == ReduceOp::kPreMulSum) term = expressions_.Scale(term, rank);
      sum = rank == 0 ? term : expressions_.Fold(sum, term);
    }
    return expressions_.Store(call.op == ReduceOp::kAvg ? Average(sum) : sum, call,
                              /*partial=*/false);
  }

  const Cell& Output(int rank, int block, uint32_t part) const {
    return ranks_[rank].cells[ranks_[rank].layout.CellOf(Space::kOutput, block, part)];
  }

  Status CheckOutput(const Plan& plan, int block, uint32_t part) {
    const Cell& cell = Output(plan.rank, block, part);
    const auto wrong = [&](Expression expected, const char* how) {
      return Counterexample("wrong result: %s of rank %d\n  expected %s%s\n  actual   %s%s",
                            FormatChunk(plan, Space::kOutput, block, part), plan.rank,
                            expressions_.Format(expected, plan), how,
                            expressions_.Format(cell.value, plan), ShowWriter(plan.rank, cell));
    };
    if (plan.call.kind == Kind::kAllReduce && plan.rank > 0) {
      const Expression agreed = Output(0, block, part).value;
      return cell.value == agreed ? OkStatus() : wrong(agreed, ", exactly as on rank 0");
    }
    const Collective& call = plan.call;
    const Expression expected = Expected(plan, block, part);
    if (!Reduces(call.kind)) {
      const Expression quantized =
          Encodes(call) ? expressions_.StoreQuantized(expressions_.Quantize(expected), call, false)
                        : expected;
      if (cell.value == quantized) return OkStatus();
      // Where ranks get the same value, those that could have it exactly must not.
      if (call.kind == Kind::kAllGather || call.kind == Kind::kBroadcast)
        return wrong(quantized, "");
      return cell.value == expected ? OkStatus() : wrong(expected, "");
    }
    const Expression sum = expressions_.Unquantized(cell.value);
    if (sum == expected) return OkStatus();
    if (job_.folds_in_rank_order) {
      return expressions_.SameOrder(sum, expected) ? OkStatus()
                                                   : wrong(expected, ", exactly in this order");
    }
    return expressions_.SameTerms(sum, expected) ? OkStatus() : wrong(expected, ", in any order");
  }

  std::string ShowWriter(int rank, const Cell& cell) const {
    if (cell.writer == kNoEntry) return "";
    return "\n  written by " + job_.Show({rank, static_cast<uint32_t>(cell.writer)});
  }

  const Job& job_;
  const Trace& trace_;
  Expressions expressions_;
  std::vector<RankData> ranks_;
};

}  // namespace

StatusOr<int> CheckData(const Job& job, const Trace& trace) { return Evaluation(job, trace).Run(); }

}  // namespace hccl
