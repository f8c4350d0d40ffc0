// What the two ends of a network link agree on as they greet each other.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <vector>

#include "transport/link.h"
#include "transport/rails/rail.h"

namespace hccl::rails {

inline constexpr int kMostStreams = 16;

int SlotsOfLane(const LinkShape& shape, const RailPlan& plan, int lane);
int SlotsOfLink(const LinkShape& shape, const RailPlan& plan);

// Transport-specific bytes in a greeting or a path message, like rdma_cm's private data.
using PrivateData = std::array<std::byte, 32>;

struct LinkParams {
  std::string shape;  // The LinkShape as text. It must be equal at both ends.
  int streams = 1;
  PrivateData private_data{};
  std::vector<Rail> rails;
};
std::string DescribeShape(const char* transport, const LinkShape& shape, const RailPlan& plan);
Greeting Encode(const LinkParams& params);
StatusOr<LinkParams> Decode(const Greeting& greeting, const std::string& own_shape);

}  // namespace hccl::rails
