// A buffer on each rank's GPU, into which all ranks of the host can write.
#pragma once

#include <memory>
#include <vector>

#include "cuda/importers.h"
#include "cuda/pinned.h"

namespace hccl::cuda {

// Both this and the steps below need this rank's context to be current.
class PeerBuffers {
 public:
  // What a rank tells the others. Sent as it is.
  struct Card {
    uint64_t process;  // Unlike a pid, it differs between containers.
    CUcontext context;
    CUdeviceptr address;
    CUipcMemHandle handle;
    Address exporter;  // See importers.h.
  };
  // A buffer of this process's, from its allocation until it is freed.
  struct Export {
    Owner owner;
    CUdeviceptr address = 0;
    std::atomic<bool> unused{false};  // By this process's ranks.
    Importers importers;              // Only the thread that frees it uses this.
  };

  static constexpr size_t kBytes = 96 << 20;

  PeerBuffers(CUcontext context, int rank) : owner_(Owner::Of(context)), rank_(rank) {}
  PeerBuffers(const PeerBuffers&) = delete;
  ~PeerBuffers();

  // With `spare` bytes after kBytes, which are the caller's.
  Status Allocate(size_t spare, Card& card);
  Status Open(const std::vector<Card>& cards);

  CUcontext context() const { return owner_.context; }
  CUdeviceptr Of(int rank) const { return addresses_[rank]; }
  // This rank's, and those of the process's other ranks.
  std::vector<std::weak_ptr<const Export>> Exports() const;

 private:
  struct Allocation;
  struct Import {
    CUdeviceptr address;
    std::shared_ptr<Fd> connection;  // To the exporter. Shared, since a deferred call is copied.
  };

  const Owner owner_;
  const int rank_;
  std::vector<CUdeviceptr> addresses_;
  std::vector<Import> opened_;
  // Those of this process's ranks. A peer's stream may still write to one after a failure.
  std::vector<std::shared_ptr<Allocation>> allocations_;
};

}  // namespace hccl::cuda
