// Small blocking calls on two ranks, in batches that scripts/count-instructions has callgrind
// count. Each batch's name starts with its number of calls.
#include <valgrind/callgrind.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "hccl/hccl.h"

namespace {

constexpr int kBatches = 15;
constexpr int kCalls = 40;
constexpr size_t kMostElements = 768;

hcclComm_t comm = nullptr;
int peer = 0;
std::array<float, 2 * kMostElements> input{};
std::array<float, 2 * kMostElements> output{};

void Check(hcclResult_t result) {
  if (result == hcclSuccess) return;
  std::fprintf(stderr, "%s\n", hcclGetLastError(nullptr));
  std::exit(1);
}

void AllReduce(size_t count, hcclRedOp_t op = hcclSum) {
  Check(hcclAllReduce(input.data(), output.data(), count, hcclFloat32, op, comm, nullptr));
}

void Exchange(size_t count) {
  Check(hcclGroupStart());
  Check(hcclSend(input.data(), count, hcclFloat32, peer, comm, nullptr));
  Check(hcclRecv(output.data(), count, hcclFloat32, peer, comm, nullptr));
  Check(hcclGroupEnd());
}

void AllToAllV() {
  static constexpr std::array<size_t, 2> kCounts = {2, 2};
  static constexpr std::array<size_t, 2> kOffsets = {0, 4};
  Check(hcclAlltoAllv(input.data(), kCounts.data(), kOffsets.data(), output.data(), kCounts.data(),
                      kOffsets.data(), hcclFloat32, comm, nullptr));
}

template <typename Call>
void Count(const std::string& name, int batches, int calls, const Call& call) {
  const std::string label = std::to_string(calls) + " " + name;
  for (int batch = 0; batch < batches; ++batch) {
    // Writing the last batch's count has left the peer waiting for long enough to fall asleep.
    for (int i = 0; i < 4; ++i) Check(hcclBarrier(comm, nullptr));
    CALLGRIND_ZERO_STATS;
    for (int i = 0; i < calls; ++i) call(i);
    CALLGRIND_DUMP_STATS_AT(label.c_str());
  }
}

}  // namespace

int main() {
  Check(hcclCommInitFromEnv(&comm));
  Check(hcclCommUserRank(comm, &peer));
  peer = 1 - peer;
  Count("Barrier", kBatches, kCalls, [](int) { Check(hcclBarrier(comm, nullptr)); });
  Count("Allreduce of 8 B", kBatches, kCalls, [](int) { AllReduce(2); });
  Count("Twenty different small calls in turn", kBatches, kCalls,
        [](int i) { AllReduce(1 + i % 10, i % 20 < 10 ? hcclSum : hcclMax); });
  Count("Grouped send and receive", kBatches, kCalls, [](int) { Exchange(2); });
  Count("Alltoallv", kBatches, kCalls, [](int) { AllToAllV(); });
  // The first sweep also compiles a plan for each size class. The second has all of them.
  for (const char* sweep : {", compiling", ""}) {
    Count(std::string("Allreduce of each size up to 3 KB") + sweep, 1, kMostElements - 10,
          [](int i) { AllReduce(11 + i); });
    Count(std::string("Send and receive of each size up to 3 KB") + sweep, 1, kMostElements - 2,
          [](int i) { Exchange(3 + i); });
  }
  Check(hcclCommDestroy(comm));
}
