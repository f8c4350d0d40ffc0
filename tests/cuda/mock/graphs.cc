// Stream capture, graphs, and the user objects that they keep alive.
#include <algorithm>
#include <utility>

#include "cuda/mock/state.h"

namespace cuda_mock {
namespace {

struct Destructors {
  LanePtr lane = std::make_shared<Lane>();
};

// The last reference always goes under the mutex.
struct UserObject {
  ~UserObject() {
    Push(Global<Destructors>().lane, [run = destroy, with = data] { run(with); }, {});
  }

  CUhostFn destroy = nullptr;
  void* data = nullptr;
  unsigned callers_references = 0;
};

struct Node {
  Action action;
  std::set<size_t> after;
  size_t branch;  // Which of the capture's streams it was on.
};

using OpenCaptures = std::set<Capture*>;

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

struct Graph {
  std::vector<Node> nodes;
  std::vector<Context*> branches;
  std::vector<std::shared_ptr<UserObject>> objects;
  bool in_capture = true;
};

struct Executable {
  Graph graph;
  std::vector<LanePtr> lanes;  // The first branch runs on the launching stream's instead.
  OperationPtr last_launch;
};

bool AllLeadTo(const Graph& graph, std::set<size_t> reached) {
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    if (!reached.contains(i)) return false;
    reached.insert(graph.nodes[i].after.begin(), graph.nodes[i].after.end());
  }
  return true;
}

// Only edges bind a graph. So this stays on the earliest branch that it can, whatever the order of
// capture was, which shows if a context has one queue.
std::vector<size_t> LaunchOrder(const std::vector<Node>& nodes) {
  std::vector<size_t> unmet(nodes.size());
  std::vector<std::vector<size_t>> followers(nodes.size());
  std::set<std::pair<size_t, size_t>> ready;
  for (size_t i = 0; i < nodes.size(); ++i) {
    unmet[i] = nodes[i].after.size();
    for (const size_t earlier : nodes[i].after) followers[earlier].push_back(i);
    if (unmet[i] == 0) ready.emplace(nodes[i].branch, i);
  }
  std::vector<size_t> order;
  while (!ready.empty()) {
    order.push_back(ready.extract(ready.begin()).value().second);
    for (const size_t later : followers[order.back()]) {
      if (--unmet[later] == 0) ready.emplace(nodes[later].branch, later);
    }
  }
  return order;
}

void ReleaseReferences(CUuserObject handle, unsigned count) {
  const auto object = Handles<UserObject>::Get(handle);
  Require(count > 0 && count <= object->callers_references);
  object->callers_references -= count;
  if (object->callers_references == 0) Handles<UserObject>::Remove(handle);
}

CUstreamCaptureStatus StatusOf(const Stream& stream) {
  if (&stream == stream.context->legacy.get()) {
    for (const StreamPtr& other : stream.context->streams) {
      Require(!other->blocking || !other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    }
  }
  if (!stream.capture) return CU_STREAM_CAPTURE_STATUS_NONE;
  return stream.capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                     : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

}  // namespace

void AddNode(Stream& stream, Action action) {
  const Capture& capture = *stream.capture;
  Require(!capture.invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  size_t branch = 0;
  while (capture.streams[branch].get() != &stream) ++branch;
  std::vector<Node>& nodes = Handles<Graph>::Get(capture.graph)->nodes;
  nodes.push_back({std::move(action), std::exchange(stream.frontier, {nodes.size()}), branch});
}

void Invalidate(Capture& capture, CUresult result) {
  capture.invalidated = true;
  throw result;
}

void CheckUnsafeCall() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (Capture* capture : Global<OpenCaptures>()) {
    const bool forbids = capture->thread == ThreadId()
                             ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                             : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                   thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    if (forbids) Invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
}

}  // namespace cuda_mock

using namespace cuda_mock;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return Call(__func__, [&] { std::swap(*mode, thread_mode); });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return Call(__func__, [&] {
    const StreamPtr stream = StreamOf(handle);
    Require(stream != stream->context->legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    Require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    stream->capture = std::make_shared<Capture>();
    stream->capture->mode = mode;
    stream->capture->streams = {stream};
    Handles<Graph>::Add(&stream->capture->graph);
    Global<OpenCaptures>().insert(stream->capture.get());
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* result) {
  return Call(__func__, [&] {
    const StreamPtr stream = StreamOf(handle);
    const std::shared_ptr<Capture> capture = stream->capture;
    *result = nullptr;
    Require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    if (capture->streams[0] != stream) Invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture->thread != ThreadId()) {
      Invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    }
    const auto graph = Handles<Graph>::Get(capture->graph);
    const bool joined = AllLeadTo(*graph, stream->frontier);
    Handles<Graph>::Remove(std::exchange(capture->graph, nullptr));
    Global<OpenCaptures>().erase(capture.get());
    for (const StreamPtr& member : std::exchange(capture->streams, {})) {
      graph->branches.push_back(member->context);
      member->capture = nullptr;
      member->frontier.clear();
    }
    Require(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    Require(joined, CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    Handles<Graph>::Add(result, graph).in_capture = false;
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return Call(__func__, [&] { *status = StatusOf(*StreamOf(handle)); });
}

extern "C" [[gnu::visibility("default")]] CUresult cuStreamGetCaptureInfo_v2(
    CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
    const CUgraphNode** dependencies, size_t* num_dependencies) {
  return Call(__func__, [&] {
    if (dependencies != nullptr || num_dependencies != nullptr) Fault("nodes have no handles here");
    const StreamPtr stream = StreamOf(handle);
    *status = StatusOf(*stream);
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    if (id != nullptr) *id = stream->capture->id;
    if (graph != nullptr) *graph = stream->capture->graph;
  });
}

CUresult cuGraphDestroy(CUgraph handle) {
  return Call(__func__, [&] {
    Require(!Handles<Graph>::Get(handle)->in_capture, CUDA_ERROR_ILLEGAL_STATE);
    Handles<Graph>::Remove(handle);
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* handle, CUgraph graph_handle,
                                     unsigned long long /*flags*/) {
  return Call(__func__, [&] {
    Unlocked(Current());
    const auto graph = Handles<Graph>::Get(graph_handle);
    Require(!graph->in_capture, CUDA_ERROR_ILLEGAL_STATE);
    Executable& executable = Handles<Executable>::Add(handle);
    executable.graph = *graph;
    for (Context* context : graph->branches) executable.lanes.push_back(NewLane(*context));
  });
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
  return Call(__func__, [&] { Handles<Executable>::Remove(handle); });
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream_handle) {
  return Call(__func__, [&] {
    Current();
    const auto executable = Handles<Executable>::Get(handle);
    const StreamPtr stream = StreamOf(stream_handle);
    if (stream->capture) Invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    std::vector<OperationPtr> before = Admit(*stream);
    before.push_back(executable->last_launch);
    const OperationPtr start = Push(stream->lane, nullptr, std::move(before), false);
    const std::vector<Node>& nodes = executable->graph.nodes;
    std::vector<OperationPtr> operations(nodes.size());
    for (const size_t index : LaunchOrder(nodes)) {
      const Node& node = nodes[index];
      std::vector<OperationPtr> after = {start};
      for (const size_t earlier : node.after) after.push_back(operations[earlier]);
      const LanePtr& lane = node.branch == 0 ? stream->lane : executable->lanes[node.branch];
      operations[index] = Push(lane, node.action, std::move(after), false);
    }
    const Action keep_alive = [objects = executable->graph.objects] {};
    stream->last = executable->last_launch = Push(stream->lane, keep_alive, std::move(operations));
    if (Global<Options>().launches_block) Await(stream->last);
  });
}

CUresult cuUserObjectCreate(CUuserObject* handle, void* data, CUhostFn destroy, unsigned references,
                            unsigned flags) {
  return Call(__func__, [&] {
    Require(handle != nullptr && destroy != nullptr && references > 0 &&
            flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    UserObject& object = Handles<UserObject>::Add(handle);
    object.destroy = destroy;
    object.data = data;
    object.callers_references = references;
  });
}

CUresult cuUserObjectRelease(CUuserObject handle, unsigned count) {
  return Call(__func__, [&] { ReleaseReferences(handle, count); });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject handle, unsigned count,
                                 unsigned flags) {
  return Call(__func__, [&] {
    Require(count > 0 && flags <= CU_GRAPH_USER_OBJECT_MOVE);
    Handles<Graph>::Get(graph)->objects.push_back(Handles<UserObject>::Get(handle));
    if (flags == CU_GRAPH_USER_OBJECT_MOVE) ReleaseReferences(handle, count);
  });
}
