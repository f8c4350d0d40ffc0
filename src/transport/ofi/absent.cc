// Stands in for the rest of this folder in a build that found no libfabric header.
#include "transport/transports.h"

namespace hccl {

bool IsOfiWanted(const Settings& /*settings*/) { return false; }

StatusOr<std::string> DescribeOfiProvider(const Settings& /*settings*/) {
  return Error(
      hcclSystemError,
      "this build of hccl has no libfabric transport: install libfabric-dev and build again");
}

StatusOr<std::unique_ptr<Transport>> MakeOfiTransport(const LinkShape& /*shape*/,
                                                      const Settings& settings,
                                                      const RailPlan& /*plan*/) {
  return DescribeOfiProvider(settings).status();
}

}  // namespace hccl
