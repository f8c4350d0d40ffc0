#include "bypass/random_program.h"

#include <algorithm>
#include <numeric>

namespace hccl::test::program {
namespace {

Group RandomGroup(int ranks, bool has_engines, std::mt19937_64& random) {
  const auto below = [&](size_t limit) { return static_cast<int>(random() % limit); };
  Group group = {below(kChains)};
  std::array<int, kBuffers> buffers{};
  std::iota(buffers.begin(), buffers.end(), 0);
  std::ranges::shuffle(buffers, random);
  for (int used = 0, steps = 1 + below(2); steps > 0; --steps, used += 2) {
    const auto last = has_engines && used == 0 ? Action::kGet : Action::kShift;
    Step step = {.action = static_cast<Action>(below(static_cast<size_t>(last) + 1)),
                 .on_split = below(3) == 0,
                 .from = buffers[used],
                 .into = buffers[used + 1],
                 .count = static_cast<size_t>(below((kElements / ranks >> below(14)) + 1)),
                 .argument = below(ranks),
                 .tag = group.chain + kChains * below(3)};
    if (step.action == Action::kAllReduce && below(2) == 0) step.into = step.from;
    if (step.action >= Action::kPut) {
      step.on_split = false;
      step.from = step.action == Action::kGet ? kWindow : below(kWindow);
      step.into = step.action == Action::kPut ? kWindow : below(kWindow);
      return {group.chain, {step}};
    }
    group.steps.push_back(step);
  }
  return group;
}

// `inputs` are the source buffers of a communicator's ranks.
void RunStep(const Step& step, const std::vector<Buffer>& inputs, size_t me, Buffer& output) {
  const size_t ranks = inputs.size();
  const size_t root = step.argument % ranks;
  const auto copy = [&](size_t rank, size_t from_block, size_t into_block) {
    for (size_t i = 0; i < step.count; ++i) {
      output[into_block * step.count + i] = inputs[rank][from_block * step.count + i];
    }
  };
  const auto sum = [&](size_t block) {
    for (size_t i = 0; i < step.count; ++i) {
      output[i] = 0;
      for (const Buffer& input : inputs) output[i] += input[block * step.count + i];
    }
  };
  switch (step.action) {
    case Action::kAllReduce:
      return sum(0);
    case Action::kReduceScatter:
      return sum(me);
    case Action::kReduce:
      return me == root ? sum(0) : void();
    case Action::kAllGather:
    case Action::kAllToAll:
      for (size_t rank = 0; rank < ranks; ++rank) {
        copy(rank, step.action == Action::kAllToAll ? me : 0, rank);
      }
      return;
    case Action::kBroadcast:
      return copy(root, 0, 0);
    case Action::kShift:
    case Action::kPut:
      return copy((me + ranks - root) % ranks, 0, 0);
    case Action::kGet:
      return copy((me + root) % ranks, 0, 0);
  }
}

void RunStepEverywhere(int chain, const Step& step, std::vector<Memory>& ranks) {
  const size_t stride = step.on_split ? 2 : 1;
  for (size_t first = 0; first < stride; ++first) {
    std::vector<Buffer> inputs;
    for (size_t rank = first; rank < ranks.size(); rank += stride) {
      inputs.push_back(ranks[rank][chain][step.from]);
    }
    for (size_t me = 0; me < inputs.size(); ++me) {
      RunStep(step, inputs, me, ranks[first + me * stride][chain][step.into]);
    }
  }
}

}  // namespace

std::vector<Phase> Generate(int phases, int ranks, bool has_engines, std::mt19937_64& random) {
  std::vector<Phase> program(phases);
  for (Phase& phase : program) {
    phase.style = static_cast<Style>(random() % (has_engines ? 4 : 3));
    phase.runs = 1 + static_cast<int>(random() % 3);
    phase.groups.resize(1 + random() % 10);
    for (Group& group : phase.groups) group = RandomGroup(ranks, has_engines, random);
  }
  return program;
}

Memory InitialMemory(int rank) {
  std::minstd_rand random(rank + 1);
  Memory memory;
  for (auto& chain : memory) {
    for (Buffer& buffer : chain) {
      buffer.resize(kElements);
      std::ranges::generate(buffer, std::ref(random));
    }
  }
  return memory;
}

void RunModel(const Phase& phase, std::vector<Memory>& ranks) {
  for (int run = 0; run < phase.runs; ++run) {
    for (const Group& group : phase.groups) {
      for (const Step& step : group.steps) RunStepEverywhere(group.chain, step, ranks);
    }
  }
}

}  // namespace hccl::test::program
