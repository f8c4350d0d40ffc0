#include "cuda/peer_buffers.h"

#include <map>

#include "base/mutex.h"
#include "base/process.h"

namespace hccl::cuda {
namespace {

void FreeOnceClosed(const std::shared_ptr<PeerBuffers::Export>& buffer) {
  FreeLater(buffer->owner, [buffer] {
    if (!buffer->importers.AllHaveClosed()) return FreeOnceClosed(buffer);
    driver().cuMemFree(buffer->address);
  });
}

}  // namespace

struct PeerBuffers::Allocation {
  // A process cannot open its own handles, so its ranks find each other's memory here.
  struct Registry {
    Mutex mutex;
    std::map<CUdeviceptr, std::weak_ptr<Allocation>> by_address ABSL_GUARDED_BY(mutex);
  };

  Allocation(ContextRef owner, CUdeviceptr address) {
    buffer->owner = owner;
    buffer->address = address;
  }
  Allocation(const Allocation&) = delete;
  ~Allocation() {
    FreeOnceClosed(buffer);
    buffer->unused.store(true);
  }

  const std::shared_ptr<Export> buffer = std::make_shared<Export>();
};

PeerBuffers::~PeerBuffers() {
  FreeLater(owner_, [opened = std::move(opened_)] {
    for (const Import& each : opened) {
      driver().cuIpcCloseMemHandle(each.address);
      each.connection->Close();
    }
  });
}

std::vector<std::weak_ptr<const PeerBuffers::Export>> PeerBuffers::Exports() const {
  std::vector<std::weak_ptr<const Export>> exports;
  exports.reserve(allocations_.size());
  for (const auto& allocation : allocations_) exports.emplace_back(allocation->buffer);
  return exports;
}

Status PeerBuffers::Allocate(size_t spare, BufferInfo& info) {
  auto& registry = PerProcess<Allocation::Registry>();
  info = {.process = ProcessKey(), .context = context()};
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(cuMemAlloc, &info.address, kBytes + spare));
  allocations_.push_back(std::make_shared<Allocation>(owner_, info.address));
  {
    const MutexLock lock(registry.mutex);
    std::erase_if(registry.by_address, [](const auto& each) { return each.second.expired(); });
    registry.by_address[info.address] = allocations_.back();
  }
  HCCL_ASSIGN_OR_RETURN(info.exporter, allocations_.back()->buffer->importers.Listen());
  return HCCL_CUDA(cuIpcGetMemHandle, &info.handle, info.address);
}

Status PeerBuffers::Open(const std::vector<BufferInfo>& infos) {
  auto& registry = PerProcess<Allocation::Registry>();
  for (const BufferInfo& info : infos) {
    CUdeviceptr& address = addresses_.emplace_back(info.address);
    if (&info == &infos[rank_]) continue;
    if (info.process != ProcessKey()) {
      HCCL_ASSIGN_OR_RETURN(Fd connection, ConnectToExporter(info.exporter));
      HCCL_RETURN_IF_ERROR(
          HCCL_CUDA(cuIpcOpenMemHandle, &address, info.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
      opened_.push_back({address, std::make_shared<Fd>(std::move(connection))});
      continue;
    }
    if (info.context == context()) {
      // One rank's wait may then hold up the other's copies, in a queue of the device they share.
      return Error(hcclInvalidUsage, "two ranks share a CUDA context");
    }
    const CUresult enabled = driver().cuCtxEnablePeerAccess(info.context, 0);
    if (enabled != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
      HCCL_RETURN_IF_ERROR(Check("cuCtxEnablePeerAccess", enabled));
    const MutexLock lock(registry.mutex);
    if (allocations_.emplace_back(registry.by_address[info.address].lock()) == nullptr) {
      return Error(hcclRemoteError, "a rank has given up its buffer");
    }
  }
  return OkStatus();
}

}  // namespace hccl::cuda
