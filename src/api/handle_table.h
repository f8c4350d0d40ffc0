// Turns objects into handles that are safe to misuse. A handle that is stale, made up, or inherited
// by a forked child is recognised, and an object that is closed lives on until its last use ends.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/mutex.h"
#include "base/process.h"

namespace hccl {

// `kTag` keeps the handles of different tables apart.
template <typename T, uint64_t kTag>
class HandleTable {
  struct Slot;

 public:
  static constexpr size_t kCapacity = 1 << 16;

  // Keeps an object alive.
  class Pin {
   public:
    Pin() = default;
    explicit Pin(Slot* slot) : slot_(slot) {}

    explicit operator bool() const { return slot_ != nullptr; }
    T* get() const { return slot_ != nullptr ? slot_->object.get() : nullptr; }
    T* operator->() const { return slot_->object.get(); }
    T& operator*() const { return *slot_->object; }

    // Makes the handle stale. The object goes with its last pin.
    void Close(bool aborted = false) {
      if (aborted) slot_->aborted.store(slot_->handle);
      slot_->state.fetch_and(~kOpen);
    }

   private:
    struct Unpin {
      void operator()(Slot* slot) const {
        if (static_cast<uint32_t>(slot->state.fetch_sub(1, std::memory_order_acq_rel)) == 1) {
          PerProcess<HandleTable>().Reclaim(*slot);
        }
      }
    };
    std::unique_ptr<Slot, Unpin> slot_;
  };

  StatusOr<uint64_t> Add(std::unique_ptr<T> object) {
    const MutexLock lock(mutex_);
    // Slots are used again oldest first, so that one remembers an abort for long.
    if (vacant_.size() < kPage / 2 && used_ < kCapacity) AddPage();
    if (vacant_.empty())
      return Error(hcclInvalidUsage, "a process can have at most %d at once", kCapacity);
    const uint64_t index = vacant_.front();
    vacant_.pop_front();
    Slot& slot = *Find(index);
    const uint64_t generation = (slot.state.load() >> 32) + 1;
    slot.object = std::move(object);
    slot.handle = generation << 32 | Origin() | index;
    slot.state.store(generation << 32 | kOpen, std::memory_order_release);
    return slot.handle;
  }

  // Empty unless the handle is open.
  Pin Use(uint64_t handle) {
    Slot* slot = (handle & kOriginMask) == origin_ ? Find(handle % kCapacity) : nullptr;
    if (slot == nullptr) [[unlikely]]
      return {};
    for (uint64_t state = slot->state.load(std::memory_order_relaxed);
         state >> 32 == handle >> 32 && (state & kOpen) != 0;) {
      if (slot->state.compare_exchange_weak(state, state + 1, std::memory_order_acquire)) [[likely]]
        return Pin(slot);
    }
    return {};
  }

  bool WasAborted(uint64_t handle) {
    const Slot* slot = Find(handle % kCapacity);
    return handle != 0 && slot != nullptr && slot->aborted.load() == handle;
  }
  // Whether the handle looks like one of this table's, in this process or an ancestor.
  static bool IsHandle(uint64_t handle) {
    return handle >> 32 != 0 && (handle >> 24) % 256 == kTag;
  }
  static bool IsInherited(uint64_t handle) {
    return IsHandle(handle) && (handle & kOriginMask) != Origin();
  }

  bool IsEmpty() {
    const MutexLock lock(mutex_);
    return vacant_.size() == used_;
  }
  std::vector<Pin> UseAll() {
    std::vector<Pin> pins;
    for (uint64_t index = 0; index < kCapacity && Find(index) != nullptr; ++index) {
      const uint64_t generation = Find(index)->state.load() >> 32;
      if (Pin pin = Use(generation << 32 | Origin() | index)) pins.push_back(std::move(pin));
    }
    return pins;
  }
  void ForEach(absl::FunctionRef<void(T&)> visit) {
    for (const Pin& pin : UseAll()) visit(*pin);
  }

 private:
  // A handle is a generation (32 bits), the tag (8), the fork epoch (8) and an index (16).
  static constexpr uint64_t kOriginMask = 0xffff0000;
  static constexpr uint64_t kOpen = uint64_t{1} << 31;
  static constexpr size_t kPage = 256;

  struct alignas(64) Slot {
    std::atomic<uint64_t> state{0};  // The generation (32 bits), kOpen, and the number of pins.
    std::unique_ptr<T> object;
    uint64_t handle = 0;
    std::atomic<uint64_t> aborted{0};  // The last handle that was aborted here.
  };

  static uint64_t Origin() { return kTag << 24 | (ForkEpoch() % 256) << 16; }

  Slot* Find(uint64_t index) const {
    Slot* page = pages_[index / kPage].load(std::memory_order_acquire);
    return page != nullptr ? &page[index % kPage] : nullptr;
  }

  void AddPage() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    pages_[used_ / kPage].store(new Slot[kPage], std::memory_order_release);
    for (size_t i = 0; i < kPage; ++i) vacant_.push_back(used_++);
  }

  [[gnu::cold, gnu::noinline]] void Reclaim(Slot& slot) {
    slot.object.reset();
    const MutexLock lock(mutex_);
    vacant_.push_back(slot.handle % kCapacity);
  }

  const uint32_t origin_ = Origin();
  std::array<std::atomic<Slot*>, kCapacity / kPage> pages_{};
  Mutex mutex_;
  size_t used_ ABSL_GUARDED_BY(mutex_) = 0;
  std::deque<uint64_t> vacant_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace hccl
