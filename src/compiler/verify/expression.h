// Symbolic values of chunks. Each distinct tree is made once, so equal trees have equal numbers,
// and equal numbers mean equal bits.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ir/plan.h"

namespace hccl {

using Expression = uint32_t;
// The value of memory that was never written.
inline constexpr Expression kUninitialized = 0;

class Expressions {
 public:
  // A chunk of a rank's input, as the caller gave it.
  Expression Input(int rank, uint32_t block, uint32_t part);
  Expression Scale(Expression value, int rank);  // By that rank's scalar.
  Expression Fold(Expression left, Expression right);
  Expression Divide(Expression value);
  // The value after a store as a partial result, or else in the call's type. The latter may round,
  // overflow or wrap, and so is only right for a final result.
  Expression Store(Expression value, const Collective& call, bool partial);
  // What decoding gives after the value is encoded. That is a float32.
  Expression Quantize(Expression value);
  // A quantized value after it is copied to memory, as a partial result or else in the call's type.
  Expression StoreQuantized(Expression value, const Collective& call, bool partial);

  // The value that it would be if no hop were encoded.
  Expression Unquantized(Expression value);
  // The most times that any of its terms has been quantized.
  int CastsOf(Expression value) const { return casts_[value]; }

  // Whether the two differ only in where partial results were stored.
  bool SameOrder(Expression a, Expression b);
  // Whether they differ only in that, and in the order of their folds.
  bool SameTerms(Expression a, Expression b) const;

  // "float16((r0.in[0+64] + r1.in[0+64]) / 2)". A very long one is cut short.
  std::string Format(Expression value, const Plan& plan) const;

 private:
  // kDecoded is a quantized value in a type that is narrower than float32.
  enum class Form : uint8_t {
    kUnknown,
    kInput,
    kScale,
    kFold,
    kDivide,
    kNarrow,
    kPartial,
    kQuantize,
    kDecoded
  };
  // For kInput: the rank, block and part. Otherwise the arguments, in order.
  using Node = std::tuple<Form, uint32_t, uint32_t, uint32_t>;

  Expression Make(Form form, uint32_t a, uint32_t b = 0, uint32_t c = 0);
  Form FormOf(Expression value) const { return std::get<0>(nodes_[value]); }
  Expression Argument(Expression value) const { return std::get<1>(nodes_[value]); }
  bool HasCallsType(Expression value, const Collective& call) const;
  // The value with each node of a form that has one argument replaced by that argument.
  Expression Without(Form dropped, Expression value);
  std::vector<Expression> Terms(Expression value, size_t limit) const;
  void Append(Expression value, const Plan& plan, bool bracketed, std::string& text) const;

  std::vector<Node> nodes_ = {Node{}};
  std::vector<int> casts_ = {0};  // By node.
  absl::flat_hash_map<Node, Expression> numbers_;
  absl::flat_hash_map<std::pair<Form, Expression>, Expression> without_;
};

}  // namespace hccl
