// The records that one socket has not yet taken, in order.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "transport/network/wire.h"
#include "transport/tcp/record.h"

namespace hccl::tcp {

class SendQueue {
 public:
  struct Record {
    Header header;
    std::span<const std::byte> payload;
    network::Request request;
  };

  explicit SendQueue(size_t capacity);

  bool empty() const { return first_ == end_; }
  bool full() const { return end_ - first_ == ring_.size(); }
  void Push(const Record& record);

  // Describes as many of the unwritten bytes as fit in `pieces`, and returns the pieces it used.
  std::span<iovec> Gather(std::span<iovec> pieces);
  // Drops that many bytes from the front, and reports each record that they complete.
  void Consume(size_t bytes, absl::FunctionRef<void(const Record&)> on_written);
  void Clear(absl::FunctionRef<void(const Record&)> on_dropped);

 private:
  Record& At(size_t position) { return ring_[position & (ring_.size() - 1)]; }

  std::vector<Record> ring_;  // Its size is a power of two.
  size_t first_ = 0;
  size_t end_ = 0;
  size_t written_of_first_ = 0;
};

}  // namespace hccl::tcp
