#include "window.h"

#include "error.h"
#include "types.h"

#ifdef C10D_BACKEND_HAS_WINDOW

namespace hccl::pytorch {
namespace {

constexpr int kSignals = 1 << 16;

Operation OneSided(const char* title, std::vector<at::Tensor> shown, Round round) {
  Operation operation(c10d::OpType::UNKNOWN, title, std::move(shown));
  operation.rounds = {std::move(round)};
  return operation;
}

}  // namespace

c10::intrusive_ptr<c10d::Window> Backend::new_window(const std::optional<at::Tensor>& tensor) {
  CheckUsable();
  auto window =
      c10::make_intrusive<Window>(c10::intrusive_ptr<Backend>::reclaim_copy(this), windows_made_++);
  if (tensor) window->tensor_register(*tensor, /*owning=*/true);
  return window;
}

Window::Window(c10::intrusive_ptr<Backend> backend, int number)
    : backend_(std::move(backend)), signal_(number % kSignals) {}

// Ranks drop their windows at different times, so this waits for no peer.
Window::~Window() {
  if (handle_ == nullptr || backend_->inherited()) return;
  hcclCommWindowDeregister(backend_->communicator().handle(), handle_);
}

int Window::CheckPeer(int64_t peer) const {
  HCCL_REQUIRE(peer >= 0 && peer < backend_->getSize(), "the peer is ", peer,
               ", but the group's ranks are 0 to ", backend_->getSize() - 1);
  HCCL_REQUIRE(handle_ != nullptr, "the window has no tensor; call tensor_register first");
  return static_cast<int>(peer);
}

void Window::tensor_register(const at::Tensor& tensor, bool /*owning*/) {
  HCCL_REQUIRE(handle_ == nullptr, "the window has a tensor already; call tensor_deregister first");
  HCCL_REQUIRE(tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.is_contiguous(),
               "a window needs a dense, contiguous tensor on the CPU");
  backend_->AwaitQueuedCalls();
  Communicator& communicator = backend_->communicator();
  const Waiting waiting(&communicator);
  communicator.Check(hcclCommWindowRegister(communicator.handle(), tensor.data_ptr(),
                                            tensor.nbytes(), &handle_, HCCL_WIN_DEFAULT));
  tensor_ = tensor.alias();
}

void Window::tensor_deregister() {
  HCCL_REQUIRE(handle_ != nullptr, "the window has no tensor");
  AwaitPuts(std::nullopt);
  const auto flush = [](hcclComm_t comm, hcclStream_t stream) {
    return hcclFlush(HCCL_ALL_PEERS, comm, stream);
  };
  backend_->RunOneSided(OneSided("hccl:flush", {}, flush), /*async=*/false, c10d::kUnsetTimeout);
  backend_->barrier({})->wait(kNoTimeout);
  Communicator& communicator = backend_->communicator();
  communicator.Check(hcclCommWindowDeregister(communicator.handle(), std::exchange(handle_, {})));
  tensor_.reset();
}

Backend::Handle Window::put(const at::Tensor& tensor, int64_t peer, int64_t offset, bool async,
                            const c10d::PutOptions& options) {
  const int to = CheckPeer(peer);
  HCCL_REQUIRE(tensor.is_cpu() && tensor.scalar_type() == tensor_.scalar_type(),
               "put needs a CPU tensor of the window's type, ", tensor_.scalar_type());
  size_t offset_bytes = 0;
  HCCL_REQUIRE(offset >= 0 && !__builtin_mul_overflow(offset, tensor.itemsize(), &offset_bytes),
               "the offset ", offset, " is outside the window");
  Operation operation = OneSided("hccl:put", {tensor}, nullptr);
  operation.rounds[0] = [=, from = operation.buffers.Input(tensor), bytes = tensor.nbytes(),
                         window = handle_, index = signal_](hcclComm_t comm, hcclStream_t stream) {
    return hcclPutSignal(from, bytes, hcclUint8, to, window, offset_bytes, index, 0, 0, comm,
                         stream);
  };
  // Each operation has a stream of its own, so this is what keeps a peer's puts in order.
  AwaitPuts(to);
  auto work = backend_->RunOneSided(std::move(operation), async, options.timeout);
  if (async) puts_.emplace(to, work);
  return work;
}

void Window::AwaitPuts(std::optional<int> peer) {
  std::erase_if(puts_, [&](const auto& each) {
    if (peer && each.first != *peer) return false;
    each.second->AwaitEnd();
    return true;
  });
}

Backend::Handle Window::signal(int64_t peer, bool async, const c10d::SignalOptions& options) {
  const int to = CheckPeer(peer);
  AwaitPuts(to);
  const auto send = [to, index = signal_](hcclComm_t comm, hcclStream_t stream) {
    return hcclSignal(to, index, 0, 0, comm, stream);
  };
  return backend_->RunOneSided(OneSided("hccl:signal", {}, send), async, options.timeout);
}

Backend::Handle Window::wait_signal(int64_t peer, bool async,
                                    const c10d::WaitSignalOptions& options) {
  const hcclWaitSignalDesc_t awaited = {.opCnt = 1, .peer = CheckPeer(peer), .sigIdx = signal_};
  const auto await = [awaited](hcclComm_t comm, hcclStream_t stream) {
    return hcclWaitSignal(1, &awaited, comm, stream);
  };
  return backend_->RunOneSided(OneSided("hccl:wait_signal", {}, await), async, options.timeout);
}

at::Tensor Window::map_remote_tensor(int64_t peer) {
  HCCL_REQUIRE(CheckPeer(peer) == backend_->getRank(),
               "a peer's window cannot be mapped; have the peer put its data");
  return tensor_;
}

c10d::WindowAttr Window::get_attr(int64_t peer) {
  const bool is_own = CheckPeer(peer) == backend_->getRank();
  return {is_own ? c10d::WindowAccessType::UNIFIED : c10d::WindowAccessType::SEPARATE};
}

}  // namespace hccl::pytorch

#endif
