// Reaches the sockets of a TCP provider, for which libfabric has no call. These act on sockets of
// this process, and leave it to the provider to close them.
#pragma once

#include <string>
#include <vector>

namespace hccl::ofi {

// Addresses are socket addresses, as bytes.
void ShutDownListener(const std::string& address);
// Those that a former listener has accepted. Returns whether there were any.
bool ShutDownCallers(const std::string& address);
void ShutDownCallsTo(const std::vector<std::string>& addresses);
// The provider does not ask for that. A program that this one starts would keep its port taken and
// its connections open.
void SetCloseOnExec(const std::string& address, const std::vector<std::string>& peers);

}  // namespace hccl::ofi
