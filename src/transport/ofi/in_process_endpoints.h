// Endpoints of the shm provider that are in one process use each other's mappings, so closing one
// would crash its peers. This closes such endpoints only when all of them have been retired. That
// is safe, since one that is no longer polled touches nothing.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "base/mutex.h"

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
  struct Entry {
    State state = State::kAlone;
    std::shared_ptr<void> retired_objects;
  };

  Mutex mutex_;
  std::map<std::string, Entry> endpoints_ ABSL_GUARDED_BY(mutex_);
  int joined_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace hccl::ofi
