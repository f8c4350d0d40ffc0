// `hccl tune`: times sends between two members of each tier, and writes a calibration.
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <set>

#include "base/new_file.h"
#include "base/parse.h"
#include "base/printable.h"
#include "cli/live_job.h"
#include "cli/status_of.h"
#include "topology/calibration.h"

namespace hccl {
namespace {

constexpr int kRepeats = 5;
constexpr int kBurst = 32;
constexpr int kMostRoundTrips = 200;
// A batch grows until it lasts this long, so that the fixed costs vanish.
constexpr double kLongEnoughPs = 0.2e12;
constexpr size_t kMostBytes = 64 << 20;

struct Pair {
  int from;
  int to;
};

// What the senders of some pairs do at once. Each round ends with an answer of one byte.
struct Exercise {
  std::span<const Pair> pairs;
  size_t bytes = 1;
  int messages = 1;
  int rounds = 1;
};

class Tuner {
 public:
  explicit Tuner(const LiveJob& job) : job_(job), fabric_(job.network().profile.links->fabric()) {}

  StatusOr<Calibration> Run() {
    Calibration calibration;
    for (int tier = 0; tier < std::ssize(fabric_.tiers()); ++tier) {
      const std::vector<Pair> pairs = PairsAcross(tier);
      if (pairs.empty()) continue;
      HCCL_RETURN_IF_ERROR(Measure(tier, pairs));
      calibration.tiers.push_back({fabric_.tiers()[tier].name, fabric_.link(tier)});
    }
    return calibration;
  }

 private:
  // The ranks of two members in one group, so that all the links of one are loaded.
  std::vector<Pair> PairsAcross(int tier) const {
    std::vector<Pair> best;
    for (int position = 0; position < fabric_.ranks();) {
      const Interval from = fabric_.GroupAround(tier - 1, position);
      position = from.end();
      if (!fabric_.GroupAround(tier, from.begin).Has(position)) continue;
      const int count = std::min(from.size, fabric_.GroupAround(tier - 1, position).size);
      if (count <= std::ssize(best)) continue;
      best.clear();
      for (int i = 0; i < count; ++i) {
        best.push_back({fabric_.order()[from.begin + i], fabric_.order()[position + i]});
      }
    }
    return best;
  }

  Status Measure(int tier, std::span<const Pair> pairs) {
    Exercise small = {pairs.first(1)};
    HCCL_RETURN_IF_ERROR(Time({pairs}).status());  // It connects the links.
    HCCL_ASSIGN_OR_RETURN(const double once, Time(small));
    small.rounds =
        static_cast<int>(std::clamp<double>(kLongEnoughPs / 4 / once, 1, kMostRoundTrips));
    HCCL_ASSIGN_OR_RETURN(const double round_trip, MedianTime(small));
    small.messages = 1 + kBurst;
    HCCL_ASSIGN_OR_RETURN(const double burst, MedianTime(small));

    Exercise large = {pairs, 64 << 10};
    while (large.bytes < kMostBytes) {
      HCCL_ASSIGN_OR_RETURN(const double time, Time(large));
      if (time > std::max(kLongEnoughPs, 20 * round_trip)) break;
      large.bytes *= 2;
    }
    HCCL_ASSIGN_OR_RETURN(const double time, MedianTime(large));

    // The described bandwidth is scaled by the ratio of these pairs' measured rate to their
    // predicted rate.
    const Routes routes(fabric_);
    std::set<int> used;
    for (const Pair& pair : pairs) {
      const Path route = routes.Between(pair.from, pair.to);
      used.insert(route.links[(route.links.size() - 1) / 2]);
    }
    double described = 0;
    for (const int link : used) described += static_cast<double>(routes.RateOf(link));
    const double rate = static_cast<double>(large.bytes * pairs.size()) * 1e12 /
                        std::max(time - round_trip, time / 2);
    LinkSpec& link = fabric_.link(tier);
    const int64_t inner_ps =
        routes.Between(pairs[0].from, pairs[0].to).latency_ps - link.latency_ps;
    link.bandwidth = std::max<int64_t>(std::llround(link.bandwidth * rate / described), 1000);
    link.message_ps = std::llround(std::clamp((burst - round_trip) / kBurst, 0.0, round_trip / 2));
    link.latency_ps =
        std::max<int64_t>(std::llround(round_trip / 2) - link.message_ps - inner_ps, 0);
    return OkStatus();
  }

  StatusOr<double> MedianTime(const Exercise& exercise) {
    std::array<double, kRepeats> times;
    for (double& time : times) {
      HCCL_ASSIGN_OR_RETURN(time, Time(exercise));
    }
    std::sort(times.begin(), times.end());
    return times[kRepeats / 2];
  }

  // Picoseconds for a round on the slowest sender. All ranks call it, and get the same.
  StatusOr<double> Time(const Exercise& exercise) {
    const auto mine = std::find_if(
        exercise.pairs.begin(), exercise.pairs.end(),
        [&](const Pair& pair) { return pair.from == job_.rank() || pair.to == job_.rank(); });
    const bool takes_part = mine != exercise.pairs.end();
    if (takes_part && buffer_.size() < exercise.bytes) buffer_.resize(exercise.bytes, 1);
    HCCL_RETURN_IF_ERROR(StatusOf(hcclBarrier(job_.comm(), nullptr)));
    double time = 0;
    if (takes_part) {
      HCCL_RETURN_IF_ERROR(Round(*mine, {}));  // Both are awake after it.
      const auto start = std::chrono::steady_clock::now();
      for (int round = 0; round < exercise.rounds; ++round) {
        HCCL_RETURN_IF_ERROR(Round(*mine, exercise));
      }
      const std::chrono::duration<double, std::pico> spent =
          std::chrono::steady_clock::now() - start;
      if (mine->from == job_.rank()) time = spent.count() / exercise.rounds;
    }
    HCCL_RETURN_IF_ERROR(
        StatusOf(hcclAllReduce(&time, &time, 1, hcclFloat64, hcclMax, job_.comm(), nullptr)));
    return time;
  }

  Status Round(const Pair& pair, const Exercise& exercise) {
    for (int message = 0; message < exercise.messages; ++message) {
      HCCL_RETURN_IF_ERROR(Pass(pair, exercise.bytes));
    }
    return Pass({pair.to, pair.from}, 1);
  }

  Status Pass(const Pair& pair, size_t bytes) {
    return StatusOf(
        pair.from == job_.rank()
            ? hcclSend(buffer_.data(), bytes, hcclUint8, pair.to, job_.comm(), nullptr)
            : hcclRecv(buffer_.data(), bytes, hcclUint8, pair.from, job_.comm(), nullptr));
  }

  const LiveJob& job_;
  Fabric fabric_;
  std::vector<char> buffer_;
};

}  // namespace

StatusOr<int> TuneCommand(const TuneOptions& options) {
  unsetenv("HCCL_CALIBRATION");  // An old one, or the one still to be written, must not stop this.
  HCCL_ASSIGN_OR_RETURN(const auto job, LiveJob::Join());
  if (job->locations().size() < 2) {
    return Error(
        hcclInvalidArgument,
        "it takes two ranks or more; start it as the job is, such as: hccl run -n 2 hccl tune");
  }
  const Status writable =
      job->rank() == 0 ? CheckNewFile(options.output, options.force) : OkStatus();
  int32_t refused = writable.ok() ? 0 : 1;
  HCCL_RETURN_IF_ERROR(
      StatusOf(hcclBroadcast(&refused, &refused, 1, hcclInt32, 0, job->comm(), nullptr)));
  HCCL_RETURN_IF_ERROR(writable);
  if (refused != 0) return 0;  // Rank 0 says why, and fails the job.

  HCCL_ASSIGN_OR_RETURN(const Calibration calibration, Tuner(*job).Run());
  if (job->rank() != 0) return 0;
  absl::PrintF("%-12s %16s %10s %10s\n", "tier", "links", "latency", "a message");
  for (const auto& [tier, link] : calibration.tiers) {
    absl::PrintF("%-12s %16s %10s %10s\n", Printable(tier),
                 absl::StrFormat("%d x %s", link.count, FormatBandwidth(link.bandwidth)),
                 FormatLatency(link.latency_ps), FormatLatency(link.message_ps));
  }
  HCCL_RETURN_IF_ERROR(WriteNewFile(options.output, CalibrationAsJson(calibration), options.force));
  absl::PrintF("\nWrote %s. Name it in HCCL_CALIBRATION on every rank.\n", options.output);
  return 0;
}

}  // namespace hccl
