#include "groups.h"

#include <pthread.h>

#include <thread>

#include "per_process.h"
#include "watchdog.h"

namespace hccl::pytorch {
namespace {

struct Registry {
  struct WeakGroup {
    std::weak_ptr<Communicator> communicator;
    std::weak_ptr<Completer> completer;
    std::weak_ptr<Sequencer> sequencer;
    std::weak_ptr<GpuQueue> gpu;
  };

  std::mutex mutex;
  // The rest is guarded by mutex.
  std::map<Position, WeakGroup> groups;
  bool has_watchdog = false;
};

// If it returns false, the watchdog's thread must end.
bool KeepWatching() {
  Registry& registry = PerProcess<Registry>();
  const std::lock_guard lock(registry.mutex);
  std::erase_if(registry.groups,
                [](const auto& each) { return each.second.communicator.expired(); });
  return registry.has_watchdog = !registry.groups.empty();
}

void Watch() {
  pthread_setname_np(pthread_self(), "hccl-watchdog");
  for (Watchdog watchdog; KeepWatching(); std::this_thread::sleep_for(Clock::kLongestSleep)) {
    watchdog.Tick(LiveGroups());
  }
}

}  // namespace

void AddGroup(const Group& group) {
  Registry& registry = PerProcess<Registry>();
  const std::lock_guard lock(registry.mutex);
  registry.groups[group.sequencer->id()] = {group.communicator, group.completer, group.sequencer,
                                            group.gpu};
  if (registry.has_watchdog) return;
  std::thread(Watch).detach();
  registry.has_watchdog = true;
}

std::vector<Group> LiveGroups() {
  Registry& registry = PerProcess<Registry>();
  std::vector<Group> groups;
  const std::lock_guard lock(registry.mutex);
  for (const auto& [id, weak] : registry.groups) {
    Group group = {weak.communicator.lock(), weak.completer.lock(), weak.sequencer.lock(),
                   weak.gpu.lock()};
    if (group.communicator && group.completer && group.sequencer)
      groups.push_back(std::move(group));
  }
  return groups;
}

std::shared_ptr<Sequencer> FindSequencer(Position id) {
  Registry& registry = PerProcess<Registry>();
  const std::lock_guard lock(registry.mutex);
  const auto found = registry.groups.find(id);
  return found != registry.groups.end() ? found->second.sequencer.lock() : nullptr;
}

}  // namespace hccl::pytorch
