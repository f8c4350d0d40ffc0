// PyTorch's abort hooks, with which its flight recorder writes a dump when a group fails.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>

namespace hccl::pytorch {

class AbortHooks {
 public:
  void Add(int64_t id, std::function<void()> hook);
  void Remove(int64_t id);
  // Runs each hook that has not run yet. It returns only once they have ended, on whichever thread,
  // because its caller may go on to end the process.
  void Run();

 private:
  // A hook may call the group, and so come here again.
  std::recursive_mutex running_;
  // Freeing or calling a hook can take the GIL, so neither happens under this lock.
  std::mutex mutex_;
  std::map<int64_t, std::function<void()>> hooks_;
};

}  // namespace hccl::pytorch
