// The part of Evaluator that computes two lanes of 16-bit floats in each instruction. Where eager rounds a
// sum or a product of such values to their dtype, that gives its bits at a quarter of the cost.
#include "schedule/emit/pairs.h"

#include <algorithm>

#include "kernel/device_names.h"
#include "schedule/emit/evaluator.h"

namespace warpweld {
namespace {

constexpr DeviceName by_pairs{"pairs.cuh", "by_pairs"};
constexpr DeviceName repeated{"pairs.cuh", "repeated"};
constexpr DeviceName choose_pack{"pairs.cuh", "choose_pack"};
constexpr DeviceName negated{"pairs.cuh", "negated"};

constexpr int fewest_roundings_that_pay = 5;

bool does(const Term& term, ScalarOp op) {
  return term.as<term::Elementwise>() != nullptr && term.as<term::Elementwise>()->op == op;
}

bool is_exact(const Segment& segment, TermId id, DType dtype, int depth);

// Whether it negates or chooses among exact values, as the turn of a rotary embedding does.
bool keeps_exact(const Segment& segment, const Term& term, DType dtype, int depth = 3) {
  const auto is_kept = [&](TermId operand) { return is_exact(segment, operand, dtype, depth - 1); };
  if (depth == 0 || computed_as(term.dtype) != DType::Float32) return false;
  if (does(term, ScalarOp::Neg)) return is_kept(term.operands[0]);
  return does(term, ScalarOp::Where) && is_kept(term.operands[1]) && is_kept(term.operands[2]);
}

bool is_exact(const Segment& segment, TermId id, DType dtype, int depth = 3) {
  const Term& term = segment[before_widening(segment, id)];
  const auto* constant = term.as<term::Constant>();
  if (constant == nullptr) return term.dtype == dtype || keeps_exact(segment, term, dtype, depth);
  const Scalar value = value_of(*constant, term.dtype);
  return value_of(make_constant(value, dtype), dtype) == value;
}

}  // namespace

TermId before_widening(const Segment& segment, TermId id) {
  const Term& term = segment[id];
  const bool widens = term.as<term::Cast>() != nullptr && term.dtype == DType::Float32 &&
                      is_narrow_float(segment[term.operands.front()].dtype);
  return widens ? term.operands.front() : id;
}

std::optional<DeviceName> pair_function(ScalarOp op) {
  switch (op) {
    case ScalarOp::Add: return DeviceName{"pairs.cuh", "add_pairs"};
    case ScalarOp::Sub: return DeviceName{"pairs.cuh", "sub_pairs"};
    case ScalarOp::Mul: return DeviceName{"pairs.cuh", "mul_pairs"};
    default: return {};
  }
}

bool is_computed_by_pairs(const Segment& segment, TermId id) {
  const Term& rounding = segment[id];
  if (rounding.as<term::Cast>() == nullptr || !is_narrow_float(rounding.dtype)) return false;
  const Term& exact = segment[rounding.operands.front()];
  const auto* elementwise = exact.as<term::Elementwise>();
  return elementwise != nullptr && exact.dtype == DType::Float32 && pair_function(elementwise->op) &&
         std::ranges::all_of(exact.operands,
                             [&](TermId operand) { return is_exact(segment, operand, rounding.dtype); });
}

bool rounds_often(const Segment& segment) {
  const auto is_paired = [&](TermId id) {
    return segment[id].axes == segment.all() && is_computed_by_pairs(segment, id);
  };
  const int fewest = segment.find<term::Checked>().empty() ? fewest_roundings_that_pay : 1;
  return std::ranges::count_if(segment.find<term::Cast>(), is_paired) >= fewest;
}

void Evaluator::bind_pack(TermId id, const Value& pack, const Expr& lane) {
  bind(id, pack[b().integer(lane)]);
  packs_.emplace(id, pack);
}

void Evaluator::bind_like(const Evaluator& other, TermId id) {
  bind(id, other[id]);
  if (other.packs_.contains(id)) packs_.emplace(id, other.packs_.at(id));
}

std::optional<Value> Evaluator::pack_of_choice(const Term& term, DType dtype, const Place& place) {
  if (!keeps_exact(segment(), term, dtype)) return {};
  const auto operand = [&](int k) {
    return pack_of(before_widening(segment(), term.operands[k]), dtype, place);
  };
  if (does(term, ScalarOp::Neg)) return b().function(negated)({operand(0)});
  const Term& condition = segment()[term.operands[0]];
  if (condition.as<term::Index>() == nullptr || !condition.inputs.empty()) return {};
  const Expr holds = at(place, condition.as<term::Index>()->value);
  if (place.varies_by_lane(holds)) return {};
  const Value chosen = operand(1), otherwise = operand(2);
  return b().function(choose_pack)({b().condition(holds), chosen, otherwise});
}

Value Evaluator::pack_of(TermId id, DType dtype, const Place& place) {
  if (const auto known = packs_.find(id); known != packs_.end()) return known->second;
  if (!segment()[id].axes.meets(place.lane_axes()))
    return b().function(repeated, type_of(dtype), place.width())({(*this)[id]});
  if (const std::optional<Value> pack = pack_of_choice(segment()[id], dtype, place)) return *pack;
  const TermId source = knows(id) ? id : before_rounding(id, dtype);
  const Value values = b().array("values", "float", {place.width()});
  b().unroll(place.lane, [&] {
    Evaluator lane = *this;
    for (const TermId needed : missing({source})) lane.emit(needed, place);
    b().assign(values[b().integer(place.lane)], lane[source]);
  });
  bind_pack(id, b().constant("pairs", "auto", b().function(cuh::pack, type_of(dtype))({values})), place.lane);
  return packs_.at(id);
}

void Evaluator::compute_pairs(const std::vector<TermId>& roots, const Place& place) {
  for (const TermId id : missing(roots)) {
    const Term& term = segment()[id];
    if (!term.axes.meets(place.lane_axes()) || !is_computed_by_pairs(segment(), id)) continue;
    const Term& exact = segment()[term.operands.front()];
    std::vector<Value> operands;
    for (const TermId operand : exact.operands)
      operands.push_back(pack_of(before_widening(segment(), operand), term.dtype, place));
    const std::string function =
        b().use(pair_function(exact.as<term::Elementwise>()->op).value(), type_of(term.dtype));
    bind_pack(id, b().constant("pairs", "auto", b().function(by_pairs, function)(operands)), place.lane);
  }
}

}  // namespace warpweld
