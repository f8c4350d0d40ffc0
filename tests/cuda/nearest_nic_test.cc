// A rank measures the distance to each NIC from the GPU that its thread has made current.
#include <cuda.h>
#include <gtest/gtest.h>

#include "comm/links.h"
#include "cuda/loaded_driver.h"
#include "cuda/mock/mock.h"
#include "topology/pci_machine.h"
#include "topology/scratch_file.h"

namespace hccl {
namespace {

std::vector<int> Distances(bool gpudirect = true) {
  const Settings settings = {.transports = Bit(TransportKind::kTcp), .gpudirect = gpudirect};
  PeerInfo peer_info = MakePeerInfo(settings, {}).value();
  peer_info.location.affinity.cpus = CpuSet().set(1);
  const RailPlan plan = PlanRails(Negotiate({peer_info}).value(), 0, settings).value();
  return {plan.distance("switch"), plan.distance("package"), plan.distance("beyond")};
}

TEST(NearestNic, FollowsTheCurrentContextAndMakesNone) {
  if (cuda::FindInLoadedDriver("cudaMockCount") == nullptr) GTEST_SKIP() << "it needs the mock";
  const test::ScratchFile file(test::PciMachineXml());
  setenv("HWLOC_XMLFILE", file.path().c_str(), 1);
  const std::vector from_cpus = {1, 0, 2};
  EXPECT_EQ(Distances(), from_cpus);
  EXPECT_EQ(cudaMockCount("cuInit"), 0);

  ASSERT_EQ(cuInit(0), CUDA_SUCCESS);
  EXPECT_EQ(Distances(), from_cpus);
  EXPECT_EQ(cudaMockCount("cuDevicePrimaryCtxRetain"), 0);

  for (const CUdevice device : {0, 1}) {
    CUcontext context = nullptr;
    ASSERT_EQ(cuDevicePrimaryCtxRetain(&context, device), CUDA_SUCCESS);
    ASSERT_EQ(cuCtxSetCurrent(context), CUDA_SUCCESS);
    EXPECT_EQ(Distances(), (device == 0 ? std::vector{0, 4, 5} : std::vector{5, 5, 3}));
    EXPECT_EQ(Distances(/*gpudirect=*/false)[0], device == 0 ? 3 : 5);
  }

  setenv("CUDA_MOCK_FAIL", "cuDeviceGetPCIBusId:1", 1);
  EXPECT_EQ(Distances(), from_cpus);
}

}  // namespace
}  // namespace hccl
