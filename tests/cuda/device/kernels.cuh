// The tests' kernels. nvcc compiles them for a GPU, and the mock runs each thread on the host.
#include "hccl/device.cuh"

#ifdef __CUDACC__
#define HCCL_TEST_KERNEL(name) extern "C" __global__ void name(hccl::test::Scene* scene)
#define HCCL_TEST_THREAD threadIdx.x
#else
#define HCCL_TEST_KERNEL(name) inline void name(hccl::test::Scene* scene, unsigned thread)
#define HCCL_TEST_THREAD thread
#endif

namespace hccl::test {

// What one rank shares with its kernel.
struct Scene {
  static constexpr int kWords = 4 * HCCL_DEVICE_QUEUE_ENTRIES;

  hcclDeviceQueue_t queue;
  uint64_t trigger;
  uint64_t done;
  int rounds;
  int successes[4];  // By thread.
  int source[kWords];
  int inbox[kWords];
  hcclDevicePut_t puts[kWords];
};

}  // namespace hccl::test

// The graph works on the first word of the source.
HCCL_TEST_KERNEL(TriggerRounds) {
  for (int round = 0; round < scene->rounds; ++round) {
    scene->source[0] = round;
    if (!hccl::device::Wait(&scene->done, hccl::device::Trigger(&scene->trigger))) return;
    scene->inbox[scene->successes[HCCL_TEST_THREAD]++] = scene->source[0];
  }
}

// Each thread submits its share of the puts, waits for the last, and then spoils their sources.
HCCL_TEST_KERNEL(PutRounds) {
  const hcclDevicePut_t* puts = scene->puts + HCCL_TEST_THREAD * scene->rounds;
  uint64_t last = 0;
  for (const hcclDevicePut_t* put = puts; put < puts + scene->rounds; ++put) {
    last = hccl::device::Put(&scene->queue, put->sourceOffset, put->bytes, put->peer,
                             put->peerWinOffset, put->sigIdx);
  }
  if (!hccl::device::Wait(&scene->queue.done, last)) return;
  ++scene->successes[HCCL_TEST_THREAD];
  for (int i = 0; i < scene->rounds; ++i) scene->source[puts[i].sourceOffset / sizeof(int)] = -1;
}
