// The part of Evaluator that orders terms and emits their arithmetic.
#include "schedule/emit/evaluator.h"

#include <algorithm>

#include "base/overloaded.h"
#include "kernel/device_names.h"
#include "schedule/access.h"
#include "schedule/emit/arithmetic.h"

namespace warpweld {
namespace {

constexpr DeviceName lane_at{"pack.cuh", "lane_at"};

DeviceName atomic_for(Scattering scattering) {
  if (scattering == Scattering::Product) return {"atomics.cuh", "scatter_product"};
  return {"atomics.cuh", scattering == Scattering::Sum ? "scatter_sum" : "scatter_max"};
}

}  // namespace

TermId Evaluator::before_rounding(TermId id, DType dtype) const {
  const Term& term = segment()[id];
  const bool only_rounds = term.as<term::Cast>() != nullptr && is_narrow_float(dtype) &&
                           term.dtype == dtype &&
                           computed_as(segment()[term.operands.front()].dtype) == DType::Float32;
  return only_rounds && !packs_.contains(id) ? term.operands.front() : id;
}

std::vector<TermId> Evaluator::Work::all_roots() const {
  std::vector<TermId> all = roots;
  for (const Store& store : stores) all.push_back(store.value);
  return all;
}

std::vector<TermId> Evaluator::missing(const std::vector<TermId>& roots) const {
  return needed_for(segment(), roots, [&](TermId id) { return knows(id); });
}

Expr Evaluator::at(const Place& place, const Expr& e) {
  return substitute(e, [&](const Variable& v) -> std::optional<Expr> {
    if (v.role == Role::Datum) return b().as_index((*this)[static_cast<TermId>(v.id)], v.lowest, v.highest);
    return v.role == Role::Axis ? std::optional(place.coordinates[v.id]) : std::nullopt;
  });
}

// An iota may count far beyond any offset.
Value Evaluator::index_value(const Term& term, const Expr& value) {
  if (term.dtype == DType::Bool) return b().condition(value);
  if (on_host(value)) return b().integer(value, DType::Int64);
  const Expr& of_axes = term.as<term::Index>()->value;
  const std::optional<Expr> low = lowest(of_axes), high = highest(of_axes);
  constexpr std::int64_t limit = 1 << 30;
  bool is_plain = true;  // No step on the way to the value is larger than its bounds.
  for (const Monomial& monomial : of_axes.monomials())
    is_plain &= monomial.factors.back()->kind == AtomKind::Variable;
  const bool is_small =
      is_plain && low && high && emitter_->facts.holds(less(-limit, *low) * less(*high, limit));
  return b().integer(value, is_small ? b().index_dtype() : DType::Int64);
}

// The high or the low bits of an iota, as index arithmetic: it sees that the lanes of a vector share the high
// ones.
std::optional<Expr> Evaluator::bits_of_index(const Term& term, ScalarOp op, const Place& place) {
  if ((op != ScalarOp::ShiftRight && op != ScalarOp::And) || term.dtype != DType::Int64) return {};
  const auto* index = segment()[term.operands[0]].as<term::Index>();
  const auto* constant = segment()[term.operands[1]].as<term::Constant>();
  if (index == nullptr || constant == nullptr || constant->bits < 0 || constant->bits > 15) return {};
  if (op == ScalarOp::ShiftRight) return at(place, index->value) / (1 << constant->bits);
  const std::int64_t modulus = constant->bits + 1;
  return (modulus & constant->bits) == 0 ? std::optional(at(place, index->value) % modulus) : std::nullopt;
}

// Whether a lane's position is one number for all lanes, as a target is among classes. To find that number's
// lane once takes a third of the instructions that 64 bits take in each.
std::optional<Value> Evaluator::compare_with_lane(const Term& term, ScalarOp op, const Place& place) {
  if (op != ScalarOp::Equal || place.width() < 4) return {};
  for (const int side : {0, 1}) {
    const Term &own = segment()[term.operands[side]], &other = segment()[term.operands[1 - side]];
    const auto* index = own.as<term::Index>();
    if (index == nullptr || own.dtype != DType::Int64 || !own.inputs.empty() ||
        other.axes.meets(place.lane_axes()))
      continue;
    const Expr position = at(place, index->value), first = place.at_lane(position, 0);
    if (position != first + place.lane) continue;
    const Value lane = b().function(lane_at)({(*this)[term.operands[1 - side]], index_value(own, first)});
    return infix(lane, "==", b().integer(place.lane, DType::Int32));
  }
  return {};
}

Value Evaluator::compute(const Term& term, const Place& place) {
  std::vector<Value> operands;
  for (const TermId operand : term.operands) operands.push_back((*this)[operand]);
  const auto arithmetic = [&] { return emit_arithmetic(b(), segment(), term, operands); };
  return std::visit(
      Overloaded{
          [&](const term::Index& op) { return index_value(term, at(place, op.value)); },
          [&](const term::Load& op) {
            const Location location = locate(op.buffer, term.dtype, op.offset, place);
            return load_element(location.base, location.offset, term.dtype,
                                lane_is_live(place, at(place, op.condition)));
          },
          [&](const term::Checked& op) {
            return b().function(cuh::checked, b().index_type(), op.wraps_negative ? "true" : "false")(
                {operands.front(), b().integer(op.extent), lane_is_live(place, at(place, op.condition))});
          },
          [&](const term::Elementwise& op) {
            if (const std::optional<Value> is_lane = compare_with_lane(term, op.op, place)) return *is_lane;
            const std::optional<Expr> bits = bits_of_index(term, op.op, place);
            return bits ? index_value(segment()[term.operands[0]], *bits) : arithmetic();
          },
          [&](const auto&) { return arithmetic(); },
      },
      term.op);
}

void Evaluator::emit(TermId id, const Place& place) {
  const Term& term = segment()[id];
  const Value value = compute(term, place);
  const bool needs_no_name = term.as<term::Constant>() != nullptr || term.as<term::HostScalar>() != nullptr ||
                             term.as<term::AfterChecks>() != nullptr;
  const Type type = term.as<term::Checked>() != nullptr ? b().index_type() : type_of(computed_as(term.dtype));
  bind(id, needs_no_name ? value : b().constant("t", type, value));
}

// Emits what is the same in all lanes, and the vector loads.
void Evaluator::prepare(const std::vector<TermId>& roots, const Place& place) {
  const Axes lane_axes = place.lane_axes();
  std::vector<TermId> scattered;
  for (const TermId id : missing(roots)) {
    if (!segment()[id].axes.meets(lane_axes)) {
      emit(id, {place.coordinates, 0, place.exists});
    } else if (locate_vector(id, place)) {
      fetch({id}, place, 0, segment()[id].axes != segment().all());
    } else if (is_settled_load(id, place)) {
      scattered.push_back(id);
    }
  }
  load_from_shared_vectors(scattered, place);
}

void Evaluator::hoist(const std::vector<TermId>& roots, const Place& place, Axes varying) {
  std::set<TermId> frontier(roots.begin(), roots.end());
  for (const TermId id : missing(roots)) {
    if (segment()[id].axes.meets(varying))
      frontier.insert(segment()[id].inputs.begin(), segment()[id].inputs.end());
  }
  std::erase_if(frontier, [&](TermId id) { return knows(id) || segment()[id].axes.meets(varying); });
  const std::vector<TermId> wanted(frontier.begin(), frontier.end());
  prepare(wanted, place);

  std::map<TermId, Value> lanes;
  for (const TermId id : wanted) {
    if (knows(id)) continue;
    const Type type = segment()[id].as<term::Checked>() != nullptr
                          ? b().index_type()
                          : type_of(computed_as(segment()[id].dtype));
    lanes.emplace(id, b().array("of_lane", type, {place.width()})[b().integer(place.lane)]);
  }
  b().unroll(place.lane, [&] {
    Evaluator inner = *this;
    for (const TermId id : missing(wanted)) inner.emit(id, place);
    for (const auto& [id, element] : lanes) b().assign(element, inner[id]);
  });
  values_.merge(lanes);
}

void Evaluator::check_indices(const std::vector<TermId>& roots, const Place& place, const Expr& step) {
  const Place whole{place.coordinates, 0, place.exists};
  const auto for_all_steps = [&](TermId id, const Type& type) {
    const Value element = b().array("indices", type, {count_of(step)})[b().integer(step)];
    b().unroll(step, [&] {
      Evaluator inner = *this;
      for (const TermId needed : missing({id})) inner.emit(needed, whole);
      b().assign(element, inner[id]);
    });
    bind(id, element);
  };
  for (const TermId id : missing(roots)) {
    const Term& term = segment()[id];
    if (term.as<term::Checked>() == nullptr || term.axes.meets(place.lane_axes())) continue;
    const TermId index = term.operands.front();
    if (!knows(index)) for_all_steps(index, type_of(computed_as(segment()[index].dtype)));
    for_all_steps(id, b().index_type());
  }
}

// Names the place's divisions and its mask.
Place Evaluator::enter(const Place& place) {
  for (const Expr& coordinate : place.coordinates) {
    for (const Monomial& monomial : coordinate.monomials()) {
      const Expr part(monomial.factors.back());
      if (!place.varies_by_lane(part)) b().name("at", part);
    }
  }
  Place inside{place.coordinates, place.lane};
  if (place.mask) inside.mask = b().constant("mask", "u32", *place.mask);
  return inside;
}

void Evaluator::run(const Place& place, const Work& work) const {
  if (work.all_roots().empty()) return;
  b().when(place.exists, [&] {
    Evaluator inner = *this;
    inner.run_inside(inner.enter(place), work);
  });
}

void Evaluator::store_element(const Store& store, const Location& location, const Value& value) {
  b().assign(location.base[b().integer(location.offset)],
             is_narrow_float(store.dtype) ? b().function(cuh::narrow, type_of(store.dtype))({value}) : value);
}

void Evaluator::scatter(const Store& store, const Place& place) {
  const Location location = locate(store.buffer, store.dtype, store.offset, place);
  if (store.scatters == Scattering::Assignment) return store_element(store, location, (*this)[store.value]);
  const Value element = infix(location.base, "+", b().integer(location.offset));
  b().evaluate(b().function(atomic_for(store.scatters.value()),
                            type_of(store.dtype))({element, (*this)[store.value]}));
}

bool Evaluator::scatters_vector(const Store& store, const Place& place) const {
  return emitter_->target.device.has_vector_atomics && place.width() == atomic_lanes && !place.mask &&
         place.lane_axes() == Axes::only(segment().all().last()) &&
         adds_vectors(segment(), store, emitter_->facts);
}

void Evaluator::run_inside(const Place& place, const Work& work) {
  const auto stored_term = [&](const Store& store) { return before_rounding(store.value, store.dtype); };
  const auto needed = [&] {
    std::vector<TermId> roots = work.roots;
    for (const Store& store : work.stores) roots.push_back(stored_term(store));
    return roots;
  };
  prepare(needed(), place);
  if (work.uses_pairs && place.width() > 1) compute_pairs(work.all_roots(), place);

  std::vector<Location> locations;
  std::vector<Expr> conditions;  // Of several lanes that have the same element, the first stores it.
  std::map<std::size_t, Value> packed, whole;  // Arrays that the lanes fill, and packs that are ready.
  for (const Store& store : work.stores) {
    conditions.push_back(at(place, store.condition));
    for (const int axis : (segment().all() - store.domain).list())
      conditions.back() *= at_most(place.coordinates[axis], 0);
    if (store.scatters && !scatters_vector(store, place)) {
      locations.push_back({emitter_->pointer(store.buffer)});  // Each lane has its own.
      continue;
    }
    locations.push_back(locate(store.buffer, store.dtype, store.offset, place));
    if (locations.back().pattern == Pattern::Aligned && conditions.back() == at(place, store.condition) &&
        place.width() > 1) {
      const bool is_ready = work.uses_pairs && packs_.contains(store.value) && !store.scatters &&
                            segment()[store.value].dtype == store.dtype &&
                            locations.back().order == place.lane;
      if (is_ready) {
        whole.emplace(locations.size() - 1, packs_.at(store.value));
        continue;
      }
      packed.emplace(locations.size() - 1,
                     b().array("values", type_of(computed_as(store.dtype)), {place.width()}));
    }
  }

  b().unroll(place.lane, [&] {
    Evaluator lane = *this;
    for (const TermId id : missing(needed())) lane.emit(id, place);
    if (work.visit) work.visit(lane, place);
    for (std::size_t k = 0; k < work.stores.size(); ++k) {
      if (whole.contains(k)) continue;
      const Store& store = work.stores[k];
      const Value& value = lane[stored_term(store)];
      if (packed.contains(k)) {
        b().assign(packed.at(k)[b().integer(locations[k].order)], value);
        continue;
      }
      const auto assign = [&] {
        if (store.scatters) return lane.scatter(store, place);
        store_element(store, locations[k], value);
      };
      const Value is_live = lane_is_live(place, conditions[k]);
      is_true(is_live) ? assign() : b().when(is_live, assign);
    }
  });

  for (const auto& [k, values] : packed) {
    const Location& location = locations[k];
    if (const std::optional<Scattering> scatters = work.stores[k].scatters) {
      const Value first = infix(location.base, "+", b().integer(location.first));
      b().evaluate(b().function(atomic_for(*scatters))({first, values}));
      continue;
    }
    whole.emplace(k, b().function(cuh::pack, type_of(work.stores[k].dtype))({values}));
  }
  for (const auto& [k, pack] : whole) {
    const Value store = emitter_->spares_l2 ? b().function(cuh::store, "true") : b().function(cuh::store);
    b().evaluate(store({locations[k].base, b().integer(locations[k].first), pack,
                        memory_mask(locations[k], place, work.stores[k].condition)}));
  }
  if (work.after) work.after(*this, place);
}

}  // namespace warpweld
