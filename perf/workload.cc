#include "workload.h"

#include <algorithm>
#include <string_view>

#include "layout.h"

namespace hccl::perf {

Workload::Workload(const Case& c, bool in_place, const Pattern& pattern, Job& job, size_t unalign,
                   Buffers buffers)
    : pattern_(pattern),
      job_(job),
      call_{c, in_place, in_place ? buffers.output : buffers.input, buffers.output} {
  const bool scatters = ScattersInput(c.collective);
  const bool gathers = GathersOutput(c.collective);
  const size_t own_block = job.rank() * c.count * c.type.size;
  call_.send += unalign * c.type.size;
  call_.recv += unalign * c.type.size;
  if (in_place && gathers && !scatters) call_.send += own_block;
  if (in_place && scatters && !gathers) call_.recv += own_block;
  if (c.collective == Kind::kAllToAllV) {
    const UnevenBlocks blocks(c, in_place, job.ranks());
    call_.send_layout = blocks.SentBy(job.rank());
    call_.recv_layout = blocks.ReceivedBy(job.rank());
  }
  const bool only_root_sends = c.collective == Kind::kBroadcast || c.collective == Kind::kScatter;
  if (!only_root_sends || job.rank() == c.root) {
    input_count_ = c.count * (scatters ? job.ranks() : 1);
  }
  expected_ = ExpectedOutput();
}

std::vector<Workload::Piece> Workload::ExpectedOutput() const {
  const int rank = job_.rank();
  const int ranks = job_.ranks();
  const size_t count = call_.count;
  const size_t position = ScattersInput(call_.collective) ? rank * count : 0;
  std::vector<Piece> pieces;
  switch (call_.collective) {
    case Kind::kReduce:
      if (rank != call_.root) break;
      [[fallthrough]];
    case Kind::kAllReduce:
    case Kind::kReduceScatter:
      return {{0, count, Pattern::kReduced, position}};
    case Kind::kBroadcast:
    case Kind::kScatter:
      return {{0, count, call_.root, position}};
    case Kind::kSendRecv:
      return {{0, count, (rank + ranks - 1) % ranks, position}};
    case Kind::kGather:
      if (rank != call_.root) break;
      [[fallthrough]];
    case Kind::kAllGather:
    case Kind::kAllToAll:
      for (int peer = 0; peer < ranks; ++peer) {
        pieces.push_back({peer * count, count, peer, position});
      }
      break;
    case Kind::kAllToAllV: {
      const UnevenBlocks blocks(call_, call_.in_place, ranks);
      for (int peer = 0; peer < ranks; ++peer) {
        const Layout sent = blocks.SentBy(peer);
        pieces.push_back(
            {call_.recv_layout.offsets[peer], sent.counts[rank], peer, sent.offsets[rank]});
      }
      break;
    }
    case Kind::kBarrier:
      break;
  }
  return pieces;
}

void Workload::RewriteInput() {
  shift_ = job_.NextIteration();
  Gpu* const gpu = job_.gpu();
  pattern_.Write(job_.rank(), shift_, input_count_, gpu ? job_.staging() : call_.send);
  if (gpu) gpu->Copy(call_.send, job_.staging(), input_count_ * call_.type.size);
}

Deviation Workload::Compare(const std::byte* result) const {
  const bool lossy = call_.wire.is_lossy();
  // This check is slow, and must not take a core from a rank that is still in its call.
  if (lossy) job_.comm().Barrier();
  // Exact results are held to the same bits anyway.
  const bool compares_ranks = lossy && AllRanksGetTheSame(call_.collective);
  Deviation deviation;
  size_t hash = 0;
  for (const Piece& piece : expected_) {
    const std::byte* actual = result + piece.offset * call_.type.size;
    const size_t bytes = piece.count * call_.type.size;
    if (Gpu* const gpu = job_.gpu()) {
      gpu->Copy(job_.staging(), actual, bytes);
      actual = job_.staging();
    }
    deviation += pattern_.Compare(piece.source, shift_ + piece.position, piece.count, actual);
    if (compares_ranks) {
      hash =
          31 * hash + std::hash<std::string_view>()({reinterpret_cast<const char*>(actual), bytes});
    }
  }
  if (compares_ranks && AllGatherValue(job_.comm(), hash)[0] != hash) {
    deviation.wrong = std::max<size_t>(deviation.wrong, 1);
  }
  return deviation;
}

}  // namespace hccl::perf
