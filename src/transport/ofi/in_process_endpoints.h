// Endpoints of the shm provider that are in one process use each other's mappings, so closing one
// would crash its peers. This closes such endpoints only when all of them are done with. That is
// safe, since one that is no longer polled touches nothing.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace hccl::ofi {

class InProcessEndpoints {
 public:
  void Add(const std::string& address);
  // Records that the two endpoints communicate. Returns false if `peer` was in this process and has
  // closed.
  bool Join(const std::string& address, const std::string& peer);
  // Destroys `objects` once no endpoint of this process can use their mappings.
  void Retire(const std::string& address, std::shared_ptr<void> objects);

 private:
  enum class State : uint8_t { kAlone, kJoined, kGone };

  std::mutex mutex_;
  std::map<std::string, State> endpoints_;
  int joined_ = 0;
  std::vector<std::shared_ptr<void>> retired_;
};

}  // namespace hccl::ofi
