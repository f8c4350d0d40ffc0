// With HCCL_TEST_VERBS_MOCK set, the library finds the mock in place of libibverbs in every test.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include "transport/verbs/mock.h"

namespace hccl::test {
namespace {

class VerbsMock final : public testing::Environment {
  void SetUp() override {
    if (std::getenv("HCCL_TEST_VERBS_MOCK") == nullptr) return;
    void* front = dlopen(VERBS_FRONT, RTLD_NOW);
    ASSERT_NE(front, nullptr);
    *static_cast<const verbs::Library**>(dlsym(front, "verbs_mock_table")) = &library_;
    verbs::mock::Install({verbs::mock::RoceDevice("nic0", 1)});
  }

  const verbs::Library library_ = verbs::mock::TheLibrary();
};

[[maybe_unused]] const auto* const kVerbsMock = testing::AddGlobalTestEnvironment(new VerbsMock);

}  // namespace
}  // namespace hccl::test
