#include "backend.h"

#include <c10/util/ScopeExit.h>
#include <torch/headeronly/version.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "driver.h"
#include "error.h"
#include "exit.h"
#include "memory.h"
#include "sparse.h"

namespace hccl::pytorch {
namespace {

// c10d's lists are left from a time when one process drove several devices.
template <typename T>
const T& Only(const std::vector<T>& list) {
  HCCL_REQUIRE(list.size() == 1, "this operation takes one tensor from each rank, not ",
               list.size());
  return list[0];
}

// Only the root passes a list, so on other ranks the result is empty.
Backend::Tensors ListIfAny(const Backend::Lists& lists) {
  return lists.empty() ? Backend::Tensors() : Only(lists);
}

std::optional<Timeout> IfSet(Timeout timeout) {
  return timeout != c10d::kUnsetTimeout ? std::optional(timeout) : std::nullopt;
}

int UsersTag(int tag) {
  HCCL_REQUIRE(tag >= 0 && tag < kOwnTags, "the tag is ", tag, ", but must be from 0 to ",
               kOwnTags - 1);
  return tag;
}

// From 2.15, PyTorch's flight recorder sees every group, and takes a call that has no handle for
// one that never completed.
bool HasFlightRecorder() {
  return TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 215 &&
         c10d::getCvarInt({"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}, 1) > 0;
}

}  // namespace

at::Tensor AllocateTensor(int64_t elements, const at::TensorOptions& options) {
  if (!options.device().is_cpu()) return at::empty({elements}, options);
  return Buffer(elements, c10::typeMetaToScalarType(options.dtype()));
}

Backend::Backend(c10d::Store& store, int rank, int ranks, Timeout timeout, bool like_gloo)
    : Backend(std::make_shared<Communicator>(store, rank, ranks, timeout), rank, ranks, timeout,
              like_gloo) {}

Backend::Backend(std::shared_ptr<Communicator> communicator, int rank, int ranks, Timeout timeout,
                 bool like_gloo)
    : c10d::Backend(rank, ranks),
      like_gloo_(like_gloo),
      always_gives_handles_(like_gloo || HasFlightRecorder()),
      options_(c10::make_intrusive<Options>("hccl", timeout)),
      collectives_(rank, ranks, like_gloo),
      communicator_(std::move(communicator)) {
  AddGroup({communicator_, completer_, sequencer_, gpu_});
  init();
}

// Pending work keeps the communicator, and the last of it destroys it.
Backend::~Backend() {
  if (communicator_->inherited()) return;
  for (const c10::intrusive_ptr<Work>& work : completer_->Pending()) work->Watch();
  completer_->Retire();
}

void Backend::CheckUsable() const {
  HCCL_REQUIRE(!communicator_->inherited(),
               "the group belongs to the parent of this forked process");
}

template <typename CallOptions>
Backend::Handle Backend::RunCollective(Operation operation, const CallOptions& options) {
  if (estimates_.contains(this)) return Estimate(std::move(operation));
  const Waiting waiting(communicator_.get());
  const std::optional<Timeout> timeout = IfSet(options.timeout);
  const Position position = PlaceCollective(operation);
  // In a callback that may run on the group's thread, the collective ends before the call returns.
  // So its own callbacks run at once, and in the same order on all ranks.
  const Origin* const callback = CurrentCallback();
  const bool blocks = (!options.asyncOp && !timeout) || completer_->IsThisThread() ||
                      sequencer_->HasTurn() || (callback != nullptr && callback->sequencer);
  const bool on_gpu = operation.buffers.device().is_cuda();
  if (on_gpu || blocks) AwaitTurn(position);
  ++collectives_made_;
  // A call that is refused has no number.
  auto refused = c10::make_scope_exit([&, before = std::uncaught_exceptions()] {
    if (std::uncaught_exceptions() > before) --collectives_made_;
  });
  if (on_gpu) return RunOnGpu(std::move(operation), options.asyncOp);
  if (!blocks) return Start(std::move(operation), position, timeout);
  const auto work = c10::make_intrusive<Work>(rank_, collectives_made_, std::move(operation));
  work->RunToEnd(*communicator_);
  // As from NCCL's backend, a blocking call needs no handle. But if collectives in flight may be
  // inputs of a graph, PyTorch keeps the handle and waits on it.
  const bool needs_handle =
      options.asyncOp || always_gives_handles_ || c10d::allow_inflight_collective_as_graph_input();
  return needs_handle ? work : nullptr;
}

c10::intrusive_ptr<Work> Backend::RunOneSided(Operation operation, bool async, Timeout timeout) {
  auto work = Start(std::move(operation), std::nullopt, IfSet(timeout));
  if (!async) work->wait(kNoTimeout);
  return work;
}

void Backend::startTimeEstimate() { estimates_[this].clear(); }

Backend::Handle Backend::Estimate(Operation operation) {
  const auto work = c10::make_intrusive<Work>(rank_, collectives_made_,
                                              Operation(operation.type, operation.title, {}));
  estimates_[this].push_back(std::move(operation));
  work->Follow({});
  return work;
}

float Backend::endTimeEstimate() {
  const auto estimate = estimates_.extract(this);
  HCCL_REQUIRE(!estimate.empty(), "a time estimate was ended, but not started");
  CheckUsable();
  float microseconds = 0;
  for (const Operation& operation : estimate.mapped()) {
    HCCL_REQUIRE(operation.buffers.device().is_cpu() && operation.rounds.size() == 1,
                 "only calls on dense CPU tensors can be estimated");
    hcclSimInfo_t simulation = HCCL_SIM_INFO_INITIALIZER;
    hcclGroupStart();
    operation.rounds[0](communicator_->handle(), nullptr);
    communicator_->Check(hcclGroupSimulateEnd(&simulation));
    microseconds += simulation.estimatedTime;
  }
  return microseconds;
}

std::shared_ptr<c10::Allocator> Backend::getMemAllocator() {
  return {&BufferAllocator(), [](c10::Allocator*) {}};
}

void Backend::AwaitQueuedCalls() {
  CheckUsable();
  sequencer_->AwaitTurn(Sequencer::NextPosition());
}

bool Backend::IsIdleAndWhole() {
  return communicator().state() == hcclSuccess && completer_->Pending().empty() &&
         !sequencer_->HasCallsOrCallbacks() && gpu_->AwaitIdle(Clock::now());
}

// A forked child must not wait for the parent's queue.
void Backend::AwaitTurn(Position position) {
  if (sequencer_->MayPass()) return;
  CheckUsable();
  sequencer_->AwaitTurn(position);
}

Position Backend::PlaceCollective(Operation& operation) {
  const RunningCallback* const callback = CurrentCallback();
  if (callback == nullptr) return Sequencer::NextPosition();
  if (callback->sequencer == sequencer_) return callback->position;
  if (callback->sequencer != nullptr) callback->sequencer->AwaitTurn(callback->position);
  const bool overtaken = !order_checker_.AdmitCollective(callback->position);
  // Callbacks of CUDA futures run as they are attached, so they need no check between the ranks.
  if (operation.buffers.device().is_cpu()) {
    PrependOrderCheck(operation, callback->identity, overtaken || callback->may_overtake,
                      communicator_);
  } else if (overtaken) {
    FailOutOfOrder(
        *communicator_,
        "a future's callback started a collective after a callback that was attached later had "
        "started one, and other ranks may have the opposite order. Wait for the first callback "
        "before attaching the second");
  }
  return callback->sequencer != nullptr ? callback->position : Sequencer::NextPosition();
}

c10::intrusive_ptr<Work> Backend::Start(Operation operation, std::optional<Position> position,
                                        std::optional<Timeout> timeout) {
  CheckUsable();
  auto work = c10::make_intrusive<Work>(rank_, collectives_made_, std::move(operation));
  work->Bind(communicator_, completer_, timeout);
  if (position && CurrentCallback() == nullptr) work->OrderCallbacks(sequencer_, *position);
  position ? sequencer_->Submit(*position, work) : work->Start();
  if (const auto batch = batches_.find(this); batch != batches_.end()) {
    batch->second.on_cpu.push_back(work);
  }
  return work;
}

Backend::Handle Backend::RunOnGpu(Operation operation, bool on_side_stream) {
  CheckUsable();
  const c10::Stream stream =
      on_side_stream ? gpu_->SideStreamFor(operation) : CurrentStream(operation.buffers.device());
  const auto batch = batches_.find(this);
  const bool in_batch = on_side_stream && batch != batches_.end();
  if (in_batch && batch->second.last_on_gpu) batch->second.last_on_gpu->Launch();
  const auto work =
      c10::make_intrusive<GpuWork>(rank_, collectives_made_, gpu_, stream, std::move(operation));
  work->Launch();
  if (in_batch) batch->second.last_on_gpu = work;
  return on_side_stream || c10d::allow_inflight_collective_as_graph_input() ? work : nullptr;
}

Backend::Handle Backend::RunPointToPoint(Operation operation) {
  if (estimates_.contains(this)) return Estimate(std::move(operation));
  CheckUsable();
  if (!order_checker_.AdmitMessage(operation)) {
    FailOutOfOrder(
        *communicator_,
        c10::str("a future's callback started ", operation.title, " for rank ", operation.peer,
                 " and tag ", operation.tag,
                 " after a later one of the same peer and tag, so the messages would change "
                 "places. Give the callback a tag of its own, or wait for it first"));
  }
  const c10::Device device = operation.buffers.device();
  if (!device.is_cuda()) return Start(std::move(operation));
  const auto batch = batches_.find(this);
  if (batch == batches_.end()) return RunOnGpu(std::move(operation), /*on_side_stream=*/true);
  c10::intrusive_ptr<GpuWork>& work = batch->second.last_on_gpu;
  if (!work || !work->Add(operation)) {
    work = c10::make_intrusive<GpuWork>(rank_, collectives_made_, gpu_, gpu_->SideStream(device),
                                        std::move(operation));
  }
  return work;
}

bool Backend::supportsCoalescing() const { return UsesCuda(); }

void Backend::startCoalescing() { batches_[this] = {}; }

Backend::Handle Backend::endCoalescing() {
  const auto batch = batches_.extract(this);
  HCCL_REQUIRE(!batch.empty(), "coalescing was ended, but not started");
  const auto& [on_cpu, last_on_gpu] = batch.mapped();
  if (last_on_gpu) {
    last_on_gpu->Launch();
    HCCL_REQUIRE(on_cpu.empty(), "a batch cannot have tensors on both the CPU and a GPU");
    return last_on_gpu;
  }
  auto work = c10::make_intrusive<Work>(rank_, collectives_made_,
                                        Operation(c10d::OpType::COALESCED, "hccl:coalesced", {}));
  work->Follow(on_cpu);
  return work;
}

void Backend::setTimeout(Timeout timeout) {
  CheckUsable();
  options_->timeout = timeout;
  communicator_->SetTimeout(timeout);
}

c10d::ErrorType Backend::getError() {
  switch (communicator_->state()) {
    case hcclSuccess:
      return c10d::ErrorType::SUCCESS;
    case hcclTimeout:
      return c10d::ErrorType::TIMEOUT;
    case hcclRemoteError:
      return c10d::ErrorType::REMOTE_ERROR;
    default:
      return c10d::ErrorType::COMM_ERROR;
  }
}

void Backend::waitForPendingWorks() {
  AwaitQueuedCalls();
  for (const c10::intrusive_ptr<Work>& work : completer_->Pending()) work->AwaitEnd();
  gpu_->Fence()();
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  CheckUsable();
  if (device.is_cuda()) gpu_->Connect(device);
}

// It does not wait for the GPU, whose streams may hold the work of other groups.
void Backend::abort() {
  if (communicator_->inherited()) return;
  gpu_->HandleFailure();
  communicator_->Abort("the process group was aborted");
  sequencer_->Open();
  for (const c10::intrusive_ptr<Work>& work : completer_->Pending()) work->AwaitEnd();
}

void Backend::shutdown() {
  if (!communicator_->inherited()) ShutDown({communicator_, completer_, sequencer_, gpu_});
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  const auto place = std::find(ranks.begin(), ranks.end(), rank_);
  if (place == ranks.end()) return nullptr;
  // The groups of one split may share a store.
  const auto own_store = c10::make_intrusive<c10d::PrefixStore>(std::to_string(ranks[0]), store);
  return merge(own_store, options, place - ranks.begin(), ranks.size());
}

c10::intrusive_ptr<c10d::Backend> Backend::merge(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const c10::intrusive_ptr<Options>& options,
                                                 const int& rank, const int& size) {
  return c10::make_intrusive<Backend>(*store, rank, size, (options ? options : options_)->timeout,
                                      like_gloo_);
}

// PyTorch's flags are NCCL's, and so the library's. The store plays no part.
c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<int64_t>& excluded, int flags,
                                                  const c10::intrusive_ptr<Options>& options) {
  for (const int64_t rank : excluded) {
    HCCL_REQUIRE(rank >= 0 && rank < size_, "rank ", rank,
                 " cannot be excluded: the ranks are 0 to ", size_ - 1);
  }
  CheckUsable();
  gpu_->HandleFailure();
  // A shrink that does not abort comes after the group's earlier collectives.
  if (flags == HCCL_SHRINK_DEFAULT) sequencer_->Drain();
  const Timeout timeout = (options ? options : options_)->timeout;
  auto shrunk = std::make_shared<Communicator>(
      communicator(), std::vector<int>(excluded.begin(), excluded.end()), flags, timeout);
  int rank = 0;
  int ranks = 0;
  shrunk->Check(hcclCommUserRank(shrunk->handle(), &rank));
  shrunk->Check(hcclCommCount(shrunk->handle(), &ranks));
  return c10::make_intrusive<Backend>(std::move(shrunk), rank, ranks, timeout, like_gloo_);
}

Backend::Handle Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return RunCollective(collectives_.Broadcast(Only(tensors), options.rootRank), options);
}

Backend::Handle Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return RunCollective(collectives_.Reduce(Only(tensors), options.reduceOp, options.rootRank),
                       options);
}

Backend::Handle Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const at::Tensor& tensor = Only(tensors);
  return RunCollective(tensor.is_sparse()
                           ? SparseAllReduce(tensor, options.reduceOp, rank_, size_, sparse_sums_)
                           : collectives_.AllReduce(tensors, options.reduceOp),
                       options);
}

Backend::Handle Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return allreduce(tensors, options);
}

Backend::Handle Backend::allreduce_coalesced(Tensors& tensors,
                                             const c10d::AllreduceCoalescedOptions& options) {
  return RunCollective(collectives_.AllReduce(tensors, options.reduceOp), options);
}

Backend::Handle Backend::allgather(Lists& outputs, Tensors& inputs,
                                   const c10d::AllgatherOptions& options) {
  return RunCollective(collectives_.AllGather(outputs, inputs), options);
}

// Here the outputs come as a list for each rank, with a tensor for each input.
Backend::Handle Backend::allgather_coalesced(Lists& outputs, Tensors& inputs,
                                             const c10d::AllgatherOptions& options) {
  Lists by_input(inputs.size());
  Tensors results;
  for (const Tensors& of_rank : outputs) {
    HCCL_REQUIRE(of_rank.size() == inputs.size(), "each rank's list needs an output for each of ",
                 inputs.size(), " inputs, but one has ", of_rank.size());
    for (size_t i = 0; i < inputs.size(); ++i) by_input[i].push_back(of_rank[i]);
    results.insert(results.end(), of_rank.begin(), of_rank.end());
  }
  Operation operation = collectives_.AllGather(by_input, inputs);
  operation.results = std::move(results);
  return RunCollective(std::move(operation), options);
}

Backend::Handle Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                         const c10d::AllgatherOptions& options) {
  return RunCollective(collectives_.AllGatherFlat({output}, {input}), options);
}

Backend::Handle Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                         const c10d::AllgatherOptions& options) {
  return RunCollective(collectives_.AllGatherFlat(outputs, inputs), options);
}

Backend::Handle Backend::reduce_scatter(Tensors& outputs, Lists& inputs,
                                        const c10d::ReduceScatterOptions& options) {
  return RunCollective(collectives_.ReduceScatter(Only(outputs), Only(inputs), options.reduceOp),
                       options);
}

Backend::Handle Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                              const c10d::ReduceScatterOptions& options) {
  return RunCollective(collectives_.ReduceScatterFlat({output}, {input}, options.reduceOp),
                       options);
}

Backend::Handle Backend::reduce_scatter_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
  return RunCollective(collectives_.ReduceScatterFlat(outputs, inputs, options.reduceOp), options);
}

Backend::Handle Backend::gather(Lists& outputs, Tensors& inputs,
                                const c10d::GatherOptions& options) {
  return RunCollective(collectives_.Gather(ListIfAny(outputs), Only(inputs), options.rootRank),
                       options);
}

Backend::Handle Backend::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                            const c10d::GatherOptions& options) {
  return RunCollective(collectives_.Gather({output}, input, options.rootRank), options);
}

Backend::Handle Backend::scatter(Tensors& outputs, Lists& inputs,
                                 const c10d::ScatterOptions& options) {
  return RunCollective(collectives_.Scatter(Only(outputs), ListIfAny(inputs), options.rootRank),
                       options);
}

Backend::Handle Backend::alltoall(Tensors& outputs, Tensors& inputs,
                                  const c10d::AllToAllOptions& options) {
  return RunCollective(collectives_.AllToAll(outputs, inputs), options);
}

Backend::Handle Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                       std::vector<int64_t>& output_splits,
                                       std::vector<int64_t>& input_splits,
                                       const c10d::AllToAllOptions& options) {
  return RunCollective(collectives_.AllToAllFlat(output, input, output_splits, input_splits),
                       options);
}

// As with Gloo, the results of earlier collectives are in place after a barrier. They have ended by
// then, but may not have been copied back.
Backend::Handle Backend::barrier(const c10d::BarrierOptions& options) {
  CheckUsable();
  Operation operation = collectives_.Barrier();
  // As with NCCL, a rank arrives once its GPU has. A call that must not block leaves that for
  // later.
  const std::function<void()> await_gpu = gpu_->Fence();
  if (!options.asyncOp) await_gpu();
  // The barrier may be queued behind others, which are pending only once it starts.
  const auto earlier = std::make_shared<std::vector<c10::intrusive_ptr<Work>>>();
  operation.rounds[0] = [earlier, completer = completer_, own = std::move(operation.rounds[0])](
                            hcclComm_t comm, hcclStream_t stream) {
    *earlier = completer->Pending();
    return own(comm, stream);
  };
  operation.conclude = [await_gpu, earlier] {
    await_gpu();
    for (const c10::intrusive_ptr<Work>& work : *earlier) {
      if (!c10d::isP2POp(work->retrieveOpType())) work->AwaitEnd();
    }
  };
  return RunCollective(std::move(operation), options);
}

Backend::Handle Backend::send(Tensors& tensors, int peer, int tag) {
  return RunPointToPoint(collectives_.Send(Only(tensors), peer, UsersTag(tag)));
}

Backend::Handle Backend::recv(Tensors& tensors, int peer, int tag) {
  return RunPointToPoint(collectives_.Receive(Only(tensors), peer, UsersTag(tag)));
}

Backend::Handle Backend::recvAnysource(Tensors& tensors, int tag) {
  return RunPointToPoint(collectives_.Receive(Only(tensors), std::nullopt, UsersTag(tag)));
}

}  // namespace hccl::pytorch
