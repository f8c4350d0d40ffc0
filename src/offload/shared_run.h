// One large call that several workers run together, each on its own engine and links.
//
// Only a communicator's first worker is given calls. It starts the other workers' shares, runs its
// own, and ends the call once all have finished. So streams, graphs and groups see one launch.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "ir/share.h"
#include "offload/runner.h"

namespace hccl {

class SharedRun {
 public:
  // What the call's launch has besides its buffers. The pointers may be null.
  struct Arguments {
    const BlockLayout* blocks = nullptr;
    Gate* gate = nullptr;
    Scalar scalar;  // It has been read, so that all shares use the same value.
  };

  // `others` are the workers after the first, and must outlive this object.
  explicit SharedRun(std::span<const std::shared_ptr<Runner>> others);

  // Only the thread that holds the first worker calls these.

  // Submits the shares of workers 1 to `workers` - 1. It does not throw.
  void Start(const Call& call, const std::shared_ptr<const PreparedPlan>& plan,
             const Arguments& arguments, uint32_t workers);
  // Passes segments between the call's gate and the shares, and returns whether any moved.
  bool AdvanceGate();
  bool OthersHaveFinished() const { return completions_->finished() == submitted_; }
  void Watch(Sleeper& sleeper) { sleeper.Watch(completions_->advanced()); }
  void PauseTimeout(bool paused) { completions_->set_timeout_paused(paused); }
  // The gate that the first worker's own share uses in place of the call's.
  Gate* first_gate() { return arguments_.gate != nullptr ? &gates_.front() : nullptr; }

  const Arguments& arguments() const { return arguments_; }

 private:
  // A call's gate may be used by one thread only, and must hear of a segment's end only once. So
  // each share has one of these, and the first worker stands between them and the call's.
  class alignas(64) ShareGate final : public Gate {
   public:
    explicit ShareGate(SharedRun& run) : run_(run) {}

    bool Reached(uint64_t segment) const override { return run_.reached_.load() > segment; }
    void EndSegment() override {
      ++ended;
      run_.completions_->advanced().Notify();
    }
    // The first worker does all of these with the call's gate.
    Status EarlierFailure() const override { return OkStatus(); }
    Status Check(bool /*started*/) override { return OkStatus(); }
    void LimitSleep(Sleeper& /*sleeper*/) override {}
    void End() override {}
    void Fail() override {}

    std::atomic<uint64_t> ended{0};

   private:
    SharedRun& run_;
  };

  const std::span<const std::shared_ptr<Runner>> others_;
  const CompletionCounter::Handle completions_ = CompletionCounter::Take();
  uint64_t submitted_ = completions_->finished();
  Arguments arguments_;
  uint32_t workers_ = 0;
  std::deque<ShareGate> gates_;  // By worker.
  // The segments that the call's gate has reached, and those that it has been told are over.
  std::atomic<uint64_t> reached_{0};
  uint64_t ended_ = 0;
};

// A worker's place among those that share a communicator's calls.
struct Sharers {
  // A run that has failed is never given back, because other workers may still hold its launches.
  SharedRun& TakeRun();
  void GiveBack(SharedRun& run) { spare_runs.push_back(&run); }

  Sharing sharing;
  uint32_t index = 0;
  // The rest is only for the first worker.
  std::vector<std::shared_ptr<Runner>> others;
  std::deque<SharedRun> runs;
  std::vector<SharedRun*> spare_runs;
};

}  // namespace hccl
