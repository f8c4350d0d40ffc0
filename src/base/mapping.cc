#include "base/mapping.h"

#include <sys/mman.h>

#include "base/parse.h"

namespace hccl {

void Mapping::Unmap::operator()(std::byte* address) const { munmap(address, bytes); }

StatusOr<Mapping> Mapping::Adopt(void* address, size_t bytes, int advice) {
  if (address == MAP_FAILED) {
    const int error_number = errno;
    return SystemError("cannot map " + FormatBytes(bytes) + " of memory", error_number);
  }
  madvise(address, bytes, advice);
  Mapping mapping;
  mapping.memory_ = {static_cast<std::byte*>(address), Unmap{bytes}};
  return mapping;
}

StatusOr<Mapping> Mapping::Private(size_t bytes) {
  return Adopt(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
               bytes, MADV_HUGEPAGE);
}

StatusOr<Mapping> Mapping::Shared(int file, size_t bytes) {
  return Adopt(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), bytes,
               MADV_DONTFORK);
}

StatusOr<Mapping> Mapping::Inherited(int file, size_t bytes, uint64_t offset) {
  return Adopt(
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, static_cast<off_t>(offset)),
      bytes, MADV_NORMAL);
}

StatusOr<Mapping> Mapping::ReadOnly(int file, size_t bytes) {
  return Adopt(mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file, 0), bytes, MADV_DONTFORK);
}

}  // namespace hccl
