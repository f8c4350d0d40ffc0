// Selects, compiles and prepares a plan once for each size class of a call, and keeps those that
// were used recently.
#pragma once

#include <array>
#include <atomic>
#include <list>
#include <memory>

#include "base/hash_map.h"
#include "base/mutex.h"
#include "compiler/cost_model.h"
#include "offload/launch.h"

namespace hccl {

class PlanCache {
 public:
  // `group` must outlive the cache. The output of a call bypasses the CPU's cache if its buffers
  // have `streaming_bytes` or more together.
  PlanCache(Profile profile, const Group& group, size_t capacity, uint64_t streaming_bytes)
      : profile_(std::move(profile)),
        group_(group),
        capacity_(capacity),
        streaming_bytes_(streaming_bytes) {}

  // `plan` must be empty. A plan that is evicted lives on while launches hold it.
  Status Find(Collective call, std::shared_ptr<const PreparedPlan>& plan) {
    call.count = SizeClassOf(call.count);
    const Key key = KeyOf(call);
    if (const TryLock lock(table_busy_); lock.held) {
      if (Slot& slot = SlotFor(key); slot.key == key) [[likely]] {
        slot.was_hit = true;
        plan = slot.plan;
        return OkStatus();
      }
    }
    return FindAmongAll(call, plan);
  }

  // The cost model's time for a launch that has its plan. Alltoallv is priced by its longest block.
  int64_t PredictNanoseconds(const Launch& launch) const;

 private:
  // A call, packed so that it is quick to hash and compare. No call has the default value.
  struct Key {
    uint64_t count = UINT64_MAX;
    uint64_t rest = 0;

    bool operator==(const Key&) const = default;
  };
  struct Hash {
    size_t operator()(const Key& key) const {
      return (key.count * 0x9e3779b97f4a7c15 + key.rest) * 0xbf58476d1ce4e5b9 >> 32;
    }
  };
  struct Slot {
    Key key;
    std::shared_ptr<const PreparedPlan> plan;
    bool was_hit = false;  // Since the plan last moved to the front of the list.
  };
  using Plans = std::list<std::shared_ptr<const PreparedPlan>>;

  // A lock that a hit never waits for, which costs far less than a mutex.
  struct TryLock {
    explicit TryLock(std::atomic<bool>& lock)
        : busy(lock), held(!lock.exchange(true, std::memory_order_acquire)) {}
    TryLock(const TryLock&) = delete;
    ~TryLock() {
      if (held) busy.store(false, std::memory_order_release);
    }

    std::atomic<bool>& busy;
    const bool held;
  };

  // A message has one peer, and any other call at most a root. Each takes 20 bits.
  static Key KeyOf(const Collective& call) {
    const auto peers =
        static_cast<uint64_t>(call.to + 1) << 20 | static_cast<uint64_t>(call.from + 1);
    const uint64_t signature = LabelOf(call, 0).signature;
    return {call.count, (peers << (kRootShift + 1)) + (signature << 1) + (call.in_place ? 1 : 0)};
  }
  Slot& SlotFor(const Key& key) { return table_[Hash()(key) >> 24]; }

  Status FindAmongAll(Collective call, std::shared_ptr<const PreparedPlan>& plan);
  StatusOr<std::shared_ptr<const PreparedPlan>> Make(const Collective& call) const;
  void WithTable(absl::FunctionRef<void()> use);
  void EvictOne() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Profile profile_;
  const Group group_;
  const size_t capacity_;
  const uint64_t streaming_bytes_;

  // A direct-mapped table in front of the list, guarded by table_busy_.
  std::atomic<bool> table_busy_{false};
  std::array<Slot, 256> table_;

  Mutex mutex_;
  Plans plans_ ABSL_GUARDED_BY(mutex_);  // The most recent first.
  HashMap<Key, Plans::iterator, Hash> index_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace hccl
