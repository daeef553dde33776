// Values and addresses.
#include <algorithm>

#include "base/error.h"
#include "tile/emit/emitter.h"
#include "tile/terms.h"

namespace warpweld::tile {
namespace {

constexpr DeviceName widen{"types.cuh", "widen"};
constexpr DeviceName opaque{"pack.cuh", "opaque"};
constexpr DeviceName flushed_exp2{"math.cuh", "flushed_exp2"};
constexpr DeviceName reinterpret_bits{"tile/scalars.cuh", "reinterpret"};
constexpr DeviceName from_lane{"tile/scalars.cuh", "from_lane"};
constexpr DeviceName swizzled{"tile/scalars.cuh", "swizzled"};

constexpr std::string_view lane_names[] = {"Lane::Numbered", "Lane::Xor", "Lane::Down", "Lane::Up"};

Expr bind(Emitter& e, const Expr& index, bool in_first_thread) {
  return substitute(index, [&](const warpweld::Variable& v) -> std::optional<Expr> {
    if (v.role == Role::Axis)
      return (in_first_thread && e.first_thread_axes.contains(v.id) ? e.first_thread_axes : e.axes).at(v.id);
    if (v.role != Role::Datum) return {};
    const Term term = e.indices.datum(v.id);
    const Value value = e.value(term);
    return e.b.as_index(term->dtype == e.b.index_dtype() ? value : word(e.b.index_type())({value}), {}, {});
  });
}

Value load(Emitter& e, const Term& term) {
  const BufferId buffer = buffer_of(term);
  const std::vector<Expr> point = e.indices.of(term->operands);
  if (const auto early = e.loaded.find({buffer, point}); early != e.loaded.end()) return early->second;
  Value value = e.element(buffer, point);
  if (!e.draft.in_memory(buffer)) return value;
  if (is_narrow_float(term->dtype)) value = e.b.function(widen)({value});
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
  const bool selects = term->op == Where || term->op == Maximum || term->op == Minimum || term->op == Abs;
  if (selects && dtype != DType::Bool && dtype != DType::Int64) return e.b.function(opaque)({result});
  return size_of(dtype) < 4 ? word(type_of(dtype))({result}) : result;  // C++ has widened it.
}

// The term's value, but for its last rounding if it is a narrow float.
Value compute(Emitter& e, const Term& term) {
  KernelBuilder& b = e.b;
  if (term->dtype == DType::Bool || term->dtype == DType::Int32 || term->dtype == DType::Int64) {
    if (const auto known = e.indices.exactly(term); known && term->kind != TermKind::Constant)
      return term->dtype == DType::Bool && term->kind != TermKind::Size
                 ? b.condition(e.bound(*known))
                 : b.integer(e.bound(*known), term->dtype);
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
                 : b.cast(operand(0), computed_as(term->dtype));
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

Expr Emitter::bound(const Expr& e) { return bind(*this, e, false); }

std::vector<Expr> Emitter::bound(std::span<const Expr> all) {
  std::vector<Expr> result;
  for (const Expr& e : all) result.push_back(bound(e));
  return result;
}

Value Emitter::value(const Term& term) {
  const Value result = compute(*this, term);
  return needs_rounding(*this, term) ? b.cast(result, term->dtype) : result;
}

Value Emitter::condition(const Term& term) {
  return term->dtype == DType::Bool ? value(term) : b.cast(value(term), DType::Bool);
}

void Emitter::when(const Term& holds, const KernelBuilder::Body& then, const KernelBuilder::Body& otherwise) {
  if (!holds) return then();
  const std::optional<Expr> known = holds->dtype == DType::Bool ? indices.exactly(holds) : std::nullopt;
  if (known) return b.when(bound(*known), then, otherwise);
  b.when(condition(holds), then, otherwise);
}

Value Emitter::unrounded(const Term& term, DType dtype) {
  if (term->dtype == dtype) return compute(*this, term);
  if (term->kind == TermKind::Constant && !is_float(term->dtype)) return compute(*this, cast(term, dtype));
  return computed_as(term->dtype) == computed_as(dtype) ? value(term)
                                                        : b.cast(value(term), computed_as(dtype));
}

Expr Emitter::is_inside(BufferId buffer, std::span<const Expr> point) {
  Expr inside = 1;
  for (std::size_t axis = 0; draft[buffer].scope == Scope::Global && axis < point.size(); ++axis)
    inside *= within(point[axis], 0, draft[buffer].shape[axis]);
  return bound(inside);
}

Value Emitter::element(BufferId buffer, std::span<const Expr> point) {
  const Value& array = buffers.at(buffer);
  if (draft[buffer].scope != Scope::Fragment)
    return point.empty() && !draft.in_memory(buffer) ? array : array[offset(buffer, bound(point))];
  std::vector<Expr> place;
  for (const Expr& index : point) place.push_back(bind(*this, index, true));
  return array[b.integer(slot_of(draft.layouts.at(buffer), place))];
}

Expr Emitter::unswizzled_offset(BufferId tile, std::span<const Expr> point) const {
  const SharedLayout& layout = draft.shared.at(tile);
  const std::size_t rank = point.size();
  Expr matrix = 0;
  for (std::size_t axis = 0; axis + 2 < rank; ++axis) matrix = matrix * draft[tile].shape[axis] + point[axis];
  const Expr row = rank > 1 ? point[rank - 2] : 0, column = rank > 0 ? point[rank - 1] : 0;
  const Expr panel = layout.panels() == 1 ? 0 : column / layout.panel_columns;
  const Expr within_panel = layout.panels() == 1 ? column : column % layout.panel_columns;
  const Expr stage = stages.contains(tile) ? stages.at(tile) : 0;
  return stage * layout.stage_elements + (matrix * layout.panels() + panel) * layout.panel_elements +
         row * layout.panel_columns + within_panel;
}

Value Emitter::offset(BufferId id, std::span<const Expr> point) {
  const Buffer& buffer = draft[id];
  if (buffer.scope != Scope::Shared) {
    Expr total = 0;
    for (std::size_t axis = 0; axis < point.size(); ++axis)
      total = buffer.scope == Scope::Global ? total + point[axis] * buffer.strides[axis]
                                            : total * buffer.shape[axis] + point[axis];
    return b.integer(total);
  }
  const SharedLayout& layout = draft.shared.at(id);
  if (layout.swizzle_bytes == 0) return int32(unswizzled_offset(id, point));
  // The pattern repeats every eight rows. What lies outside it can become part of an instruction.
  std::vector<Expr> corner(point.begin(), point.end());
  Expr &row = corner[corner.size() - 2], &column = corner.back();
  const Expr inside = row % 8 * layout.panel_columns + column % layout.panel_columns;
  row = row / 8 * 8;
  column = column / layout.panel_columns * layout.panel_columns;
  return infix(b.function(swizzled, size_of(buffer.dtype), layout.swizzle_bytes)({int32(inside)}), "+",
               int32(unswizzled_offset(id, corner)));
}

Value Emitter::address(BufferId buffer, std::span<const Expr> point) {
  return infix(buffers.at(buffer), "+", offset(buffer, point));
}

}  // namespace warpweld::tile
