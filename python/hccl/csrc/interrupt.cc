#include "interrupt.h"

#include <dlfcn.h>
#include <unistd.h>

#include <csignal>

#include "groups.h"

namespace hccl::pytorch {
namespace {

using AddPendingCall = int (*)(int (*)(void*), void*);

constexpr std::chrono::milliseconds kPatience{500};

std::atomic<bool (*)()> raises_keyboard_interrupt = nullptr;
std::atomic<void (*)(int)> pythons_handler = nullptr;

// Only the main thread writes these two. A new call shows that it has been back in Python.
std::atomic<uint64_t> calls_of_main = 0;
std::atomic<const Communicator*> awaited_by_main = nullptr;
int start_up_interrupted = 0;

// One more than calls_of_main was at the last signal, or 0 once that has been dealt with.
std::atomic<uint64_t> signalled_at = 0;
// Only the watchdog uses these two.
uint64_t watched = 0;
Clock::time_point watched_since;
std::atomic<bool> main_ran_python = false;

bool IsMainThread() {
  // A forked child's only thread keeps the parent's answer, which is right if that was its main.
  static thread_local const bool is_main = gettid() == getpid();
  return is_main;
}

AddPendingCall FindAddPendingCall() {
  static const auto found =
      reinterpret_cast<AddPendingCall>(dlsym(RTLD_DEFAULT, "Py_AddPendingCall"));
  return found;
}

void NoteSignal(int number) {
  signalled_at = calls_of_main + 1;
  pythons_handler.load()(number);
}

// Another library's handler may call the one that it has replaced, so we go only before Python's.
bool IsInPython(void (*handler)(int)) {
  Dl_info of_handler{};
  Dl_info of_python{};
  return dladdr(reinterpret_cast<void*>(handler), &of_handler) != 0 &&
         dladdr(reinterpret_cast<void*>(FindAddPendingCall()), &of_python) != 0 &&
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

void WatchInterrupts(bool (*raises)()) {
  raises_keyboard_interrupt = FindAddPendingCall() != nullptr ? raises : nullptr;
  if (raises_keyboard_interrupt != nullptr) GoBeforePythonsHandler();
}

void HandleInterrupts(const std::vector<Group>& groups) {
  const auto raises = raises_keyboard_interrupt.load();
  if (raises == nullptr) return;
  GoBeforePythonsHandler();
  uint64_t signalled = signalled_at;
  if (signalled == 0) return;
  const auto forget = [&] {
    signalled_at.compare_exchange_strong(signalled, 0);
    watched = 0;
  };
  if (std::exchange(watched, signalled) != signalled) {
    watched_since = Clock::now();
    main_ran_python = false;
    FindAddPendingCall()([](void*) { return main_ran_python = true, 0; }, nullptr);
  }
  const auto is_back = [&] { return calls_of_main + 1 != signalled || main_ran_python; };
  if (is_back()) return forget();
  if (Clock::now() - watched_since < kPatience) return;
  if (!raises() || is_back()) return forget();
  const Communicator* const awaited = awaited_by_main;
  if (awaited != nullptr) __atomic_store_n(&start_up_interrupted, 1, __ATOMIC_RELAXED);
  for (const Group& group : groups) {
    if (awaited != nullptr ? group.communicator.get() == awaited : HasAwaitedFuture(group)) {
      AbortInBackground(group, "the call was interrupted by Ctrl-C", hcclAborted);
    }
  }
  forget();
}

Waiting::Waiting(const Communicator* communicator)
    : is_outermost_on_main_(IsMainThread() &&
                            awaited_by_main.load(std::memory_order_relaxed) == nullptr) {
  if (!is_outermost_on_main_) return;
  calls_of_main.store(calls_of_main.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  awaited_by_main.store(communicator, std::memory_order_relaxed);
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
