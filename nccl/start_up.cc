#include "nccl/start_up.h"

#include <algorithm>
#include <cstdlib>
#include <future>

#include "base/process.h"
#include "base/running_clock.h"
#include "nccl/streams.h"

namespace hccl::nccl {
namespace {

using Sequence = std::vector<StartUp>;

struct Running {
  std::atomic<int> start_ups{0};
};

// An aborted start-up ends within a tenth of this time, unless it waits for the device.
constexpr std::chrono::seconds kWaitForStartUps{2};

// A start-up on another thread must not call CUDA while that is being torn down.
void PrepareAllForExit() {
  for (const auto& each : PerProcess<Registry>().All()) each->PrepareForExit();
  const auto deadline = RunningClock::now() + kWaitForStartUps;
  while (PerProcess<Running>().start_ups.load() > 0 && RunningClock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

Status Make(const StartUp& start_up) {
  hcclComm_t inner = nullptr;
  if (start_up.made == nullptr) return start_up.make(&inner, nullptr);
  hcclConfig_t config = start_up.made->ConfigForHccl();
  HCCL_RETURN_IF_ERROR(start_up.make(&inner, &config));
  HCCL_RETURN_IF_ERROR(start_up.made->Adopt(inner));
  const Gpu& gpu = start_up.made->gpu();
  HCCL_ASSIGN_OR_RETURN(const SharedStream stream, PerProcess<Streams>().ForStartUp(gpu));
  // The handler is registered again, so that it runs before those that hccl has registered since
  // Launch.
  [[maybe_unused]] static const int registered = std::atexit(PrepareAllForExit);
  return Outcome(hcclCommConnectGpus(inner, stream.get()));
}

void End(const StartUp& start_up, const Status& outcome, bool blocking) {
  if (start_up.made != nullptr) start_up.made->EndStartUp(outcome);
  // The parent becomes ready last, because a caller who sees that goes on to use the child.
  if (!blocking && start_up.parent != nullptr) start_up.parent->EndBackground();
  if (blocking && !outcome.ok()) Withdraw(start_up);
}

Status RunInOrder(const Sequence& sequence, bool blocking) {
  Status first;
  for (const StartUp& start_up : sequence) {
    ++PerProcess<Running>().start_ups;
    const Status outcome = Guarded([&] { return Make(start_up); });
    --PerProcess<Running>().start_ups;
    End(start_up, outcome, blocking);
    first.Update(outcome);
  }
  return first;
}

// Other ranks match the splits of one parent by their order.
std::vector<Sequence> ByParent(std::vector<StartUp> start_ups) {
  std::vector<Sequence> sequences;
  for (StartUp& start_up : start_ups) {
    const auto found = std::find_if(sequences.begin(), sequences.end(), [&](const Sequence& each) {
      return start_up.parent != nullptr && each[0].parent == start_up.parent;
    });
    (found != sequences.end() ? *found : sequences.emplace_back()).push_back(std::move(start_up));
  }
  return sequences;
}

}  // namespace

Status Launch(std::vector<StartUp> start_ups) {
  if (start_ups.empty()) return OkStatus();
  [[maybe_unused]] static const int registered = std::atexit(PrepareAllForExit);
  // As in NCCL, a split blocks if its parent does.
  const bool blocking = std::all_of(start_ups.begin(), start_ups.end(), [](const StartUp& each) {
    return (each.parent != nullptr ? each.parent : each.made)->blocking();
  });
  for (const StartUp& each : start_ups) {
    if (!blocking && each.parent != nullptr) each.parent->BeginBackground();
  }
  const std::vector<Sequence> sequences = ByParent(std::move(start_ups));
  if (blocking && sequences.size() == 1) return RunInOrder(sequences[0], blocking);

  Status status;
  std::vector<std::future<Status>> outcomes;
  for (const Sequence& sequence : sequences) {
    const auto task = std::make_shared<std::packaged_task<Status()>>(
        [sequence, blocking] { return RunInOrder(sequence, blocking); });
    std::future<Status> outcome = task->get_future();
    if (const Status started = RunInBackground([task] { (*task)(); }); started.ok()) {
      outcomes.push_back(std::move(outcome));
    } else {
      for (const StartUp& each : sequence) End(each, started, blocking);
      status.Update(started);
    }
  }
  if (!blocking) return status.ok() ? InProgress() : status;
  for (std::future<Status>& outcome : outcomes) status.Update(outcome.get());
  return status;
}

void Withdraw(const StartUp& start_up) {
  PerProcess<Registry>().Remove(start_up.handle);
  *start_up.place = nullptr;
}

Status RunInBackground(std::function<void()> body) {
  HCCL_ASSIGN_OR_RETURN(std::thread thread, StartThread("nccl-call", std::move(body)));
  thread.detach();
  return OkStatus();
}

}  // namespace hccl::nccl
