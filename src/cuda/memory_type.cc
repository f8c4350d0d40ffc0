#include "cuda/memory_type.h"

#include <dlfcn.h>
#include <link.h>

#include <array>

#include "absl/strings/match.h"
#include "base/fd.h"
#include "cuda/entry.h"

namespace hccl::cuda {
namespace {

// cuPointerGetAttributes and its constants. They are declared here so that a build without CUDA's
// headers recognises device memory too.
using GetAttributes = int (*)(unsigned count, int* attributes, void** answers,
                              unsigned long long address);
constexpr int kMemoryTypeAttribute = 2;
constexpr int kIsManagedAttribute = 8;
constexpr unsigned kHostMemoryType = 1;
constexpr unsigned kDeviceMemoryType = 2;

// This never initialises the driver, because the program's forked children could then not use CUDA.
GetAttributes FindInLoadedDriver() {
  // The loaded libraries are scanned first, because dlopen would search the file system for one
  // that is not loaded. The loader counts the libraries that it has added, so the same set is
  // scanned only once.
  static std::atomic<uint64_t> searched{0};
  uint64_t added = 0;
  const auto is_driver = [](dl_phdr_info* library, size_t /*size*/, void* data) {
    *static_cast<uint64_t*>(data) = library->dlpi_adds;
    if (library->dlpi_adds == searched.load()) return -1;
    return absl::StrContains(library->dlpi_name, "libcuda.so") ? 1 : 0;
  };
  bool loaded = false;
  // This holds forks off, since a child would inherit the loader's lock.
  Fd::Receive([&] {
    loaded = dl_iterate_phdr(is_driver, &added) == 1;
    return -1;
  });
  if (!loaded) {
    searched.store(added);
    return nullptr;
  }
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) return nullptr;
  return reinterpret_cast<GetAttributes>(dlsym(library, "cuPointerGetAttributes"));
}

GetAttributes PointerQuery() {
  static std::atomic<GetAttributes> known{nullptr};
  GetAttributes query = known.load();
  if (query != nullptr) return query;
  query = FindInLoadedDriver();
  if (query != nullptr) {
    known.store(query);
    device_presence.store(DevicePresence::kPresent);
  } else {
    DevicePresence unknown = DevicePresence::kUnknown;
    device_presence.compare_exchange_strong(unknown, DevicePresence::kAbsent);
  }
  return query;
}

}  // namespace

#ifdef __clang__
[[clang::no_sanitize("function")]]  // The driver's own declaration has an enum for the int.
#endif
MemoryType
MemoryTypeOf(const void* pointer) {
  const GetAttributes query = pointer != nullptr ? PointerQuery() : nullptr;
  if (query == nullptr) return MemoryType::kPageable;
  // Both stay 0 for memory that CUDA does not know, and before the driver is initialised.
  unsigned type = 0;
  unsigned managed = 0;
  std::array asked = {kMemoryTypeAttribute, kIsManagedAttribute};
  std::array<void*, 2> answers = {&type, &managed};
  query(asked.size(), asked.data(), answers.data(), reinterpret_cast<uintptr_t>(pointer));
  if (managed != 0) return MemoryType::kManaged;
  if (type == kDeviceMemoryType) return MemoryType::kDevice;
  return type == kHostMemoryType ? MemoryType::kPinned : MemoryType::kPageable;
}

bool internal::IsOnlyOnDevice(const void* pointer) {
  return MemoryTypeOf(pointer) == MemoryType::kDevice;
}

}  // namespace hccl::cuda
