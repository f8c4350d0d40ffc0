#include "cli/doctor/measure.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "cli/doctor/exchange.h"
#include "cli/status_of.h"

namespace hccl::doctor {
namespace {

using Stopwatch = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr uint64_t kFirstBytes = 64 << 10;
constexpr uint64_t kLargestMessage = 8 << 20;
constexpr uint64_t kLargestBurst = uint64_t{4} << 30;
// A burst grows until it lasts this long, so that the fixed costs vanish.
constexpr Seconds kLongEnough{0.025};
constexpr int kBursts = 3;
constexpr int kRoundTrips = 15;

// Runs one rank's side of the test of a rail.
class RailTest {
 public:
  RailTest(hcclComm_t comm, int side, uint64_t* memory)
      : comm_(comm), side_(side), pattern_(memory), received_(memory + kWords) {}

  static constexpr size_t kWords = kLargestMessage / sizeof(uint64_t);

  // On failure, `result.outcome` says which step failed.
  Status Run(Measurement& result) {
    result.outcome = Measurement::Outcome::kUnreachable;
    HCCL_ASSIGN_OR_RETURN(result.latency_ps, Latency());
    result.outcome = Measurement::Outcome::kLosesLargeMessages;
    for (size_t i = 0; i < kWords; ++i) pattern_[i] = (i + 1) * 0x9e3779b97f4a7c15;
    for (const int sender : {0, 1}) {
      HCCL_RETURN_IF_ERROR(sender == side_ ? SendBursts(result.bandwidth) : ReceiveBursts());
    }
    // Neither may leave while the other still waits for it.
    HCCL_RETURN_IF_ERROR(StatusOf(hcclBarrier(comm_, nullptr)));
    result.outcome = intact_ ? Measurement::Outcome::kWorks : Measurement::Outcome::kCorrupts;
    return OkStatus();
  }

 private:
  Status Send(const void* data, size_t bytes) {
    return StatusOf(hcclSend(data, bytes, hcclUint8, 1 - side_, comm_, nullptr));
  }
  Status Receive(void* data, size_t bytes) {
    return StatusOf(hcclRecv(data, bytes, hcclUint8, 1 - side_, comm_, nullptr));
  }

  StatusOr<double> Latency() {
    std::array<double, kRoundTrips> times{};
    char byte = 0;
    for (double& time : times) {
      const auto start = Stopwatch::now();
      for (const int sender : {0, 1}) {
        HCCL_RETURN_IF_ERROR(sender == side_ ? Send(&byte, 1) : Receive(&byte, 1));
      }
      time = Seconds(Stopwatch::now() - start).count();
    }
    std::sort(times.begin(), times.end());
    return times[kRoundTrips / 2] / 2 * 1e12;
  }

  // The sender announces each burst's size, and the receiver acknowledges before and after the
  // burst. A size of 0 ends the measurement.
  Status SendBursts(double& best) {
    char answer = 0;
    uint64_t bytes = kFirstBytes;
    for (int counted = 0; counted < kBursts;) {
      HCCL_RETURN_IF_ERROR(Send(&bytes, sizeof(bytes)));
      HCCL_RETURN_IF_ERROR(Receive(&answer, 1));
      const auto start = Stopwatch::now();
      for (uint64_t sent = 0; sent < bytes; sent += kLargestMessage) {
        HCCL_RETURN_IF_ERROR(Send(pattern_, std::min(bytes, kLargestMessage)));
      }
      HCCL_RETURN_IF_ERROR(Receive(&answer, 1));
      const Seconds time = Stopwatch::now() - start;
      if (time < kLongEnough && bytes < kLargestBurst) {
        bytes *= 2;
        continue;
      }
      best = std::max(best, static_cast<double>(bytes) / time.count());
      ++counted;
    }
    bytes = 0;
    return Send(&bytes, sizeof(bytes));
  }

  Status ReceiveBursts() {
    const char answer = 0;
    for (uint64_t bytes = 0;;) {
      HCCL_RETURN_IF_ERROR(Receive(&bytes, sizeof(bytes)));
      if (bytes == 0) return OkStatus();
      const size_t message = std::min(bytes, kLargestMessage);
      std::memset(received_, 0, message);
      HCCL_RETURN_IF_ERROR(Send(&answer, 1));
      for (uint64_t received = 0; received < bytes; received += kLargestMessage) {
        HCCL_RETURN_IF_ERROR(Receive(received_, message));
      }
      HCCL_RETURN_IF_ERROR(Send(&answer, 1));
      intact_ &= std::memcmp(received_, pattern_, message) == 0;
    }
  }

  hcclComm_t comm_;
  const int side_;
  uint64_t* const pattern_;
  uint64_t* const received_;
  bool intact_ = true;
};

Status TestRail(const hcclUniqueId& id, int side, const Participant& me, Measurement& result) {
  hcclConfig_t config = HCCL_CONFIG_INITIALIZER;
  config.timeoutMs = me.timeout.count();
  void* memory = nullptr;
  HCCL_RETURN_IF_ERROR(StatusOf(hcclMemAlloc(&memory, 2 * kLargestMessage)));
  const std::unique_ptr<void, decltype(&hcclMemFree)> owned(memory, hcclMemFree);
  hcclComm_t made = nullptr;
  HCCL_RETURN_IF_ERROR(StatusOf(hcclCommInitRankConfig(&made, 2, id, side, &config)));
  Comm pair(made);
  HCCL_RETURN_IF_ERROR(RailTest(made, side, static_cast<uint64_t*>(memory)).Run(result));
  hcclCommDestroy(pair.release());
  return OkStatus();
}

// Returns this rank's result of a measurement in which it takes part.
StatusOr<Measurement> TakePart(const Participant& me, const Facts& mine, Measurement result) {
  const int side = result.a.rank == me.rank ? 0 : 1;
  const Rail& rail = mine.rails[side == 0 ? result.a.rail : result.b.rail];
  Overrides overrides;
  overrides.Set("HCCL_TRANSPORT", Name(rail.kind));
  overrides.Set("HCCL_SOCKET_IFNAME", "=" + (rail.rdma() ? me.interface : rail.name));
  if (rail.rdma()) overrides.Set("HCCL_IB_HCA", "=" + rail.name);

  // An id that could not be made stays blank, and the other rank's start-up refuses it.
  hcclUniqueId id{};
  Status status = side == 0 ? StatusOf(hcclGetUniqueId(&id)) : OkStatus();
  HCCL_RETURN_IF_ERROR(
      StatusOf(side == 0 ? hcclSend(&id, sizeof(id), hcclUint8, result.b.rank, me.all, nullptr)
                         : hcclRecv(&id, sizeof(id), hcclUint8, result.a.rank, me.all, nullptr)));
  result = {.a = result.a, .b = result.b, .outcome = Measurement::Outcome::kUnreachable};
  if (status.ok()) status = TestRail(id, side, me, result);
  // A local failure, such as a refusal to pin memory, does not show that large messages are lost.
  if (ResultOf(status) == hcclSystemError) result.outcome = Measurement::Outcome::kUnreachable;
  result.error = std::string(status.message());
  return result;
}

Measurement Combine(const Measurement& a, const Measurement& b) {
  if (a.outcome == Measurement::Outcome::kCorrupts) return a;
  // The second rank is the one that connects, so it knows which address did not answer.
  if (!b.works()) return b;
  Measurement both = a;
  both.bandwidth = std::min(a.bandwidth, b.bandwidth);
  return both;
}

}  // namespace

Overrides::~Overrides() {
  for (const auto& [name, text] : before_) {
    text ? setenv(name.c_str(), text->c_str(), /*overwrite=*/1) : unsetenv(name.c_str());
  }
}

void Overrides::Set(const std::string& name, const std::string& text) {
  for (const Setting& setting : SettingsTable()) {
    if (name != setting.name) continue;
    for (const char* variable : {setting.name, setting.fallback}) {
      if (variable == nullptr) continue;
      before_.emplace(variable, EnvironmentValue(variable));
      setenv(variable, variable == setting.name ? text.c_str() : "", /*overwrite=*/1);
    }
  }
}

Status Measure(const Participant& me, const Facts& mine, Round& round) {
  Measurement seen;
  for (const Measurement& each : round) {
    if (each.a.rank != me.rank && each.b.rank != me.rank) continue;
    HCCL_ASSIGN_OR_RETURN(seen, TakePart(me, mine, each));
  }
  HCCL_ASSIGN_OR_RETURN(const std::vector<Measurement> all, ShareAmong(me.all, seen));
  for (Measurement& each : round) {
    each = Combine(all[each.a.rank], all[each.b.rank]);
    if (!each.works()) each.bandwidth = 0;
  }
  return OkStatus();
}

}  // namespace hccl::doctor
