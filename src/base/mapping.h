// An owned range of mapped memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/status.h"

namespace hccl {

class Mapping {
 public:
  Mapping() = default;

  // Zeroed and page-aligned. Pages take memory once they are touched.
  static StatusOr<Mapping> Private(size_t bytes);
  // A forked child inherits neither of these two kinds of mapping.
  static StatusOr<Mapping> Shared(int file, size_t bytes);
  static StatusOr<Mapping> ReadOnly(int file, size_t bytes);
  // Works like Shared, but a forked child inherits the mapping.
  static StatusOr<Mapping> Inherited(int file, size_t bytes, uint64_t offset);

  std::byte* data() const { return memory_.get(); }
  size_t size() const { return memory_ ? memory_.get_deleter().bytes : 0; }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* address) const;
  };

  static StatusOr<Mapping> Adopt(void* address, size_t bytes, int advice);

  std::unique_ptr<std::byte, Unmap> memory_{nullptr, Unmap{0}};
};

}  // namespace hccl
