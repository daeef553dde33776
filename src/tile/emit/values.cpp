// The values of terms.
#include "base/error.h"
#include "kernel/device_names.h"
#include "tile/emit/emitter.h"

namespace warpweld::tile {
namespace {

constexpr DeviceName flushed_exp2{"math.cuh", "flushed_exp2"};
constexpr DeviceName reinterpret_bits{"tile/scalars.cuh", "reinterpret"};
constexpr DeviceName saturated_e5m2{"tile/scalars.cuh", "saturated_e5m2"};
constexpr DeviceName from_lane{"tile/scalars.cuh", "from_lane"};

constexpr std::string_view lane_names[] = {"Lane::Numbered", "Lane::Xor", "Lane::Down", "Lane::Up"};

Value load(Emitter& e, const Term& term) {
  const BufferId buffer = buffer_of(term);
  const std::vector<Expr> point = e.indices.of(term->operands);
  if (const auto early = e.loaded.find({buffer, point}); early != e.loaded.end()) return early->second;
  Value value = e.element(buffer, point);
  if (!e.draft.in_memory(buffer)) return value;
  if (is_narrow_float(term->dtype)) value = e.b.function(cuh::widen)({value});
  const Expr inside = e.is_inside(buffer, point);
  return inside == 1 ? value : select(e.b.condition(inside), value, literal(std::int64_t{0}, term->dtype));
}

std::optional<Value> approximation(Emitter& e, const Term& term) {
  using enum ScalarOp;
  const std::vector<Term>& x = term->operands;
  const auto is_product = [](const Term& part) { return part->kind == TermKind::Apply && part->op == Mul; };
  const auto fused = [&](const Term& product, bool negates_product, const Value& addend) {
    const Value factor = e.value(product->operands[0]);
    return e.b.apply(Fma, DType::Float32,
                     {negates_product ? prefix("-", factor) : factor, e.value(product->operands[1]), addend});
  };
  switch (term->op) {
    case Exp2: return e.b.function(flushed_exp2)({e.value(x[0])});
    case Exp: return e.b.apply(FastExp, DType::Float32, {e.value(x[0])});
    case Div: return e.b.apply(FastDiv, DType::Float32, {e.value(x[0]), e.value(x[1])});
    case Add:
    case Sub:
      if (is_product(x[0]))
        return fused(x[0], false, term->op == Sub ? prefix("-", e.value(x[1])) : e.value(x[1]));
      if (is_product(x[1])) return fused(x[1], term->op == Sub, e.value(x[0]));
      return {};
    default: return {};
  }
}

Value apply_operator(Emitter& e, const Term& term) {
  using enum ScalarOp;
  const std::vector<Term>& x = term->operands;
  const DType dtype = computed_as(x.back()->dtype);
  if (term->op == Where) {
    if (const auto known = e.indices.exactly(x[0]); known && known->as_constant())
      return e.value(x[*known != 0 ? 1 : 2]);
  }
  if (dtype == DType::Bool && (term->op == And || term->op == Or))
    return infix(e.value(x[0]), term->op == And ? "&&" : "||", e.value(x[1]));
  if (e.draft.function.fast_math && dtype == DType::Float32) {
    if (auto value = approximation(e, term)) return *std::move(value);
  }
  std::vector<Value> operands;
  for (const Term& operand : x) operands.push_back(e.value(operand));
  Value result = e.b.apply(term->op, dtype, std::move(operands));
  if (is_float(term->dtype) || traits(term->op).signature == Signature::Predicate) return result;
  return size_of(dtype) < 4 ? word(type_of(dtype))({result}) : result;  // C++ has widened it.
}

// The term's value, but for its last rounding if it is a narrow float.
Value compute(Emitter& e, const Term& term) {
  KernelBuilder& b = e.b;
  if (term->dtype == DType::Bool || term->dtype == DType::Int32 || term->dtype == DType::Int64) {
    if (const auto known = e.indices.exactly(term); known && term->kind != TermKind::Constant)
      return term->dtype == DType::Bool && term->kind != TermKind::Size
                 ? b.condition(e.in_kernel(*known))
                 : b.integer(e.in_kernel(*known), term->dtype);
  }
  const auto operand = [&](std::size_t i) { return e.value(term->operands[i]); };
  switch (term->kind) {
    case TermKind::Constant: return literal(term->value, term->dtype);
    case TermKind::Size: return b.cast(b.integer(term->size, DType::Int64), term->dtype);
    case TermKind::HostScalar: return b.host_scalar(term->id, computed_as(term->dtype));
    case TermKind::Variable:
      if (const auto known = e.variables.find(variable_of(term)); known != e.variables.end())
        return known->second;
      return b.cast(b.integer(e.axes.at(counter_axis(variable_of(term)))), term->dtype);
    case TermKind::Load: return load(e, term);
    case TermKind::Apply: return apply_operator(e, term);
    case TermKind::Cast:
      return computed_as(term->operands[0]->dtype) == computed_as(term->dtype)
                 ? operand(0)
                 : e.convert(operand(0), computed_as(term->dtype));
    case TermKind::Reinterpret:
      return b.function(reinterpret_bits, type_of(term->dtype),
                        type_of(term->operands[0]->dtype))({operand(0)});
    case TermKind::Shuffle: return b.function(from_lane, lane_names[term->id])({operand(0), operand(1)});
    default: throw InternalError("a term of a tile kernel has no value");
  }
}

bool needs_rounding(const Emitter& e, const Term& term) {
  if (!is_narrow_float(term->dtype)) return false;
  switch (term->kind) {
    case TermKind::Constant: return std::get<double>(term->value) != 0;
    case TermKind::Load: return e.unrounded_fragments.contains(buffer_of(term));
    case TermKind::Apply:
      return term->op != ScalarOp::Where && term->op != ScalarOp::Maximum && term->op != ScalarOp::Minimum;
    default: return term->kind == TermKind::Cast || term->kind == TermKind::HostScalar;
  }
}

}  // namespace

Value Emitter::value(const Term& term) {
  const Value result = compute(*this, term);
  return needs_rounding(*this, term) ? b.cast(result, term->dtype) : result;
}

Value Emitter::convert(const Value& value, DType dtype) {
  if (dtype == DType::Float8E5M2 && draft.function.rules.saturates_e5m2)
    return b.function(saturated_e5m2)({b.cast(value, DType::Float32)});
  return b.cast(value, dtype);
}

Value Emitter::condition(const Term& term) {
  return term->dtype == DType::Bool ? value(term) : b.cast(value(term), DType::Bool);
}

void Emitter::when(const Term& holds, const KernelBuilder::Body& then, const KernelBuilder::Body& otherwise) {
  if (!holds) return then();
  const std::optional<Expr> known = holds->dtype == DType::Bool ? indices.exactly(holds) : std::nullopt;
  if (known) return b.when(in_kernel(*known), then, otherwise);
  b.when(condition(holds), then, otherwise);
}

Value Emitter::unrounded(const Term& term, DType dtype) {
  if (term->dtype == dtype) return compute(*this, term);
  if (term->kind == TermKind::Constant && !is_float(term->dtype)) return compute(*this, cast(term, dtype));
  return computed_as(term->dtype) == computed_as(dtype) ? value(term)
                                                        : convert(value(term), computed_as(dtype));
}

}  // namespace warpweld::tile
