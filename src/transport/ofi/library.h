// libfabric as a table of functions, filled at run time so that hccl loads where it is missing.
// Tests fill the table with a mock.
#pragma once

#include <rdma/fabric.h>

#include <memory>

#include "base/status.h"

namespace hccl::ofi {

// Everything else is inline in libfabric's headers, and goes through the objects that these make.
struct Library {
  decltype(&fi_version) version;
  decltype(&fi_getinfo) getinfo;
  decltype(&fi_dupinfo) dupinfo;
  decltype(&fi_freeinfo) freeinfo;
  decltype(&fi_fabric) fabric;
  decltype(&fi_strerror) strerror;
};

// The system's libfabric, which stays loaded.
StatusOr<Library> LoadLibrary();

using Info = std::unique_ptr<fi_info, decltype(&fi_freeinfo)>;

// The outcome of a call that returns a negative error number on failure.
Status Check(const Library& library, absl::string_view call, int64_t result);

// A libfabric object, which is closed with it.
struct CloseObject {
  template <typename T>
  void operator()(T* object) const {
    fi_close(&object->fid);
  }
};
template <typename T>
using Owned = std::unique_ptr<T, CloseObject>;

}  // namespace hccl::ofi
