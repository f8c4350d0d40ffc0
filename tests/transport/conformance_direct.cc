// PostSend, PostRecv and registered memory: the calls that let a link touch the user's own buffers.
#include <algorithm>
#include <cstring>
#include <vector>

#include "transport/conformance.h"

namespace hccl {
namespace {

constexpr size_t kLarge = 128 << 10;
constexpr std::byte kBlank{0xa5};

// A user's buffer, at an odd address and between guard bytes.
class UserBuffer {
 public:
  explicit UserBuffer(size_t size) : bytes_(size + 2 * kGuard, kBlank) {}

  std::span<std::byte> span() {
    return std::span(bytes_).subspan(kGuard, bytes_.size() - 2 * kGuard);
  }
  std::span<std::byte> Holding(uint64_t number) {
    std::memcpy(span().data(), PayloadOf(number, span().size()).data(), span().size());
    return span();
  }
  void Wipe() { std::memset(bytes_.data(), static_cast<int>(kBlank), bytes_.size()); }
  bool Untouched() const { return Blank(bytes_); }
  bool GuardsIntact() const {
    return Blank(std::span(bytes_).first(kGuard)) && Blank(std::span(bytes_).last(kGuard));
  }

 private:
  static constexpr size_t kGuard = 33;
  static bool Blank(std::span<const std::byte> bytes) {
    return std::all_of(bytes.begin(), bytes.end(), [](std::byte b) { return b == kBlank; });
  }

  std::vector<std::byte> bytes_;
};

// Ends all access to a test's buffers before they go, even if an assertion returns early.
struct CloseLinks {
  LinkPair& pair;
  ~CloseLinks() {
    pair.dialer.links.clear();
    pair.answerer.links.clear();
  }
};

TEST_P(LinkConformance, PostedSendsCompleteByThePeersPollAlone) {
  ASSERT_OK(Connect());
  const std::vector<size_t> sizes = {kLarge, 0, 1, 100, 4097, kLarge - 1, kLarge, 70001};
  std::vector<UserBuffer> sources(sizes.begin(), sizes.end());
  const CloseLinks close{*this};
  for (size_t i = 0; i < sizes.size(); ++i) {
    ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(i), sources[i].Holding(i)));
  }
  ASSERT_TRUE(dialer.PumpUntil([&] {
    answerer.transport->Poll();
    return dialer.zero_copy().AllCompleted();
  }));
  for (UserBuffer& source : sources) source.Wipe();
  for (size_t i = 0; i < sizes.size(); ++i) ASSERT_TRUE(Receive(answerer.lane(), i, sizes[i]));
}

TEST_P(LinkConformance, PostedAndCommittedFramesKeepTheirOrder) {
  ASSERT_OK(Connect());
  const auto size_of = [](int i) { return i % 3 == 0 ? kLarge : size_t{24}; };
  for (int first = 0; first < 4 * kShape.slots; first += kShape.slots) {
    for (int i = first; i < first + kShape.slots; ++i) {
      ASSERT_TRUE(PumpUntil([&] {
        return i % 2 == 0 ? dialer.zero_copy().PostSend(LabelOf(i), PayloadOf(i, size_of(i)))
                          : TrySend(dialer.lane(), i, size_of(i));
      }));
    }
    for (int i = first; i < first + kShape.slots; ++i) {
      ASSERT_TRUE(Receive(answerer.lane(), i, size_of(i)));
    }
  }
}

TEST_P(LinkConformance, TransfersWithMemoryRegisteredAtNeitherOneOrBothEnds) {
  ASSERT_OK(Connect());
  UserBuffer source(kLarge);
  UserBuffer destination(kLarge);
  const CloseLinks close{*this};
  MemoryRegistry* const registries[] = {dialer.transport->registry(),
                                        answerer.transport->registry()};
  const std::span<std::byte> regions[] = {source.span(), destination.span()};
  const int placements = registries[0] == nullptr ? 1 : 4;
  for (int number = 0; number < 2 * placements; ++number) {
    const bool expected = number % 2 == 1;
    const bool registered[] = {(number & 2) != 0, (number & 4) != 0};
    SCOPED_TRACE(testing::Message() << "expected " << expected << ", source registered "
                                    << registered[0] << ", destination " << registered[1]);
    const uint64_t id = 10 + 2 * number;
    for (const int end : {0, 1}) {
      if (!registered[end]) continue;
      ASSERT_OK(registries[end]->Register(id, regions[end].subspan(1000, 9000)));
      ASSERT_OK(registries[end]->Register(id + 1, regions[end]));
    }

    destination.Wipe();
    if (expected) PostRecv(answerer.lane(), 0, LabelOf(number), destination.span());
    ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(number), source.Holding(number)));
    ASSERT_TRUE(dialer.PumpUntil([&] {
      answerer.transport->Poll();
      return dialer.zero_copy().AllCompleted();
    }));
    source.Wipe();
    ASSERT_TRUE(Receive(answerer.lane(), number, kLarge));
    EXPECT_TRUE(expected ? destination.GuardsIntact() : destination.Untouched());
    ASSERT_TRUE(PumpUntil([&] { return answerer.zero_copy().AllCompleted(); }));

    for (const int end : {0, 1}) {
      if (!registered[end]) continue;
      ASSERT_OK(registries[end]->Deregister(id));
      ASSERT_OK(registries[end]->Deregister(id + 1));
    }
  }
}

TEST_P(LinkConformance, ACompletedReceiverNeedsNoFurtherCall) {
  ASSERT_OK(Connect());
  UserBuffer source(kLarge);
  const CloseLinks close{*this};
  if (MemoryRegistry* registry = dialer.transport->registry()) {
    ASSERT_OK(registry->Register(1, source.span()));
  }
  ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(5), source.Holding(5)));
  ASSERT_TRUE(IsFrame(Await(answerer.lane()), 5, kLarge));
  ASSERT_TRUE(answerer.PumpUntil([&] { return answerer.zero_copy().AllCompleted(); }));
  EXPECT_TRUE(dialer.PumpUntil([&] { return dialer.zero_copy().AllCompleted(); }));
}

TEST_P(LinkConformance, AZeroCopySenderIsWokenByItsCompletion) {
  ASSERT_OK(Connect());
  for (int i = 0; i < kShape.slots; ++i) {
    ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(i), PayloadOf(i, kLarge)));
  }
  // The sender makes no call until its wake_fd says so.
  bool asleep = false;
  EXPECT_TRUE(Eventually([&] {
    answerer.transport->Poll();
    if (asleep && !Readable(dialer.transport->wake_fd(), {})) return false;
    dialer.transport->Flush();
    asleep = !dialer.transport->Poll() && dialer.transport->PrepareToSleep();
    return dialer.zero_copy().AllCompleted();
  }));
}

TEST_P(LinkConformance, SeveralReceivesMayBePostedAhead) {
  ASSERT_OK(Connect());
  std::vector<UserBuffer> destinations(kShape.slots, UserBuffer(kLarge));
  const CloseLinks close{*this};
  // Frame 0 goes first, so that the places ahead straddle the end of any ring.
  ASSERT_TRUE(Send(dialer.lane(), 0, 8));
  ASSERT_TRUE(Receive(answerer.lane(), 0, 8));
  const auto skipped = [](int ahead) { return ahead == 2; };
  for (int ahead = kShape.slots - 1; ahead >= 0; --ahead) {
    if (skipped(ahead)) continue;
    PostRecv(answerer.lane(), ahead, LabelOf(1 + ahead), destinations[ahead].span());
  }
  for (int i = 1; i <= kShape.slots; ++i) {
    ASSERT_TRUE(
        PumpUntil([&] { return dialer.zero_copy().PostSend(LabelOf(i), PayloadOf(i, kLarge)); }));
  }
  for (int ahead = 0; ahead < kShape.slots; ++ahead) {
    const Frame* frame = Await(answerer.lane());
    ASSERT_TRUE(IsFrame(frame, 1 + ahead, kLarge));
    const bool placed = frame->data == destinations[ahead].span().data();
    EXPECT_TRUE(placed ? !skipped(ahead) : reinterpret_cast<uintptr_t>(frame->data) % 8 == 0);
    EXPECT_TRUE(destinations[ahead].GuardsIntact());
    answerer.lane().Release();
    destinations[ahead].Wipe();
  }

  // Release ends a posted receive, even for a later frame that looks the same.
  for (int i = 0; i < 4 * kShape.slots; ++i) {
    ASSERT_TRUE(Send(dialer.lane(), 1, kLarge));
    ASSERT_TRUE(Receive(answerer.lane(), 1, kLarge));
  }
  EXPECT_TRUE(destinations[0].Untouched());
}

TEST_P(LinkConformance, AnotherLabelOrSizeLeavesTheDestinationUntouched) {
  ASSERT_OK(Connect());
  constexpr size_t kSize = kLarge - 8;
  UserBuffer source(kLarge);
  UserBuffer destination(kSize);
  const CloseLinks close{*this};
  if (dialer.transport->registry() != nullptr) {
    ASSERT_OK(dialer.transport->registry()->Register(1, source.span()));
    ASSERT_OK(answerer.transport->registry()->Register(1, destination.span()));
  }
  const Label right = LabelOf(7);
  const std::pair<Label, size_t> cases[] = {
      {{right.count + 1, right.number, right.signature}, kSize},
      {{right.count, right.number + 1, right.signature}, kSize},
      {{right.count, right.number, right.signature + 1}, kSize},
      {right, kSize + 1},
      {right, kSize - 1},
      {right, 0}};
  source.Holding(7);
  for (const auto& [posted_label, sent_size] : cases) {
    PostRecv(answerer.lane(), 0, posted_label, destination.span());
    ASSERT_TRUE(dialer.zero_copy().PostSend(right, source.span().first(sent_size)));
    ASSERT_TRUE(Receive(answerer.lane(), 7, sent_size));
    ASSERT_TRUE(destination.Untouched());
  }
}

TEST_P(LinkConformance, PostRecvMayComeAfterTheFrameHasBegunToArrive) {
  ASSERT_OK(Connect());
  UserBuffer destination(kLarge);
  const CloseLinks close{*this};
  int number = 0;
  for (const int rounds : {1, 2, 3, 10, 1000}) {
    for (const bool matches : {true, false}) {
      ++number;
      destination.Wipe();
      ASSERT_TRUE(PumpUntil(
          [&] { return dialer.zero_copy().PostSend(LabelOf(number), PayloadOf(number, kLarge)); }));
      int round = 0;
      PumpUntil([&] { return ++round > rounds; });
      PostRecv(answerer.lane(), 0, LabelOf(matches ? number : 0), destination.span());
      ASSERT_TRUE(Receive(answerer.lane(), number, kLarge));
      EXPECT_TRUE(matches ? destination.GuardsIntact() : destination.Untouched());
    }
  }
}

TEST_P(LinkConformance, DestroyingALinkEndsAccessToADestination) {
  ASSERT_OK(Connect());
  UserBuffer destination(kLarge);
  const CloseLinks close{*this};
  if (MemoryRegistry* registry = answerer.transport->registry()) {
    ASSERT_OK(registry->Register(1, destination.span()));
  }
  PostRecv(answerer.lane(), 0, LabelOf(1), destination.span());
  PumpAWhile();
  answerer.links.clear();
  dialer.zero_copy().PostSend(LabelOf(1), PayloadOf(1, kLarge));
  PumpAWhile();
  EXPECT_TRUE(destination.Untouched());
}

TEST_P(LinkConformance, DestroyingALinkEndsAccessToASource) {
  ASSERT_OK(Connect());
  UserBuffer source(kLarge);
  const CloseLinks close{*this};
  if (MemoryRegistry* registry = dialer.transport->registry()) {
    ASSERT_OK(registry->Register(1, source.span()));
  }
  ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(1), source.Holding(1)));
  dialer.transport->Flush();
  dialer.links.clear();
  source.Wipe();
  ASSERT_TRUE(PumpUntil([&] { return !answerer.links[0]->health().ok(); }));
  // The frame may be lost, but it cannot hold the later bytes.
  const Frame* frame = answerer.lane().Peek();
  EXPECT_TRUE(frame == nullptr || IsFrame(frame, 1, kLarge));
}

}  // namespace
}  // namespace hccl
