// Links are closed when memory has run out, so closing must not allocate.
#include <algorithm>
#include <cstdlib>
#include <new>
#include <vector>

#include "base/log.h"
#include "transport/conformance.h"
#include "transport/failing_allocations.h"

// Clang's ThreadSanitizer insists on its own operator new.
#ifndef HCCL_TEST_TSAN

namespace hccl {
namespace {

thread_local int refused_allocations = 0;

// An allocation ends the process if it is in a destructor, and is counted if it is caught.
int AllocationsIn(absl::FunctionRef<void()> body) {
  refused_allocations = 0;
  const AllocationsFail fail(true);
  body();
  return refused_allocations;
}

// The answerer closes second, so each of its links closes beside others whose peers have just gone.
TEST_P(LinkConformance, ClosesWithTrafficInFlightWhileEveryAllocationFails) {
  constexpr int kLinks = 3;
  constexpr size_t kBytes = kShape.slot_bytes;
  std::vector<std::byte> memory(size_t{2} * kLinks * 2 * kBytes);
  for (const int rounds : {0, 1, 3}) {
    ASSERT_OK(Connect(kShape, kLinks));
    for (int link = 0; link < kLinks; ++link) {
      ASSERT_TRUE(Send(dialer.lane(0, link), 0, 8) && Receive(answerer.lane(0, link), 0, 8));
    }
    std::span<std::byte> unused(memory);
    for (const End* end : {&dialer, &answerer}) {
      if (MemoryRegistry* registry = end->transport->registry()) {
        ASSERT_OK(registry->Register(1, memory));
      }
      for (int link = 0; link < kLinks; ++link, unused = unused.subspan(2 * kBytes)) {
        PostRecv(end->lane(0, link), 0, LabelOf(1), unused.first(kBytes));
        EXPECT_TRUE(end->zero_copy(0, link).PostSend(LabelOf(1), unused.subspan(kBytes, kBytes)));
        EXPECT_TRUE(TrySend(end->lane(1, link), 2, 5000));
      }
    }
    int round = 0;
    PumpUntil([&] { return ++round > rounds; });

    // Some links write a line at this level as they close.
    SetLogLevel(rounds == 0 ? LogLevel::kInfo : LogLevel::kWarn);
    for (End* end : {&dialer, &answerer}) {
      EXPECT_EQ(AllocationsIn([&] { end->links.clear(); }), 0);
    }
    for (End* end : {&dialer, &answerer}) {
      EXPECT_EQ(AllocationsIn([&] { end->transport.reset(); }), 0);
    }
    SetLogLevel(LogLevel::kWarn);
  }
}

TEST_P(LinkConformance, ClosingALinkLosesNoFrameOfAnother) {
  ASSERT_OK(Connect(kShape, 2));
  for (int i = 0; i < kShape.slots; ++i) ASSERT_TRUE(Send(dialer.lane(0, 1), i, 100));
  dialer.transport->Flush();
  EXPECT_EQ(AllocationsIn([&] { answerer.links[0].reset(); }), 0);
  for (int i = 0; i < kShape.slots; ++i) ASSERT_TRUE(Receive(answerer.lane(0, 1), i, 100));
}

}  // namespace
}  // namespace hccl

void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept {
  if (!hccl::allocations_fail) return std::malloc(std::max<size_t>(size, 1));
  ++hccl::refused_allocations;
  return nullptr;
}
void* operator new(size_t size) {
  if (void* memory = operator new(size, std::nothrow)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*size*/) noexcept { std::free(memory); }

#endif
