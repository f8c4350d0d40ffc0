// A seeded program in which each call reads what earlier ones wrote, and a scalar model of it. All
// ranks run the same program.
#pragma once

#include <array>
#include <cstdint>
#include <random>
#include <vector>

namespace hccl::test::program {

// Two chains of calls run side by side. Each has its own stream, buffers, window and tags.
inline constexpr int kChains = 2;
inline constexpr int kBuffers = 4;
inline constexpr int kWindow = kBuffers - 1;  // The buffer that peers put into and get from.
inline constexpr size_t kElements = 60000;

enum class Action : uint8_t {
  kAllReduce,
  kReduceScatter,
  kReduce,
  kAllGather,
  kAllToAll,
  kBroadcast,
  kShift,  // A send to the rank `argument` places ahead, and the matching receive.
  kPut,
  kGet,
};

struct Step {
  Action action;
  bool on_split;  // On the communicator of the ranks of one parity, and not on all.
  int from;       // Buffers.
  int into;
  size_t count;  // Of a block.
  int argument;  // The root or the distance, modulo the number of ranks.
  int tag;
};

// Its steps share no buffer, and are submitted between hcclGroupStart and hcclGroupEnd.
struct Group {
  int chain;
  std::vector<Step> steps;
};

enum class Style : uint8_t { kBlocking, kOnStreams, kLaunchedGraphs, kTriggeredGraphs };

struct Phase {
  Style style;
  int runs;
  std::vector<Group> groups;
};

// Triggers and windows need engines.
std::vector<Phase> Generate(int phases, int ranks, bool has_engines, std::mt19937_64& random);

using Buffer = std::vector<uint32_t>;
using Memory = std::array<std::array<Buffer, kBuffers>, kChains>;

Memory InitialMemory(int rank);
// Runs the phase on all ranks' memory, one step after another.
void RunModel(const Phase& phase, std::vector<Memory>& ranks);

}  // namespace hccl::test::program
