#include "transport/traffic.h"

#include <algorithm>

namespace hccl {

CheckedTraffic::CheckedTraffic(const LinkPair& pair, const LinkShape& shape, uint32_t seed)
    : pair_(pair), shape_(shape), random_(seed) {
  const size_t sources = 2 * static_cast<size_t>(shape.slots);
  const size_t flow_bytes = (sources + 1) * shape.slot_bytes;
  memory_.resize(2 * flow_bytes * shape.lanes);
  for (const End* end : {&pair.dialer, &pair.answerer}) {
    if (MemoryRegistry* registry = end->transport->registry()) {
      EXPECT_EQ(registry->Register(1000, memory_), OkStatus());
    }
    for (int lane = 0; lane < shape.lanes; ++lane) {
      const auto own = std::span(memory_).subspan(flows_.size() * flow_bytes, flow_bytes);
      flows_.push_back({.lane = &end->lane(lane),
                        .sources = own.subspan(shape.slot_bytes),
                        .destination = own.first(shape.slot_bytes),
                        .marks = std::vector<uint64_t>(sources)});
    }
  }
}

size_t CheckedTraffic::SizeOf(uint64_t number) const {
  const uint64_t hash = (number + 1) * 0x9e3779b97f4a7c15 >> 20;
  return hash % 2 == 0 ? shape_.slot_bytes - hash / 2 % 1000 : hash / 2 % 400;
}

bool CheckedTraffic::Send(Flow& flow) {
  const std::span<const std::byte> payload = PayloadOf(flow.sent, SizeOf(flow.sent));
  if (random_() % 3 == 0) return TrySend(*flow.lane, flow.sent, payload.size());
  const size_t index = flow.sent % flow.marks.size();
  if (flow.lane->zero_copy()->completed() < flow.marks[index]) return false;
  const auto source = flow.sources.subspan(index * shape_.slot_bytes, payload.size());
  std::copy(payload.begin(), payload.end(), source.begin());
  if (!flow.lane->zero_copy()->PostSend(LabelOf(flow.sent), source)) return false;
  flow.marks[index] = flow.lane->zero_copy()->sent();
  return true;
}

testing::AssertionResult CheckedTraffic::Run(int frames, absl::FunctionRef<void()> meanwhile) {
  goal_ += frames;
  testing::AssertionResult result = testing::AssertionSuccess();
  const bool finished = pair_.PumpUntil([&] {
    bool done = true;
    for (Flow& flow : flows_) {
      for (size_t i = 0; i < flow.marks.size(); ++i) {
        if (flow.marks[i] == 0 || flow.lane->zero_copy()->completed() < flow.marks[i]) continue;
        flow.marks[i] = 0;
        std::fill_n(&flow.sources[i * shape_.slot_bytes], 500, std::byte{0});
      }
      for (auto n = random_() % 4; n > 0 && flow.sent < goal_ && Send(flow); --n) ++flow.sent;
      for (auto n = random_() % 4; n > 0 && flow.lane->Peek() != nullptr; --n) {
        result = IsFrame(flow.lane->Peek(), flow.received, SizeOf(flow.received));
        if (!result) return true;
        flow.lane->Release();
        if (++flow.received < goal_ && random_() % 2 == 0) {
          PostRecv(*flow.lane, 0, LabelOf(flow.received),
                   flow.destination.first(SizeOf(flow.received)));
        }
      }
      done &= flow.received == goal_ && flow.lane->zero_copy()->AllCompleted();
    }
    meanwhile();
    return done;
  });
  if (finished) return result;
  return testing::AssertionFailure() << "the traffic stalled: " << pair_.dialer.links[0]->health()
                                     << ", " << pair_.answerer.links[0]->health();
}

}  // namespace hccl
