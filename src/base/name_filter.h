// NCCL's syntax for choosing interfaces and RDMA devices: "eth,ib" takes names with those prefixes,
// "=mlx5_0:1" takes exact names (here with a port), and a leading "^" takes all others. What NCCL
// allows after the port, a rail and a plane, is ignored.
#pragma once

#include <ifaddrs.h>

#include <optional>

#include "absl/strings/string_view.h"

namespace hccl {

// An empty filter admits everything.
bool FilterAdmits(absl::string_view filter, absl::string_view name,
                  std::optional<int> port = std::nullopt);

// Whether an interface is up, with an address of `family`, or of either, that peers can call.
bool HasUsableAddress(const ifaddrs& interface, int family);

}  // namespace hccl
