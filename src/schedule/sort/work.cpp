#include "schedule/sort/work.h"

#include <algorithm>

namespace warpweld::sorting {
namespace {

std::optional<Refusal> object_to(const Segment& segment, TermId sort) {
  const term::Combine& own = segment.combine(sort);
  const int along = own.along.last();
  if (own.domain != segment.all() || own.along.size() != 1 ||
      own.position != axis(along, segment.extents[along]))
    return Refusal{"its sort does not run along one axis of all its data"};
  for (const TermId id : segment.find<term::Combine>()) {
    const term::Combine& other = segment.combine(id);
    if (id != sort && other.is_scan) return Refusal{"it has a scan or another sort"};
    if (other.domain != own.domain || other.along != own.along || (other.count && other.count != own.count))
      return Refusal{"it reduces other rows than it sorts"};
  }
  for (const Store& store : segment.stores) {
    if (store.domain != segment.all() && store.domain != segment.all() - own.along)
      return Refusal{"a result has the shape of neither the data nor its reductions"};
    if (segment.reads(store.buffer)) return Refusal{"it overwrites what it reads"};
  }
  return {};
}

// By term: whether it is one that has a count, or waits for one.
std::vector<bool> find_late_terms(const Segment& segment) {
  std::vector<bool> is_late;
  for (const Term& term : segment.terms) {
    const auto* combine = term.as<term::Combine>();
    is_late.push_back((combine != nullptr && combine->count) ||
                      std::ranges::any_of(term.inputs, [&](TermId id) { return is_late[index_of(id)]; }));
  }
  return is_late;
}

}  // namespace

std::variant<Work, Refusal> find_work(const Segment& segment, const Facts& facts) {
  const std::optional<TermId> sort = segment.first_sort();
  if (!sort) return Refusal{"it has no sort"};
  if (const std::optional<Refusal> refusal = object_to(segment, *sort)) return *refusal;
  const term::Combine& own = segment.combine(*sort);
  Work work{*sort, geometry_of(segment, Direction::Rows, own.along, {}, facts), segment.points(own.along)};

  const std::vector<bool> is_late = find_late_terms(segment);
  Sweep early, late;
  for (const TermId id : segment.find<term::Combine>())
    (id != *sort && is_late[index_of(id)] ? late : early).reductions.push_back(id);
  for (const Store& store : segment.stores) {
    Sweep& side = is_late[index_of(store.value)] ? late : early;
    (store.domain == segment.all() ? side.stores : work.summaries).push_back(store);
  }

  const Expr is_kept = less(own.position, own.count.value());
  const auto has_count = [&](TermId id) { return segment.combine(id).count.has_value(); };
  const auto is_confined = [&](const Store& store) {
    return exact_quotient(store.condition, is_kept).has_value();
  };
  const bool ends_early =
      std::ranges::all_of(late.reductions, has_count) && std::ranges::all_of(late.stores, is_confined);
  if (!ends_early && std::ranges::any_of(late.reductions, has_count))
    return Refusal{"it goes over both whole rows and the best of each"};
  work.reach = ends_early ? own.count.value() : work.length;

  work.before = order_sweeps(segment, work.geometry, early.reductions, early.stores).list;
  if (!late.reductions.empty() || !late.stores.empty())
    work.after = order_sweeps(segment, work.geometry, late.reductions, late.stores).list;
  return work;
}

}  // namespace warpweld::sorting
