#include "schedule/matmul/work.h"

#include <algorithm>
#include <limits>

#include "base/text.h"
#include "schedule/access.h"
#include "schedule/matmul/checks.h"

namespace warpweld::matmul {
namespace {

constexpr std::size_t most_products = 2;  // In a pass, and passes in a tile.
constexpr std::size_t most_map_axes = 5;
constexpr int shortest_run = 16, longest_short_run = 128;
constexpr std::int64_t largest_extent = std::numeric_limits<std::int32_t>::max() - (1 << 18);

// Stores are quick along the columns, and only a shared left factor makes two products one pass.
bool is_better_swapped(const Segment& segment, const std::vector<TermId>& products, const Geometry& geometry,
                       const Facts& facts) {
  const term::Matmul &first = product_at(segment, products.front()),
                     &last = product_at(segment, products.back());
  if (first.groups && !first.groups->cuts_depth) return false;
  if (first.left != last.left && first.right == last.right) return true;
  if (products.size() > 1 && first.left == last.left) return false;
  const Access store = largest_store(segment, facts);
  const std::optional<int> axis = contiguous_axis(store, facts);
  return store.axes == segment.all() && axis && geometry.rows.set().contains(*axis) &&
         !geometry.columns.axes.empty();
}

// A tile may span several short runs of columns, as those of the half heads of a rotary embedding are.
void join_short_runs(Work& work, const std::vector<TermId>& products) {
  const Segment& segment = work.segment;
  Geometry& geometry = work.geometry;
  const std::int64_t run = geometry.columns.extent().as_constant().value_or(0);
  if (run == 0 || run % shortest_run != 0 || run > longest_short_run) return;
  Axes of_left;
  for (const TermId id : products) {
    if (product_at(segment, id).right.stride != 1 || product_at(segment, id).groups) return;
    of_left |= axes_in(product_at(segment, id).left.offset);
  }
  Side &batch = geometry.batch, &columns = geometry.columns;
  for (auto i = std::ssize(batch.axes); i-- > 0;) {
    if (of_left.contains(batch.axes[i])) continue;
    columns.axes.insert(columns.axes.begin(), batch.axes[i]);
    columns.extents.insert(columns.extents.begin(), batch.extents[i]);
    batch.axes.erase(batch.axes.begin() + i);
    batch.extents.erase(batch.extents.begin() + i);
    work.short_run = static_cast<int>(run);
  }
}

// Whether it is K-major, if a kernel can load it.
std::optional<bool> major_of(const term::Matmul& product, const term::Factor& factor, const Side& side,
                             const Side& batch, Facts& facts) {
  const std::optional<Storage> storage = storage_of(factor, side, product.depth, facts);
  const std::size_t map_axes = 1 + std::max<std::size_t>(runs_of(side, factor.offset).size(), 1) +
                               runs_of(batch, factor.offset).size();
  if (!storage || map_axes > most_map_axes ||
      !is_loadable(factor, side, *storage, product.factor_dtype, facts))
    return {};
  return storage->is_k_major;
}

bool runs_as_needed(const term::Matmul& product, bool left_is_k_major, bool right_is_k_major) {
  if (size_of(product.factor_dtype) == 1) return left_is_k_major && right_is_k_major;
  if (!product.groups) return true;
  return product.groups->cuts_depth ? !left_is_k_major && !right_is_k_major : left_is_k_major;
}

bool can_share_pass(const term::Matmul& a, const term::Matmul& b) {
  const auto shared = [](const term::Matmul& product) {
    return std::tuple(product.left, product.depth, product.factor_dtype, product.right_dtype,
                      product.is_promoted,
                      product.scales ? std::optional(product.scales->left) : std::nullopt,
                      product.scales && product.scales->vary_along_k());
  };
  return shared(a) == shared(b);
}

bool scales_blocks(const Work& work, const term::Matmul& product) {
  if (!product.scales || !product.scales->vary_along_k()) return false;
  Shape extents = work.segment.extents;
  extents.insert(extents.end(),
                 {ceil_div(work.geometry.columns.extent(), Work::scaled_block), Work::scaled_block});
  std::vector<Expr> point = coordinates(extents);
  const int in_block = static_cast<int>(extents.size()) - 1;
  work.geometry.columns.set_point(point[in_block - 1] * Work::scaled_block + point[in_block], point);
  return !axes_in(substitute(product.scales->right.offset, Role::Axis, point)).contains(in_block);
}

// Merging may have folded or reordered the axis that the groups cut.
bool groups_fit(const Work& work, const std::vector<TermId>& products) {
  const std::optional<term::Groups>& groups = work.groups();
  if (std::ranges::any_of(products, [&](TermId id) { return product_at(work.segment, id).groups != groups; }))
    return false;
  if (!groups) return true;
  const auto& [batch, rows, columns, split_axis] = work.geometry;
  if (work.passes.size() > 1) return false;
  if (groups->gather && !groups->gather->is_of_left && work.parts() > 1) return false;
  if (!groups->cuts_depth)
    return batch.axes.empty() && rows.extent() == groups->rows && work.reduction != Reduction::OfColumns;
  const Expr group = batch.index_of(coordinates(work.segment.extents));
  return batch.extent() == groups->count && axes_in(groups->ends.offset) == batch.set() &&
         on_host(groups->ends.offset - group * groups->ends.stride);
}

std::optional<Refusal> find_passes(Work& work, const std::vector<TermId>& products, Facts& facts) {
  const auto& [batch, rows, columns, split_axis] = work.geometry;
  for (const TermId id : products) {
    const term::Matmul& product = product_at(work.segment, id);
    if (product.factor_dtype == DType::Float32 && !product.allows_tf32)
      return Refusal{"a product of float32 may not use TF32"};
    const Expr largest = max(max(batch.extent(), product.depth), max(rows.extent(), columns.extent()));
    if (!facts.at_least(largest_extent, largest)) return Refusal{"a product has 2^31 rows or columns"};
    const std::optional<bool> left = major_of(product, product.left, rows, batch, facts),
                              right = major_of(product, product.right, columns, batch, facts);
    if (!left || !right) return Refusal{"a factor's rows do not start on 16-byte boundaries"};
    if (!runs_as_needed(product, *left, *right)) return Refusal{"a factor's lines run the wrong way"};

    const auto shared = std::ranges::find_if(work.passes, [&](const Pass& pass) {
      return can_share_pass(work.leader(pass), product) && pass.right_is_k_major == *right &&
             pass.scales_blocks == scales_blocks(work, product) &&
             work.segment[pass.products.front()].dtype == work.segment[id].dtype &&
             pass.products.size() < most_products;
    });
    (shared != work.passes.end()
         ? *shared
         : work.passes.emplace_back(Pass{{}, *left, *right, scales_blocks(work, product)}))
        .products.push_back(id);
  }
  if (work.passes.size() > most_products || std::ssize(work.passes.back().products) != work.parts())
    return Refusal{"its products are too many for one tile"};
  return {};
}

// A bias is held by rows or by columns, one way for all products.
bool biases_fit(const Work& work, const std::vector<TermId>& products) {
  Axes axes;
  for (const TermId id : products) {
    if (const auto& bias = product_at(work.segment, id).bias) axes |= axes_in(bias->offset);
  }
  const bool is_of_rows = axes.meets(work.geometry.rows.set());
  return !is_of_rows || (!axes.meets(work.geometry.columns.set()) && products.size() == 1);
}

// Those that the work at each point needs. What follows from reductions is not part of it.
template <class Kind>
std::vector<TermId> in_epilogue(const Segment& segment) {
  std::vector<TermId> roots;
  for (const Store& store : segment.stores) {
    if (store.domain == segment.all()) roots.push_back(store.value);
  }
  for (const TermId id : segment.find<term::Combine>()) roots.push_back(segment[id].operands.front());
  std::vector<TermId> terms = needed_for(segment, roots, {});
  std::erase_if(terms, [&](TermId id) { return segment[id].as<Kind>() == nullptr; });
  return terms;
}

std::optional<Refusal> find_reduction(Work& work) {
  const Segment& segment = work.segment;
  if (std::ranges::any_of(segment.stores,
                          [](const Store& store) { return store.scatters || store.condition != 1; }))
    return Refusal{"it scatters, or stores only some elements"};
  const std::vector<TermId> combines = segment.find<term::Combine>();
  if (combines.empty()) return {};

  const Axes along = segment.combine(combines.front()).along;
  for (const TermId id : combines) {
    const term::Combine& combine = segment.combine(id);
    if (combine.is_scan || combine.along != along || combine.domain != segment.all())
      return Refusal{"it scans, or reduces along different axes"};
    if (traits(combine.reducer).state_values > 1 && combine.reducer != Reducer::MaxAndSumExp)
      return Refusal{concat("tiles cannot join their ", traits(combine.reducer).name)};
  }
  if (!in_epilogue<term::Combine>(segment).empty()) return Refusal{"the result of a reduction is used again"};
  const Axes rows = work.geometry.rows.set(), columns = work.geometry.columns.set();
  if (along.covers(columns)) {
    work.reduction = Reduction::OfRows;
  } else if (along.covers(rows) && !along.meets(columns)) {
    work.reduction = Reduction::OfColumns;
  } else {
    return Refusal{"it reduces a part of each row or column"};
  }
  return {};
}

// Rows that start off a boundary are best stored with neighbouring elements in neighbouring threads.
void choose_width(Work& work, Facts& facts) {
  const Side& columns = work.geometry.columns;
  if (columns.axes.empty()) return;
  const Access store = largest_store(work.segment, facts);
  const bool is_whole = store.axes == work.segment.all();
  work.width = is_whole && size_of(store.dtype) > 2 ? 4 : 8;
  if (!is_whole) return;
  const Side innermost = {{columns.axes.back()}, {columns.extents.back()}};
  const bool is_along_columns = stride_of(store.offset, Role::Axis, columns.axes.back()) == 1;
  if (is_along_columns && is_aligned(at_start_of(innermost.set(), store.offset), work.width, facts) &&
      (columns.axes.size() == 1 || facts.is_multiple(innermost.extent(), work.width)))
    return;
  if (work.reduction == Reduction::None) {
    work.width = 1;
  } else {
    const auto is_read_too = [&](const Store& each) { return work.segment.reads(each.buffer); };
    work.stores_singly = is_along_columns && major_load_bytes(work.segment) == 0 &&
                         std::ranges::none_of(work.segment.stores, is_read_too);
  }
}

void place_checks(Work& work) {
  const std::vector<TermId> checks = in_epilogue<term::Checked>(work.segment);
  if (std::optional<Segment> taken = take_checks(work.segment, checks))
    work.checks.push_back(*std::move(taken));
  work.checks_indices = !checks.empty() && work.checks.empty();
}

}  // namespace

bool Work::has_bias(const Pass& pass) const {
  return std::ranges::any_of(pass.products,
                             [&](TermId id) { return product_at(segment, id).bias.has_value(); });
}

void Work::swap_sides() {
  std::swap(geometry.rows, geometry.columns);
  for (Term& term : segment.terms) {
    auto* product = std::get_if<term::Matmul>(&term.op);
    if (product == nullptr) continue;
    std::swap(product->left, product->right);
    std::swap(product->factor_dtype, product->right_dtype);
    if (product->scales) std::swap(product->scales->left, product->scales->right);
    if (product->groups && product->groups->gather)
      product->groups->gather->is_of_left = !product->groups->gather->is_of_left;
  }
}

bool is_loadable(const term::Factor& factor, const Side& side, const Storage& storage, DType dtype,
                 Facts& facts) {
  const int unit = vector_bytes / size_of(dtype);
  const Expr line_start = storage.is_k_major ? factor.offset : at_start_of(side.set(), factor.offset);
  return facts.is_multiple(storage.pitch, unit) && is_aligned(line_start, unit, facts);
}

std::variant<Work, Refusal> find_work(const Segment& segment, Facts& facts, std::optional<BufferId> left) {
  const std::vector<TermId> products = segment.find<term::Matmul>();
  std::variant<Geometry, Refusal> geometry = find_geometry(segment, products, facts);
  if (auto* refusal = std::get_if<Refusal>(&geometry)) return std::move(*refusal);
  Work work{segment, std::get<Geometry>(std::move(geometry)), {}};
  if (left ? product_at(segment, products.front()).right.buffer == left
           : is_better_swapped(segment, products, work.geometry, facts))
    work.swap_sides();
  join_short_runs(work, products);
  if (std::optional<Refusal> refusal = find_passes(work, products, facts)) return *std::move(refusal);
  if (!biases_fit(work, products)) return Refusal{"its biases run along both rows and columns"};
  if (std::optional<Refusal> refusal = find_reduction(work)) return *std::move(refusal);
  if (!groups_fit(work, products)) return Refusal{"its tiles would not each lie in one group"};
  choose_width(work, facts);
  place_checks(work);
  return work;
}

}  // namespace warpweld::matmul
