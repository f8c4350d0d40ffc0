// A torchcomms backend that passes each call to an hccl.ProcessGroupHCCL. torchcomms.py compiles
// it.
#include <c10/util/Logging.h>
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <comms/torchcomms/TorchCommBackend.hpp>
#include <comms/torchcomms/utils/StoreManager.hpp>
#include <comms/torchcomms/utils/Utils.hpp>
#include <mutex>
#include <random>
#include <set>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

namespace hccl::torchcomms {
namespace {

namespace tc = torch::comms;

using Tensor = at::Tensor;
using Tensors = std::vector<Tensor>;
using Handle = c10::intrusive_ptr<tc::TorchWork>;
using Store = c10::intrusive_ptr<c10d::Store>;
using Timeout = std::chrono::milliseconds;

c10d::ReduceOp Convert(const tc::ReduceOp& op) {
  using Type = tc::ReduceOp::RedOpType;
  if (op.type() == Type::PREMUL_SUM) {
    // The constructor that takes a supplement drops it.
    c10d::ReduceOp scaled;
    scaled.op_ = c10d::ReduceOp::PREMUL_SUM;
    scaled.supplement_ = std::visit(
        [](const auto& by) { return c10::make_intrusive<c10d::NCCLPreMulSumSupplement>(by); },
        *op.factor());
    return scaled;
  }
  static const std::map<Type, c10d::ReduceOp::RedOpType> kOthers = {
      {Type::SUM, c10d::ReduceOp::SUM},   {Type::PRODUCT, c10d::ReduceOp::PRODUCT},
      {Type::MIN, c10d::ReduceOp::MIN},   {Type::MAX, c10d::ReduceOp::MAX},
      {Type::BAND, c10d::ReduceOp::BAND}, {Type::BOR, c10d::ReduceOp::BOR},
      {Type::BXOR, c10d::ReduceOp::BXOR}, {Type::AVG, c10d::ReduceOp::AVG}};
  return kOthers.at(op.type());
}

// c10d takes its arguments in lists, which it may change.
template <typename T>
struct ListOf : std::vector<T> {
  explicit ListOf(T only) { this->push_back(std::move(only)); }
};

Store WithPrefix(const std::string& prefix, Store store) {
  return c10::make_intrusive<c10d::PrefixStore>(prefix, std::move(store));
}

class Work final : public tc::TorchWork {
 public:
  using OnError = std::function<void(const std::string&)>;

  static Handle Follow(c10::intrusive_ptr<c10d::Work> work, Timeout timeout, OnError on_error) {
    auto self = c10::make_intrusive<Work>(std::move(work), timeout, std::move(on_error));
    self->work_->getFuture()->addCallback([self](c10::ivalue::Future&) { self->End(); });
    return self;
  }

  Work(c10::intrusive_ptr<c10d::Work> work, Timeout timeout, OnError on_error)
      : work_(std::move(work)), timeout_(timeout), on_error_(std::move(on_error)) {
    setStatus(WorkStatus::INPROGRESS);
  }

  void wait() override {
    runWaitPreHooks();
    work_->wait(timeout_);
    End();
    runWaitPostHooks();
  }

 private:
  // A waiter must not return while another thread still runs the hooks. A hook may itself wait.
  void End() {
    const std::lock_guard lock(mutex_);
    if (status() != WorkStatus::INPROGRESS) return;
    const std::exception_ptr error = work_->exception();
    if (error && on_error_) on_error_(work_->getFuture()->tryRetrieveErrorMessage());
    setStatus(error ? WorkStatus::ERROR : WorkStatus::COMPLETED);
  }

  const c10::intrusive_ptr<c10d::Work> work_;
  const Timeout timeout_;
  const OnError on_error_;
  std::recursive_mutex mutex_;
};

class Backend final : public tc::TorchCommBackend, public std::enable_shared_from_this<Backend> {
 public:
  // torchcomms asks for a plain pointer, but pending work needs a weak one.
  static Backend* Make() {
    const auto backend = std::make_shared<Backend>();
    backend->self_ = backend;
    return backend.get();
  }
  void Release() { const std::shared_ptr<Backend> may_be_last = std::move(self_); }

  void init(at::Device device, const std::string& name, const tc::CommOptions& options) override {
    Configure(device, name, options);
    if (options.enable_reconfigure) {
      TORCH_CHECK(options.store, "hccl: enable_reconfigure needs a store that all ranks share");
      store_ = WithPrefix(name, options.store);
      return;
    }
    const auto [rank, size] = tc::query_ranksize();
    if (options.store) return Connect(WithPrefix(name, options.store), rank, size, options.timeout);

    // As in torchcomms's Gloo backend, a store of our own leaves MASTER_PORT to the next
    // communicator. A launcher's store outlives this one, so each use of a name gets its own keys.
    Store first = tc::createPrefixStore(name, options.timeout);
    first = WithPrefix(std::to_string(first->add(c10::str("uses/", rank), 1)), first);
    Connect(tc::dupPrefixStore(name, first, options.timeout), rank, size, options.timeout);
    first.reset();
    barrier(/*async=*/false, {});
  }

  void finalize() override {
    TORCH_CHECK(store_, "hccl: the communicator is already finalized");
    closed_ = true;
    if (group_) group_->shutdown();
    group_.reset();
    store_.reset();
  }

  std::shared_ptr<tc::TorchCommBackend> split(const std::vector<int>& ranks,
                                              const std::string& name,
                                              const tc::CommOptions& options) override {
    CheckConnected();
    if (ranks.empty()) return nullptr;
    const std::set<int> sorted(ranks.begin(), ranks.end());
    TORCH_CHECK(sorted.size() == ranks.size(), "hccl: a split names a rank twice");
    TORCH_CHECK(*sorted.begin() >= 0 && *sorted.rbegin() < size_,
                "hccl: the ranks of a split must be from 0 to ", size_ - 1);
    TORCH_CHECK(sorted.contains(rank_), "hccl: rank ", rank_,
                " is not included in its own split; to stay out, pass an empty list");
    auto child = std::make_shared<Backend>();
    child->Configure(device_, name, options);
    child->Join(WithPrefix(name, store_), ranks, rank_, options.timeout);
    return child;
  }

  bool supportsReconfigure() const override { return true; }
  bool isInitialized() const override { return group_ != nullptr; }
  tc::InitHandle getInitHandle() const override { return handle_; }

  Handle reconfigure(const tc::ReconfigureOptions& options) override {
    TORCH_CHECK(options_.enable_reconfigure, "hccl: reconfigure needs enable_reconfigure=True");
    TORCH_CHECK(store_, "hccl: the communicator is finalized");
    auto members = std::visit(
        [](const auto& all) { return std::vector<tc::InitHandle>(all.begin(), all.end()); },
        options.handles);
    if (std::holds_alternative<std::unordered_set<tc::InitHandle>>(options.handles)) {
      std::ranges::sort(members);
    }
    TORCH_CHECK(std::ranges::count(members, handle_) == 1,
                "hccl: the handles must include this rank's own, once");
    abort();
    group_.reset();
    Join(WithPrefix(std::to_string(options.uuid), store_), members, handle_,
         options.timeout.value_or(options_.timeout));
    group_->setTimeout(options_.timeout);
    return c10::make_intrusive<tc::TorchWorkCompleted>();
  }

  bool isAbortSupported() const override { return true; }
  bool isAborted() const override {
    return group_ && group_->getError() != c10d::ErrorType::SUCCESS;
  }
  void abort() override {
    closed_ = true;
    if (group_) group_->abort();
  }

  void setTimeout(Timeout timeout) override {
    options_.timeout = timeout;
    if (group_) group_->setTimeout(timeout);
  }

  // hccl takes any memory, so there is nothing to register.
  void tensor_register(const Tensor& tensor) override { OnCpu(tensor); }
  void tensor_deregister(const Tensor& /*tensor*/) override {}

  int getRank() const override { return rank_; }
  int getSize() const override { return size_; }
  std::string_view getBackendName() const override { return "open_hccl"; }
  std::string_view getCommName() const override { return name_; }
  const tc::CommOptions& getOptions() const override { return options_; }
  const at::Device& getDevice() const override { return device_; }

  Handle send(const Tensor& tensor, int peer, bool async, const tc::SendOptions& options) override {
    ListOf tensors(OnCpu(tensor));
    return Messages(group().send(tensors, peer, options.tag), async, options.timeout);
  }

  Handle recv(Tensor& tensor, int peer, bool async, const tc::RecvOptions& options) override {
    ListOf tensors(OnCpu(tensor));
    return Messages(group().recv(tensors, peer, options.tag), async, options.timeout);
  }

  Handle batch_op_issue(const std::vector<tc::BatchSendRecv::P2POp>& batch, bool async,
                        const tc::BatchP2POptions& options) override {
    TORCH_CHECK(!batch.empty(), "hccl: the batch is empty");
    group().startCoalescing();
    try {
      for (const auto& op : batch) {
        ListOf tensors(OnCpu(op.tensor));
        op.type == tc::BatchSendRecv::P2POp::OpType::SEND ? group_->send(tensors, op.peer, 0)
                                                          : group_->recv(tensors, op.peer, 0);
      }
    } catch (...) {
      group_->endCoalescing();
      throw;
    }
    return Messages(group_->endCoalescing(), async, options.timeout);
  }

  Handle broadcast(Tensor& tensor, int root, bool async,
                   const tc::BroadcastOptions& options) override {
    return Run(&c10d::Backend::broadcast, c10d::BroadcastOptions{.rootRank = root}, async, options,
               ListOf(OnCpu(tensor)));
  }

  Handle all_reduce(Tensor& tensor, const tc::ReduceOp& op, bool async,
                    const tc::AllReduceOptions& options) override {
    return Run(&c10d::Backend::allreduce, c10d::AllreduceOptions{.reduceOp = Convert(op)}, async,
               options, ListOf(OnCpu(tensor)));
  }

  Handle reduce(const Tensor& tensor, int root, const tc::ReduceOp& op, bool async,
                const tc::ReduceOptions& options) override {
    return Run(&c10d::Backend::reduce,
               c10d::ReduceOptions{.reduceOp = Convert(op), .rootRank = root}, async, options,
               ListOf(OnCpu(tensor)));
  }

  Handle all_gather(const Tensors& outputs, const Tensor& input, bool async,
                    const tc::AllGatherOptions& options) override {
    return Run(&c10d::Backend::allgather, c10d::AllgatherOptions{}, async, options, ListOf(outputs),
               ListOf(OnCpu(input)));
  }

  Handle all_gather_v(const Tensors& outputs, const Tensor& input, bool async,
                      const tc::AllGatherOptions& options) override {
    return all_gather(outputs, input, async, options);
  }

  Handle all_gather_single(Tensor& output, const Tensor& input, bool async,
                           const tc::AllGatherSingleOptions& options) override {
    return Run(&c10d::Backend::_allgather_base, c10d::AllgatherOptions{}, async, options, output,
               OnCpu(input));
  }

  Handle reduce_scatter(Tensor& output, const Tensors& inputs, const tc::ReduceOp& op, bool async,
                        const tc::ReduceScatterOptions& options) override {
    return Run(&c10d::Backend::reduce_scatter, c10d::ReduceScatterOptions{.reduceOp = Convert(op)},
               async, options, ListOf(OnCpu(output)), ListOf(inputs));
  }

  Handle reduce_scatter_v(Tensor& output, const Tensors& inputs, const tc::ReduceOp& op, bool async,
                          const tc::ReduceScatterOptions& options) override {
    return reduce_scatter(output, inputs, op, async, options);
  }

  Handle reduce_scatter_single(Tensor& output, const Tensor& input, const tc::ReduceOp& op,
                               bool async, const tc::ReduceScatterSingleOptions& options) override {
    return Run(&c10d::Backend::_reduce_scatter_base,
               c10d::ReduceScatterOptions{.reduceOp = Convert(op)}, async, options, output,
               OnCpu(input));
  }

  Handle all_to_all(const Tensors& outputs, const Tensors& inputs, bool async,
                    const tc::AllToAllOptions& options) override {
    std::ranges::for_each(inputs, OnCpu);
    return Run(&c10d::Backend::alltoall, c10d::AllToAllOptions{}, async, options, outputs, inputs);
  }

  Handle all_to_all_single(Tensor& output, const Tensor& input, bool async,
                           const tc::AllToAllSingleOptions& options) override {
    return all_to_all_v_single(output, input, {}, {}, async, {{.timeout = options.timeout}});
  }

  Handle all_to_all_v_single(Tensor& output, const Tensor& input,
                             const std::vector<uint64_t>& output_splits,
                             const std::vector<uint64_t>& input_splits, bool async,
                             const tc::AllToAllvSingleOptions& options) override {
    return Run(&c10d::Backend::alltoall_base, c10d::AllToAllOptions{}, async, options, output,
               OnCpu(input), std::vector<int64_t>(output_splits.begin(), output_splits.end()),
               std::vector<int64_t>(input_splits.begin(), input_splits.end()));
  }

  Handle scatter(Tensor& output, const Tensors& inputs, int root, bool async,
                 const tc::ScatterOptions& options) override {
    return Run(&c10d::Backend::scatter, c10d::ScatterOptions{.rootRank = root}, async, options,
               ListOf(OnCpu(output)), AtRoot(inputs, root));
  }

  Handle gather(const Tensors& outputs, const Tensor& input, int root, bool async,
                const tc::GatherOptions& options) override {
    return Run(&c10d::Backend::gather, c10d::GatherOptions{.rootRank = root}, async, options,
               AtRoot(outputs, root), ListOf(OnCpu(input)));
  }

  Handle barrier(bool async, const tc::BarrierOptions& options) override {
    return Run(&c10d::Backend::barrier, c10d::BarrierOptions{}, async, options);
  }

 private:
  static const Tensor& OnCpu(const Tensor& tensor) {
    TORCH_CHECK(tensor.is_cpu(), "hccl: the torchcomms backend takes only CPU tensors, not ",
                tensor.device());
    return tensor;
  }

  // torchcomms ignores the lists of other ranks, and c10d wants none.
  std::vector<Tensors> AtRoot(const Tensors& list, int root) const {
    return std::vector<Tensors>(rank_ == root ? 1 : 0, list);
  }

  void Configure(at::Device device, const std::string& name, const tc::CommOptions& options) {
    device_ = device;
    name_ = name;
    options_ = options;
    options_.store.reset();
  }

  void Connect(const Store& store, int rank, int size, Timeout timeout) {
    {
      const pybind11::gil_scoped_acquire gil;
      group_ = pybind11::module_::import("hccl")
                   .attr("ProcessGroupHCCL")(store, rank, size, timeout)
                   .cast<c10::intrusive_ptr<c10d::Backend>>();
    }
    if (!store_) store_ = store;
    rank_ = rank;
    size_ = size;
    closed_ = false;
  }

  // Groups with other members may connect through the same store at the same time.
  template <typename T>
  void Join(const Store& store, const std::vector<T>& members, const T& self, Timeout timeout) {
    const size_t digest = std::hash<std::string>()(c10::Join(",", members));
    Connect(WithPrefix(std::to_string(digest), store),
            std::ranges::find(members, self) - members.begin(), members.size(), timeout);
  }

  void CheckConnected() const {
    TORCH_CHECK(group_, "hccl: the communicator is ",
                store_ ? "not initialized; call reconfigure first" : "finalized");
  }

  c10d::Backend& group() const {
    CheckConnected();
    return *group_;
  }

  // Through c10d, each call carries a default timeout, which must not override the communicator's.
  static bool IsOwn(Timeout timeout) {
    return timeout != tc::kNoTimeout && timeout != tc::kDefaultTimeout;
  }

  static Handle Messages(c10::intrusive_ptr<c10d::Work> work, bool async, Timeout timeout) {
    if (!IsOwn(timeout)) timeout = kNoTimeout;
    if (async) return Work::Follow(std::move(work), timeout, {});
    work->wait(timeout);
    return c10::make_intrusive<tc::TorchWorkCompleted>();
  }

  template <typename Method, typename Options, typename Given, typename... Arguments>
  Handle Run(Method method, Options options, bool async, const Given& given,
             Arguments... arguments) {
    options.asyncOp = async;
    if (IsOwn(given.timeout)) options.timeout = given.timeout;
    if (async) return Work::Follow((group().*method)(arguments..., options), kNoTimeout, OnError());
    try {
      if (const auto work = (group().*method)(arguments..., options)) work->wait();
    } catch (...) {
      if (isAborted()) runAbortHooks();
      throw;
    }
    return c10::make_intrusive<tc::TorchWorkCompleted>();
  }

  // torchcomms completes the c10d future of a failed collective as if it had succeeded. Only ending
  // the process keeps DDP from using the result.
  Work::OnError OnError() {
    return [weak = weak_from_this()](const std::string& message) {
      const std::shared_ptr<Backend> self = weak.lock();
      if (!self || self->closed_) return;
      self->runAbortHooks();
      if (!self->options_.abort_process_on_timeout_or_error) return;
      std::fprintf(stderr, "%s\nhccl: ending rank %d, as abort_process_on_timeout_or_error asks\n",
                   message.c_str(), self->rank_);
      std::abort();
    };
  }

  static tc::InitHandle MakeHandle() {
    std::random_device random;
    return c10::str("open_hccl:", random(), ":", random(), ":", random());
  }

  std::shared_ptr<Backend> self_;
  const tc::InitHandle handle_ = MakeHandle();
  at::Device device_ = at::kCPU;
  std::string name_;
  tc::CommOptions options_;
  Store store_;
  c10::intrusive_ptr<c10d::Backend> group_;
  int rank_ = -1;
  int size_ = -1;
  // Whether the application has itself ended the pending work, by aborting or finalizing.
  std::atomic<bool> closed_ = false;
};

}  // namespace

extern "C" C10_EXPORT tc::DynamicLoaderInterface create_dynamic_loader_open_hccl() {
  return {
      .new_comm = []() -> tc::TorchCommBackend* { return Backend::Make(); },
      .destroy_comm = [](tc::TorchCommBackend* comm) { static_cast<Backend*>(comm)->Release(); },
      .get_supported_version = [] { return tc::TORCHCOMM_BACKEND_ABI_VERSION; }};
}

}  // namespace hccl::torchcomms
