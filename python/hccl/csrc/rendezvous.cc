// A store can outlive a group, or a whole attempt that torchrun restarts, so the id in it may be an
// old one. Each rank therefore signs the id that it has read, and uses it only once rank 0 has
// confirmed it. An id that was confirmed earlier shows itself by having too many signatures.
#include "rendezvous.h"

#include <cstring>
#include <thread>

#include "clock.h"
#include "error.h"

namespace hccl::pytorch {
namespace {

using Bytes = std::vector<uint8_t>;

class IdExchange {
 public:
  IdExchange(c10d::Store& store, int ranks, std::chrono::milliseconds timeout,
             const int* abort_flag)
      : store_(store), ranks_(ranks), timeout_(timeout), abort_flag_(abort_flag) {}

  void Publish(const Bytes& id) {
    store_.set(IdKey(), id);
    for (int64_t others = 0; (others = store_.add(Key(id, "signed"), 0)) < ranks_ - 1;) {
      HCCL_REQUIRE(Pause(), "start-up timed out after ", timeout_.count(), " ms: only ", others + 1,
                   " of ", ranks_, " ranks made the group");
    }
    store_.set(Key(id, "confirmed"), Bytes{1});
  }

  Bytes Read() {
    Bytes signed_id;
    bool used_up = false;
    do {
      if (!store_.check({IdKey()})) continue;
      if (const Bytes id = store_.get(IdKey()); id != signed_id) {
        signed_id = id;
        used_up = store_.add(Key(id, "signed"), 1) > ranks_ - 1;
      }
      if (!used_up && store_.check({Key(signed_id, "confirmed")})) return signed_id;
    } while (Pause());
    HCCL_FAIL("hccl: start-up timed out after ", timeout_.count(),
              " ms: ", signed_id.empty() || used_up ? "rank 0 did not make" : "not every rank made",
              " the group of ", ranks_);
  }

 private:
  std::string IdKey() const { return c10::str("hccl/v1/", ranks_, "/id"); }
  std::string Key(const Bytes& id, const char* what) const {
    return c10::str(IdKey(), "/", std::hash<std::string>()({id.begin(), id.end()}), "/", what);
  }

  // Polls ever more slowly, to spare the store of a large job. Returns false at the deadline.
  bool Pause() const {
    using std::chrono_literals::operator""ms;
    const Clock::duration waited = Clock::now() - started_;
    const auto until = Clock::now() + std::clamp<Clock::duration>(waited / 8, 1ms, 500ms);
    while (Clock::now() < until) std::this_thread::sleep_for(Clock::SleepFor(until));
    HCCL_REQUIRE(abort_flag_ == nullptr || __atomic_load_n(abort_flag_, __ATOMIC_RELAXED) == 0,
                 "start-up was interrupted by Ctrl-C");
    return waited < timeout_;
  }

  c10d::Store& store_;
  const int ranks_;
  const std::chrono::milliseconds timeout_;
  const int* const abort_flag_;
  const Clock::time_point started_ = Clock::now();
};

}  // namespace

hcclUniqueId AgreeOnId(c10d::Store& store, int rank, int ranks, std::chrono::milliseconds timeout,
                       const int* abort_flag) {
  IdExchange exchange(store, ranks, timeout, abort_flag);
  hcclUniqueId id;
  if (rank == 0) {
    if (hcclGetUniqueId(&id) != hcclSuccess) HCCL_FAIL(hcclGetLastError(nullptr));
    exchange.Publish({std::begin(id.internal), std::end(id.internal)});
  } else {
    const Bytes bytes = exchange.Read();
    HCCL_REQUIRE(bytes.size() == sizeof(id), "the store holds no valid id for this group");
    std::memcpy(&id, bytes.data(), sizeof(id));
  }
  return id;
}

}  // namespace hccl::pytorch
