// A way is followed through the ranks' schedules, from a chunk of an input to the step that
// completes its sum. The casts on it are those that AssignWireFormats gives the plans.
#include "compiler/casts.h"

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <numeric>
#include <optional>

#include "compiler/compile.h"
#include "compiler/cost.h"

namespace hccl {
namespace {

// One chunk of a range, counted from the range's start.
struct Offset {
  int block;
  int part;
};

Chunks At(const Chunks& range, const Offset& offset) {
  return range.Blocks(offset.block * range.stride).Parts(offset.part);
}

std::optional<Offset> OffsetIn(const Step& step, const Chunks& chunk) {
  for (const Chunks& range : step.sources) {
    const int block = chunk.block - range.block;
    const int part = chunk.part - range.part;
    if (range.space == chunk.space && range.id == chunk.id && part >= 0 && part < range.parts &&
        block >= 0 && block % range.stride == 0 && block / range.stride < range.blocks) {
      return Offset{block / range.stride, part};
    }
  }
  return std::nullopt;
}

bool IsOnLane(const Chunks& chunks, int peer, int channel) {
  return chunks.space == Space::kLane && chunks.id == peer && chunks.channel == channel;
}

class Ways {
 public:
  Ways(const Algorithm& algorithm, const Collective& call, const Fabric& fabric)
      : algorithm_(algorithm),
        call_(call),
        fabric_(fabric),
        most_built_(48 * int64_t{fabric.ranks()} + 40'000),
        schedules_(fabric.ranks()),
        division_(ScheduleOf(call.root).division()) {}

  Casts Count() {
    constexpr int64_t kMostWays = 2048;
    constexpr int64_t kMostSearched = 400'000;
    const int64_t ranks = fabric_.ranks();
    const int64_t chunks = int64_t{BlocksOf(call_, 0, fabric_.ranks()).input} * division_.parts;
    const int64_t all = ranks * chunks;
    // A stride near the golden ratio visits each way once, and spreads a sample evenly.
    int64_t stride = all * 618 / 1000;
    while (std::gcd(stride, all) != 1) ++stride;
    Casts casts;
    int64_t ways = 0;
    do {
      const int64_t way = (ways + 1) * stride % all;
      const auto chunk = static_cast<int>(way / ranks);
      const std::optional<int> count =
          Follow(fabric_.order()[way % ranks],
                 {.block = chunk / division_.parts, .part = chunk % division_.parts});
      if (!count) return {ranks, ranks * Casts::kOne};
      casts.most = std::max<int64_t>(casts.most, *count);
      casts.mean += *count * Casts::kOne;
    } while (++ways < std::min(all, kMostWays) && built_ < most_built_ / 2 &&
             searched_ < kMostSearched);
    casts.mean /= ways;
    return casts;
  }

 private:
  const Schedule& ScheduleOf(int rank) {
    std::unique_ptr<Schedule>& schedule = schedules_[rank];
    if (schedule == nullptr) {
      schedule = std::make_unique<Schedule>(
          ScheduleAt(algorithm_, call_, fabric_, fabric_.PositionOf(rank)));
      built_ += std::ssize(schedule->steps());
    }
    return *schedule;
  }

  // The index of the step of `peer` that receives what step `index` of `rank` sends.
  size_t ReceiveOf(int rank, size_t index, int peer) {
    const std::span sends = std::span(ScheduleOf(rank).steps()).first(index);
    const Chunks& lane = ScheduleOf(rank).steps()[index].destinations[0];
    auto earlier = std::ranges::count_if(sends, [&](const Step& step) {
      return IsOnLane(step.destinations[0], lane.id, lane.channel);
    });
    const std::vector<Step>& steps = ScheduleOf(peer).steps();
    const auto receive = std::ranges::find_if(steps, [&](const Step& step) {
      return IsOnLane(step.sources[0], peer == rank ? kThisRank : rank, lane.channel) &&
             earlier-- == 0;
    });
    searched_ += receive - steps.begin();
    return receive - steps.begin();
  }

  // Returns the casts of a chunk of the rank's input, unless its way is too long or leads nowhere.
  std::optional<int> Follow(int rank, Chunks chunk) {
    int casts = 0;
    bool is_quantized = false;
    const auto quantize = [&] { casts += std::exchange(is_quantized, true) ? 0 : 1; };
    for (size_t index = 0; index < ScheduleOf(rank).steps().size(); ++index, ++searched_) {
      const Step* step = &ScheduleOf(rank).steps()[index];
      const std::optional<Offset> offset = OffsetIn(*step, chunk);
      if (!offset) continue;
      const Chunks& into = step->destinations[0];
      if (into.space == Space::kLane) {
        const int peer = into.id == kThisRank ? rank : into.id;
        if (IsEncodedBetween(call_, &fabric_, rank, peer)) quantize();
        index = ReceiveOf(rank, index, peer);
        rank = peer;
        if (index == ScheduleOf(rank).steps().size() || built_ > most_built_) break;
        step = &ScheduleOf(rank).steps()[index];
      } else if (step->sources.size() > 1) {
        if (division_.repeats_reductions) quantize();
        is_quantized = false;
        if (into.space == Space::kOutput) {
          return casts + (call_.kind == Kind::kAllReduce && division_.sends_results ? 1 : 0);
        }
      }
      chunk = At(step->destinations[0], *offset);
    }
    return std::nullopt;
  }

  const Algorithm& algorithm_;
  const Collective& call_;
  const Fabric& fabric_;
  // These three are in steps.
  const int64_t most_built_;
  int64_t built_ = 0;
  int64_t searched_ = 0;
  std::vector<std::unique_ptr<Schedule>> schedules_;  // Null until a way has reached the rank.
  const Division division_;
};

}  // namespace

Casts CountCasts(const Algorithm& algorithm, const Collective& call, const Fabric& fabric) {
  if (!Encodes(call)) return {};
  if (!Reduces(call.kind)) return {1, Casts::kOne};
  return Ways(algorithm, CommonPartOf(call, fabric), fabric).Count();
}

int64_t AllowedCasts(WireFormat format, int ranks) {
  // One cast of Gaussian data is off by 0.17%, 0.54%, 2.66% and 9.52%. So many eighths of a cast
  // keep a sum of 8 ranks within 0.3%, 1%, 4.5% and 15%.
  constexpr std::array<int64_t, kWireFormats.size()> kEighths = {0, 24, 24, 21, 19};
  // Larger networks have more levels to sum across.
  const int64_t doublings = std::max<int64_t>(std::bit_width<unsigned>(ranks - 1), 3);
  return kEighths[static_cast<size_t>(format)] * (Casts::kOne / 8) * doublings / 3;
}

}  // namespace hccl
