#include "offload/queue.h"

#include "offload/trace_buffer.h"

namespace hccl {
namespace {

struct Describer {
  const Launch& launch;

  template <typename OnLinks>
  std::string operator()(const OnLinks& /*operation*/) const {
    return Describe(DescriptorOf(launch, 0));
  }
  std::string operator()(const ValueWait& wait) const {
    return FormatText("waitvalue(%p, %d)", wait.word, wait.value);
  }
  std::string operator()(const ValueWrite& write) const {
    return FormatText("writevalue(%p, %d)", write.word, write.value);
  }
  std::string operator()(const Callback& /*callback*/) const { return "a callback"; }
  std::string operator()(const GraphRun& /*run*/) const { return "a graph"; }
  std::string operator()(const Trigger& /*trigger*/) const { return "an armed graph"; }
  std::string operator()(const Watching& /*watching*/) const { return "a device's requests"; }
};

}  // namespace

[[gnu::noinline]] void TaskState::StartClock() {
  if (began == 0) began = SteadyNanoseconds();
  needs_full_record = true;
}

std::string Describe(const Launch& launch) {
  return std::visit(Describer{launch}, launch.operation);
}

}  // namespace hccl
