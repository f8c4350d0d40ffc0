// What a caller writes to the doorbell: all that a worker needs to do one operation.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "offload/completion_counter.h"
#include "offload/gate.h"
#include "offload/prepared_plan.h"
#include "transport/route.h"

namespace hccl {

class Graph;
class Watcher;

// Where alltoallv's blocks lie, in elements.
struct BlockLayout {
  // For an alltoallv that reads its counts when it runs, and fills the extents in then.
  struct Dynamic {
    std::shared_ptr<const PreparedPlan> exchange;  // An alltoall of one count.
    const size_t* send_counts;
    const size_t* send_offsets;  // Null if the blocks are packed.
    size_t* receive_counts;
    uint64_t send_capacity;
    uint64_t receive_capacity;
  };

  std::vector<Extent> input;
  std::vector<Extent> output;
  uint64_t longest = 0;
  std::optional<Dynamic> dynamic;
};

// A communicator or a graph owns its tables, and lends them to launches.
struct BlockTable : BlockLayout {
  std::atomic<bool> in_use{false};

  struct GiveBack {
    void operator()(BlockTable* table) const {
      table->in_use.store(false, std::memory_order_release);
    }
  };
  using Handle = std::unique_ptr<BlockTable, GiveBack>;
};

// A collective, with its factor if it is a premultiplied sum.
struct Scalar {
  alignas(8) std::array<std::byte, 8> value{};
  const void* address = nullptr;  // If set, `value` is read from here when the launch starts.
};

// A send or a receive.
struct PointToPoint {
  static constexpr int kAnyPeer = -1;
  int peer;
  int* source;  // If set, it is told the peer that a receive from any has chosen.
};

// A one-sided operation. It travels to its target as it is.
struct Access {
  enum class Type : uint32_t { kPut, kGet, kFlush };
  static constexpr int32_t kNone = -1;
  Type type;
  int32_t peer;
  int32_t window = kNone;
  int32_t signal = kNone;  // Raised after a put.
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

struct SignalWait {
  int peer;
  int signal;
  uint64_t count;
};

// A worker gives itself this task, to answer the next access from a peer.
struct Service {
  int peer;
};

// The rest need no link, and run on a sequencer.

struct ValueWait {
  const uint64_t* word;
  uint64_t value;
  std::chrono::milliseconds timeout;
  const std::atomic<bool>* cancelled = nullptr;
};

// What a word that reports progress holds after a failure.
inline constexpr uint64_t kFailedValue = UINT64_MAX;

struct ValueWrite {
  uint64_t* word;
  uint64_t value;
};

struct Callback {
  hcclStreamCallback_t function;
  void* argument;
};

struct GraphRun {
  Graph* graph;
  bool blocking;
};

// Runs an armed graph once for each increment of the trigger, until it is disarmed.
struct Trigger {
  Graph* graph;
  const uint64_t* trigger;
  uint64_t* done;
  uint64_t start;  // The trigger's value when it was armed.
};

struct Watching {
  Watcher* watcher;
};

using Operation = std::variant<Scalar, PointToPoint, Access, SignalWait, Service, ValueWait,
                               ValueWrite, Callback, GraphRun, Trigger, Watching>;

struct Launch {
  // The plan of a collective or message. For the launch of a graph it is null, but shares the
  // ownership of that graph.
  std::shared_ptr<const PreparedPlan> plan;
  uint64_t count = 0;  // The call's own. The plan has that of its size class.
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  BlockTable::Handle blocks;
  Route route = kCollectiveRoute;
  Operation operation;

  CompletionCounter* completions = nullptr;
  Gate* gate = nullptr;  // If set, it also waits for a device's stream.
  // It starts once `completions` has counted this many finished launches. Sharing a word
  // keeps an entry of the doorbell to two cache lines.
  uint64_t after : 63 = 0;
  // If set, no caller is sure to wait for it, so an engine must run it.
  bool for_engine : 1 = false;

  // These two need a launch that has a plan.
  Collective call() const {
    Collective exact = plan->call;
    exact.count = count;
    return exact;
  }
  bool IsCollective() const { return std::holds_alternative<Scalar>(operation); }
  bool IsReceive() const {
    return std::holds_alternative<PointToPoint>(operation) && plan->call.to == kNoRank;
  }
  // The same operation, for another run. It owns nothing, so this launch must outlast it.
  Launch ForReplay() const {
    return {.plan = {std::shared_ptr<void>(), plan.get()},
            .count = count,
            .input = input,
            .output = output,
            .blocks = BlockTable::Handle(blocks.get()),
            .route = route,
            .operation = operation,
            .gate = gate};
  }
  // Moves the blocks into `table`, so that the communicator gets its own back.
  void KeepBlocksIn(BlockTable& table) {
    if (blocks == nullptr) return;
    static_cast<BlockLayout&>(table) = *blocks;
    blocks.reset(&table);
  }
  // Whether any of the program's buffers or words that it has yet to touch starts at such an
  // address.
  bool UsesMemory(absl::FunctionRef<bool(const void*)> matches) const;
  // The bits of a collective's signature that its plan does not give.
  uint32_t SignatureFlags() const {
    return (blocks != nullptr && blocks->dynamic ? kDynamicCounts : 0) |
           (gate != nullptr && gate->between_gpus ? kBetweenGpus : 0);
  }
};

}  // namespace hccl
