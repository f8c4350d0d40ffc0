// The commands by which a stream and the program's own code wait for each other.
#pragma once

#include <atomic>
#include <chrono>

#include "scheduler/command.h"

namespace hccl {

// What a word that reports progress holds after a failure.
inline constexpr uint64_t kFailedValue = UINT64_MAX;

inline uint64_t LoadWord(const uint64_t* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
inline void StoreWord(uint64_t& word, uint64_t value) {
  __atomic_store_n(&word, value, __ATOMIC_RELEASE);
}

class ValueWait final : public Command {
 public:
  ValueWait(const uint64_t* word, uint64_t value, std::chrono::milliseconds timeout)
      : word_(word), value_(value), timeout_(timeout) {}

  // The wait fails instead of going on while `flag` is set.
  void CancelBy(const std::atomic<bool>& flag) { cancelled_ = &flag; }

  StatusOr<Progress> Advance(Run& run) override;
  void Watch(Run& run, Sleeper& sleeper) override;
  std::string Describe() const override { return FormatText("waitvalue(%p, %d)", word_, value_); }
  void ForEachRegion(RegionVisitor visit) const override { visit({word_, sizeof *word_, false}); }

 private:
  const uint64_t* const word_;
  const uint64_t value_;
  const std::chrono::milliseconds timeout_;
  const std::atomic<bool>* cancelled_ = nullptr;
  bool later_graph_is_broken_ = false;
};

class ValueWrite final : public Command {
 public:
  ValueWrite(uint64_t* word, uint64_t value) : word_(word), value_(value) {}

  StatusOr<Progress> Advance(Run& run) override {
    StoreWord(*word_, run.earlier.ok() ? value_ : kFailedValue);
    return Progress::kDone;
  }
  std::string Describe() const override { return FormatText("writevalue(%p, %d)", word_, value_); }
  void ForEachRegion(RegionVisitor visit) const override { visit({word_, sizeof *word_, true}); }

 private:
  uint64_t* const word_;
  const uint64_t value_;
};

class Callback final : public Command {
 public:
  Callback(hcclStreamCallback_t function, void* argument)
      : function_(function), argument_(argument) {}

  StatusOr<Progress> Advance(Run& run) override {
    function_(run.earlier.ok() ? hcclSuccess : ResultOf(run.earlier), argument_);
    return Progress::kDone;
  }
  std::string Describe() const override { return "a callback"; }
  Status CheckCapturable() const override {
    return Error(hcclInvalidUsage,
                 "a callback cannot be captured, since a graph runs none of the application's "
                 "code; hcclStreamWriteValue can report progress");
  }

 private:
  const hcclStreamCallback_t function_;
  void* const argument_;
};

}  // namespace hccl
