// Makes the calling thread's allocations fail. conformance_closing.cc has the operator new for it.
#pragma once

#include <utility>

namespace hccl {

inline thread_local bool allocations_fail = false;

// Sets allocations_fail for a scope. Mocks clear it, since they stand for devices and the kernel.
class AllocationsFail {
 public:
  explicit AllocationsFail(bool fail) : before_(std::exchange(allocations_fail, fail)) {}
  AllocationsFail(const AllocationsFail&) = delete;
  ~AllocationsFail() { allocations_fail = before_; }

 private:
  const bool before_;
};

}  // namespace hccl
