// What Python calls, as torch.ops.open_hccl. Operators need neither Python's headers nor the
// pybind11 that PyTorch was built with, and they run without the GIL.
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend.h"
#include "error.h"
#include "exit.h"
#include "memory.h"
#include "reconfigurable.h"
#include "wire.h"

namespace hccl::pytorch {
namespace {

c10::intrusive_ptr<c10d::Backend> MakeBackend(c10d::ProcessGroup& group, Timeout timeout,
                                              bool like_gloo, bool reconfigurable) {
#ifdef C10D_BACKEND_HAS_RECONFIGURE
  if (reconfigurable) {
    return c10::make_intrusive<Reconfigurable>(group.getStore(), group.getRank(), group.getSize(),
                                               timeout, like_gloo);
  }
#endif
  HCCL_REQUIRE(!reconfigurable, "this version of PyTorch cannot reconfigure a group");
  return c10::make_intrusive<Backend>(*group.getStore(), group.getRank(), group.getSize(), timeout,
                                      like_gloo);
}

// Gives the group an hccl backend, under the name of the CPU.
void Attach(const c10::intrusive_ptr<c10d::ProcessGroup>& group, int64_t timeout_ms, bool like_gloo,
            bool reconfigurable) {
  int version = 0;
  hcclGetVersion(&version);
  HCCL_REQUIRE(version == HCCL_VERSION_CODE, "this process has loaded another library of the same ",
               "name (version ", version, ", not ", HCCL_VERSION_CODE, "); import hccl before it");
  group->setBackend(at::kCPU, c10d::ProcessGroup::CUSTOM,
                    MakeBackend(*group, Timeout(timeout_ms), like_gloo, reconfigurable));
}

// The group is one that _extension.py has made to carry the backend.
Communicator& CommunicatorOf(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  const c10d::Backend* const backend = group->getBackend(at::kCPU).get();
#ifdef C10D_BACKEND_HAS_RECONFIGURE
  if (const auto* outer = dynamic_cast<const Reconfigurable*>(backend)) {
    return outer->Current()->communicator();
  }
#endif
  const auto* const ours = dynamic_cast<const Backend*>(backend);
  HCCL_REQUIRE(ours != nullptr, "the group has another backend");
  return ours->communicator();
}

int64_t TimeoutOf(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  return group->getBackend(at::kCPU)->getBackendOptions()->timeout.count();
}

std::vector<int64_t> FailedRanksOf(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  const std::vector<int> ranks = CommunicatorOf(group).FailedRanks();
  return {ranks.begin(), ranks.end()};
}

// The values are in the order of hccl.Counters.
std::vector<int64_t> CountersOf(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                                std::optional<int64_t> peer) {
  HCCL_REQUIRE(!peer || (*peer >= 0 && *peer < group->getSize()), "the peer is ", *peer,
               ", but the ranks are 0 to ", group->getSize() - 1);
  Communicator& communicator = CommunicatorOf(group);
  hcclCounters_t counters = HCCL_COUNTERS_INITIALIZER;
  communicator.Check(hcclCommGetCounters(
      communicator.handle(), static_cast<int>(peer.value_or(HCCL_ALL_PEERS)), &counters));
  const uint64_t fields[] = {counters.operations, counters.bytesSent, counters.bytesReceived,
                             counters.retries, counters.worstLatencyNs};
  return {std::begin(fields), std::end(fields)};
}

// The rest serves _futures.py, which knows a group by the id of its sequencer, or 0 for none.

// Gives the position of a callback that is being attached, and whether that is inside another.
std::tuple<int64_t, bool> PlaceCallback() {
  const Position position = Sequencer::NextPosition();
  KeepWireForCallback(position);
  return {position, CurrentCallback() != nullptr};
}

// Operators that take futures have no unboxed form.
void FindOrigin(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const Origin origin = OriginOf(torch::jit::pop(*stack).toFuture());
  torch::jit::push(*stack, origin.sequencer ? origin.sequencer->id() : 0, origin.position);
}

void QueueCallback(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const Future gate = torch::jit::pop(*stack).toFuture();
  const Future parent = torch::jit::pop(*stack).toFuture();
  const Position position = torch::jit::pop(*stack).toInt();
  if (const auto sequencer = FindSequencer(torch::jit::pop(*stack).toInt())) {
    sequencer->AddCallback(position, parent, gate);
  } else {
    parent->addCallback([gate](auto&) { gate->markCompleted(); });
  }
}

}  // namespace

TORCH_LIBRARY(open_hccl, library) {
  library.def("attach", Attach);
  library.def("buffer", Buffer);
  library.def("counters", CountersOf);
  library.def("empty", Empty);
  library.def("failed_ranks", FailedRanksOf);
  library.def("prepare_to_exit", PrepareToExit);
  library.def("timeout", TimeoutOf);
  library.def("watch_interrupts", [](int64_t raises, int64_t marker) {
    WatchInterrupts(reinterpret_cast<bool (*)()>(raises), static_cast<int>(marker));
  });
  library.def("note_signals_handled", NoteSignalsHandled);

  library.def("enter_wire", EnterWire);
  library.def("leave_wire", LeaveWire);
  library.def("quantize(Tensor(a!) tensor, int format) -> ()", Quantize);

  library.def("place_callback", PlaceCallback);
  library.def("origin_of(Future(t) future) -> (int, int)",
              torch::CppFunction::makeFromBoxedFunction<FindOrigin>());
  library.def("queue_callback(int group, int position, Future(t) parent, Future(t) gate) -> ()",
              torch::CppFunction::makeFromBoxedFunction<QueueCallback>());
  library.def(
      "enter_callback", [](int64_t group, int64_t position, int64_t identity, bool may_overtake) {
        EnterCallback(
            {{FindSequencer(group), position}, static_cast<uint64_t>(identity), may_overtake});
        EnterWireOfCallback(position);
      });
  library.def("leave_callback", [] {
    LeaveWire();
    LeaveCallback();
  });
  library.def("prepare_to_wait", [](int64_t group, int64_t position) {
    PrepareToWait({FindSequencer(group), position});
  });
}

}  // namespace hccl::pytorch
