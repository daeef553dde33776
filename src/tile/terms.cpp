#include "tile/terms.h"

#include <algorithm>
#include <limits>
#include <span>

#include "base/error.h"
#include "base/text.h"
#include "base/wrapping.h"

namespace warpweld::tile {
namespace {

Term make(TermNode node) { return std::make_shared<const TermNode>(std::move(node)); }

DType signed_integer(int bytes) {
  return bytes == 1 ? DType::Int8 : bytes == 2 ? DType::Int16 : bytes == 4 ? DType::Int32 : DType::Int64;
}

// Whether each value of an integer dtype is one of another.
bool fits_in(DType from, DType to) {
  if (from == DType::Bool || to == DType::Bool) return from == DType::Bool;
  return is_unsigned(from) == is_unsigned(to) ? size_of(from) <= size_of(to)
                                              : is_unsigned(from) && size_of(from) < size_of(to);
}

DType operand_dtype(const ScalarOpTraits& row, std::span<const Term> operands) {
  DType dtype = operands.front()->dtype;
  for (const Term& operand : operands) dtype = promoted(dtype, operand->dtype);
  if (row.signature == Signature::Bits && is_float(dtype))
    throw UserError(concat(row.name, " takes integers or booleans, not ", dtype, "."));
  if (row.signature == Signature::Float && !is_float(dtype)) return DType::Float32;
  if (is_float8(dtype) && row.signature != Signature::Select) return DType::Float32;
  const bool counts = row.op == ScalarOp::Add || row.op == ScalarOp::Sub || row.op == ScalarOp::Neg;
  return counts && dtype == DType::Bool ? DType::Int32 : dtype;  // As Python's booleans do.
}

bool is_index(DType dtype) { return dtype == DType::Int32 || dtype == DType::Int64; }

std::optional<Expr> power_of_two(const Expr& exponent) {
  const auto bits = exponent.as_constant();
  if (!bits || *bits < 0 || *bits > 30) return std::nullopt;
  return std::int64_t{1} << *bits;
}

std::optional<Expr> logic(ScalarOp op, std::span<const Expr> x) {
  switch (op) {
    case ScalarOp::And: return x[0] * x[1];
    case ScalarOp::Or: return max(x[0], x[1]);
    case ScalarOp::Not: return at_most(x[0], 0);
    default: return std::nullopt;
  }
}

std::optional<Expr> arithmetic(ScalarOp op, std::span<const Expr> x) {
  const auto divides = [&] { return x[1] != 0; };
  const auto rounds_down = [&] {
    return divides() && provably_nonnegative(x[0]) && provably_nonnegative(x[1]);
  };
  const auto only_if = [](bool holds, const auto& result) {
    return holds ? std::optional<Expr>(result()) : std::nullopt;
  };
  switch (op) {
    case ScalarOp::Add: return x[0] + x[1];
    case ScalarOp::Sub: return x[0] - x[1];
    case ScalarOp::Mul: return x[0] * x[1];
    case ScalarOp::Neg: return -x[0];
    case ScalarOp::FloorDiv: return only_if(divides(), [&] { return x[0] / x[1]; });
    case ScalarOp::Remainder: return only_if(divides(), [&] { return x[0] % x[1]; });
    case ScalarOp::TruncDiv: return only_if(rounds_down(), [&] { return x[0] / x[1]; });
    case ScalarOp::Fmod: return only_if(rounds_down(), [&] { return x[0] % x[1]; });
    case ScalarOp::Maximum: return max(x[0], x[1]);
    case ScalarOp::Minimum: return min(x[0], x[1]);
    case ScalarOp::Equal: return equal(x[0], x[1]);
    case ScalarOp::NotEqual: return max(less(x[0], x[1]), less(x[1], x[0]));
    case ScalarOp::Less: return less(x[0], x[1]);
    case ScalarOp::LessEqual: return at_most(x[0], x[1]);
    case ScalarOp::Greater: return less(x[1], x[0]);
    case ScalarOp::GreaterEqual: return at_most(x[1], x[0]);
    case ScalarOp::ShiftLeft:
      return only_if(power_of_two(x[1]).has_value(), [&] { return x[0] * *power_of_two(x[1]); });
    case ScalarOp::ShiftRight:
      return only_if(power_of_two(x[1]).has_value(), [&] { return x[0] / *power_of_two(x[1]); });
    case ScalarOp::And: {
      const std::int64_t mask = x[1].as_constant().value_or(-1);
      return only_if(mask >= 0 && mask < (1 << 30) && (mask & (mask + 1)) == 0,
                     [&] { return x[0] % (mask + 1); });
    }
    default: return std::nullopt;
  }
}

}  // namespace

DType promoted(DType a, DType b) {
  if (a == b) return a;
  if (is_float8(a)) return promoted(DType::Float32, b);
  if (is_float8(b)) return promoted(a, DType::Float32);
  if (is_float(a) != is_float(b)) return is_float(a) ? a : b;
  if (is_float(a)) return size_of(a) == size_of(b) ? DType::Float32 : size_of(a) > size_of(b) ? a : b;
  if (fits_in(a, b) || fits_in(b, a)) return fits_in(a, b) ? b : a;
  return signed_integer(2 * size_of(is_unsigned(a) ? a : b));
}

Term constant(Scalar value) {
  const auto* integer = std::get_if<std::int64_t>(&value);
  if (integer == nullptr) return constant(value, DType::Float32);
  return constant(value, *integer == wrapped(*integer, DType::Int32) ? DType::Int32 : DType::Int64);
}

Term constant(Scalar value, DType dtype) {
  const auto* integer = std::get_if<std::int64_t>(&value);
  if (integer == nullptr && !is_float(dtype)) return cast(constant(value, DType::Float64), dtype);
  if (integer != nullptr)
    value = is_float(dtype) ? Scalar(static_cast<double>(*integer)) : Scalar(wrapped(*integer, dtype));
  return make({.kind = TermKind::Constant, .dtype = dtype, .value = value});
}

Term size(Expr value, DType dtype) {
  if (const auto known = value.as_constant())
    return dtype == DType::Int32 ? constant(*known) : constant(*known, dtype);
  return make({.kind = TermKind::Size, .dtype = dtype, .size = std::move(value)});
}

Term host_scalar(int position, DType dtype) {
  return make({.kind = TermKind::HostScalar, .dtype = dtype, .id = position});
}
Term read(VariableId id, DType dtype) {
  return make({.kind = TermKind::Variable, .dtype = dtype, .id = static_cast<int>(id)});
}
Term block_index(int axis) { return make({.kind = TermKind::BlockIndex, .id = axis}); }
Term thread_index(int axis) { return make({.kind = TermKind::ThreadIndex, .id = axis}); }

Term load(BufferId id, const Buffer& buffer, std::vector<Term> indices) {
  if (indices.size() != buffer.shape.size()) {
    throw UserError(concat("'", buffer.name, "' has ", buffer.shape.size(), " axes, but is given ",
                           indices.size(), " indices."));
  }
  for (const Term& index : indices) {
    if (is_float(index->dtype))
      throw UserError(
          concat("an index of '", buffer.name, "' is ", index->dtype, ". Cast it to an integer."));
  }
  return make({.kind = TermKind::Load,
               .dtype = buffer.dtype,
               .operands = std::move(indices),
               .id = static_cast<int>(id)});
}

Term cast(Term value, DType dtype) {
  if (value->dtype == dtype) return value;
  // A constant is not rounded until it is emitted, and a cast to an 8-bit float may saturate.
  const bool folds =
      !is_float8(dtype) && (!is_float(value->dtype) || (is_float(dtype) && size_of(value->dtype) >= 4));
  if (value->kind == TermKind::Constant && folds) return constant(value->value, dtype);
  return make({.kind = TermKind::Cast, .dtype = dtype, .operands = {std::move(value)}});
}

Term reinterpret(Term value, DType dtype) {
  if (size_of(value->dtype) != size_of(dtype))
    throw UserError(concat(value->dtype, " cannot be reinterpreted as ", dtype, ", which has another size."));
  if (value->dtype == dtype) return value;
  return make({.kind = TermKind::Reinterpret, .dtype = dtype, .operands = {std::move(value)}});
}

Term shuffle(Lane lane, Term value, Term which) {
  const DType dtype = value->dtype;
  return make({.kind = TermKind::Shuffle,
               .dtype = dtype,
               .operands = {std::move(value), cast(std::move(which), DType::Int32)},
               .id = static_cast<int>(lane)});
}

Term apply(ScalarOp op, std::vector<Term> operands) {
  const ScalarOpTraits& row = traits(op);
  if (std::ssize(operands) != row.arity)
    throw UserError(concat(row.name, " takes ", row.arity, " operands, not ", operands.size(), "."));
  const bool selects = row.signature == Signature::Select;
  if (selects) operands[0] = cast(operands[0], DType::Bool);
  const std::span<Term> alike = std::span(operands).subspan(selects ? 1 : 0);
  const DType dtype = operand_dtype(row, alike);
  for (Term& operand : alike) operand = cast(operand, dtype);
  return make({.kind = TermKind::Apply,
               .dtype = row.signature == Signature::Predicate ? DType::Bool : dtype,
               .operands = std::move(operands),
               .op = op});
}

ScalarOp operator_of(Combiner combiner, bool skips_nan) {
  switch (combiner) {
    case Combiner::Max:
    case Combiner::AbsMax: return skips_nan ? ScalarOp::Fmax : ScalarOp::Maximum;
    case Combiner::Min: return skips_nan ? ScalarOp::Fmin : ScalarOp::Minimum;
    case Combiner::And: return ScalarOp::And;
    case Combiner::Or: return ScalarOp::Or;
    case Combiner::Xor: return ScalarOp::Xor;
    default: return ScalarOp::Add;
  }
}

Region whole(BufferId id, const Buffer& buffer) {
  Region region{id, {}};
  for (const Expr& extent : buffer.shape) region.slices.push_back({integer(0), size(extent)});
  return region;
}

std::optional<std::int64_t> fixed_value(const Term& term) {
  if (!term || term->kind != TermKind::Constant || is_float(term->dtype)) return std::nullopt;
  return std::get<std::int64_t>(term->value);
}

bool same(const Term& a, const Term& b) {
  return a == b ||
         (a->kind == b->kind && a->dtype == b->dtype && a->op == b->op && a->id == b->id &&
          a->value == b->value && a->size == b->size && std::ranges::equal(a->operands, b->operands, same));
}

bool any_part(const Term& term, const std::function<bool(const Term&)>& holds) {
  return holds(term) ||
         std::ranges::any_of(term->operands, [&](const Term& part) { return any_part(part, holds); });
}

bool has_part(const Term& term, TermKind kind) {
  return any_part(term, [&](const Term& part) { return part->kind == kind; });
}

bool reads(const Term& term, VariableId variable) {
  return any_part(term, [&](const Term& part) {
    return part->kind == TermKind::Variable && variable_of(part) == variable;
  });
}

bool is_lazy(const Term& term) {
  const bool is_logic = term->dtype == DType::Bool && (term->op == ScalarOp::And || term->op == ScalarOp::Or);
  return term->kind == TermKind::Apply && (term->op == ScalarOp::Where || is_logic);
}

Term with_operands(const Term& term, std::vector<Term> operands) {
  if (operands == term->operands) return term;
  TermNode node = *term;
  node.operands = std::move(operands);
  return make(std::move(node));
}

Term transform(const Term& term, const TermChange& change) {
  std::vector<Term> operands = term->operands;
  for (Term& operand : operands) operand = transform(operand, change);
  return change(with_operands(term, std::move(operands)));
}

std::optional<Expr> as_expr(const Term& term, const OtherTerms& other) {
  if (is_float(term->dtype)) return std::nullopt;
  if (term->kind == TermKind::Constant) return std::get<std::int64_t>(term->value);
  if (term->kind == TermKind::Size) return term->size;
  const auto all_operands = [&](const auto& holds) {
    return std::ranges::all_of(term->operands, [&](const Term& operand) { return holds(operand->dtype); });
  };
  if (term->kind == TermKind::Cast && is_index(term->dtype) &&
      all_operands([&](DType from) { return !is_float(from) && fits_in(from, term->dtype); }))
    return as_expr(term->operands[0], other);
  const bool is_logic = all_operands([](DType dtype) { return dtype == DType::Bool; });
  if (term->kind == TermKind::Apply && (is_logic || all_operands(is_index))) {
    std::vector<Expr> operands;
    for (const Term& operand : term->operands) {
      if (auto known = as_expr(operand, other)) operands.push_back(std::move(*known));
    }
    if (operands.size() == term->operands.size()) {
      if (auto result = is_logic ? logic(term->op, operands) : arithmetic(term->op, operands)) return result;
    }
  }
  return other ? other(term) : std::nullopt;
}

Expr datum_for(const Term& term, std::vector<Term>& known) {
  const auto id =
      std::ranges::find_if(known, [&](const Term& seen) { return same(seen, term); }) - known.begin();
  if (id == std::ssize(known)) known.push_back(term);
  return variable({Role::Datum, static_cast<int>(id)});
}

}  // namespace warpweld::tile
