// Tensors and reductions in the library's terms.
#pragma once

#include <ATen/core/Tensor.h>
#include <hccl/hccl.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "communicator.h"
#include "wire.h"

namespace hccl::pytorch {

// Describes one element of a tensor to the library, as `parts` elements of `type`. A complex
// number has two parts, and a type that the library lacks travels as its bytes.
struct Element {
  explicit Element(const at::Tensor& tensor, bool as_bytes = false);
  size_t Count(int64_t elements) const { return elements * parts; }

  hcclDataType_t type = hcclUint8;
  size_t parts = 1;
};

// The elements of a collective, which travel in the thread's wire format if that serves them.
struct Payload : Element {
  // `as_bytes` applies only to an exact call.
  Payload(const at::Tensor& tensor, bool as_bytes);
  Payload(const at::Tensor& tensor, const c10d::ReduceOp& op);

  // Calls a collective of the library. Its plain form is faster than its other with no options.
  template <auto Plain, auto WithConfig, typename... Arguments>
  hcclResult_t Submit(Arguments... arguments) const {
    return wire ? WithConfig(arguments..., wire->config()) : Plain(arguments...);
  }

  std::shared_ptr<Wire> wire;

 private:
  Payload(const at::Tensor& tensor, bool as_bytes, std::shared_ptr<Wire> served)
      : Element(tensor, as_bytes && !served), wire(std::move(served)) {}
};

// A reduction that suits a tensor's type.
class Reduction {
 public:
  Reduction(const c10d::ReduceOp& op, const at::Tensor& tensor);

  // Returns call(hcclRedOp_t). A premultiplied sum exists only for that long.
  template <typename Call>
  hcclResult_t With(hcclComm_t comm, const Call& call) const {
    if (!factor_.defined()) return call(op_);
    hcclRedOp_t op = hcclSum;
    hcclResult_t result = hcclRedOpCreatePreMulSum(&op, factor_.data_ptr(), Element(factor_).type,
                                                   hcclScalarHostImmediate, comm);
    if (result != hcclSuccess) return result;
    result = call(op);
    hcclRedOpDestroy(op, comm);
    return result;
  }

 private:
  hcclRedOp_t op_ = hcclSum;
  at::Tensor factor_;
};

}  // namespace hccl::pytorch
