#include "compiler/verify/expression.h"

#include <algorithm>

#include "base/format.h"
#include "compiler/print/entry.h"

namespace hccl {
namespace {

constexpr size_t kLongestText = 2000;

}  // namespace

Expression Expressions::Make(Form form, uint32_t a, uint32_t b, uint32_t c) {
  const auto [it, fresh] = numbers_.try_emplace(Node{form, a, b, c}, nodes_.size());
  if (!fresh) return it->second;
  nodes_.push_back(it->first);
  const int casts =
      form == Form::kInput ? 0 : std::max(casts_[a], form == Form::kFold ? casts_[b] : 0);
  casts_.push_back(casts + (form == Form::kQuantize ? 1 : 0));
  return it->second;
}

Expression Expressions::Input(int rank, uint32_t block, uint32_t part) {
  return Make(Form::kInput, rank, block, part);
}

Expression Expressions::Scale(Expression value, int rank) {
  return Make(Form::kScale, value, rank);
}

// Not commutative, since the order decides which NaN, or which zero, comes out.
Expression Expressions::Fold(Expression left, Expression right) {
  return Make(Form::kFold, left, right);
}

Expression Expressions::Divide(Expression value) { return Make(Form::kDivide, value); }

bool Expressions::HasCallsType(Expression value, const Collective& call) const {
  const Form form = FormOf(value);
  return form == Form::kInput || form == Form::kNarrow || form == Form::kDecoded ||
         (form == Form::kQuantize && call.type == DataType::kFloat32);
}

// A partial sum that has overflowed loses bits in a store, so ranks must store in the same places.
Expression Expressions::Store(Expression value, const Collective& call, bool partial) {
  if (HasExactPartials(call.type, call.op) || HasCallsType(value, call)) return value;
  if (!partial) return Make(Form::kNarrow, value);
  return FormOf(value) == Form::kFold ? Make(Form::kPartial, value) : value;
}

Expression Expressions::Quantize(Expression value) {
  return FormOf(value) == Form::kQuantize ? value : Make(Form::kQuantize, value);
}

// In a narrow type, a format is idempotent only from one store to the next, and only for values
// that began in that type. Quantizing a stored value need not give the float32 that it was stored
// from.
Expression Expressions::StoreQuantized(Expression value, const Collective& call, bool partial) {
  if (partial || call.type == DataType::kFloat32) return value;
  const Expression before = Argument(value);
  const bool is_repeated =
      FormOf(before) == Form::kDecoded && HasCallsType(Argument(Argument(before)), call);
  return is_repeated ? before : Make(Form::kDecoded, value);
}

Expression Expressions::Without(Form dropped, Expression value) {
  const auto [form, a, b, c] = nodes_[value];
  if (form == Form::kUnknown || form == Form::kInput) return value;
  if (const auto known = without_.find({dropped, value}); known != without_.end()) {
    return known->second;
  }
  Expression result = Without(dropped, a);
  if (form != dropped) result = Make(form, result, form == Form::kFold ? Without(dropped, b) : b);
  return without_[{dropped, value}] = result;
}

Expression Expressions::Unquantized(Expression value) {
  return CastsOf(value) == 0 ? value : Without(Form::kQuantize, Without(Form::kDecoded, value));
}

bool Expressions::SameOrder(Expression a, Expression b) {
  return Without(Form::kPartial, a) == Without(Form::kPartial, b);
}

// Sorted. It stops once past `limit`, as a faulty tree that reuses its branches can be huge.
std::vector<Expression> Expressions::Terms(Expression value, size_t limit) const {
  std::vector<Expression> terms;
  std::vector<Expression> pending = {value};
  while (!pending.empty() && terms.size() <= limit) {
    const Expression next = pending.back();
    pending.pop_back();
    if (FormOf(next) == Form::kPartial) {
      pending.push_back(Argument(next));
    } else if (FormOf(next) == Form::kFold) {
      pending.insert(pending.end(), {Argument(next), std::get<2>(nodes_[next])});
    } else {
      terms.push_back(next);
    }
  }
  std::sort(terms.begin(), terms.end());
  return terms;
}

bool Expressions::SameTerms(Expression a, Expression b) const {
  for (const Form outer : {Form::kNarrow, Form::kDivide}) {
    if (FormOf(a) != outer || FormOf(b) != outer) continue;
    a = Argument(a);
    b = Argument(b);
  }
  return Terms(a, nodes_.size()) == Terms(b, nodes_.size());
}

void Expressions::Append(Expression value, const Plan& plan, bool bracketed,
                         std::string& text) const {
  if (text.size() > kLongestText) return;
  const auto [form, a, b, c] = nodes_[value];
  const bool brackets = bracketed && (form == Form::kFold || form == Form::kDivide);
  if (brackets) text += '(';
  switch (form) {
    case Form::kUnknown:
      text += "uninitialized";
      break;
    case Form::kInput:
      AppendText(&text, "r%d.%s", a, FormatChunk(plan, Space::kInput, b, c));
      break;
    case Form::kScale:
      AppendText(&text, "r%d.scalar*", b);
      Append(a, plan, /*bracketed=*/true, text);
      break;
    case Form::kFold:
      Append(a, plan, FormOf(a) != Form::kFold, text);
      text += " + ";
      Append(b, plan, /*bracketed=*/true, text);
      break;
    case Form::kDivide:
      Append(a, plan, /*bracketed=*/true, text);
      AppendText(&text, " / %d", plan.ranks);
      break;
    case Form::kNarrow:
    case Form::kPartial:
    case Form::kQuantize:
    case Form::kDecoded:
      AppendText(&text, "%s(",
                 form == Form::kPartial    ? "partial"
                 : form == Form::kQuantize ? "q"
                                           : Name(plan.call.type));
      Append(a, plan, /*bracketed=*/false, text);
      text += ')';
      break;
  }
  if (brackets) text += ')';
}

std::string Expressions::Format(Expression value, const Plan& plan) const {
  std::string text;
  Append(value, plan, /*bracketed=*/false, text);
  return text.size() > kLongestText ? text.substr(0, kLongestText) + "..." : text;
}

}  // namespace hccl
