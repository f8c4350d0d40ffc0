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

  // Whether the two differ only in where partial results were stored.
  bool SameOrder(Expression a, Expression b);
  // Whether they differ only in that, and in the order of their folds.
  bool SameTerms(Expression a, Expression b) const;

  // "float16((r0.in[0+64] + r1.in[0+64]) / 2)". A very long one is cut short.
  std::string Format(Expression value, const Plan& plan) const;

 private:
  enum class Form : uint8_t { kUnknown, kInput, kScale, kFold, kDivide, kNarrow, kPartial };
  // For kInput: the rank, block and part. Otherwise the arguments, in order.
  using Node = std::tuple<Form, uint32_t, uint32_t, uint32_t>;

  Expression Make(Form form, uint32_t a, uint32_t b = 0, uint32_t c = 0);
  Form FormOf(Expression value) const { return std::get<0>(nodes_[value]); }
  Expression Argument(Expression value) const { return std::get<1>(nodes_[value]); }
  Expression WithoutPartialStores(Expression value);
  std::vector<Expression> Terms(Expression value, size_t limit) const;
  void Append(Expression value, const Plan& plan, bool bracketed, std::string& text) const;

  std::vector<Node> nodes_ = {Node{}};
  absl::flat_hash_map<Node, Expression> numbers_;
  absl::flat_hash_map<Expression, Expression> without_partial_stores_;
};

}  // namespace hccl
