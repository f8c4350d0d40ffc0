// What an algorithm produces: one rank's steps on numbered chunks, in program order. It says
// nothing of bytes, slots, threads or dependencies.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "ir/plan.h"

namespace hccl {

// What chunks hold. In a reduction, that decides the type of their elements.
enum class Content : uint8_t { kInput, kPartial, kResult };

// A premultiplied input would be rounded twice if it travelled in the call's type.
constexpr bool IsPartial(const Collective& call, Content content) {
  return content == Content::kPartial ||
         (content == Content::kInput && call.op == ReduceOp::kPreMulSum);
}
constexpr size_t ElementBytes(const Collective& call, Content content) {
  return IsPartial(call, content) ? PartialBytes(call) : SizeOf(call.type);
}

// In place of a peer, for a local lane.
inline constexpr int kThisRank = -1;

// A range of chunks. Every block is divided into the schedule's number of parts, and a chunk is one
// part of one block. A range spans parts of one block, or one part of several blocks. A schedule
// has only one of these two kinds.
struct Chunks {
  Space space = Space::kInput;
  Content content = Content::kInput;
  int id = 0;  // The temporary for kScratch, the peer for kLane.
  int block = 0;
  int blocks = 1;
  int part = 0;
  int parts = 1;
  int channel = 0;  // For kLane.
  int stride = 1;   // From one block to the next. Only the ranges of a copy have gaps.

  // Sub-ranges of a range without gaps, counted from its start.
  Chunks Parts(int first, int count = 1) const {
    return {space, content, id, block, blocks, part + first, count};
  }
  Chunks Blocks(int first, int count = 1) const {
    return {space, content, id, block + first, count, part, parts};
  }

  int size() const { return blocks * parts; }
  bool operator==(const Chunks&) const = default;
};

// Folds the sources from left to right into each destination. A kLane range is a message.
struct Step {
  absl::InlinedVector<Chunks, 2> sources;
  absl::InlinedVector<Chunks, 2> destinations;
  int subgraph = 0;
  int era = 0;  // See Schedule::Align.
};

// What decides how a schedule is sliced. It is the same on all ranks.
struct Division {
  int parts = 1;     // Of every block.
  int widest = 1;    // The most chunks that any rank puts in one message.
  int channels = 2;  // No rank uses a channel beyond these.
  // The subgraphs are stages that data only flows forward through. Each slice is then handed on as
  // soon as it is ready, and not with the rest of a batch.
  bool pipelined = false;
  // Some rank may send partial results, so slices must leave room for their type.
  bool sends_partials = true;
  // These two decide what a wire format must quantize for all ranks to get the same bits. Several
  // ranks compute the same reduction, and some rank sends a final result.
  bool repeats_reductions = false;
  bool sends_results = true;

  // Of the widest type in any message.
  size_t ElementBytes(const Collective& call) const {
    return hccl::ElementBytes(call, sends_partials ? Content::kPartial : Content::kInput);
  }
  bool operator==(const Division&) const = default;
};

class Schedule {
 public:
  // Before the first step.
  void Divide(const Division& division);
  void Divide(int parts, int widest = 1) { Divide({parts, widest}); }

  // Later steps go in a new subgraph, which runs beside the earlier ones, and use `channel`. Two
  // subgraphs must not send to, or receive from, the same peer on the same channel.
  void BeginSubgraph(int channel);
  // Changes the channel within a subgraph.
  void UseChannel(int channel);
  // In a call of several slices, a subgraph waits here until all others have called this as often.
  // It orders no data, and only keeps subgraphs that share links out of each other's way.
  void Align() { ++era_; }
  // Makes `copies` of all the steps, which run side by side on parts and channels of their own.
  void Replicate(int copies);

  Chunks Input(int block = 0) const {
    return {Space::kInput, Content::kInput, 0, block, 1, 0, parts()};
  }
  Chunks Output(int block = 0) const {
    return {Space::kOutput, Content::kResult, 0, block, 1, 0, parts()};
  }
  // Room for the same parts and content as `like`, and as many blocks. It belongs to one subgraph.
  Chunks Temporary(const Chunks& like) { return Temporary(like, like.content); }
  // The same for partial results.
  Chunks Partial(const Chunks& like) { return Temporary(like, Content::kPartial); }
  // For the reduction of `like` over so many ranks, which for one rank is just its input.
  Chunks Reduction(const Chunks& like, int ranks) {
    return Temporary(like, ranks > 1 ? Content::kPartial : Content::kInput);
  }

  // A message has the content of its source, and is received into chunks of the same content.
  void Send(int peer, const Chunks& from);
  // These return `into`.
  Chunks Receive(int peer, const Chunks& into);
  // These pass chunks from one subgraph to a later one, on the local lane with that number.
  void SendLocally(int lane, const Chunks& from);
  Chunks ReceiveLocally(int lane, const Chunks& into);
  Chunks Copy(const Chunks& from, const Chunks& into);
  // Only a reduction of all ranks may go into the output. Others go into a Partial.
  Chunks Reduce(std::span<const Chunks> from, const Chunks& into);
  Chunks Reduce(const Chunks& left, const Chunks& right, const Chunks& into);

  const Division& division() const { return division_; }
  Division& division() { return division_; }
  int parts() const { return division_.parts; }
  int widest() const { return division_.widest; }
  const std::vector<Chunks>& temporaries() const { return temporaries_; }
  const std::vector<Step>& steps() const { return steps_; }
  std::vector<Step>& steps() { return steps_; }

 private:
  Chunks Temporary(const Chunks& like, Content content);
  static Chunks Message(int peer, int channel, const Chunks& like);
  Chunks Add(std::span<const Chunks> from, const Chunks& into);

  Division division_;
  int subgraph_ = 0;
  int channel_ = 0;
  int era_ = 0;
  int local_lanes_ = 0;
  std::vector<Chunks> temporaries_;
  std::vector<Step> steps_;
};

}  // namespace hccl
