// The stand-in for hccl's kernel: the same source, with its threads run one after another.
#include "cuda/kernel/fold_thread.h"
#include "cuda/mock/state.h"
#include "offload/kernels/float_mode.h"

namespace cuda_mock {
namespace {

using hccl::cuda::Fold;

void* ReachOperand(const Fold& fold, const void* array, uint64_t count, uint32_t wide,
                   bool writes) {
  const size_t size = (wide & 1) != 0 && IsNarrowFloat(fold.type) ? 4 : SizeOf(fold.type);
  if (reinterpret_cast<uintptr_t>(array) % size != 0) Fault("misaligned address: %p", array);
  return cudaMockReach(array, count * size, writes);
}

}  // namespace

void RunFold(void** parameters, unsigned blocks, unsigned threads) {
  Fold& fold = *static_cast<Fold*>(parameters[0]);
  if (threads > hccl::cuda::kFoldThreads || !Supports(fold.type, fold.op) || fold.divisor == 0 ||
      fold.num_inputs == 0 || fold.num_inputs > Fold::kMostOperands ||
      fold.num_outputs > Fold::kMostOperands) {
    Fault("hccl_fold was launched with what it does not take");
  }
  for (int i = 0; i < fold.num_inputs; ++i) {
    fold.inputs[i] =
        ReachOperand(fold, fold.inputs[i], fold.count, fold.partial_inputs >> i, false);
  }
  for (int i = 0; i < fold.num_outputs; ++i) {
    fold.outputs[i] = ReachOperand(fold, fold.outputs[i], fold.count, fold.partial_outputs, true);
  }
  if (fold.scaled_inputs != 0 && fold.scalar_address != nullptr) {
    fold.scalar_address = ReachOperand(fold, fold.scalar_address, 1, 0, false);
  }
  hccl::SetFloatMode(hccl::kDefaultFloatMode);
  const uint64_t total = uint64_t{blocks} * threads;
  for (uint64_t thread = 0; thread < total; ++thread) RunFoldThread(fold, thread, total);
}

}  // namespace cuda_mock
