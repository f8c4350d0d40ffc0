// The verbs transport on the system's libibverbs and real devices, such as those that
// scripts/soft-roce makes. Without a device the tests skip, unless HCCL_TEST_NEEDS_RDMA is set.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "transport/conformance.h"
#include "transport/transports.h"

namespace hccl {
namespace {

// The ends use different ports if there are two, since soft-RoCE skips the network within one.
StatusOr<std::unique_ptr<Transport>> Make(const LinkShape& shape, bool dialer) {
  HCCL_ASSIGN_OR_RETURN(Settings settings, ReadSettings());
  HCCL_ASSIGN_OR_RETURN(const std::vector<std::string> ports, DescribeVerbsPorts(settings));
  const std::string& port = ports[dialer || ports.size() == 1 ? 0 : 1];
  settings.ib_hca = "=" + port.substr(0, port.find(' '));
  return MakeVerbsTransport(shape, settings);
}

std::string Missing() {
  if (EnvironmentValue("HCCL_TEST_NEEDS_RDMA")) return "";
  return std::string(DescribeVerbsPorts(DefaultSettings()).status().message());
}

TransportUnderTest RealDevice() {
  return {.name = "device", .make = Make, .slow = true, .missing = Missing};
}

INSTANTIATE_TEST_SUITE_P(Verbs, LinkConformance, testing::Values(RealDevice()), NameOfTransport);

class VerbsDevice : public testing::Test, public LinkPair {
 protected:
  static constexpr LinkShape kShape{.lanes = 3, .slots = 8, .slot_bytes = 128 << 10};
  static constexpr size_t kSize = kShape.slot_bytes;

  void SetUp() override {
    if (const std::string missing = Missing(); !missing.empty()) GTEST_SKIP() << missing;
    ASSERT_OK(Create(RealDevice(), kShape));
  }
};

TEST_F(VerbsDevice, AReadOnlyMappingIsReadStraightIntoPlace) {
  void* mapping = mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(mapping, MAP_FAILED);
  const std::span source(static_cast<std::byte*>(mapping), kSize);
  std::copy_n(PayloadOf(0, kSize).data(), kSize, source.data());
  ASSERT_EQ(mprotect(mapping, kSize, PROT_READ), 0);
  std::vector<std::byte> destination(kSize);
  ASSERT_OK(dialer.transport->registry()->Register(1, source));
  ASSERT_OK(answerer.transport->registry()->Register(1, destination));

  answerer.zero_copy().receives()->PostRecv(0, LabelOf(0), destination);
  ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(0), source));
  const Frame* frame = Await(answerer.lane());
  ASSERT_TRUE(IsFrame(frame, 0, kSize));
  EXPECT_EQ(frame->data, destination.data());
  ASSERT_TRUE(PumpUntil([&] { return dialer.zero_copy().AllCompleted(); }));
  for (End* end : {&dialer, &answerer}) ASSERT_OK(end->transport->registry()->Deregister(1));
  munmap(mapping, kSize);
}

TEST_F(VerbsDevice, SendersWaitForAReceiverWhoseQueueIsEmpty) {
  constexpr int kLinks = 4;  // Their credits exceed the receive queue's window.
  constexpr int kLanes = kLinks * kShape.lanes;
  ASSERT_OK(Create(RealDevice(), kShape, kLinks));
  const auto lane = [](const End& end, int frame) -> Lane& {
    return end.lane(frame % kShape.lanes, frame % kLanes / kShape.lanes);
  };
  for (int i = 0; i < kLanes * kShape.slots; ++i) {
    ASSERT_TRUE(dialer.PumpUntil([&] { return TrySend(lane(dialer, i), i, 8); }));
  }
  ASSERT_TRUE(dialer.FallAsleep());
  EXPECT_FALSE(std::all_of(dialer.links.begin(), dialer.links.end(),
                           [](const auto& link) { return link->Delivered(); }));
  for (int i = 0; i < kLanes * kShape.slots; ++i) ASSERT_TRUE(Receive(lane(answerer, i), i, 8));
}

TEST_F(VerbsDevice, AForkLeavesTheParentUnharmed) {
  int held[2];
  ASSERT_EQ(pipe(held), 0);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  close(held[child == 0 ? 1 : 0]);
  if (char nothing = 0; child == 0) _exit(static_cast<int>(read(held[0], &nothing, 1)));
  for (int i = 0; i < 2 * kShape.slots; ++i) {
    EXPECT_TRUE(Send(dialer.lane(), i, kSize) && Receive(answerer.lane(), i, kSize));
  }
  close(held[1]);
  EXPECT_EQ(waitpid(child, nullptr, 0), child);
}

}  // namespace
}  // namespace hccl
