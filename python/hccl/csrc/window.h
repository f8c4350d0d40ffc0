// PyTorch's one-sided window, on one of the library's. Its tensors are on the CPU. As in its NCCL
// backend, a put also signals.
#pragma once

#include "backend.h"

#ifdef C10D_BACKEND_HAS_WINDOW

namespace hccl::pytorch {

class Window final : public c10d::Window {
 public:
  // All ranks give the same `number`, which keeps the window's signals apart from those of others.
  Window(c10::intrusive_ptr<Backend> backend, int number);
  ~Window() override;

  void tensor_register(const at::Tensor& tensor, bool owning) override;
  void tensor_deregister() override;
  Backend::Handle put(const at::Tensor& tensor, int64_t peer, int64_t offset, bool async,
                      const c10d::PutOptions& options) override;
  Backend::Handle signal(int64_t peer, bool async, const c10d::SignalOptions& options) override;
  Backend::Handle wait_signal(int64_t peer, bool async,
                              const c10d::WaitSignalOptions& options) override;
  at::Tensor map_remote_tensor(int64_t peer) override;
  c10d::WindowAttr get_attr(int64_t peer) override;

 private:
  int CheckPeer(int64_t peer) const;
  void AwaitPuts(std::optional<int> peer);

  const c10::intrusive_ptr<Backend> backend_;
  const int signal_;
  hcclWindow_t handle_ = nullptr;
  // It is kept whatever the caller asks, since peers could otherwise write to memory that is free.
  at::Tensor tensor_;
  std::multimap<int, c10::intrusive_ptr<Work>> puts_;  // By peer.
};

}  // namespace hccl::pytorch

#endif
