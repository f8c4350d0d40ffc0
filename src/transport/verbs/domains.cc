#include "transport/verbs/domains.h"

#include "base/log.h"
#include "base/parse.h"

namespace hccl::verbs {
namespace {

// ibv_query_device_ex cannot be used, because its fallback would link to libibverbs.
bool HasImplicitOdp(ibv_context* context) {
  constexpr uint32_t kOperations = IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_WRITE;
  const verbs_context* const extended = verbs_get_ctx_op(context, query_device_ex);
  ibv_device_attr_ex attributes{};
  return extended != nullptr &&
         extended->query_device_ex(context, nullptr, &attributes, sizeof attributes) == 0 &&
         (attributes.odp_caps.general_caps & IBV_ODP_SUPPORT_IMPLICIT) != 0 &&
         (attributes.odp_caps.per_transport_caps.rc_odp_caps & kOperations) == kOperations;
}

}  // namespace

StatusOr<ibv_pd*> Domains::Add(const Port& port) {
  HCCL_ASSIGN_OR_RETURN(Owned<ibv_pd> domain,
                        Own(library_.alloc_pd(port.context.get()), library_.dealloc_pd,
                            "cannot allocate a protection domain"));
  each_.push_back({port.context, std::move(domain)});
  return each_.back().domain.get();
}

// With relaxed ordering, a device may write a message's bytes in any order. That is safe, as no
// memory is read before a later completion. A device that cannot do it ignores the flag.
int Domains::FlagsOf(network::Access access) const {
  return (access.local_write ? IBV_ACCESS_LOCAL_WRITE : 0) |
         (access.remote_read ? IBV_ACCESS_REMOTE_READ : 0) |
         (access.remote_write ? IBV_ACCESS_REMOTE_WRITE : 0) |
         (relaxed_ordering_ ? IBV_ACCESS_RELAXED_ORDERING : 0);
}

StatusOr<network::Registration> Domains::Register(std::span<std::byte> bytes,
                                                  network::Access access) {
  return Pin(bytes, FlagsOf(access));
}

StatusOr<network::Region> Domains::RegisterOnDevice(const DeviceRegion& region) const {
  // Remote writes are for the loopback's uploads.
  constexpr network::Access kAll = {.local_write = true, .remote_read = true, .remote_write = true};
  StatusOr<network::Registration> pinned = PinDmaBuf(region, FlagsOf(kAll));
  const Status by_dma_buf = pinned.status();
  if (!pinned.ok()) pinned = Pin(region.bytes, FlagsOf(kAll));
  if (!pinned.ok()) {
    return Error(hcclSystemError, "by dma-buf: %s; as peer memory, which needs nvidia-peermem: %s",
                 by_dma_buf.message(), pinned.status().message());
  }
  Log(LogLevel::kInfo, "GPUDirect RDMA reaches %s at %p by %s", FormatBytes(region.bytes.size()),
      region.bytes.data(), by_dma_buf.ok() ? "dma-buf" : "peer memory");
  return network::Region{region.bytes, kAll, *std::move(pinned), /*on_device=*/true};
}

StatusOr<network::Registration> Domains::RegisterAllMemory() const {
  if (!std::ranges::all_of(each_,
                           [](const Domain& d) { return HasImplicitOdp(d.context.get()); })) {
    return Error(hcclSystemError, "a device lacks implicit on-demand paging");
  }
  return PinOnEach(0, [&](ibv_pd* domain) {
    return library_.reg_mr_iova2(domain, nullptr, SIZE_MAX, 0,
                                 IBV_ACCESS_ON_DEMAND | IBV_ACCESS_LOCAL_WRITE);
  });
}

StatusOr<network::Registration> Domains::Pin(std::span<std::byte> bytes, int flags) const {
  return PinOnEach(bytes.size(), [&](ibv_pd* domain) {
    return library_.reg_mr_iova2(domain, bytes.data(), bytes.size(),
                                 reinterpret_cast<uintptr_t>(bytes.data()), flags);
  });
}

StatusOr<network::Registration> Domains::PinDmaBuf(const DeviceRegion& region, int flags) const {
  HCCL_ASSIGN_OR_RETURN(const int fd, region.dma_buf);
  if (library_.reg_dmabuf_mr == nullptr) {
    return Error(hcclSystemError, "it needs rdma-core 34 or later");
  }
  return PinOnEach(region.bytes.size(), [&](ibv_pd* domain) {
    return library_.reg_dmabuf_mr(domain, region.offset, region.bytes.size(),
                                  reinterpret_cast<uintptr_t>(region.bytes.data()), fd, flags);
  });
}

StatusOr<network::Registration> Domains::PinOnEach(size_t bytes,
                                                   absl::FunctionRef<ibv_mr*(ibv_pd*)> pin) const {
  network::Registration registration;
  for (const Domain& each : each_) {
    network::Registration::OnNic& keys = registration.nics.emplace_back();
    if (each.retired) continue;
    Owned<ibv_mr> region(pin(each.domain.get()), {library_.dereg_mr});
    if (region == nullptr) {
      const int error_number = errno;
      return PinningError(FormatText("cannot register %s for RDMA", FormatBytes(bytes)),
                          error_number);
    }
    keys = {region->lkey, region->rkey, std::move(region)};
  }
  return registration;
}

}  // namespace hccl::verbs
