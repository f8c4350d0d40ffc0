// Tests that hccl-perf starts with the variables of each launcher.
#include <arpa/inet.h>

#include "perf/fixture.h"

namespace hccl::perf_test {
namespace {

class LauncherTest : public PerfTest {
 protected:
  // Starts two ranks as a launcher would, with $r in `variables` as the rank.
  void ExpectTwoRanksJoin(const std::string& variables) const {
    const json report = Checked("start() { r=$1; shift; " + variables +
                                R"( "$PERF" allreduce -b 1K -e 1K -T 30 "$@"; }; )"
                                R"(both() { start 1 "$@" & start 0 "$@" && wait $!; }; both)");
    EXPECT_EQ(report.at("ranks"), 2);
  }
};

TEST_F(LauncherTest, StartsUnderSrun) {
  ExpectTwoRanksJoin("SLURM_PROCID=$r SLURM_NTASKS=2 SLURM_JOB_ID=" + std::to_string(getpid()) +
                     " SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=1");
}

TEST_F(LauncherTest, StartsUnderTorchrun) {
  // The port stays taken, as it is by torchrun's own store.
  const int store = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  ASSERT_EQ(bind(store, reinterpret_cast<sockaddr*>(&address), size), 0);
  ASSERT_EQ(getsockname(store, reinterpret_cast<sockaddr*>(&address), &size), 0);
  ExpectTwoRanksJoin("RANK=$r WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=" +
                     std::to_string(ntohs(address.sin_port)));
  close(store);
}

}  // namespace
}  // namespace hccl::perf_test
