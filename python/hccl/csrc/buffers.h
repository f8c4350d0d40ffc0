// The memory of one operation. The library needs contiguous buffers, so a tensor of another layout
// is packed into a temporary, and copied back afterwards. All of it stays alive with this object.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <vector>

namespace hccl::pytorch {

class Buffers {
 public:
  // Each gives the address at which the library finds the elements, in order. Several tensors must
  // have one type, and are laid back to back.
  void* Input(at::TensorList tensors);
  void* Output(at::TensorList tensors);
  void* InputAndOutput(const at::Tensor& tensor);
  // Acts as InputAndOutput, but always uses a temporary.
  void* Stage(const at::Tensor& tensor);
  // Acts as Input, but always copies. It is for an input that overlaps an output.
  void* CopyOfInput(at::TensorList tensors);

  // Fills the outputs that were given temporaries.
  void CopyBack();
  bool has_temporary_outputs() const { return !staged_.empty(); }

  // Returns the device of all the tensors, or the CPU if there are none.
  c10::Device device() const { return held_.empty() ? at::kCPU : held_[0].device(); }
  // Keeps the allocator from reusing the memory until the stream has done its work so far.
  void RecordUse(const c10::Stream& stream) const;

 private:
  struct Staged {
    at::Tensor output;
    at::Tensor temporary;
  };

  void* Hold(const at::Tensor& tensor);

  // It holds storages, so that memory lasts even if the tensor's `data` is replaced meanwhile.
  c10::SmallVector<c10::Storage, 2> held_;
  std::vector<Staged> staged_;
};

// Hides our copies from autograd, whatever the modes of the thread that makes them.
class BelowAutograd {
  c10::AutoGradMode no_grad_{false};
  at::AutoDispatchBelowADInplaceOrView no_versions_;
};

}  // namespace hccl::pytorch
