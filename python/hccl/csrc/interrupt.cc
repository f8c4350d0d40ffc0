#include "interrupt.h"

#include <dlfcn.h>
#include <unistd.h>

#include <csignal>

#include "groups.h"

namespace hccl::pytorch {
namespace {

constexpr std::chrono::milliseconds kPatience{500};

// These three are set once, the last one last.
int (*mark_as_received)(int) = nullptr;  // PyErr_SetInterruptEx, which a signal handler may call.
int marker_signal = 0;
std::atomic<bool (*)()> raises_keyboard_interrupt = nullptr;

std::atomic<void (*)(int)> pythons_handler = nullptr;
std::atomic<const Communicator*> awaited_by_main = nullptr;
int start_up_interrupted = 0;

// Signals are numbered from 1. Python has yet to handle one if these two differ.
std::atomic<uint64_t> last_received = 0;
std::atomic<uint64_t> last_handled = 0;
// The first of those that are unhandled, and when it was noticed. Only the watchdog uses them.
uint64_t watched = 0;
Clock::time_point watched_since;

bool IsMainThread() {
  // A forked child's only thread keeps the parent's answer, which is right if that was its main.
  static thread_local const bool is_main = gettid() == getpid();
  return is_main;
}

void NoteSignal(int number) {
  ++last_received;
  pythons_handler.load()(number);
  mark_as_received(marker_signal);
}

// Another library's handler may call the one that it has replaced, so we go only before Python's.
bool IsInPython(void (*handler)(int)) {
  Dl_info of_handler{};
  Dl_info of_python{};
  return dladdr(reinterpret_cast<void*>(handler), &of_handler) != 0 &&
         dladdr(reinterpret_cast<void*>(mark_as_received), &of_python) != 0 &&
         of_handler.dli_fbase == of_python.dli_fbase;
}

// Each signal.signal() puts Python's handler back, as notebooks and asyncio do all the time.
void GoBeforePythonsHandler() {
  struct sigaction found {};
  sigaction(SIGINT, nullptr, &found);
  const auto handler = found.sa_handler;
  if (handler == NoteSignal || (handler != pythons_handler && !IsInPython(handler))) return;
  pythons_handler = handler;
  struct sigaction ours = found;
  ours.sa_handler = NoteSignal;
  sigaction(SIGINT, &ours, &found);
  if (found.sa_handler != handler) sigaction(SIGINT, &found, nullptr);  // It has just changed.
}

// DDP and Future.wait block in PyTorch's code, where we do not see for which group.
bool HasAwaitedFuture(const Group& group) {
  return std::ranges::any_of(group.completer->Pending(), &Work::HasFuture);
}

}  // namespace

void WatchInterrupts(bool (*raises)(), int marker) {
  mark_as_received = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "PyErr_SetInterruptEx"));
  if (mark_as_received == nullptr) return;
  marker_signal = marker;
  GoBeforePythonsHandler();
  raises_keyboard_interrupt = raises;
}

void NoteSignalsHandled() { last_handled = last_received.load(); }

void HandleInterrupts(const std::vector<Group>& groups) {
  const auto raises = raises_keyboard_interrupt.load();
  if (raises == nullptr) return;
  GoBeforePythonsHandler();
  const uint64_t first = last_handled + 1;
  if (first > last_received) return;
  if (std::exchange(watched, first) != first) watched_since = Clock::now();
  if (Clock::now() - watched_since < kPatience || !raises() || last_handled >= first) return;
  const Communicator* const awaited = awaited_by_main;
  if (awaited != nullptr) __atomic_store_n(&start_up_interrupted, 1, __ATOMIC_RELAXED);
  for (const Group& group : groups) {
    if (awaited != nullptr ? group.communicator.get() == awaited : HasAwaitedFuture(group)) {
      AbortInBackground(group, "the call was interrupted by Ctrl-C", hcclAborted);
    }
  }
}

Waiting::Waiting(const Communicator* communicator)
    : is_outermost_on_main_(IsMainThread() &&
                            awaited_by_main.load(std::memory_order_relaxed) == nullptr) {
  if (is_outermost_on_main_) awaited_by_main.store(communicator, std::memory_order_relaxed);
}

Waiting::~Waiting() {
  if (is_outermost_on_main_) awaited_by_main.store(nullptr, std::memory_order_relaxed);
}

const int* Waiting::abort_flag() const {
  if (!is_outermost_on_main_) return nullptr;
  __atomic_store_n(&start_up_interrupted, 0, __ATOMIC_RELAXED);
  return &start_up_interrupted;
}

}  // namespace hccl::pytorch
