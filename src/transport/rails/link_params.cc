#include "transport/rails/link_params.h"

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

std::string DescribeShape(const char* transport, const LinkShape& shape, const RailPlan& plan) {
  return FormatText("%s with %d lanes of %d slots of %d bytes, %d in all", transport, shape.lanes,
                    shape.slots, shape.slot_bytes, SlotsOfLink(shape, plan));
}

Greeting Encode(const LinkParams& params) {
  std::string bytes = params.shape + '\n' + static_cast<char>(params.streams);
  bytes.append(reinterpret_cast<const char*>(params.private_data.data()), sizeof(PrivateData));
  for (const Rail& rail : params.rails)
    bytes.append(reinterpret_cast<const char*>(&rail), sizeof rail);
  return {.bytes = std::move(bytes)};
}

StatusOr<LinkParams> Decode(const Greeting& greeting, const std::string& own_shape) {
  absl::string_view bytes = greeting.bytes;
  LinkParams params{.shape = std::string(bytes.substr(0, bytes.find('\n')))};
  if (params.shape != own_shape) {
    return Error(hcclInvalidUsage, R"(the peer offers "%s", but this rank uses "%s")",
                 absl::CHexEscape(params.shape.substr(0, 80)), own_shape);
  }
  const size_t fixed = params.shape.size() + 2 + sizeof(PrivateData);
  const auto malformed = [] { return Error(hcclRemoteError, "the peer's greeting is malformed"); };
  if (bytes.size() < fixed) return malformed();
  params.streams = static_cast<uint8_t>(bytes[params.shape.size() + 1]);
  std::memcpy(params.private_data.data(), &bytes[fixed - sizeof(PrivateData)], sizeof(PrivateData));
  for (bytes.remove_prefix(fixed); bytes.size() >= sizeof(Rail);
       bytes.remove_prefix(sizeof(Rail))) {
    Rail& rail = params.rails.emplace_back();
    std::memcpy(static_cast<void*>(&rail), bytes.data(), sizeof rail);
    rail.name.back() = '\0';
  }
  if (!bytes.empty() || params.rails.size() > kMostRails || params.streams < 1 ||
      params.streams > kMostStreams) {
    return malformed();
  }
  return params;
}

}  // namespace hccl::rails
