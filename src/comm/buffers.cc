#include "comm/buffers.h"

#include <algorithm>
#include <bit>

#include "base/process.h"

namespace hccl {
namespace {

struct Range {
  uintptr_t begin;
  uintptr_t end;
  bool written;
};

uintptr_t AddressOf(const void* buffer) { return reinterpret_cast<uintptr_t>(buffer); }

Status CheckBuffer(const Collective& call, const void* buffer, const char* name) {
  return IsUsable(call, buffer) ? OkStatus() : UnusableBuffer(call.type, buffer, name);
}

// Where a side's blocks lie, in bytes.
struct Hull {
  uintptr_t begin = UINTPTR_MAX;
  uintptr_t end = 0;
  bool ascending = true;  // Each block starts after the one before has ended.
};

Status ReadSide(const Collective& call, const BlockArrays& side, const char* name, int ranks,
                std::vector<Extent>& extents, uint64_t& longest, Hull& hull) {
  if (side.counts == nullptr || side.offsets == nullptr) {
    return Error(hcclInvalidArgument, "the %s counts or offsets are NULL", name);
  }
  extents.resize(ranks);
  const uint64_t size = SizeOf(call.type);
  const uint64_t most = kMostBytes >> std::countr_zero(size);
  uint64_t first = UINT64_MAX;
  uint64_t end = 0;
  for (int peer = 0; peer < ranks; ++peer) {
    const uint64_t count = side.counts[peer];
    const uint64_t offset = count > 0 ? side.offsets[peer] : 0;
    extents[peer] = {offset, count};
    if (count == 0) continue;
    if (count > most || offset > most) {
      return Error(hcclInvalidArgument,
                   "the %s count %d at offset %d, for rank %d, exceeds 2^56 bytes", name,
                   uint64_t{count}, uint64_t{offset}, int{peer});
    }
    if (offset < end) hull.ascending = false;
    first = std::min(first, offset);
    end = std::max(end, offset + count);
    longest = std::max(longest, count);
  }
  if (end == 0) return OkStatus();
  hull.begin = AddressOf(side.buffer) + first * size;
  hull.end = AddressOf(side.buffer) + end * size;
  return CheckBuffer(call, side.buffer, name);
}

// Whether a range that is written overlaps any other.
bool Collide(std::vector<Range>& ranges) {
  std::sort(ranges.begin(), ranges.end(),
            [](const Range& a, const Range& b) { return a.begin < b.begin; });
  uintptr_t touched_until = 0;
  uintptr_t written_until = 0;
  for (const Range& range : ranges) {
    if (range.begin < (range.written ? touched_until : written_until)) return true;
    touched_until = std::max(touched_until, range.end);
    if (range.written) written_until = range.end;
  }
  return false;
}

[[gnu::noinline]] Status CheckEachBlock(const Collective& call, const BlockArrays& input,
                                        const BlockArrays& output, const BlockLayout& table) {
  auto& ranges = PerThread<std::vector<Range>>();
  ranges.clear();
  const auto add = [&](const void* buffer, const std::vector<Extent>& extents, bool written) {
    for (const Extent& extent : extents) {
      const uintptr_t begin = AddressOf(buffer) + extent.offset * SizeOf(call.type);
      if (extent.length > 0)
        ranges.push_back({begin, begin + extent.length * SizeOf(call.type), written});
    }
  };
  add(output.buffer, table.output, true);
  if (!call.in_place) add(input.buffer, table.input, false);
  if (!Collide(ranges)) return OkStatus();
  return Error(hcclInvalidArgument,
               "a receive block overlaps another block; in place needs the same buffer, counts and "
               "offsets on both sides");
}

}  // namespace

std::shared_ptr<BlockLayout> CopyForLaunch(const BlockLayout& blocks) {
  struct Pool {
    std::vector<std::shared_ptr<BlockLayout>> layouts;
    size_t next = 0;
  };
  constexpr size_t kMostTries = 16;
  auto& [layouts, next] = PerThread<Pool>();
  // Launches end in about the order of their calls, so the search starts after the last one taken.
  size_t tries = std::min(layouts.size(), kMostTries);
  for (; tries > 0; --tries) {
    if (++next >= layouts.size()) next = 0;
    if (layouts[next].use_count() == 1) break;
  }
  if (tries == 0) {
    layouts.push_back(std::make_shared<BlockLayout>());
    next = layouts.size() - 1;
  }
  // Taking a reference orders this thread after the one that dropped the last.
  std::shared_ptr<BlockLayout> copy = layouts[next];
  *copy = blocks;
  return copy;
}

Status TooManyBytes(uint64_t count) {
  return Error(hcclInvalidArgument,
               "a count of %d exceeds 2^56 bytes over all ranks, or 2^47 elements", count);
}

Status UnusableBuffer(DataType type, const void* buffer, const char* name) {
  if (buffer == nullptr) return Error(hcclInvalidArgument, "the %s buffer is NULL", name);
  return Error(hcclInvalidArgument, "the %s buffer, at %p, is not aligned for %s", name, buffer,
               Name(type));
}

Status NotInPlace(BlockCounts blocks) {
  return Error(hcclInvalidArgument, "the buffers overlap, but are not in place, which needs %s",
               blocks.input < blocks.output   ? "sendbuff == recvbuff + rank * count"
               : blocks.input > blocks.output ? "recvbuff == sendbuff + rank * count"
                                              : "sendbuff == recvbuff");
}

[[gnu::flatten]] Status CheckBlocks(Collective& call, const BlockArrays& input,
                                    const BlockArrays& output, int rank, int ranks,
                                    BlockLayout& table) {
  Hull read;
  Hull written;
  uint64_t longest = 0;
  HCCL_RETURN_IF_ERROR(ReadSide(call, input, "send", ranks, table.input, longest, read));
  HCCL_RETURN_IF_ERROR(ReadSide(call, output, "receive", ranks, table.output, longest, written));
  table.longest = longest;
  if (table.input[rank].length != table.output[rank].length) {
    return Error(hcclInvalidArgument, "rank %d sends itself %d elements, but expects %d", rank,
                 table.input[rank].length, table.output[rank].length);
  }
  call.in_place = input.buffer == output.buffer && table.input == table.output;
  // Blocks are usually in order, in two buffers that lie apart, and then need no sorting.
  if (written.ascending &&
      (call.in_place || read.end <= written.begin || written.end <= read.begin)) {
    return OkStatus();
  }
  return CheckEachBlock(call, input, output, table);
}

Status CheckDynamicBlocks(const Collective& call, const void* input, const void* output,
                          const BlockLayout::Dynamic& dynamic, int ranks) {
  if (dynamic.send_counts == nullptr || dynamic.receive_counts == nullptr) {
    return Error(hcclInvalidArgument, "sendCounts or recvCounts is NULL");
  }
  const uint64_t size = SizeOf(call.type);
  if (std::max(dynamic.send_capacity, dynamic.receive_capacity) > kMostBytes / size) {
    return Error(hcclInvalidArgument, "a capacity of %d exceeds 2^56 bytes",
                 std::max(dynamic.send_capacity, dynamic.receive_capacity));
  }
  if (dynamic.send_capacity > 0) HCCL_RETURN_IF_ERROR(CheckBuffer(call, input, "send"));
  if (dynamic.receive_capacity > 0) HCCL_RETURN_IF_ERROR(CheckBuffer(call, output, "receive"));

  auto& ranges = PerThread<std::vector<Range>>();
  ranges.clear();
  const auto add = [&](const void* start, uint64_t bytes, bool written) {
    if (bytes > 0) ranges.push_back({AddressOf(start), AddressOf(start) + bytes, written});
  };
  add(input, dynamic.send_capacity * size, false);
  add(output, dynamic.receive_capacity * size, true);
  add(dynamic.receive_counts, ranks * sizeof(size_t), true);
  if (!Collide(ranges)) return OkStatus();
  return Error(hcclInvalidArgument,
               "the receive buffer, the send buffer and recvCounts must not overlap");
}

}  // namespace hccl
