// The objects of the mock. One mutex guards them all; actions and waits run without it.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "cuda/mock/mock.h"

namespace cuda_mock {

// Threads may outlive main, so nothing global is ever destroyed.
template <typename T>
T& Global() {
  static T* const object = new T();
  return *object;
}

inline std::mutex& Mutex() { return Global<std::mutex>(); }

[[noreturn, gnu::format(printf, 1, 2)]] void Fault(const char* format, ...);
bool IsSet(const char* variable);
uint64_t NewId();

struct Options {
  int devices = 0;
  int queue_depth = 0;
  bool one_queue = false;
  bool launches_block = false;
};

// Calls.

inline void Require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw otherwise;
}

void CheckCaller(const char* function);
void BeginCall(const char* function);

// The frame of every driver function. `body` holds the mutex, and fails by Require.
template <typename Body>
CUresult Call(const char* function, const Body& body) {
  try {
    CheckCaller(function);
    const std::lock_guard lock(Mutex());
    BeginCall(function);
    body();
    return CUDA_SUCCESS;
  } catch (CUresult result) {
    return result;
  }
}

// The live objects of one kind. The real driver does not check handles, so a stale one is a fault.
template <typename T>
class Handles {
 public:
  template <typename Handle>
  static T& Add(Handle* handle, std::shared_ptr<T> object = std::make_shared<T>()) {
    Require(handle != nullptr);
    *handle = reinterpret_cast<Handle>(object.get());
    return *(Global<Handles>().live_[*handle] = std::move(object));
  }
  static std::shared_ptr<T> Get(const void* handle) {
    Require(handle != nullptr, CUDA_ERROR_INVALID_HANDLE);
    const auto found = Global<Handles>().live_.find(handle);
    if (found == Global<Handles>().live_.end()) Fault("%p is not a live handle", handle);
    return found->second;
  }
  static void Remove(const void* handle) { Global<Handles>().live_.erase(Get(handle).get()); }

 private:
  std::map<const void*, std::shared_ptr<T>> live_;
};

// Lanes: the queues of a device.

using Action = std::function<void()>;

struct Operation {
  Action action;  // May be empty. It is destroyed under the mutex.
  std::vector<std::shared_ptr<Operation>> after;
  bool takes_slot = true;
  bool done = false;
  std::condition_variable finished;
};
using OperationPtr = std::shared_ptr<Operation>;

struct Lane {
  std::deque<OperationPtr> queue;  // The first is running.
  int slots_taken = 0;
  bool has_thread = false;
  std::condition_variable filled;
};
using LanePtr = std::shared_ptr<Lane>;

OperationPtr Push(const LanePtr& lane, Action action, std::vector<OperationPtr> after,
                  bool takes_slot = true);
// These release the mutex while they wait. Null operations count as done.
void Await(const OperationPtr& operation);
void AwaitSlot(const LanePtr& lane);
void Wait(std::condition_variable& condition);
bool OnLaneThread();

// Contexts and streams.

struct Capture;
struct Context;

struct Stream {
  Context* context = nullptr;
  uint64_t id = NewId();
  bool blocking = true;  // It synchronises with the legacy stream.
  bool destroyed = false;
  LanePtr lane;
  OperationPtr last;
  std::shared_ptr<Capture> capture;
  std::set<size_t> frontier;  // The nodes that its next captured one follows.
};
using StreamPtr = std::shared_ptr<Stream>;

struct Context {
  int device = 0;
  int references = 0;
  uint64_t id = 0;
  std::set<const Context*> peers;
  std::vector<StreamPtr> streams;  // Destroyed ones too, until their work is done.
  StreamPtr legacy;
  std::map<uint64_t, StreamPtr> per_thread;
  LanePtr only_lane;
  bool locked = false;
  std::condition_variable unlocked;
};

uint64_t ThreadId();
Context& ContextOf(CUcontext handle);
Context& Current();
// Waits for the context's lock, as every call that changes the context does.
Context& Unlocked(Context& context);
void Drain(const Context& context);
// Drains the context while holding its lock.
void Quiesce(Context& context);

LanePtr NewLane(Context& context);
StreamPtr StreamOf(CUstream handle);
// Waits until the stream takes more work, and returns what that work has to follow.
std::vector<OperationPtr> Admit(Stream& stream);
// Queues the action, or captures it and returns null.
OperationPtr Submit(const StreamPtr& stream, Action action, OperationPtr after = nullptr);
// Submit for what CUDA_LAUNCH_BLOCKING affects.
void Launch(const StreamPtr& stream, Action action, bool blocks = false);

// Captures.

struct Capture {
  uint64_t id = NewId();
  uint64_t thread = ThreadId();
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  bool invalidated = false;
  CUgraph graph = nullptr;         // Null once it has ended.
  std::vector<StreamPtr> streams;  // The first began it.
};

void AddNode(Stream& stream, Action action);
// Invalidates the capture, and fails the call.
[[noreturn]] void Invalidate(Capture& capture, CUresult result);
// For the calls that the capture modes forbid.
void CheckUnsafeCall();

// Memory.

struct Region {
  enum Kind { kDevice, kImported, kManaged, kAllocatedHost, kRegisteredHost };

  bool on_host() const { return kind >= kAllocatedHost; }

  Kind kind = kDevice;
  CUdeviceptr start = 0;
  size_t bytes = 0;
  char* backing = nullptr;
  Context* context = nullptr;
  int device = 0;
  bool portable = false;
  int file = -1;
  uint64_t inode = 0;
  int references = 1;
  uint64_t id = NewId();
};

// Null for pageable memory. A range that leaves its region fails the call.
const Region* RegionOf(CUdeviceptr address, size_t bytes = 1);
// Whether kernels and stream memory operations of `context` can touch it.
bool Reaches(const Context& context, const Region* region);
bool IsPeerMemory(const Context& context, const Region& region);
// The region as queued work finds it when it runs. It faults if the range is not in one.
Region RegionInUse(CUdeviceptr address, size_t bytes, const char* user);
inline char* Backing(const Region& region, CUdeviceptr address) {
  return region.backing + (address - region.start);
}
inline void Corrupt(char* written, size_t bytes) { written[bytes / 2] ^= 0x10; }
void FreeMemoryOf(const Context& context);

// Kernels.

void RunFold(void** parameters, unsigned blocks, unsigned threads);

}  // namespace cuda_mock
