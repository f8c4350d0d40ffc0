// An operation on a stream that needs no link: a wait for a word, a write to one, a callback, or
// the run of a graph. A scheduler runs it.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "offload/queue.h"
#include "scheduler/timed_poll.h"

namespace hccl {

// Bytes of the program's memory that a launch reads or writes.
struct Region {
  const void* start;
  uint64_t bytes;
  bool written;
};
using RegionVisitor = absl::FunctionRef<void(const Region&)>;

class Command {
 public:
  // What the scheduler keeps for one launch of a command, from its start to its end.
  struct Run {
    const Task* task = nullptr;
    Status earlier;  // The unreported failure of an earlier launch on the stream.
    TimedPoll poll;
  };

  virtual ~Command() = default;

  // Only the thread that holds the scheduler calls these, and none may block.

  virtual StatusOr<Progress> Advance(Run& run) = 0;
  // Tells a sleeper what could let the command move.
  virtual void Watch(Run& run, Sleeper& sleeper) { run.poll.LimitSleep(sleeper); }
  // Its launch has ended, whether or not it has run.
  virtual void OnEnd() {}
  // The scheduler has stopped, so whatever waits for the command must be let go.
  virtual void Abandon() {}

  virtual std::string Describe() const = 0;
  virtual void ForEachRegion(RegionVisitor /*visit*/) const {}
  // Returns why a graph cannot hold it, if none can.
  virtual Status CheckCapturable() const { return OkStatus(); }
  // Returns the error of a communicator that it needs, if one has failed.
  virtual Status FindBrokenCommunicator() const { return OkStatus(); }
};

inline Launch LaunchOf(std::shared_ptr<Command> command) {
  return {{{.type = OpDescriptor::Type::kCommand}}, nullptr, std::move(command)};
}

// Visits the memory that a launch of any kind has yet to touch.
void ForEachRegion(const Launch& launch, RegionVisitor visit);
// Whether the CPU or a link is to touch a region of the launch whose start `matches`.
bool UsesMemory(const Launch& launch, absl::FunctionRef<bool(const void*)> matches);

}  // namespace hccl
