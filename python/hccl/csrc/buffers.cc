#include "buffers.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "error.h"

namespace hccl::pytorch {
namespace {

// Whether the tensor's memory is its elements, in order.
bool IsPlain(const at::Tensor& tensor) {
  HCCL_REQUIRE(tensor.is_cpu() || tensor.is_cuda(),
               "tensors must be on the CPU or on a CUDA device, not on ", tensor.device());
  HCCL_REQUIRE(tensor.layout() == at::kStrided && !tensor.is_nested(),
               "this operation needs dense tensors; only all_reduce takes sparse ones");
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

// Whether the tensors lie back to back in one storage, as the chunks of a tensor do.
bool AreAdjacent(at::TensorList tensors) {
  bool adjacent = IsPlain(tensors[0]);
  for (size_t i = 1; i < tensors.size(); ++i) {
    const at::Tensor& before = tensors[i - 1];
    adjacent &= IsPlain(tensors[i]) && tensors[i].is_alias_of(before) &&
                tensors[i].storage_offset() == before.storage_offset() + before.numel();
  }
  return adjacent;
}

// Returns a new flat tensor, and a view of it for each of `tensors`.
std::pair<at::Tensor, std::vector<at::Tensor>> FlatLike(at::TensorList tensors) {
  std::vector<int64_t> lengths;
  for (const at::Tensor& tensor : tensors) {
    HCCL_REQUIRE(tensor.device() == tensors[0].device(),
                 "the tensors must be on one device, but are on ", tensors[0].device(), " and ",
                 tensor.device());
    lengths.push_back(tensor.numel());
  }
  at::Tensor flat = at::empty({c10::sum_integers(lengths)}, tensors[0].options());
  std::vector<at::Tensor> views = flat.split_with_sizes(lengths);
  for (size_t i = 0; i < views.size(); ++i) views[i] = views[i].view(tensors[i].sizes());
  return {std::move(flat), std::move(views)};
}

}  // namespace

void* Buffers::Hold(const at::Tensor& tensor) {
  HCCL_REQUIRE(held_.empty() || tensor.device() == device(),
               "the tensors must be on one device, but are on ", device(), " and ",
               tensor.device());
  held_.push_back(tensor.storage());
  return tensor.data_ptr();
}

void* Buffers::Input(at::TensorList tensors) {
  return AreAdjacent(tensors) ? Hold(tensors[0]) : CopyOfInput(tensors);
}

void* Buffers::CopyOfInput(at::TensorList tensors) {
  const BelowAutograd guard;
  auto [flat, views] = FlatLike(tensors);
  for (size_t i = 0; i < views.size(); ++i) views[i].copy_(tensors[i]);
  return Hold(flat);
}

void* Buffers::Output(at::TensorList tensors) {
  if (AreAdjacent(tensors)) return Hold(tensors[0]);
  const BelowAutograd guard;
  auto [flat, views] = FlatLike(tensors);
  for (size_t i = 0; i < views.size(); ++i) {
    HCCL_REQUIRE(at::has_internal_overlap(tensors[i]) != at::MemOverlap::Yes,
                 "an output has elements that share memory, as after expand(); clone() it first");
    staged_.push_back({tensors[i], views[i]});
  }
  return Hold(flat);
}

void* Buffers::InputAndOutput(const at::Tensor& tensor) {
  if (IsPlain(tensor)) return Hold(tensor);
  void* address = Output(tensor);
  const BelowAutograd guard;
  staged_.back().temporary.copy_(tensor);
  return address;
}

void* Buffers::Stage(const at::Tensor& tensor) {
  const BelowAutograd guard;
  staged_.push_back({tensor, tensor.clone(at::MemoryFormat::Contiguous)});
  return Hold(staged_.back().temporary);
}

void Buffers::CopyBack() {
  if (staged_.empty()) return;
  const BelowAutograd guard;
  for (Staged& staged : staged_) staged.output.copy_(staged.temporary);
}

void Buffers::RecordUse(const c10::Stream& stream) const {
  const c10::impl::VirtualGuardImpl runtime(stream.device_type());
  for (const c10::Storage& storage : held_) {
    runtime.recordDataPtrOnStream(storage.data_ptr(), stream);
  }
  for (const Staged& staged : staged_) {
    runtime.recordDataPtrOnStream(staged.output.storage().data_ptr(), stream);
  }
}

}  // namespace hccl::pytorch
