// The factors of a communicator's premultiplied sums, by operation number.
#pragma once

#include <atomic>
#include <map>

#include "base/mutex.h"
#include "offload/launch.h"

namespace hccl {

class Scalars {
 public:
  static constexpr int kFirstOp = 256;

  // Numbers are not used again, so a destroyed operation, or another communicator's, is refused.
  int Add(DataType type, const Scalar& scalar) {
    static std::atomic<uint32_t> made{0};
    const int op = kFirstOp + static_cast<int>(made++ % (INT32_MAX - kFirstOp));
    const MutexLock lock(mutex_);
    entries_[op] = {type, scalar};
    return op;
  }

  Status Remove(int op) {
    const MutexLock lock(mutex_);
    return entries_.erase(op) == 1 ? OkStatus() : Unknown(op);
  }

  [[gnu::noinline]] StatusOr<Scalar> Find(int op, DataType type) {
    const MutexLock lock(mutex_);
    const auto found = entries_.find(op);
    if (found == entries_.end()) return Unknown(op);
    if (found->second.type == type) return found->second.scalar;
    return Error(hcclInvalidArgument, "operation %d was made for %s, not %s", op,
                 Name(found->second.type), Name(type));
  }

 private:
  struct Entry {
    DataType type;
    Scalar scalar;
  };

  static Status Unknown(int op) {
    return Error(hcclInvalidArgument,
                 "operation %d was not made on this communicator, or is destroyed", op);
  }

  Mutex mutex_;
  std::map<int, Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace hccl
