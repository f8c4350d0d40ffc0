// An optional library that is loaded at run time. It is never unloaded, since its threads and exit
// handlers may outlive any use of it.
#pragma once

#include <dlfcn.h>

#include "base/status.h"

namespace hccl {

class SharedLibrary {
 public:
  // The error has the message of dlerror.
  static StatusOr<SharedLibrary> Open(const char* file, int flags = RTLD_LOCAL) {
    if (void* handle = dlopen(file, RTLD_NOW | flags)) return SharedLibrary(handle);
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps it by thread.
    const char* why = dlerror();
    return Error(hcclSystemError, "%s", why != nullptr ? why : file);
  }

  template <typename Function>
  void Find(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, name));
  }
  template <typename Function>
  void Need(Function*& function, const char* name) {
    Find(function, name);
    if (function == nullptr) missing_ = name;
  }
  // A needed function that it lacks, or null.
  const char* missing() const { return missing_; }

 private:
  explicit SharedLibrary(void* handle) : handle_(handle) {}

  void* handle_;
  const char* missing_ = nullptr;
};

}  // namespace hccl
