// Random programs that mix streams, groups, splits, tags, graphs, triggers, windows and both kinds
// of memory. --gtest_random_seed gives other programs.
#include "bypass/random_program.h"

#include <cstring>
#include <deque>

#include "bypass/support.h"

namespace hccl::test::program {
namespace {

// One rank's part in a program.
class Runner {
 public:
  Runner(const Rank& self, bool has_engines) : world_(self.comm) {
    EXPECT_HCCL_OK(hcclCommSplit(world_, self.rank % 2, self.rank, &split_, nullptr));
    std::mt19937_64 random = SeededRandom(self.rank);
    const Memory initial = InitialMemory(self.rank);
    for (int index = 0; index < kChains; ++index) {
      Chain& chain = chains_[index];
      for (int buffer = 0; buffer < kBuffers; ++buffer) {
        chain.buffers[buffer] = random() % 2 == 0 ? allocated_.emplace_back(kElements).data()
                                                  : ordinary_.emplace_back(kElements).data();
        std::memcpy(chain.buffers[buffer], initial[index][buffer].data(), kBytes);
      }
      if (!has_engines) continue;
      EXPECT_HCCL_OK(
          hcclCommWindowRegister(world_, chain.buffers[kWindow], kBytes, &chain.window, 0));
    }
  }
  Runner(const Runner&) = delete;
  ~Runner() {
    for (const Chain& chain : chains_) {
      if (chain.window == nullptr) continue;
      EXPECT_HCCL_OK(hcclCommWindowDeregister(world_, chain.window));
    }
    EXPECT_HCCL_OK(hcclCommDestroy(split_));
  }

  void Run(const Phase& phase) {
    if (phase.style >= Style::kLaunchedGraphs) return RunAsGraphs(phase);
    for (int run = 0; run < phase.runs; ++run) {
      for (const Group& group : phase.groups) {
        Submit(group, phase.style == Style::kBlocking ? nullptr : StreamOf(group));
      }
    }
    for (const Chain& chain : chains_) EXPECT_HCCL_OK(hcclStreamSynchronize(chain.stream));
  }

  bool Holds(const Memory& expected) const {
    for (int chain = 0; chain < kChains; ++chain) {
      for (int buffer = 0; buffer < kBuffers; ++buffer) {
        if (std::memcmp(chains_[chain].buffers[buffer], expected[chain][buffer].data(), kBytes) !=
            0)
          return false;
      }
    }
    return true;
  }

 private:
  static constexpr size_t kBytes = kElements * sizeof(uint32_t);

  struct Chain {
    ScopedStream stream;
    std::array<void*, kBuffers> buffers{};
    hcclWindow_t window = nullptr;
    hcclGraph_t graph = nullptr;
    uint64_t trigger = 0;
    uint64_t done = 0;
  };

  hcclStream_t StreamOf(const Group& group) const { return chains_[group.chain].stream; }

  void RunAsGraphs(const Phase& phase) {
    const bool triggered = phase.style == Style::kTriggeredGraphs;
    for (Chain& chain : chains_) EXPECT_HCCL_OK(hcclStreamBeginCapture(chain.stream));
    for (const Group& group : phase.groups) Submit(group, StreamOf(group));
    for (Chain& chain : chains_) {
      EXPECT_HCCL_OK(hcclStreamEndCapture(chain.stream, &chain.graph));
      if (!triggered) continue;
      EXPECT_HCCL_OK(hcclGraphArm(chain.graph, &chain.trigger, &chain.done));
    }
    for (int run = 0; run < phase.runs; ++run) {
      for (Chain& chain : chains_) {
        if (triggered) {
          Store(chain.trigger, chain.trigger + 1);
        } else {
          EXPECT_HCCL_OK(hcclGraphLaunch(chain.graph, chain.stream));
        }
      }
    }
    for (Chain& chain : chains_) {
      EXPECT_HCCL_OK(hcclStreamSynchronize(chain.stream));
      EXPECT_HCCL_OK(hcclGraphDestroy(chain.graph));
    }
  }

  void Submit(const Group& group, hcclStream_t stream) {
    if (group.steps[0].action >= Action::kPut) return Access(group.chain, group.steps[0], stream);
    const bool grouped = group.steps.size() > 1 || group.steps[0].action == Action::kShift;
    EXPECT_HCCL_OK(grouped ? hcclGroupStart() : hcclSuccess);
    for (const Step& step : group.steps) EXPECT_HCCL_OK(Call(chains_[group.chain], step, stream));
    EXPECT_HCCL_OK(grouped ? hcclGroupEnd() : hcclSuccess);
  }

  struct Place {
    int root;
    int ahead;
    int behind;
  };
  static Place PlaceIn(hcclComm_t comm, const Step& step) {
    int rank = 0;
    int ranks = 1;
    EXPECT_HCCL_OK(hcclCommUserRank(comm, &rank));
    EXPECT_HCCL_OK(hcclCommCount(comm, &ranks));
    const int root = step.argument % ranks;
    return {root, (rank + root) % ranks, (rank + ranks - root) % ranks};
  }

  hcclResult_t Call(const Chain& chain, const Step& step, hcclStream_t stream) const {
    hcclComm_t comm = step.on_split ? split_ : world_;
    const auto [root, ahead, behind] = PlaceIn(comm, step);
    const void* from = chain.buffers[step.from];
    void* into = chain.buffers[step.into];
    switch (step.action) {
      case Action::kAllReduce:
        return hcclAllReduce(from, into, step.count, hcclUint32, hcclSum, comm, stream);
      case Action::kReduceScatter:
        return hcclReduceScatter(from, into, step.count, hcclUint32, hcclSum, comm, stream);
      case Action::kReduce:
        return hcclReduce(from, into, step.count, hcclUint32, hcclSum, root, comm, stream);
      case Action::kAllGather:
        return hcclAllGather(from, into, step.count, hcclUint32, comm, stream);
      case Action::kAllToAll:
        return hcclAlltoAll(from, into, step.count, hcclUint32, comm, stream);
      case Action::kBroadcast:
        return hcclBroadcast(from, into, step.count, hcclUint32, root, comm, stream);
      default:
        EXPECT_HCCL_OK(
            hcclRecvTagged(into, step.count, hcclUint32, behind, step.tag, nullptr, comm, stream));
        return hcclSendTagged(from, step.count, hcclUint32, ahead, step.tag, comm, stream);
    }
  }

  // The barriers keep an access apart from its target's own use of the window.
  void Access(int index, const Step& step, hcclStream_t stream) const {
    const Chain& chain = chains_[index];
    const auto [root, ahead, behind] = PlaceIn(world_, step);
    EXPECT_HCCL_OK(hcclBarrier(world_, stream));
    if (step.action == Action::kPut) {
      const hcclWaitSignalDesc_t signal = {.opCnt = 1, .peer = behind, .sigIdx = index};
      EXPECT_HCCL_OK(hcclPutSignal(chain.buffers[step.from], step.count, hcclUint32, ahead,
                                   chain.window, 0, index, 0, 0, world_, stream));
      EXPECT_HCCL_OK(hcclWaitSignal(1, &signal, world_, stream));
    } else {
      EXPECT_HCCL_OK(hcclGet(chain.buffers[step.into], step.count, hcclUint32, ahead, chain.window,
                             0, world_, stream));
      EXPECT_HCCL_OK(hcclBarrier(world_, stream));
    }
  }

  hcclComm_t world_;
  hcclComm_t split_ = nullptr;
  std::deque<Allocation> allocated_;
  std::deque<std::vector<int>> ordinary_;
  std::array<Chain, kChains> chains_;
};

class RandomPrograms : public BypassTest {};

TEST_P(RandomPrograms, LeaveWhatTheScalarModelLeaves) {
  const bool has_engines = GetParam()[0].second != "host";
  for (const int ranks : {2, 5}) {
    std::mt19937_64 random =
        SeededRandom(std::hash<std::string>()(NameOfWay({GetParam(), 0})) + ranks);
    const std::vector<Phase> phases = Generate(kSanitized ? 6 : 16, ranks, has_engines, random);
    std::vector<Memory> model(ranks);
    for (int rank = 0; rank < ranks; ++rank) model[rank] = InitialMemory(rank);
    std::vector<std::vector<Memory>> expected;
    for (const Phase& phase : phases) {
      RunModel(phase, model);
      expected.push_back(model);
    }
    Run(ranks, [&](Rank& self) {
      Runner runner(self, has_engines);
      for (size_t phase = 0; phase < phases.size(); ++phase) {
        runner.Run(phases[phase]);
        EXPECT_TRUE(runner.Holds(expected[phase][self.rank])) << "after phase " << phase;
      }
    });
  }
}
IN_MODES(RandomPrograms, "auto", "host", "offload");

}  // namespace
}  // namespace hccl::test::program
