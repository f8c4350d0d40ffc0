#include "groups.h"

#include <pthread.h>

#include <thread>

#include "memory.h"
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
  int start_ups = 0;
  bool has_watchdog = false;
};

// If it returns false, the watchdog's thread must end.
bool KeepWatching() {
  Registry& registry = PerProcess<Registry>();
  const std::lock_guard lock(registry.mutex);
  std::erase_if(registry.groups,
                [](const auto& each) { return each.second.communicator.expired(); });
  registry.has_watchdog = !registry.groups.empty() || registry.start_ups > 0;
  TrimBuffers(/*keep=*/registry.has_watchdog);
  return registry.has_watchdog;
}

void Watch() {
  pthread_setname_np(pthread_self(), "hccl-watchdog");
  for (Watchdog watchdog; KeepWatching(); std::this_thread::sleep_for(Clock::kLongestSleep)) {
    watchdog.Tick(LiveGroups());
  }
}

// The caller holds the registry's mutex.
void StartWatchdog(Registry& registry) {
  if (registry.has_watchdog) return;
  std::thread(Watch).detach();
  registry.has_watchdog = true;
}

}  // namespace

void AddGroup(const Group& group) {
  Registry& registry = PerProcess<Registry>();
  const std::lock_guard lock(registry.mutex);
  registry.groups[group.sequencer->id()] = {group.communicator, group.completer, group.sequencer,
                                            group.gpu};
  StartWatchdog(registry);
}

KeepWatchdog::KeepWatchdog() {
  Registry& registry = PerProcess<Registry>();
  const std::lock_guard lock(registry.mutex);
  StartWatchdog(registry);
  ++registry.start_ups;
}

KeepWatchdog::~KeepWatchdog() {
  Registry& registry = PerProcess<Registry>();
  const std::lock_guard lock(registry.mutex);
  --registry.start_ups;
}

void AbortInBackground(const Group& group, std::string reason, hcclResult_t cause) {
  std::thread([group, reason = std::move(reason), cause] {
    group.communicator->Abort(reason, cause);
    group.sequencer->Open();
  }).detach();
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
