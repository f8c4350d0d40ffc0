#include "compiler/sim/simulate.h"

#include <map>

namespace hccl {
namespace {

// A plan's operand takes about as long to compile and to keep as this many crossings to run.
constexpr uint64_t kOperandCrossings = 6;

// Empty if they would cost more than `most`.
StatusOr<std::vector<Plan>> CompileAll(const Algorithm& algorithm, const Collective& call,
                                       const Fabric& fabric, const Target& target, uint64_t most) {
  std::vector<Plan> plans;
  uint64_t operands = 0;
  for (int rank = 0; rank < fabric.ranks(); ++rank) {
    const Group group = {fabric.order(), fabric.PositionOf(rank), &fabric};
    for (const Collective& each : CallsOfRank(call, rank, fabric.ranks())) {
      HCCL_ASSIGN_OR_RETURN(Plan plan, Compile(algorithm, each, group, target));
      operands += plan.operands.size();
      plans.push_back(std::move(plan));
    }
    // Each rank also looks at all the others. A root's plan says little about the rest.
    operands += fabric.ranks() / 64;
    const uint64_t foreseen =
        rank < 16 && HasRoot(call.kind) ? operands : operands / (rank + 1) * fabric.ranks();
    if (foreseen * kOperandCrossings > most) return std::vector<Plan>();
  }
  return plans;
}

// The links that frames cross in one iteration, with each frame's arrival and credit. A replay's
// cost grows with that.
uint64_t CrossingsOf(const Plan& plan, const Routes& routes) {
  uint64_t crossings = 0;
  for (const Wqe& entry : plan.entries) {
    for (const Operand& operand : plan.Destinations(entry)) {
      if (IsLane(operand)) {
        crossings += routes.Between(plan.rank, static_cast<int>(operand.index)).links.size() + 2;
      }
    }
  }
  return crossings;
}

// Estimates the load from a few ranks. In a ring, only the ranks at the ends of a group have
// messages that leave it. So ranks are sampled by how many groups they begin and end.
Load SampledLoad(const Algorithm& algorithm, const Collective& call, const LinkModel& model) {
  constexpr size_t kSamples = 7;
  const Fabric& fabric = model.fabric();
  const Routes& routes = model.routes();
  const Collective common = CommonPartOf(call, fabric);
  std::map<std::pair<int, int>, std::vector<int>> strata;
  for (int position = 0; position < fabric.ranks(); ++position) {
    std::pair<int, int> ends;
    for (int tier = 0; tier < std::ssize(fabric.tiers()); ++tier) {
      ends.first += fabric.GroupAround(tier, position).begin == position ? 1 : 0;
      ends.second += fabric.GroupAround(tier, position).end() == position + 1 ? 1 : 0;
    }
    strata[ends].push_back(position);
  }
  const Cost& cost = model.CostOf(algorithm, call);
  Load load = {std::vector<double>(routes.classes()), cost.busiest_link,
               Picoseconds(cost.busiest_wire_time, call.count)};
  // It counts each message at the end at which ranks are more alike.
  const bool by_sends = call.kind == Kind::kReduce || call.kind == Kind::kGather;
  for (const auto& [ends, positions] : strata) {
    const size_t samples = std::min(positions.size(), kSamples);
    std::vector<Wide> bytes(routes.classes());
    for (size_t i = 0; i < samples; ++i) {
      const int position = positions[(2 * i + 1) * positions.size() / (2 * samples)];
      const auto add = [&](const Step& /*step*/, const Chunks& lane, bool sends,
                           const Path& route) {
        for (const int link : route.links) {
          if (sends == by_sends && routes.Counts(link))
            bytes[routes.ClassOf(link)] += BytesOf(lane, call, fabric, fabric.order()[position]);
        }
      };
      ForEachMessage(ScheduleAt(algorithm, common, fabric, position), fabric.order()[position],
                     routes, add);
    }
    for (size_t i = 0; i < bytes.size(); ++i) {
      const Wide all = bytes[i] * call.count * positions.size() /
                       (samples * cost.division.parts * GrainOf(call));
      load.bytes[i] += static_cast<double>(all);
    }
  }
  return load;
}

}  // namespace

StatusOr<std::optional<Replayed>> ReplayCall(const Algorithm& algorithm, const Collective& call,
                                             const Routes& routes, const Target& target,
                                             const Effort& effort) {
  if (effort.most == 0) return std::nullopt;
  HCCL_ASSIGN_OR_RETURN(const std::vector<Plan> plans,
                        CompileAll(algorithm, call, routes.fabric(), target, effort.most));
  if (plans.empty()) return std::nullopt;
  uint64_t crossings = 1;
  for (const Plan& plan : plans) crossings += CrossingsOf(plan, routes);

  // The two runs are one period and two, and the same tail. A period is whole batches, and long
  // enough for every stage of a pipeline to run as far ahead as it can.
  const Slicing& slicing = plans[0].slicing;
  const uint64_t least = slicing.window > 1 ? slicing.window : 2 * target.slots;
  const uint64_t period = std::max<uint64_t>(effort.usual / crossings / 3 / least, 1) * least;
  const uint64_t tail = slicing.iterations % slicing.window;
  const uint64_t shortened = 3 * period + 2 * tail;
  if (std::min(slicing.iterations, shortened) > effort.most / crossings) return std::nullopt;

  const Replay replay(plans, routes, target.slots);
  if (slicing.iterations <= shortened) {
    HCCL_ASSIGN_OR_RETURN(const Wide time_ps, replay.Run());
    return Replayed{Method::kPlans, time_ps, replay.load()};
  }
  const uint64_t skipped = slicing.iterations - tail - 2 * period;
  HCCL_ASSIGN_OR_RETURN(const Wide one, replay.Run(skipped + period));
  HCCL_ASSIGN_OR_RETURN(const Wide two, replay.Run(skipped));
  const Load load = replay.load();
  const Wide line = two + (two - one) * skipped / period;
  return Replayed{Method::kExtrapolated, std::max(line, load.busiest_ps), load};
}

StatusOr<Forecast> Simulate(const Algorithm& algorithm, const Collective& call,
                            const Profile& profile, const Effort& effort, int64_t codec_speed) {
  if (call.kind == Kind::kAllToAllV) {
    return Error(hcclInvalidArgument, "alltoallv has no size of its own; simulate alltoall");
  }
  const LinkModel& model = *profile.links;
  if (profile.ranks == 1) {
    return Forecast{&algorithm, Method::kPlans, 0, {std::vector<double>(model.routes().classes())}};
  }
  HCCL_ASSIGN_OR_RETURN(const std::optional<Replayed> replayed,
                        ReplayCall(algorithm, call, model.routes(), profile.target, effort));
  const auto cost = [&]() -> const Cost& { return model.CostOf(algorithm, call); };
  const Replayed links =
      replayed ? *replayed
               : Replayed{Method::kCostModel, model.Estimate(cost(), call, profile.target),
                          SampledLoad(algorithm, call, model)};
  const Wide codec_ps = Encodes(call) ? CodecPs(cost(), call.count, codec_speed) : 0;
  return Forecast{&algorithm, links.method, static_cast<double>(std::max(links.time_ps, codec_ps)),
                  links.load, static_cast<double>(codec_ps)};
}

std::optional<double> BreakEvenRate(const Collective& call, const Forecast& encoded,
                                    const Forecast& exact, const Routes& routes) {
  const int link = exact.load.busiest_link;
  if (link < 0 || encoded.codec_ps == 0) return std::nullopt;
  const int tier = routes.ClassOf(link);
  if (tier < call.options.wire_tier || encoded.load.bytes[tier] >= exact.load.bytes[tier]) {
    return std::nullopt;
  }
  return static_cast<double>(exact.load.busiest_ps * routes.RateOf(link)) / encoded.codec_ps;
}

}  // namespace hccl
