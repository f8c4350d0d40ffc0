#include "ir/schedule.h"

#include "base/status.h"

namespace hccl {

void Schedule::Divide(const Division& division) {
  HCCL_CHECK(steps_.empty() && division.parts >= 1 && division.channels <= kChannels);
  division_ = division;
  division_.widest = std::max(division.widest, 1);
}

void Schedule::BeginSubgraph(int channel) {
  if (!steps_.empty()) subgraph_ = steps_.back().subgraph + 1;
  era_ = 0;
  UseChannel(channel);
}

void Schedule::UseChannel(int channel) {
  HCCL_CHECK(channel >= 0 && channel < division_.channels);
  channel_ = channel;
}

void Schedule::Replicate(int copies) {
  HCCL_CHECK(copies * division_.channels <= kChannels && copies * local_lanes_ <= kLocalChannels);
  const size_t steps = steps_.size();
  const int temporaries = static_cast<int>(temporaries_.size());
  const int subgraphs = steps_.empty() ? 0 : steps_.back().subgraph + 1;
  // A channel's copies get adjacent numbers, since only the first channels have lanes of their own.
  const auto spread = [&](Chunks& chunks) {
    if (chunks.space == Space::kLane && chunks.id != kThisRank) chunks.channel *= copies;
  };
  for (size_t i = 0; copies > 1 && i < steps; ++i) {
    std::ranges::for_each(steps_[i].sources, spread);
    std::ranges::for_each(steps_[i].destinations, spread);
  }
  for (int copy = 1; copy < copies; ++copy) {
    const auto shift = [&](Chunks& chunks) {
      chunks.part += copy * division_.parts;
      if (chunks.space == Space::kScratch) chunks.id += copy * temporaries;
      if (chunks.space != Space::kLane) return;
      chunks.channel += copy * (chunks.id == kThisRank ? local_lanes_ : 1);
    };
    for (int i = 0; i < temporaries; ++i) shift(temporaries_.emplace_back(Chunks(temporaries_[i])));
    for (size_t i = 0; i < steps; ++i) {
      Step& step = steps_.emplace_back(Step(steps_[i]));
      step.subgraph += copy * subgraphs;
      std::for_each(step.sources.begin(), step.sources.end(), shift);
      std::for_each(step.destinations.begin(), step.destinations.end(), shift);
    }
  }
  division_.parts *= copies;
  division_.channels *= copies;
  local_lanes_ *= copies;
}

Chunks Schedule::Message(int peer, int channel, const Chunks& like) {
  return {Space::kLane, like.content, peer, 0, like.blocks, like.part, like.parts, channel};
}

Chunks Schedule::Temporary(const Chunks& like, Content content) {
  const int id = static_cast<int>(temporaries_.size());
  return temporaries_.emplace_back(
      Chunks{Space::kScratch, content, id, 0, like.blocks, like.part, like.parts});
}

void Schedule::Send(int peer, const Chunks& from) {
  HCCL_CHECK(from.size() <= widest());
  Add({&from, 1}, Message(peer, channel_, from));
}

Chunks Schedule::Receive(int peer, const Chunks& into) {
  return Add(std::array{Message(peer, channel_, into)}, into);
}

void Schedule::SendLocally(int lane, const Chunks& from) {
  local_lanes_ = std::max(local_lanes_, lane + 1);
  Add({&from, 1}, Message(kThisRank, lane, from));
}

Chunks Schedule::ReceiveLocally(int lane, const Chunks& into) {
  return Add(std::array{Message(kThisRank, lane, into)}, into);
}

Chunks Schedule::Copy(const Chunks& from, const Chunks& into) {
  return from == into ? into : Add({&from, 1}, into);
}

Chunks Schedule::Reduce(std::span<const Chunks> from, const Chunks& into) {
  return Add(from, into);
}

Chunks Schedule::Reduce(const Chunks& left, const Chunks& right, const Chunks& into) {
  return Add(std::array{left, right}, into);
}

Chunks Schedule::Add(std::span<const Chunks> from, const Chunks& into) {
  HCCL_CHECK(!from.empty() && into.space != Space::kInput && (into.blocks == 1 || into.parts == 1));
  for (const Chunks& source : from) {
    HCCL_CHECK(source.blocks == into.blocks && source.part == into.part &&
               source.parts == into.parts);
  }
  steps_.push_back({{from.begin(), from.end()}, {into}, subgraph_, era_});
  return into;
}

}  // namespace hccl
