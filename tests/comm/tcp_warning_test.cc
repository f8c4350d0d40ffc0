// When a rank warns of TCP between hosts, and what it gives as the reason.
#include "comm/tcp_warning.h"

#include <gmock/gmock.h>
#include <sys/wait.h>

#include "base/log.h"
#include "control/environment.h"
#include "support/scratch_folder.h"

namespace hccl {
namespace {

using testing::HasSubstr;

constexpr uint8_t kOnlyTcp = Bit(TransportKind::kTcp);
constexpr uint8_t kWithVerbs = kOnlyTcp | Bit(TransportKind::kVerbs);

struct TcpCase {
  std::vector<std::string> variables;
  const char* device = "";  // Its path under /sys/class.
  uint8_t own = kOnlyTcp;
  uint8_t peers = kOnlyTcp;
  uint64_t peers_host = 2;
};

// What a fresh process logs for two communicators.
std::string WarningsIn(const TcpCase& given) {
  const test::ScratchFolder sysfs;
  std::filesystem::create_directories(sysfs.path() + "/class/" + given.device);
  testing::internal::CaptureStderr();
  const pid_t child = fork();
  if (child == 0) {
    ClearJobVariables();
    SetVariables(given.variables);
    SetLogLevel(LogLevel::kWarn);
    const NegotiatedConfig negotiated =
        Negotiate({{.location = {1}, .transports = given.own},
                   {.location = {given.peers_host}, .transports = given.peers}})
            .value();
    for (int i = 0; i < 2; ++i) WarnOfTcp(negotiated, 0, ReadSettings().value(), sysfs.path());
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  std::string log = testing::internal::GetCapturedStderr();
  EXPECT_EQ(status, 0) << log;
  EXPECT_LE(std::ranges::count(log, '\n'), 1) << log;
  return log;
}

TEST(TcpWarning, NamesTheInheritedVariableThatRulesOutADevice) {
  EXPECT_THAT(
      WarningsIn({{"NCCL_IB_DISABLE=1"}, "infiniband/mlx5_0"}),
      HasSubstr("falls back to tcp between hosts, because NCCL_IB_DISABLE=1 forbids verbs"));
  EXPECT_THAT(WarningsIn({{"NCCL_NET=Socket"}, "cxi/cxi0"}),
              HasSubstr("NCCL_NET=Socket forbids ofi"));
}

TEST(TcpWarning, ComesFromBothEndsIfOnlyOneOffersRdma) {
  EXPECT_THAT(WarningsIn({.own = kWithVerbs}), HasSubstr("rank 1 does not offer verbs"));
  EXPECT_THAT(WarningsIn({.peers = kWithVerbs}), HasSubstr("verbs is unusable: "));
  EXPECT_THAT(WarningsIn({.variables = {"HCCL_TRANSPORT=tcp"}, .peers = kWithVerbs}),
              HasSubstr("HCCL_TRANSPORT leaves out verbs"));
}

TEST(TcpWarning, FollowsADeviceOrARequest) {
  EXPECT_THAT(WarningsIn({{}, "infiniband/mlx5_0"}), HasSubstr("verbs is unusable: "));
  for (const char* request :
       {"NCCL_NET=IB", "HCCL_GPUDIRECT=1", "NCCL_IB_HCA=mlx5", "HCCL_TRANSPORT=verbs,tcp"}) {
    EXPECT_THAT(WarningsIn({{request}}), HasSubstr("verbs is unusable: ")) << request;
  }
}

TEST(TcpWarning, IsNotGivenWhereTcpWasChosenOrIsAllThereIs) {
  EXPECT_EQ(WarningsIn({{"HCCL_TRANSPORT=shm,tcp"}, "infiniband/mlx5_0"}), "");
  EXPECT_EQ(WarningsIn({{"NCCL_NET=Socket"}}), "");
  EXPECT_EQ(WarningsIn({.device = "infiniband/mlx5_0", .peers_host = 1}), "");
  EXPECT_EQ(WarningsIn({{}, "infiniband/mlx5_0", kWithVerbs, kWithVerbs}), "");
}

#if __has_include(<rdma/fabric.h>)
TEST(TcpWarning, CoversLibfabricsProvidersForSockets) {
  constexpr uint8_t kWithOfi = kOnlyTcp | Bit(TransportKind::kOfi);
  const std::vector<std::string> variables = {"FI_PROVIDER=tcp", "FI_TCP_IFACE=lo",
                                              "NCCL_IB_DISABLE=1"};
  EXPECT_THAT(WarningsIn({variables, "infiniband/mlx5_0", kWithOfi, kWithOfi}),
              HasSubstr("FI_PROVIDER=tcp chooses it; NCCL_IB_DISABLE=1 forbids verbs"));
  EXPECT_EQ(WarningsIn({variables, "", kWithOfi, kWithOfi}), "");
}
#endif

}  // namespace
}  // namespace hccl
