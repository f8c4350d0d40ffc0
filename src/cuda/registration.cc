// Registers device memory for GPUDirect RDMA.
#include <unistd.h>

#include "base/fd.h"
#include "base/inherited_settings.h"
#include "base/log.h"
#include "comm/registrations.h"
#include "cuda/driver/driver.h"
#include "cuda/entry.h"
#include "cuda/memory_type.h"

namespace hccl::cuda {
namespace {

// A dma-buf holds whole pages of the host's size.
StatusOr<Fd> ExportPages(std::span<std::byte> region, uint64_t offset, uint64_t page) {
  const auto allowed = NcclVariables().Find("NCCL_DMABUF_ENABLE");
  if (allowed && TranslateNumber(allowed->text).text == "0") {
    return Error(hcclInvalidUsage, "%s forbids it", allowed->source);
  }
  int fd = -1;
  HCCL_RETURN_IF_ERROR(HCCL_CUDA(
      cuMemGetHandleForAddressRange, &fd, AddressOf(region.data()) - offset,
      (offset + region.size() + page - 1) / page * page, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
  return Fd::Receive([fd] { return fd; });
}

}  // namespace

std::optional<uint64_t> RegisterForGpuDirect(Registrations& registrations,
                                             std::span<std::byte> region) {
  if (!LoadDriver().ok() || MemoryTypeOf(region.data()) != MemoryType::kDevice) return std::nullopt;
  // Memory that has no context is exported in the caller's.
  const Scope scope(ContextOfMemory(region.data()).value_or(nullptr));
  // Otherwise cudaMemcpy may return before its data is where the NIC reads. Memory from cuMemMap
  // does not have the attribute.
  const unsigned synchronous = 1;
  driver().cuPointerSetAttribute(&synchronous, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                                 AddressOf(region.data()));

  const uint64_t page = getpagesize();
  const uint64_t offset = AddressOf(region.data()) % page;
  const StatusOr<Fd> pages = ExportPages(region, offset, page);
  const StatusOr<uint64_t> id = registrations.AddOnDevice(
      {region, pages.ok() ? StatusOr<int>(pages->get()) : pages.status(), offset});
  if (id.ok()) return *id;
  // An allocator registers many buffers, and all of them fail alike.
  static std::atomic<bool> warned{false};
  Log(warned.exchange(true) ? LogLevel::kInfo : LogLevel::kWarn,
      "HCCL_GPUDIRECT: the buffer at %p will go through the host: %s", region.data(),
      id.status().message());
  return *registrations.Add({});
}

}  // namespace hccl::cuda
