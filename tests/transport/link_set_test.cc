#include "transport/link_set.h"

#include <set>

#include "gmock/gmock.h"

namespace hccl {
namespace {

// It has no links, and room for only so many regions.
class RegistryAlone final : public Transport, public MemoryRegistry {
 public:
  RegistryAlone(std::set<uint64_t>& ids, size_t room) : ids_(ids), room_(room) {}

  StatusOr<std::unique_ptr<Link>> Open(int /*peer*/, bool /*dialer*/) override { return nullptr; }
  void Flush() override {}
  bool Poll() override { return false; }
  bool PrepareToSleep() override { return true; }
  int wake_fd() const override { return -1; }
  MemoryRegistry* registry() override { return this; }

  Status Register(uint64_t id, std::span<std::byte> /*region*/) override {
    if (ids_.size() == room_) return Error(hcclSystemError, "no room");
    ids_.insert(id);
    return OkStatus();
  }
  Status Deregister(uint64_t id) override {
    ids_.erase(id);
    return OkStatus();
  }

 private:
  std::set<uint64_t>& ids_;
  const size_t room_;
};

TEST(LinkSet, RegistersWithAllTransportsOrNone) {
  std::set<uint64_t> with_verbs;
  std::set<uint64_t> with_ofi;
  LinkSet links(0, 1, {kLanesPerLink}, nullptr);
  links.Adopt(TransportKind::kVerbs, std::make_unique<RegistryAlone>(with_verbs, 2));
  links.Adopt(TransportKind::kOfi, std::make_unique<RegistryAlone>(with_ofi, 1));
  std::array<std::byte, 8> memory{};
  EXPECT_TRUE(links.Register(1, memory).ok());
  EXPECT_EQ(links.Register(2, memory).message(), "no room");
  EXPECT_THAT(with_verbs, testing::ElementsAre(1));
  EXPECT_THAT(with_ofi, testing::ElementsAre(1));
}

}  // namespace
}  // namespace hccl
