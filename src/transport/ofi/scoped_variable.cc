#include "transport/ofi/scoped_variable.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <list>
#include <vector>

namespace hccl::ofi {

// Unlike setenv, this frees nothing that another thread may be reading. It moves the environment to
// an array with a spare first place, and then only changes where the environment starts.
ScopedVariable::ScopedVariable(const ProcessGuard& /*guard*/, const char* entry)
    : name_(entry, std::strcspn(entry, "=")) {
  if (std::getenv(name_.c_str()) != nullptr) return;
  static auto* const arrays = new std::list<std::vector<char*>>();
  if (arrays->empty() || environ != arrays->back().data() + 1) {
    std::vector<char*> array(1);
    for (char** each = environ; each != nullptr && *each != nullptr; ++each) array.push_back(*each);
    array.push_back(nullptr);
    arrays->push_back(std::move(array));
  }
  added_ = arrays->back().data();
  __atomic_store_n(added_, const_cast<char*>(entry), __ATOMIC_RELAXED);
  __atomic_store_n(&environ, added_, __ATOMIC_RELEASE);
}

ScopedVariable::~ScopedVariable() {
  if (added_ == nullptr) return;
  if (environ == added_) {
    __atomic_store_n(&environ, added_ + 1, __ATOMIC_RELEASE);
  } else {
    // A provider has called setenv, which has copied the entry.
    unsetenv(name_.c_str());  // NOLINT(concurrency-mt-unsafe)
  }
}

}  // namespace hccl::ofi
