#include "cuda/loaded_driver.h"

#include <dlfcn.h>
#include <link.h>

#include <atomic>

#include "absl/strings/match.h"
#include "base/fd.h"
#include "topology/location.h"

namespace hccl::cuda {
namespace {

template <typename... Arguments>
#ifdef __clang__
[[clang::no_sanitize("function")]]  // The driver's own declarations have CUDA's types.
#endif
bool CallSucceeds(const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(FindInLoadedDriver(name));
  return function != nullptr && function(arguments...) == 0;
}

// These calls fail on a driver that is not initialised, and none of them makes a context.
PciAddress AddressOfCurrentGpu() {
  void* context = nullptr;
  int device = 0;
  PciAddress address{};
  const bool found = CallSucceeds("cuCtxGetCurrent", &context) && context != nullptr &&
                     CallSucceeds("cuCtxGetDevice", &device) &&
                     CallSucceeds("cuDeviceGetPCIBusId", address.data(),
                                  static_cast<int>(address.size()) - 1, device);
  return found ? address : PciAddress{};
}

[[gnu::constructor]] void LetTopologyFindTheGpu() { find_current_gpu = AddressOfCurrentGpu; }

}  // namespace

void* FindInLoadedDriver(const char* function) {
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
  return library != nullptr ? dlsym(library, function) : nullptr;
}

}  // namespace hccl::cuda
