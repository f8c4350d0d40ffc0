#include "transport/verbs/memory.h"

#include "base/log.h"
#include "base/parse.h"

namespace hccl::verbs {

StatusOr<ibv_pd*> Domains::Add(const Port& port) {
  HCCL_ASSIGN_OR_RETURN(Owned<ibv_pd> domain,
                        Own(library_.alloc_pd(port.context.get()), library_.dealloc_pd,
                            "cannot allocate a protection domain"));
  each_.push_back({port.context, std::move(domain)});
  return each_.back().domain.get();
}

StatusOr<Pinned> Domains::Pin(std::span<std::byte> bytes, unsigned access) const {
  return PinOnEach(bytes.size(), access, [&](ibv_pd* domain, unsigned flags) {
    return library_.reg_mr_iova2(domain, bytes.data(), bytes.size(),
                                 reinterpret_cast<uintptr_t>(bytes.data()), flags);
  });
}

StatusOr<Pinned> Domains::PinDmaBuf(const DeviceRegion& region, unsigned access) const {
  HCCL_ASSIGN_OR_RETURN(const int fd, region.dma_buf);
  if (library_.reg_dmabuf_mr == nullptr) {
    return Error(hcclSystemError, "it needs rdma-core 34 or later");
  }
  return PinOnEach(region.bytes.size(), access, [&](ibv_pd* domain, unsigned flags) {
    return library_.reg_dmabuf_mr(domain, region.offset, region.bytes.size(),
                                  reinterpret_cast<uintptr_t>(region.bytes.data()), fd,
                                  static_cast<int>(flags));
  });
}

StatusOr<Pinned> Domains::PinOnEach(
    size_t bytes, unsigned access, absl::FunctionRef<ibv_mr*(ibv_pd*, unsigned access)> pin) const {
  // A device may then write a message's bytes in any order. That is safe for all this memory, as
  // none of it is read before its completion. A device that cannot do it ignores the flag.
  if (relaxed_ordering_) access |= IBV_ACCESS_RELAXED_ORDERING;
  Pinned pinned;
  for (const Domain& each : each_) {
    Owned<ibv_mr>& registration = pinned.each_.emplace_back();
    if (each.retired) continue;
    registration = {pin(each.domain.get(), access), {library_.dereg_mr}};
    if (registration != nullptr) continue;
    const int error_number = errno;
    pinned.each_.clear();
    const Status error =
        PinningError(FormatText("cannot register %s for RDMA", FormatBytes(bytes)), error_number);
    errno = error_number;
    return error;
  }
  return pinned;
}

StatusOr<Buffer> BufferPool::Register(std::span<std::byte> slab) {
  HCCL_ASSIGN_OR_RETURN(Pinned pinned, domains_.Pin(slab, IBV_ACCESS_LOCAL_WRITE));
  return Buffer{.pinned = &pinned_slabs_.emplace_back(std::move(pinned))};
}

Status Regions::Register(uint64_t id, std::span<std::byte> region) {
  if (region.empty()) return OkStatus();
  StatusOr<Pinned> pinned = domains_.Pin(region, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ);
  const bool writable = pinned.ok();
  // A read-only mapping can still be the source of a zero-copy send.
  if (!writable && errno == EFAULT) pinned = domains_.Pin(region, IBV_ACCESS_REMOTE_READ);
  if (!pinned.ok()) return pinned.status();
  Add({{id, region, writable}, *std::move(pinned)});
  return OkStatus();
}

Status Regions::RegisterOnDevice(uint64_t id, const DeviceRegion& region) {
  // Despite REMOTE_WRITE, peers cannot write this memory, because only loopback queue pairs accept
  // WRITEs.
  constexpr unsigned kAccess =
      IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  StatusOr<Pinned> pinned = domains_.PinDmaBuf(region, kAccess);
  const Status by_dma_buf = pinned.status();
  if (!pinned.ok()) pinned = domains_.Pin(region.bytes, kAccess);
  if (!pinned.ok()) {
    return Error(hcclSystemError, "by dma-buf: %s; as peer memory, which needs nvidia-peermem: %s",
                 by_dma_buf.message(), pinned.status().message());
  }
  Log(LogLevel::kInfo, "GPUDirect RDMA reaches %s at %p by %s", FormatBytes(region.bytes.size()),
      region.bytes.data(), by_dma_buf.ok() ? "dma-buf" : "peer memory");
  Add({{id, region.bytes, /*writable=*/true}, *std::move(pinned), /*on_device=*/true});
  return OkStatus();
}

}  // namespace hccl::verbs
