// The events of a worker's trace, on their way from whoever holds the worker to one reader. The
// writer never waits: an event that finds no room is dropped, and counted.
#pragma once

#include <atomic>
#include <bit>
#include <chrono>
#include <span>

#include "absl/functional/function_ref.h"
#include "base/mapping.h"
#include "offload/op_descriptor.h"

namespace hccl {

// The clock of traces and latencies, in nanoseconds.
inline int64_t SteadyNanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Consecutive iterations of one entry, which ran without a wait.
struct EntryRun {
  uint64_t bytes;
  uint64_t iteration;  // The first.
  uint32_t number;     // Of its collective, or 0.
  uint32_t entry;
  int32_t from;  // The first peer that it receives from, or kNoRank.
  int32_t to;
  uint32_t iterations;
  uint16_t opcode;
  uint16_t worker = 0;  // Among those that share the call.
};

// It is stored as it lies in memory: see comm/trace_file.h.
struct TraceEvent {
  enum class Type : uint64_t { kOperation, kFailedOperation, kEntry, kDropped };

  int64_t begin;
  int64_t end;
  Type type;
  union {
    OpDescriptor operation;  // The number of a captured collective counts its runs.
    EntryRun entry;
    uint64_t dropped;
  };
};
static_assert(sizeof(TraceEvent) == 64 && sizeof(OpDescriptor) == sizeof(EntryRun));

class TraceBuffer {
 public:
  explicit TraceBuffer(Mapping memory)
      : memory_(std::move(memory)),
        events_(reinterpret_cast<TraceEvent*>(memory_.data()),
                std::bit_floor(memory_.size() / sizeof(TraceEvent))) {}

  // Entries leave a quarter of the room to operations, which say more.
  void Push(const TraceEvent& event) {
    const uint64_t written = written_.load(std::memory_order_relaxed);
    const size_t room = events_.size() / 4 * (event.type == TraceEvent::Type::kEntry ? 3 : 4);
    if (written - read_.load(std::memory_order_acquire) >= room) {
      dropped_.fetch_add(1, std::memory_order_relaxed);
      return;
    }
    events_[written & (events_.size() - 1)] = event;
    written_.store(written + 1, std::memory_order_release);
  }

  // Passes on the events that are there, and returns how many were dropped since the last call.
  uint64_t Drain(absl::FunctionRef<void(std::span<const TraceEvent>)> take) {
    const uint64_t written = written_.load(std::memory_order_acquire);
    for (uint64_t read = read_.load(std::memory_order_relaxed); read < written;) {
      const size_t first = read & (events_.size() - 1);
      const size_t count = std::min<uint64_t>(written - read, events_.size() - first);
      take(events_.subspan(first, count));
      read_.store(read += count, std::memory_order_release);
    }
    return dropped_.exchange(0, std::memory_order_relaxed);
  }

 private:
  const Mapping memory_;
  const std::span<TraceEvent> events_;
  std::atomic<uint64_t> written_{0};
  std::atomic<uint64_t> read_{0};
  std::atomic<uint64_t> dropped_{0};
};

}  // namespace hccl
