// Checks the arguments of each dense operation, and turns it into calls of the library.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "operation.h"
#include "types.h"

namespace hccl::pytorch {

class Collectives {
 public:
  using Tensors = std::vector<at::Tensor>;

  // With `like_gloo`, ranks may differ in their types in calls that do not reduce, and the profiler
  // shows Gloo's names.
  Collectives(int rank, int ranks, bool like_gloo)
      : rank_(rank), ranks_(ranks), like_gloo_(like_gloo) {}

  Operation Broadcast(const at::Tensor& tensor, int64_t root) const;
  Operation Reduce(const at::Tensor& tensor, const c10d::ReduceOp& op, int64_t root) const;

  // These make one collective of each tensor or pair of tensors.
  Operation AllReduce(const Tensors& tensors, const c10d::ReduceOp& op) const;
  Operation AllGatherFlat(const Tensors& outputs, const Tensors& inputs) const;
  Operation ReduceScatterFlat(const Tensors& outputs, const Tensors& inputs,
                              const c10d::ReduceOp& op) const;

  // A list has a tensor for each rank, and their sizes may differ.
  Operation AllGather(const std::vector<Tensors>& lists, const Tensors& inputs) const;
  Operation ReduceScatter(const at::Tensor& output, const Tensors& list,
                          const c10d::ReduceOp& op) const;
  Operation AllToAll(const Tensors& outputs, const Tensors& inputs) const;

  // The root has a list, or one flat tensor. On other ranks it is ignored.
  Operation Gather(const Tensors& outputs, const at::Tensor& input, int64_t root) const;
  Operation Scatter(const at::Tensor& output, const Tensors& inputs, int64_t root) const;

  // Splits count rows. Without them, the rows are shared equally.
  Operation AllToAllFlat(const at::Tensor& output, const at::Tensor& input,
                         at::IntArrayRef output_splits, at::IntArrayRef input_splits) const;

  Operation Barrier() const;
  Operation Send(const at::Tensor& tensor, int peer, int tag) const;
  // Without a peer, it receives from any.
  Operation Receive(const at::Tensor& tensor, std::optional<int> peer, int tag) const;

 private:
  Payload Moved(const at::Tensor& tensor) const { return Payload(tensor, like_gloo_); }
  // Messages have no wire format.
  Element Sent(const at::Tensor& tensor) const { return Element(tensor, like_gloo_); }
  void CheckRank(int64_t rank, const char* role) const;
  void CheckList(const Tensors& list, const at::Tensor& mine) const;
  void CheckBlocks(at::TensorList whole, const at::Tensor& block) const;

  const int rank_;
  const int ranks_;
  const bool like_gloo_;
};

}  // namespace hccl::pytorch
