// A buffer on each rank's GPU, into which all ranks of the host can write.
#pragma once

#include <memory>
#include <vector>

#include "cuda/importers.h"
#include "cuda/pinned.h"

namespace hccl::cuda {

// Allocate and Open need this rank's context to be current.
class PeerBuffers {
 public:
  // Each rank sends this to the others as raw bytes.
  struct BufferInfo {
    uint64_t process;  // Unlike a pid, it differs between containers.
    CUcontext context;
    CUdeviceptr address;
    CUipcMemHandle handle;
    Address exporter;  // See importers.h.
  };
  // A buffer of this process's, from its allocation until it is freed.
  struct Export {
    ContextRef owner;
    CUdeviceptr address = 0;
    std::atomic<bool> unused{false};  // No rank of this process uses it any more.
    Importers importers;              // Only the thread that frees it uses this.
  };

  static constexpr size_t kBytes = 96 << 20;

  PeerBuffers(CUcontext context, int rank) : owner_(ContextRef::Of(context)), rank_(rank) {}
  PeerBuffers(const PeerBuffers&) = delete;
  ~PeerBuffers();

  // Allocates kBytes, followed by `spare` bytes for the caller's own use.
  Status Allocate(size_t spare, BufferInfo& info);
  Status Open(const std::vector<BufferInfo>& infos);

  CUcontext context() const { return owner_.context; }
  CUdeviceptr Of(int rank) const { return addresses_[rank]; }
  // Returns the buffers of this rank and of the process's other ranks.
  std::vector<std::weak_ptr<const Export>> Exports() const;

 private:
  struct Allocation;
  struct Import {
    CUdeviceptr address;
    // This socket to the exporter is shared, because a deferred free must be copyable.
    std::shared_ptr<Fd> connection;
  };

  const ContextRef owner_;
  const int rank_;
  std::vector<CUdeviceptr> addresses_;
  std::vector<Import> opened_;
  // The buffers of this process's ranks are kept alive, because a peer's stream may still write to
  // one after a failure.
  std::vector<std::shared_ptr<Allocation>> allocations_;
};

}  // namespace hccl::cuda
