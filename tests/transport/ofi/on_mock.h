// A pair of libfabric transports on the mock.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "transport/link_pair.h"
#include "transport/ofi/mock.h"
#include "transport/ofi/transport.h"

namespace hccl::ofi {

inline TransportUnderTest OnMock(const std::string& name, const mock::Traits& traits,
                                 Settings settings = {}, const RailPlan& plan = {}) {
  if (settings.link_timeout.count() == 0) settings.link_timeout = kTestTimeout;
  return {.name = name,
          .make =
              [settings, plan](const LinkShape& shape, bool dialer) {
                RailPlan own = plan;
                own.rank = dialer ? 0 : 1;
                return OfiTransport::Make(mock::TheLibrary(), shape, settings, {}, own);
              },
          .slow = true,
          .missing =
              [traits] {
                mock::Reset(traits);  // This runs before each test.
                return std::string();
              },
          .finds_paths = traits.offers.size() > 1};
}

// Offers the NICs nic0, nic1 and so on, with these speeds.
inline mock::Traits WithNics(mock::Traits traits, const std::string& provider,
                             const std::vector<size_t>& gigabits = {100, 100}) {
  traits.offers.clear();
  for (const size_t each : gigabits) {
    traits.offers.push_back(
        {provider, "f", "nic" + std::to_string(traits.offers.size()), "", each});
  }
  return traits;
}

class OfiOnMock : public testing::Test, public LinkPair {
 protected:
  static constexpr size_t kBytes = 32 << 10;
  static constexpr LinkShape kSmall{.lanes = 2, .slots = 4, .slot_bytes = kBytes};

  void TearDown() override { Begin({}); }

  void Begin(const mock::Traits& traits) {
    for (End* end : {&dialer, &answerer}) {
      end->links.clear();
      end->transport.reset();
    }
    mock::Reset(traits);
  }
  Status Connect(const mock::Traits& traits = {}, int links = 1, const Settings& settings = {}) {
    Begin(traits);
    HCCL_RETURN_IF_ERROR(Create(OnMock("", traits, settings), kSmall, links));
    PumpAWhile();
    return OkStatus();
  }
  // Sends the second half of `source`, to be read into `destination`.
  void PostHalf() {
    ASSERT_OK(dialer.transport->registry()->Register(1, source));
    ASSERT_OK(answerer.transport->registry()->Register(1, destination));
    std::memcpy(&source[kBytes], PayloadOf(1, kBytes).data(), kBytes);
    answerer.zero_copy().receives()->PostRecv(0, LabelOf(1), destination);
    ASSERT_TRUE(dialer.zero_copy().PostSend(LabelOf(1), std::span(source).last(kBytes)));
  }
  std::string AwaitBreak(const End& end, int link = 0) const {
    PumpUntil([&] { return !end.links[link]->health().ok(); });
    return std::string(end.links[link]->health().message());
  }

  std::vector<std::byte> source = std::vector<std::byte>(2 * kBytes);
  std::vector<std::byte> destination = std::vector<std::byte>(kBytes);
};

}  // namespace hccl::ofi
