#include "transport/tcp/send_queue.h"

#include <algorithm>
#include <bit>

#include "base/status.h"

namespace hccl::tcp {

SendQueue::SendQueue(size_t capacity) : ring_(std::bit_ceil(capacity)) {}

void SendQueue::Push(const Record& record) {
  HCCL_CHECK(!full());
  At(end_++) = record;
}

std::span<iovec> SendQueue::Gather(std::span<iovec> pieces) {
  size_t used = 0;
  size_t skip = written_of_first_;
  const auto add = [&](std::span<const std::byte> bytes) {
    const size_t skipped = std::min(skip, bytes.size());
    skip -= skipped;
    if (skipped == bytes.size()) return;
    pieces[used++] = {const_cast<std::byte*>(bytes.data()) + skipped, bytes.size() - skipped};
  };
  for (size_t position = first_; position != end_ && used + 2 <= pieces.size(); ++position) {
    add(std::as_bytes(std::span(&At(position).header, 1)));
    add(At(position).payload);
  }
  return pieces.first(used);
}

void SendQueue::Consume(size_t bytes, absl::FunctionRef<void(const Record&)> on_written) {
  written_of_first_ += bytes;
  for (; !empty(); ++first_) {
    Record& record = At(first_);
    const size_t size = sizeof record.header + record.payload.size();
    if (written_of_first_ < size) return;
    written_of_first_ -= size;
    on_written(record);
  }
}

void SendQueue::Clear(absl::FunctionRef<void(const Record&)> on_dropped) {
  for (; !empty(); ++first_) on_dropped(At(first_));
  written_of_first_ = 0;
}

}  // namespace hccl::tcp
