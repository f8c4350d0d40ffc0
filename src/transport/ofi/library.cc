#include "transport/ofi/library.h"

#include "base/shared_library.h"
#include "transport/ofi/process_guard.h"

namespace hccl::ofi {

StatusOr<Library> LoadLibrary() {
  const ProcessGuard guard;
  HCCL_RETURN_IF_ERROR(guard.CheckNotExiting());
  StatusOr<SharedLibrary> file = SharedLibrary::Open("libfabric.so.1");
  if (!file.ok()) {
    return WithContext(file.status(),
                       "cannot load libfabric (install it, or add its folder to LD_LIBRARY_PATH)");
  }
  Library library{};
  file->Need(library.version, "fi_version");
  file->Need(library.getinfo, "fi_getinfo");
  file->Need(library.dupinfo, "fi_dupinfo");
  file->Need(library.freeinfo, "fi_freeinfo");
  file->Need(library.fabric, "fi_fabric");
  file->Need(library.strerror, "fi_strerror");
  if (file->missing() == nullptr) return library;
  return Error(hcclSystemError, "libfabric.so.1 lacks %s", file->missing());
}

Status Check(const Library& library, absl::string_view call, int64_t result) {
  if (result >= 0) return OkStatus();
  return Error(hcclSystemError, "%s: %s", call, library.strerror(static_cast<int>(-result)));
}

}  // namespace hccl::ofi
