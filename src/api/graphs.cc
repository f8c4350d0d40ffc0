#include "absl/strings/ascii.h"
#include "api/submit.h"
#include "compiler/print/graph.h"
#include "scheduler/captured_graph.h"

namespace hccl {
namespace {

using Graphs = HandleTable<CapturedGraph, 0x6a>;

Status Use(hcclGraph_t graph, Graphs::Pin& pin) {
  pin = PerProcess<Graphs>().Use(ValueOf(graph));
  return pin ? OkStatus() : Unusable<Graphs>(graph, "graph");
}

Status UseForCapture(hcclStream_t stream, Streams::Pin& pin) {
  HCCL_RETURN_IF_ERROR(RefuseInGroup());
  if (stream != nullptr) return Use(stream, pin);
  return Error(hcclInvalidArgument, "the NULL stream cannot be captured, since its calls block");
}

StatusOr<std::string> Print(const Graph& graph, absl::string_view format) {
  std::vector<GraphCall> calls;
  std::deque<Plan> plans;
  for (const Graph::Node& node : graph.nodes()) {
    Plan* plan = node.launch.plan != nullptr ? &plans.emplace_back(*node.launch.plan) : nullptr;
    if (plan != nullptr) plan->SetCount(node.launch.op.count);
    const Command* command = node.launch.command();
    calls.push_back(
        {command != nullptr ? command->Describe() : Describe(node.launch.op), plan, node.after});
  }
  const std::string name = absl::AsciiStrToLower(absl::StripAsciiWhitespace(format));
  if (name == "text") return GraphAsText(calls);
  if (name == "json") return GraphAsJson(calls);
  if (name == "dot") return GraphAsDot(calls);
  return Error(hcclInvalidArgument, R"(the format is "%s", but must be text, json or dot)", format);
}

struct LastDescription {
  std::string text;
};

}  // namespace
}  // namespace hccl

using namespace hccl;

hcclResult_t hcclStreamBeginCapture(hcclStream_t stream) {
  return Enter(__func__, [&] {
    Streams::Pin pin;
    HCCL_RETURN_IF_ERROR(UseForCapture(stream, pin));
    if (pin->device() != nullptr) {
      return Error(hcclInvalidUsage, "a CUDA stream is captured by cudaStreamBeginCapture");
    }
    return pin->BeginCapture();
  });
}

hcclResult_t hcclStreamEndCapture(hcclStream_t stream, hcclGraph_t* graph) {
  return Enter(__func__, [&] {
    Streams::Pin pin;
    HCCL_RETURN_IF_ERROR(NotNull(graph, "graph"));
    *graph = nullptr;
    HCCL_RETURN_IF_ERROR(UseForCapture(stream, pin));
    HCCL_ASSIGN_OR_RETURN(const std::unique_ptr<Capture> capture, pin->EndCapture());
    HCCL_ASSIGN_OR_RETURN(std::unique_ptr<CapturedGraph> made, CapturedGraph::Make(*capture));
    HCCL_ASSIGN_OR_RETURN(const uint64_t handle, PerProcess<Graphs>().Add(std::move(made)));
    *graph = HandleOf<hcclGraph_t>(handle);
    return OkStatus();
  });
}

hcclResult_t hcclGraphLaunch(hcclGraph_t graph, hcclStream_t stream) {
  return EnterInGroup(__func__, [&] {
    Graphs::Pin pin;
    Streams::Pin stream_pin;
    HCCL_RETURN_IF_ERROR(RefuseInGroup());
    HCCL_RETURN_IF_ERROR(Use(graph, pin));
    if (stream != nullptr) HCCL_RETURN_IF_ERROR(Use(stream, stream_pin));
    const bool blocking = stream == nullptr;
    return pin->Start(blocking ? PerThread<CallGroup>().own_stream() : *stream_pin, blocking);
  });
}

hcclResult_t hcclGraphArm(hcclGraph_t graph, const uint64_t* trigger, uint64_t* done) {
  return Enter(__func__, [&] {
    Graphs::Pin pin;
    HCCL_RETURN_IF_ERROR(Use(graph, pin));
    HCCL_RETURN_IF_ERROR(CheckWord(trigger, "trigger"));
    HCCL_RETURN_IF_ERROR(CheckWord(done, "done"));
    if (trigger == done) return Error(hcclInvalidArgument, "trigger and done are the same word");
    return pin->Arm(trigger, done);
  });
}

hcclResult_t hcclGraphDescribe(hcclGraph_t graph, const char* format, const char** text) {
  return Enter(__func__, [&] {
    Graphs::Pin pin;
    HCCL_RETURN_IF_ERROR(Use(graph, pin));
    HCCL_RETURN_IF_ERROR(NotNull(format, "format"));
    HCCL_RETURN_IF_ERROR(NotNull(text, "text"));
    std::string& kept = PerThread<LastDescription>().text;
    HCCL_ASSIGN_OR_RETURN(kept, Print(pin->graph(), format));
    *text = kept.c_str();
    return OkStatus();
  });
}

hcclResult_t hcclGraphDestroy(hcclGraph_t graph) {
  return Enter(__func__, [&] {
    if (graph == nullptr || Graphs::IsInherited(ValueOf(graph))) return OkStatus();
    Graphs::Pin pin;
    HCCL_RETURN_IF_ERROR(Use(graph, pin));
    pin.Close();
    return pin->Disarm();
  });
}
