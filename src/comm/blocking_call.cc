#include "comm/blocking_call.h"

#include "base/process.h"

namespace hccl {
namespace {

// One thread's blocking calls. No other thread submits here, so it needs no lock.
class BlockingCalls {
 public:
  BlockingCalls() { PrepareToWait(); }

  Status Run(Submitter& submitter, Launch& launch) {
    launch.completions = completions_.get();
    launch.after = submitted_;
    if (Worker::InLine hold = submitter.TryHold(); hold.held()) [[likely]] {
      const bool spins = submitter.may_spin().caller;
      const bool ended = hold.Start(launch, spins);
      if (!ended) ++submitted_;
      hold.Flush();
      if (ended) return OkStatus();
      hold.SpinUntil(*completions_, submitted_, Backoff(spins).passes());
    } else {
      Submit(submitter, launch);
    }
    return Await(submitter);
  }

  Status Run(Submitter& submitter, std::span<StreamRequest> requests) {
    const uint64_t before = submitted_;
    if (!StartInLine(submitter, requests)) [[unlikely]] {
      for (StreamRequest& request : requests) {
        if (IsSubmitted(request.launch)) continue;
        request.launch.completions = completions_.get();
        request.launch.after = before;
        Submit(submitter, request.launch);
      }
    }
    return submitted_ == before ? OkStatus() : Await(submitter);
  }

 private:
  static bool IsSubmitted(const Launch& launch) { return launch.completions != nullptr; }
  bool IsIdle() const { return completions_->finished() == submitted_; }

  // Sends go first, since peers wait for them. Returns false if it has left some requests out.
  bool StartInLine(const Submitter& submitter, std::span<StreamRequest> requests) {
    Worker::InLine hold = submitter.TryHold();
    if (!hold.held()) return false;
    const uint64_t before = submitted_;
    const bool spins = submitter.may_spin().caller;
    size_t left = requests.size();
    for (const bool receives : {false, true}) {
      for (StreamRequest& request : requests) {
        Launch& launch = request.launch;
        if (IsSubmitted(launch) || (!receives && launch.IsReceive())) continue;
        launch.completions = completions_.get();
        launch.after = before;
        try {
          if (!hold.Start(launch, spins && --left == 0)) ++submitted_;
        } catch (const std::bad_alloc&) {
          // The earlier calls are under way, so the rest must end with them.
          launch.completions = nullptr;
          return false;
        }
      }
    }
    hold.Flush();
    hold.SpinUntil(*completions_, submitted_, Backoff(spins).passes());
    return true;
  }

  [[gnu::noinline]] void Submit(Submitter& submitter, Launch& launch) {
    submitter.Submit(launch, /*blocking=*/true);
    ++submitted_;
  }

  [[gnu::noinline]] Status Await(const Submitter& submitter) {
    if (!IsIdle()) {
      Wait wait = submitter.WaitStyle(/*blocking=*/true);
      wait.event = &completions_->advanced();
      WaitUntil([&] { return IsIdle(); }, wait);
    }
    return completions_->TakeError();
  }

  const CompletionCounter::Handle completions_ = CompletionCounter::Take();
  uint64_t submitted_ = completions_->finished();
};

}  // namespace

[[gnu::flatten]] Status RunBlocking(Submitter& submitter, Launch& launch) {
  return PerThread<BlockingCalls>().Run(submitter, launch);
}

[[gnu::flatten]] Status RunBlocking(Submitter& submitter, std::span<StreamRequest> requests) {
  return PerThread<BlockingCalls>().Run(submitter, requests);
}

}  // namespace hccl
