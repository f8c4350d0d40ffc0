// What a worker or a scheduler is given to do.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "offload/completion_counter.h"
#include "offload/gate.h"
#include "offload/op_descriptor.h"
#include "offload/prepared_plan.h"

namespace hccl {

class Command;
class SharedRun;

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

// The factor of a premultiplied sum.
struct Scalar {
  alignas(8) std::array<std::byte, 8> value{};
  const void* address = nullptr;  // If set, `value` is read from here when the launch starts.
};

// Where a receive from any peer stores the rank that it has chosen.
struct SourceRank {
  int* address;  // It may be null.
};

// An operation with its buffers. It is all that a blocking call needs once its plan is bound.
struct Call {
  OpDescriptor op;
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
};

// A call that can wait in a queue: it owns what it needs, and knows its place on its stream.
struct Launch : Call {
  // Only a collective or a message has one. Its count is that of the size class.
  std::shared_ptr<const PreparedPlan> plan;
  // What only some operations have. One with a SharedRun is a worker's share of another launch.
  std::variant<std::monostate, Scalar, SourceRank, std::shared_ptr<BlockLayout>,
               std::shared_ptr<Command>, SharedRun*>
      extra;

  CompletionCounter* completions = nullptr;
  Gate* gate = nullptr;  // If set, it also waits for a device's stream.
  // It starts once `completions` has counted this many finished launches. It shares 64 bits with
  // the next field, so that an entry of the doorbell fits two cache lines.
  uint64_t after : 63 = 0;
  // If set, no caller is sure to wait for it, so an engine must run it.
  bool for_engine : 1 = false;

  // Each of these is null if the launch has none.
  const Scalar* scalar() const { return std::get_if<Scalar>(&extra); }
  BlockLayout* blocks() const { return Shared<BlockLayout>(); }
  Command* command() const { return Shared<Command>(); }
  BlockLayout::Dynamic* dynamic() const {
    return blocks() != nullptr && blocks()->dynamic ? &*blocks()->dynamic : nullptr;
  }

  bool IsShare() const { return std::holds_alternative<SharedRun*>(extra); }
  // Whether the launches before it on its stream have finished.
  bool IsDue() const { return completions->finished() >= after; }
  // It needs a launch that has a plan.
  Collective call() const {
    Collective exact = plan->call;
    exact.count = op.count;
    return exact;
  }

 private:
  template <typename T>
  T* Shared() const {
    const auto* held = std::get_if<std::shared_ptr<T>>(&extra);
    return held != nullptr ? held->get() : nullptr;
  }
};

// They are in order, so std::max with kMoved says that at least something has moved.
enum class Progress : uint8_t {
  kBlocked,
  kMoved,
  kDone,
  kRequeue,  // The launch goes on in another queue.
  kFailed,   // Its queue has the error.
};

}  // namespace hccl
