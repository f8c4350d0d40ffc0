// Reaches the sockets of a TCP provider, for which libfabric has no call. These act on sockets of
// this process, and leave it to the provider to close them.
#pragma once

#include <string>
#include <vector>

namespace hccl::ofi {

// Addresses are socket addresses, as bytes.
void ShutDownListener(const std::string& address);
// Shuts down the connections that a former listener accepted. Returns whether there were any.
bool ShutDownAccepted(const std::string& address);
void ShutDownConnectionsTo(const std::vector<std::string>& addresses);
// The provider does not set FD_CLOEXEC. Without it, a program that this process starts would keep
// the port taken and the connections open.
void SetCloseOnExec(const std::string& address, const std::vector<std::string>& peers);

}  // namespace hccl::ofi
