// Loops that do only what two ranks with private float32 buffers must. They check nothing, cannot
// fail or sleep, and are built for this very CPU. So they show about what the machine allows.

// Nothing is dispatched at run time. Unless told so, Highway 1.0.3 refuses to compile for a CPU
// that is newer than the targets which it would dispatch to.
#define HWY_COMPILE_ONLY_STATIC
#include <hwy/cache_control.h>
#include <hwy/highway.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "mpi_job.h"

namespace hccl::perf {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr size_t kChunk = 8 << 10;  // Elements.
constexpr size_t kSlots = 4;
// Up to here, one exchange of all the data beats two of half of it.
constexpr size_t kMostExchangedWhole = 1 << 10;

struct Buffer {
  static constexpr size_t kBeside = 14;

  alignas(128) std::atomic<uint64_t> turn;
  float beside[kBeside];  // In the flag's own cache line.
  alignas(128) float apart[kChunk];

  float* For(size_t count) { return count <= kBeside ? beside : apart; }
};

// out = a + b, or a if b is null; and the same to `also`, unless that is null.
void Store(const float* a, const float* b, float* out, float* also, size_t count, bool streams) {
  const hn::ScalableTag<float> d;
  streams &= reinterpret_cast<uintptr_t>(out) % (hn::Lanes(d) * sizeof(float)) == 0;
  size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    const auto value =
        b != nullptr ? hn::Add(hn::LoadU(d, a + i), hn::LoadU(d, b + i)) : hn::LoadU(d, a + i);
    streams ? hn::Stream(value, d, out + i) : hn::StoreU(value, d, out + i);
    if (also != nullptr) hn::StoreU(value, d, also + i);
  }
  for (; i < count; ++i) {
    out[i] = b != nullptr ? a[i] + b[i] : a[i];
    if (also != nullptr) also[i] = out[i];
  }
}

class BareLoop final : public MpiJob {
 public:
  BareLoop() {
    constexpr MPI_Aint kBytes = (2 * kSlots + 1) * sizeof(Buffer);
    void* memory = nullptr;
    MPI_Aint bytes = 0;
    int unit = 0;
    MPI_Win_allocate_shared(rank_ == 0 ? kBytes : 0, 1, MPI_INFO_NULL, MPI_COMM_WORLD,
                            static_cast<void*>(&memory), &window_);
    MPI_Win_shared_query(window_, 0, &bytes, &unit, static_cast<void*>(&memory));
    if (rank_ == 0) std::memset(memory, 0, kBytes);
    size_t room = kBytes;
    auto* buffers = static_cast<Buffer*>(std::align(alignof(Buffer), sizeof(Buffer), memory, room));
    for (size_t slot = 0; slot < kSlots; ++slot) {
      slots_[slot] = {buffers + 2 * slot + rank_ % 2, buffers + 2 * slot + 1 - rank_ % 2};
    }
    Barrier();
  }

  std::string Version() const override { return "Bare loop"; }
  bool Has(const Case& c) const override {
    return ranks_ == 2 && c.collective <= Kind::kAllToAll && c.type.id == hcclFloat32 &&
           (!Reduces(c.collective) || c.op.id == hcclSum);
  }
  void Finalize() override {
    MPI_Win_free(&window_);
    MpiJob::Finalize();
  }

  void Prepare(const Call& call) override {
    call_ = &call;
    streams_ =
        !call.in_place && Bytes(call, 2) >= static_cast<size_t>(sysconf(_SC_LEVEL3_CACHE_SIZE) / 4);
  }
  const std::byte* Result() const override { return call_->recv; }

  void Run() override {
    const auto* in = reinterpret_cast<const float*>(call_->send);
    auto* out = reinterpret_cast<float*>(call_->recv);
    const size_t count = call_->count;
    const size_t own = rank_ * count;
    const size_t other = count - own;
    switch (call_->collective) {
      case Kind::kAllReduce:
        count <= kMostExchangedWhole || count % 2 != 0 ? Exchange(in, in, out, count)
                                                       : SumHalves(in, out, count / 2);
        break;
      case Kind::kReduceScatter:
        Exchange(in + other, in + own, out, count);
        break;
      case Kind::kAllGather:
        Exchange(in, nullptr, out + other, count, in, out + own);
        break;
      default:
        Exchange(in + other, nullptr, out + other, count, in + own, out + own);
    }
    if (streams_) hwy::FlushStream();
  }

 private:
  struct Slot {
    Buffer* mine;
    Buffer* theirs;
  };

  static void Await(const Buffer& buffer, uint64_t turn) {
    while (buffer.turn.load(std::memory_order_acquire) != turn) hwy::Pause();
  }

  // Each chunk is sent a turn before the peer's is taken.
  void Pipeline(const float* sent, size_t count, const auto& take) {
    const auto send = [&](size_t at, uint64_t chunk) {
      const size_t length = std::min(kChunk, count - at);
      Buffer& buffer = *slots_[chunk % kSlots].mine;
      Store(sent + at, nullptr, buffer.For(length), nullptr, length, false);
      buffer.turn.store(2 * chunk, std::memory_order_release);
    };
    send(0, chunks_);
    for (size_t at = 0; at < count; at += kChunk, ++chunks_) {
      if (at + kChunk < count) send(at + kChunk, chunks_ + 1);
      take(slots_[chunks_ % kSlots], at, std::min(kChunk, count - at));
    }
  }

  // out = what the peer sent, plus `added`. Meanwhile `kept` is copied to `kept_out`.
  void Exchange(const float* sent, const float* added, float* out, size_t count,
                const float* kept = nullptr, float* kept_out = nullptr) {
    Pipeline(sent, count, [&](Slot& slot, size_t at, size_t length) {
      if (kept != kept_out) Store(kept + at, nullptr, kept_out + at, nullptr, length, streams_);
      Await(*slot.theirs, 2 * chunks_);
      Store(slot.theirs->For(length), added != nullptr ? added + at : nullptr, out + at, nullptr,
            length, streams_);
      // The lines that were just read are the cheapest to write.
      std::swap(slot.mine, slot.theirs);
    });
  }

  // Each rank adds its half in the peer's buffer, from which the peer copies the sum.
  void SumHalves(const float* in, float* out, size_t half) {
    const size_t own = rank_ * half;
    const size_t other = half - own;
    Pipeline(in + other, half, [&](const Slot& slot, size_t at, size_t length) {
      float* theirs = slot.theirs->For(length);
      Await(*slot.theirs, 2 * chunks_);
      Store(theirs, in + own + at, out + own + at, theirs, length, streams_);
      slot.theirs->turn.store(2 * chunks_ + 1, std::memory_order_release);
      Await(*slot.mine, 2 * chunks_ + 1);
      Store(slot.mine->For(length), nullptr, out + other + at, nullptr, length, streams_);
    });
  }

  MPI_Win window_ = MPI_WIN_NULL;
  std::array<Slot, kSlots> slots_{};
  uint64_t chunks_ = 1;
  const Call* call_ = nullptr;
  bool streams_ = false;
};

}  // namespace
}  // namespace hccl::perf

hccl::perf::MpiBackend* hcclPerfStartMpi() { return new hccl::perf::BareLoop; }
