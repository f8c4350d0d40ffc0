// Reaches the sockets of a TCP provider, for which libfabric has no call. These act on sockets of
// this process, and leave it to the provider to close them. They allocate nothing, because
// destructors call them.
#pragma once

#include <string_view>

#include "absl/functional/function_ref.h"

namespace hccl::ofi {

// Addresses are socket addresses, as bytes.
using AddressFilter = absl::FunctionRef<bool(std::string_view address)>;

void ShutDownListener(std::string_view address);
// Shuts down the connections that a former listener accepted. Returns whether there were any.
bool ShutDownAccepted(std::string_view address);
void ShutDownConnectionsTo(AddressFilter is_peer);
// The provider does not set FD_CLOEXEC. Without it, a program that this process starts would keep
// the port taken and the connections open.
void SetCloseOnExec(std::string_view address, AddressFilter is_peer);

}  // namespace hccl::ofi
