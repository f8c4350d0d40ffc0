// A runner's submission queue, which the published design calls the express doorbell. It is
// Vyukov's bounded queue, and its entries are the launch descriptors themselves. Any thread may
// ring it, which adds an entry, and only the thread that holds the runner takes entries.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <utility>

namespace hccl {

template <typename Descriptor, size_t kCapacity>
class Doorbell {
 public:
  Doorbell() {
    for (size_t i = 0; i < kCapacity; ++i) entries_[i].sequence.store(i, std::memory_order_relaxed);
  }

  // Returns false, and leaves `descriptor` alone, if the ring is full.
  bool TryRing(Descriptor& descriptor) {
    uint64_t ticket = tail_.load(std::memory_order_relaxed);
    for (;;) {
      Entry& entry = entries_[ticket % kCapacity];
      const uint64_t sequence = entry.sequence.load(std::memory_order_acquire);
      if (sequence < ticket) return false;
      if (sequence > ticket) {
        ticket = tail_.load(std::memory_order_relaxed);
      } else if (tail_.compare_exchange_weak(ticket, ticket + 1)) {
        entry.descriptor = std::move(descriptor);
        // Sequentially consistent, since the caller next looks for a sleeper to wake.
        entry.sequence.store(ticket + 1);
        // The next submission then has to wait only for the cache line that the consumer polls.
        const auto* next = reinterpret_cast<const char*>(&entries_[(ticket + 1) % kCapacity]);
        for (size_t at = 0; at < sizeof(Entry); at += 64) __builtin_prefetch(next + at, /*rw=*/1);
        return true;
      }
    }
  }

  // The oldest descriptor, or null.
  Descriptor* Front() {
    const uint64_t head = head_.load(std::memory_order_relaxed);
    Entry& entry = entries_[head % kCapacity];
    return entry.sequence.load() == head + 1 ? &entry.descriptor : nullptr;
  }

  void Pop() {
    const uint64_t head = head_.load(std::memory_order_relaxed);
    entries_[head % kCapacity].sequence.store(head + kCapacity, std::memory_order_release);
    head_.store(head + 1, std::memory_order_release);
  }

  // Whether Front would give a descriptor. Any thread may ask. Unlike empty, it does not read the
  // tail, whose cache line the producers need.
  bool rung() const {
    const uint64_t head = head_.load();
    return entries_[head % kCapacity].sequence.load() == head + 1;
  }

  // Any thread may ask. An entry that is still being written counts.
  bool empty() const { return head_.load() == tail_.load(); }

 private:
  struct alignas(64) Entry {
    // This is the ticket of the producer that may write the entry, plus one once it has.
    std::atomic<uint64_t> sequence;
    Descriptor descriptor;
  };

  std::array<Entry, kCapacity> entries_;
  alignas(64) std::atomic<uint64_t> tail_{0};
  alignas(64) std::atomic<uint64_t> head_{0};
};

}  // namespace hccl
