#include "compiler/verify/scenario.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_join.h"
#include "base/parse.h"
#include "compiler/options.h"
#include "compiler/verify/networks.h"

namespace hccl {
namespace {

// Proofs work on chunks, so the size of a slot only has to keep the numbers readable.
constexpr size_t kSlotBytes = 4096;

// Shuffled, it is neither a rotation nor a reflection: the odd ranks, then the even ones backwards.
std::vector<int> GroupOrder(int ranks, bool shuffled) {
  std::vector<int> order(ranks);
  std::iota(order.begin(), order.end(), 0);
  if (shuffled) {
    const auto evens =
        std::stable_partition(order.begin(), order.end(), [](int rank) { return rank % 2 == 1; });
    std::reverse(evens, order.end());
  }
  return order;
}

// A send and its receive are separate plans, so for sendrecv each even rank sends to the next.
Collective CallOf(Kind kind, int rank, int ranks, uint64_t count, const Scenario& scenario) {
  if (kind == Kind::kBarrier) return {.kind = kind};
  const bool in_place = scenario.placement == Placement::kInPlace ||
                        (scenario.placement == Placement::kOddRanksInPlace && rank % 2 == 1);
  return {.count = kind == Kind::kAllToAllV ? 0 : count,
          .root = scenario.root,
          .to = kind == Kind::kSendRecv && rank % 2 == 0 && rank + 1 < ranks ? rank + 1 : kNoRank,
          .from = kind == Kind::kSendRecv && rank % 2 == 1 ? rank - 1 : kNoRank,
          .kind = kind,
          .type = scenario.type,
          .op = scenario.op,
          .in_place = in_place && (!HasRoot(kind) || rank == scenario.root),
          .options = scenario.options};
}

// `widest` is the slicing of a long call.
uint64_t CountFor(Length length, int ranks, const Slicing& widest) {
  const uint64_t iteration = widest.slice * widest.parts;
  switch (length) {
    case Length::kEmpty:
      break;
    case Length::kTiny:
      return (ranks + 1) / 2;
    case Length::kOneIteration:
      return iteration;
    case Length::kOneBatch:
      return iteration * widest.window;
    case Length::kShortTail: {
      // The compiler evens out the slices, so the count must not divide evenly.
      const uint64_t count = 2 * iteration * widest.window + iteration / 3 + 1;
      return count % (2 * widest.window + 1) == 0 ? count + 1 : count;
    }
  }
  return 0;
}

// From none to `most`. In place, what a rank sends to a peer and gets from it share their room.
std::vector<std::vector<uint64_t>> SkewedCounts(int ranks, uint64_t most, bool symmetric) {
  const std::array<uint64_t, 5> sizes = {most / 3, most, 0, std::min<uint64_t>(most, 1), most / 2};
  std::vector counts(ranks, std::vector<uint64_t>(ranks));
  for (int from = 0; from < ranks; ++from) {
    for (int to = 0; to < ranks; ++to) {
      counts[from][to] = sizes[(from * to + (symmetric ? from : 2 * from) + to) % sizes.size()];
    }
  }
  return counts;
}

// The first three differ in their types.
std::vector<std::pair<DataType, ReduceOp>> ArithmeticFor(WireFormat wire) {
  if (wire == WireFormat::kExact) {
    return {{DataType::kFloat32, ReduceOp::kSum},
            {DataType::kFloat16, ReduceOp::kAvg},
            {DataType::kFloat8e4m3, ReduceOp::kPreMulSum},
            {DataType::kInt64, ReduceOp::kAvg}};
  }
  std::vector<std::pair<DataType, ReduceOp>> all;
  for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kAvg, ReduceOp::kPreMulSum}) {
    for (const DataType type : {DataType::kFloat32, DataType::kBfloat16, DataType::kFloat16}) {
      all.emplace_back(type, op);
    }
  }
  return all;
}

// It reads the tiers' labels, and so does not rely on IsEncodedBetween.
std::vector<int> ExactGroups(const Fabric& fabric, int wire_tier) {
  return wire_tier > 0 ? fabric.tiers()[wire_tier - 1].label_of : GroupOrder(fabric.ranks(), false);
}

}  // namespace

std::vector<Scenario> ScenariosFor(Kind kind, int ranks, WireFormat wire) {
  const auto arithmetic = ArithmeticFor(wire);
  const size_t slot_bytes = kSlotBytes * GrainOf({.options = {wire}});
  static constexpr Length kShorter[] = {Length::kOneIteration, Length::kOneBatch, Length::kTiny,
                                        Length::kEmpty};
  static constexpr int kSlots[] = {2, 8, 3, 4, 16};
  const std::array roots = {0, ranks - 1, ranks / 2, 1 % ranks, 2 * ranks / 3};

  // The arithmetic, the placement and the kind of link decide which entries there are. Each
  // combination of them has two turns, one with the longest count, and the other choices rotate.
  const int turns = 2 * 2 * 3 * (Reduces(kind) ? static_cast<int>(arithmetic.size()) : 1);
  std::vector<Scenario> scenarios;
  for (int turn = 0; turn < turns; ++turn) {
    const auto [type, op] = arithmetic[Reduces(kind) ? turn / 12 : turn % 3];
    Scenario scenario = {
        .length = turn % 2 == 0 ? kShorter[(turn / 2 + turn / 8) % 4] : Length::kShortTail,
        .placement = static_cast<Placement>(turn / 4 % 3),
        .type = type,
        .op = Reduces(kind) ? op : ReduceOp::kSum,
        .root = HasRoot(kind) ? roots[(turn + turn / 5) % roots.size()] : 0,
        .shuffled = (turn + turn / 3) % 2 == 1,
        .target = {slot_bytes, kSlots[turn % 5]},
        .layout = turn};
    if (turn % 12 == 5 && scenario.target.slots <= 4) scenario.target.stripes = 2;
    if (kind == Kind::kSendRecv || kind == Kind::kBarrier) scenario.placement = Placement::kApart;
    if (kind == Kind::kBarrier) scenario.length = Length::kEmpty;
    scenarios.push_back(scenario);
  }
  return scenarios;
}

Fabric NetworkOf(const Algorithm& algorithm, int ranks, const Scenario& scenario) {
  return NetworkFor(algorithm.suits, scenario.layout, GroupOrder(ranks, scenario.shuffled));
}

std::vector<CollectiveOptions> WiresOn(const Fabric& fabric, WireFormat wire,
                                       std::optional<uint8_t> tier) {
  std::vector<CollectiveOptions> wires;
  for (size_t each = 0; each < fabric.tiers().size(); ++each) {
    const CollectiveOptions options =
        ResolveOptions({wire, tier.value_or(static_cast<uint8_t>(each))}, fabric);
    if (options.wire == wire && (wires.empty() || wires.back() != options))
      wires.push_back(options);
  }
  return wires;
}

StatusOr<Job> CompileJob(const Algorithm& algorithm, int ranks, const Scenario& scenario,
                         const Fabric* given) {
  const Fabric fabric = given != nullptr ? *given : NetworkOf(algorithm, ranks, scenario);
  const auto compile = [&](int rank, uint64_t count) {
    const Group group = {fabric.order(), fabric.PositionOf(rank), &fabric};
    return Compile(algorithm, CallOf(algorithm.kind, rank, ranks, count, scenario), group,
                   scenario.target);
  };
  HCCL_ASSIGN_OR_RETURN(const Plan long_call, compile(0, uint64_t{1} << 40));
  const uint64_t count = CountFor(scenario.length, ranks, long_call.slicing);

  Job job{.target = scenario.target,
          .folds_in_rank_order = algorithm.folds_in_rank_order,
          .exact_group_of = ExactGroups(fabric, scenario.options.wire_tier),
          .network = Sketch(fabric)};
  for (int rank = 0; rank < ranks; ++rank) {
    HCCL_ASSIGN_OR_RETURN(Plan plan, compile(rank, count));
    job.plans.push_back(std::move(plan));
  }
  if (algorithm.kind == Kind::kAllToAllV) {
    job.counts = SkewedCounts(ranks, count, scenario.placement != Placement::kApart);
  }
  return job;
}

std::string Describe(const Scenario& scenario, const Job& job) {
  const Plan& plan = job.plans[0];
  static constexpr std::array kPlacements = {"not in place", "in place", "in place on odd ranks"};
  std::string text =
      FormatText("%s by %s on %s, %s\n  iterations: %d, window: %d, slots: %d of %d B",
                 Describe(plan.call), plan.algorithm, Counted(job.ranks(), "rank"),
                 kPlacements[static_cast<size_t>(scenario.placement)], plan.slicing.iterations,
                 plan.slicing.window, job.target.slots, job.target.slot_bytes);
  text += "\n  ranks: " + job.network;
  for (size_t from = 0; from < job.counts.size(); ++from) {
    AppendText(&text, "\n  rank %d sends: %s", from, absl::StrJoin(job.counts[from], " "));
  }
  return text;
}

}  // namespace hccl
