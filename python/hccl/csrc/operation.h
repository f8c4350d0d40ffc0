// One call of PyTorch's, checked and ready to run: calls of the library, and the memory they use.
#pragma once

#include <functional>
#include <memory>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "buffers.h"
#include "communicator.h"

namespace hccl::pytorch {

// Submits calls that run side by side. It throws nothing between the first and the last.
using Round = std::function<hcclResult_t(hcclComm_t, hcclStream_t)>;

struct Operation {
  Operation(c10d::OpType op_type, const char* name, std::vector<at::Tensor> shown)
      : type(op_type), title(name), inputs(std::move(shown)) {}

  c10d::OpType type;
  // What the profiler shows.
  const char* title;
  std::vector<at::Tensor> inputs;

  Buffers buffers;
  // Each starts when the one before it has ended. Only the first has a fixed place among the
  // group's collectives, so later ones may only send and receive.
  c10::SmallVector<Round, 1> rounds;
  // Runs after the last round, if given.
  std::function<void()> conclude;

  std::vector<at::Tensor> results;
  // These two are set for a send or a receive.
  int peer = HCCL_ANY_PEER;
  int tag = 0;
  // Where a receive on the CPU leaves the sender's rank.
  std::shared_ptr<int> source;
};

// Submits the calls that `submit` makes, all or none. The group's end reports a refused one.
template <typename Submit>
hcclResult_t Together(const Submit& submit) {
  hcclGroupStart();
  submit();
  return hcclGroupEnd();
}

// Tags from here on are the backend's own.
constexpr int kOwnTags = 0x7fff0000;
constexpr int kMonitoredBarrierTag = kOwnTags;
constexpr int kFirstSparseTag = kOwnTags + 1;
constexpr int kSparseTags = 0xffff;

}  // namespace hccl::pytorch
