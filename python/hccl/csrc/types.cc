#include "types.h"

#include "error.h"

namespace hccl::pytorch {
namespace {

std::optional<hcclDataType_t> LibraryType(at::ScalarType type) {
  using enum at::ScalarType;
  static constexpr std::pair<at::ScalarType, hcclDataType_t> kTypes[] = {
      {Float, hcclFloat32},
      {BFloat16, hcclBfloat16},
      {Half, hcclFloat16},
      {Double, hcclFloat64},
      {Long, hcclInt64},
      {Int, hcclInt32},
      {Short, hcclInt16},
      {Char, hcclInt8},
      {Byte, hcclUint8},
      {UInt16, hcclUint16},
      {UInt32, hcclUint32},
      {UInt64, hcclUint64},
      {Bool, hcclBool},
      {Float8_e4m3fn, hcclFloat8e4m3},
      {Float8_e5m2, hcclFloat8e5m2},
  };
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == c10::toRealValueType(type)) return ours;
  }
  return std::nullopt;
}

hcclRedOp_t LibraryOp(c10d::ReduceOp::RedOpType op) {
  using enum c10d::ReduceOp::RedOpType;
  static constexpr std::pair<c10d::ReduceOp::RedOpType, hcclRedOp_t> kOps[] = {
      {SUM, hcclSum}, {PREMUL_SUM, hcclSum}, {AVG, hcclAvg}, {PRODUCT, hcclProd}, {MIN, hcclMin},
      {MAX, hcclMax}, {BAND, hcclBand},      {BOR, hcclBor}, {BXOR, hcclBxor},
  };
  for (const auto& [theirs, ours] : kOps) {
    if (theirs == op) return ours;
  }
  HCCL_FAIL("hccl: ", static_cast<int>(op), " is not a ReduceOp");
}

at::Tensor FactorOf(const c10d::ReduceOp& op, at::ScalarType type) {
  const auto* given = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  HCCL_REQUIRE(given != nullptr, "PREMUL_SUM needs a factor");
  const double factor =
      given->tensor_factor.defined() ? given->tensor_factor.item<double>() : given->double_factor;
  HCCL_REQUIRE(c10::isFloatingType(type) || factor == std::trunc(factor),
               "PREMUL_SUM cannot multiply ", type, " by the fraction ", factor);
  return at::scalar_tensor(factor, at::dtype(type));
}

std::shared_ptr<Wire> WireFor(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  const bool served = type == at::kFloat || type == at::kBFloat16 || type == at::kHalf;
  return served ? Wire::Current() : nullptr;
}

bool IsSumOrAverage(c10d::ReduceOp::RedOpType op) {
  using enum c10d::ReduceOp::RedOpType;
  return op == SUM || op == AVG || op == PREMUL_SUM;
}

}  // namespace

Element::Element(const at::Tensor& tensor, bool as_bytes) {
  const std::optional<hcclDataType_t> known =
      as_bytes ? std::nullopt : LibraryType(tensor.scalar_type());
  type = known.value_or(hcclUint8);
  parts = !known ? tensor.itemsize() : tensor.is_complex() ? 2 : 1;
}

Payload::Payload(const at::Tensor& tensor, bool as_bytes)
    : Payload(tensor, as_bytes, WireFor(tensor)) {}

Payload::Payload(const at::Tensor& tensor, const c10d::ReduceOp& op)
    : Payload(tensor, false, IsSumOrAverage(op.op_) ? WireFor(tensor) : nullptr) {}

Reduction::Reduction(const c10d::ReduceOp& op, const at::Tensor& tensor) : op_(LibraryOp(op.op_)) {
  const at::ScalarType type = tensor.scalar_type();
  HCCL_REQUIRE(LibraryType(type), "tensors of ", type, " can be moved, but not reduced");
  HCCL_REQUIRE(!tensor.is_complex() || op_ == hcclSum || op_ == hcclAvg,
               "complex tensors can only be summed or averaged");
  if (op.op_ == c10d::ReduceOp::PREMUL_SUM) factor_ = FactorOf(op, c10::toRealValueType(type));
}

}  // namespace hccl::pytorch
