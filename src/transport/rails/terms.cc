#include "transport/rails/terms.h"

#include <cstring>

#include "absl/strings/escaping.h"
#include "transport/route.h"

namespace hccl::rails {

int SlotsOfLane(const LinkShape& shape, const RailPlan& plan, int lane) {
  return shape.slots * (lane == kSharedLane ? plan.shared_windows : 1);
}

int SlotsOfLink(const LinkShape& shape, const RailPlan& plan) {
  return shape.slots * (shape.lanes + (shape.lanes > kSharedLane ? plan.shared_windows - 1 : 0));
}

std::string ShapeInWords(const char* transport, const LinkShape& shape, const RailPlan& plan) {
  return FormatText("%s with %d lanes of %d slots of %d bytes, %d in all", transport, shape.lanes,
                    shape.slots, shape.slot_bytes, SlotsOfLink(shape, plan));
}

Greeting Encode(const Terms& terms) {
  std::string bytes = terms.shape + '\n' + static_cast<char>(terms.streams);
  bytes.append(reinterpret_cast<const char*>(terms.particulars.data()), sizeof(Particulars));
  for (const Rail& rail : terms.rails)
    bytes.append(reinterpret_cast<const char*>(&rail), sizeof rail);
  return {.bytes = std::move(bytes)};
}

StatusOr<Terms> Decode(const Greeting& greeting, const std::string& own_shape) {
  absl::string_view bytes = greeting.bytes;
  Terms terms{.shape = std::string(bytes.substr(0, bytes.find('\n')))};
  if (terms.shape != own_shape) {
    return Error(hcclInvalidUsage, R"(the peer offers "%s", but this rank uses "%s")",
                 absl::CHexEscape(terms.shape.substr(0, 80)), own_shape);
  }
  const size_t fixed = terms.shape.size() + 2 + sizeof(Particulars);
  const auto malformed = [] { return Error(hcclRemoteError, "the peer's greeting is malformed"); };
  if (bytes.size() < fixed) return malformed();
  terms.streams = static_cast<uint8_t>(bytes[terms.shape.size() + 1]);
  std::memcpy(terms.particulars.data(), &bytes[fixed - sizeof(Particulars)], sizeof(Particulars));
  for (bytes.remove_prefix(fixed); bytes.size() >= sizeof(Rail);
       bytes.remove_prefix(sizeof(Rail))) {
    Rail& rail = terms.rails.emplace_back();
    std::memcpy(static_cast<void*>(&rail), bytes.data(), sizeof rail);
    rail.name.back() = '\0';
  }
  if (!bytes.empty() || terms.rails.size() > kMostRails || terms.streams < 1 ||
      terms.streams > kMostStreams) {
    return malformed();
  }
  return terms;
}

}  // namespace hccl::rails
