#include "cuda/memory_type.h"

#include <array>

#include "cuda/entry.h"
#include "cuda/loaded_driver.h"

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

GetAttributes PointerQuery() {
  static std::atomic<GetAttributes> known{nullptr};
  GetAttributes query = known.load();
  if (query != nullptr) return query;
  query = reinterpret_cast<GetAttributes>(FindInLoadedDriver("cuPointerGetAttributes"));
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
