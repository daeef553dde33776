#include "schedule/segment.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace warpweld {
namespace {

// The members of an operation that depend on coordinates. `Op` is TermOp, const or not.
template <class Op, class Visit>
void visit_expressions(Op& op, const Visit& visit) {
  if (auto* index = std::get_if<term::Index>(&op)) visit(index->value);
  if (auto* checked = std::get_if<term::Checked>(&op)) visit(checked->condition);
  if (auto* combine = std::get_if<term::Combine>(&op)) visit(combine->position);
  if (auto* load = std::get_if<term::Load>(&op)) {
    visit(load->offset);
    visit(load->condition);
  }
  if (auto* product = std::get_if<term::Matmul>(&op))
    term::for_each_operand(*product, [&](BufferId, auto& offset) { visit(offset); });
}

}  // namespace

Expr Segment::points(Axes axes) const {
  Expr count = 1;
  for (const int axis : axes.list()) count *= extents[axis];
  return count;
}

bool Segment::reads(BufferId buffer) const {
  return std::ranges::any_of(terms, [&](const Term& term) {
    const auto* load = term.as<term::Load>();
    return load != nullptr && load->buffer == buffer;
  });
}

std::vector<BufferId> Segment::matmul_operands() const {
  std::vector<BufferId> buffers;
  for (const Term& term : terms) {
    const auto* product = term.as<term::Matmul>();
    if (product != nullptr)
      term::for_each_operand(*product, [&](BufferId id, const Expr&) { buffers.push_back(id); });
  }
  return buffers;
}

bool Segment::writes(BufferId buffer) const { return std::ranges::count(stores, buffer, &Store::buffer) > 0; }

bool Segment::scatters() const {
  return std::ranges::any_of(stores, [](const Store& store) { return store.scatters.has_value(); });
}

std::optional<TermId> Segment::first_sort() const {
  for (const TermId id : find<term::Combine>()) {
    if (sorts(combine(id).reducer)) return id;
  }
  return {};
}

std::size_t Segment::whole_stores() const { return std::ranges::count(stores, all(), &Store::domain); }

Axes axes_in(const Expr& e) {
  Axes axes;
  for_each_variable(e, [&](const Variable& v) {
    if (v.role == Role::Axis) axes |= Axes::only(v.id);
  });
  return axes;
}

bool depends_on_data(const Expr& e) {
  bool found = false;
  for_each_variable(e, [&](const Variable& v) { found |= v.role == Role::Datum; });
  return found;
}

Expr at_start_of(Axes axes, const Expr& e) {
  return substitute(e, [&](const Variable& v) {
    return v.role == Role::Axis && axes.contains(v.id) ? std::optional<Expr>(0) : std::nullopt;
  });
}

void for_each_expression(const Segment& segment, const std::function<void(const Expr&)>& visit) {
  for (const Term& term : segment.terms) visit_expressions(term.op, visit);
  for (const Store& store : segment.stores) {
    visit(store.offset);
    visit(store.condition);
  }
}

std::vector<TermId> needed_for(const Segment& segment, const std::vector<TermId>& roots,
                               const std::function<bool(TermId)>& known) {
  std::vector<bool> wanted(segment.terms.size());
  for (const TermId root : roots) wanted[index_of(root)] = true;
  std::vector<TermId> needed;
  for (std::size_t i = wanted.size(); i-- > 0;) {
    if (!wanted[i] || (known && known(static_cast<TermId>(i)))) continue;
    needed.push_back(static_cast<TermId>(i));
    for (const TermId input : segment.terms[i].inputs) wanted[index_of(input)] = true;
  }
  std::ranges::reverse(needed);
  return needed;
}

void unflatten(const Segment& segment, Axes axes, const Expr& position, std::vector<Expr>& coordinates) {
  Expr rest = position;
  for (; axes.size() > 1; axes = axes - Axes::only(axes.last())) {
    coordinates[axes.last()] = rest % segment.extents[axes.last()];
    rest = rest / segment.extents[axes.last()];
  }
  if (!axes.empty()) coordinates[axes.last()] = rest;
}

Expr flatten(const Segment& segment, Axes axes, const std::vector<Expr>& coordinates) {
  Expr position;
  for (const int axis : axes.list()) position = position * segment.extents[axis] + coordinates[axis];
  return position;
}

Segment remap(const Segment& segment, Shape extents, const std::vector<Expr>& coordinates) {
  SegmentBuilder builder(std::move(extents));
  builder.append(segment, coordinates);
  return std::move(builder).finish();
}

SegmentBuilder::SegmentBuilder(Shape extents) {
  if (extents.size() > Axes::capacity)
    throw UserError(concat("a tensor may have at most ", Axes::capacity, " axes"));
  segment_.extents = std::move(extents);
}

TermId SegmentBuilder::add(TermOp op, DType dtype, std::vector<TermId> operands) {
  // An axis that is replaced can decide a choice.
  if (const auto* elementwise = std::get_if<term::Elementwise>(&op);
      elementwise && elementwise->op == ScalarOp::Where) {
    const auto* condition = segment_[operands[0]].as<term::Index>();
    if (condition != nullptr && condition->value.as_constant())
      return operands[condition->value == 0 ? 2 : 1];
  }
  const auto [entry, is_new] =
      known_.try_emplace({operands, dtype, op}, static_cast<TermId>(segment_.terms.size()));
  if (!is_new) return entry->second;

  Term term{std::move(op), dtype, operands, std::move(operands), {}};
  visit_expressions(term.op, [&](const Expr& e) {
    for_each_variable(e, [&](const Variable& v) {
      if (v.role == Role::Axis) term.axes |= Axes::only(v.id);
      if (v.role == Role::Datum) term.inputs.push_back(static_cast<TermId>(v.id));
    });
  });
  for (const TermId input : term.inputs) term.axes |= segment_[input].axes;
  if (const auto* combine = term.as<term::Combine>()) {
    term.axes = combine->is_scan ? combine->domain : combine->domain - combine->along;
  }
  segment_.terms.push_back(std::move(term));
  return entry->second;
}

void SegmentBuilder::append(const Segment& source, const std::vector<Expr>& coordinates,
                            const Forward& forward) {
  std::vector<TermId> copy_of(source.terms.size());
  const auto moved = [&](const Expr& e) {
    return substitute(e, [&](const Variable& v) -> std::optional<Expr> {
      if (v.role == Role::Datum) return datum(static_cast<int>(copy_of[v.id]), *v.highest + 1);
      return v.role == Role::Axis ? std::optional(coordinates[v.id]) : std::nullopt;
    });
  };
  const auto moved_axes = [&](Axes axes) {
    Axes result;
    for (const int axis : axes.list()) result |= axes_in(coordinates[axis]);
    return result;
  };

  std::vector<TermId> stored;
  for (const Store& store : source.stores) stored.push_back(store.value);
  for (const TermId id : needed_for(source, stored, {})) {
    Term term = source[id];
    visit_expressions(term.op, [&](Expr& e) { e = moved(e); });
    for (TermId& operand : term.operands) operand = copy_of[index_of(operand)];
    if (auto* combine = std::get_if<term::Combine>(&term.op)) {
      combine->domain = moved_axes(combine->domain);
      combine->along = moved_axes(combine->along);
    }
    const std::optional<TermId> forwarded = forward ? forward(id, term.op) : std::nullopt;
    copy_of[index_of(id)] =
        forwarded ? *forwarded : add(std::move(term.op), term.dtype, std::move(term.operands));
  }
  for (const Store& store : source.stores) {
    add({store.buffer, store.dtype, moved(store.offset), copy_of[index_of(store.value)],
         moved_axes(store.domain), store.scatters, moved(store.condition)});
  }
}

}  // namespace warpweld
