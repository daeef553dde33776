#include "schedule/matmul/skinny/work.h"

#include <algorithm>

#include "schedule/access.h"
#include "schedule/matmul/skinny/prologue.h"

namespace warpweld::matmul::skinny {
namespace {

constexpr int row_limit = 128, band_rows = 8;
constexpr int vector_elements = 8;
constexpr std::int64_t largest_extent = 1 << 30;

// Moves the batch's axes that `others` does not have to the outside of `side`.
void take_from_batch(Side& batch, Side& side, Axes others) {
  for (auto i = std::ssize(batch.axes); i-- > 0;) {
    if (others.contains(batch.axes[i])) continue;
    side.axes.insert(side.axes.begin(), batch.axes[i]);
    side.extents.insert(side.extents.begin(), batch.extents[i]);
    batch.axes.erase(batch.axes.begin() + i);
    batch.extents.erase(batch.extents.begin() + i);
  }
}

std::optional<matmul::Work> with_fewer_on_left(const Segment& segment, Facts& facts) {
  const std::vector<TermId> products = segment.find<term::Matmul>();
  const std::variant<Geometry, Refusal> found = find_geometry(segment, products, facts);
  if (!std::holds_alternative<Geometry>(found)) return {};
  matmul::Work work{segment, std::get<Geometry>(found), {{products, true, true}}};
  auto& [batch, rows, columns, split_axis] = work.geometry;
  const term::Matmul &first = product_at(segment, products.front()),
                     &last = product_at(segment, products.back());
  take_from_batch(batch, columns, axes_in(first.left.offset) | axes_in(last.left.offset));
  take_from_batch(batch, rows, axes_in(first.right.offset) | axes_in(last.right.offset));
  const bool has_choice = first.left == last.left && first.right == last.right;
  if (has_choice ? facts.hint(columns.extent()) < facts.hint(rows.extent()) : first.left != last.left)
    work.swap_sides();
  return work;
}

bool is_plain(const term::Matmul& product) {
  return is_narrow_float(product.factor_dtype) && !product.groups;
}

bool is_k_major(const term::Factor& factor, Facts& facts) {
  return factor.stride == 1 && is_aligned(factor.offset, vector_elements, facts);
}

bool has_vectors_of_columns(const term::Factor& factor, const Side& columns, Facts& facts) {
  if (columns.axes.empty() || stride_of(factor.offset, Role::Axis, columns.axes.back()) != 1) return false;
  return facts.is_multiple(factor.stride, vector_elements) &&
         is_aligned(at_start_of(Axes::only(columns.axes.back()), factor.offset), vector_elements, facts) &&
         (columns.axes.size() == 1 || facts.is_multiple(columns.extents.back(), vector_elements));
}

bool find_plain_weights(Work& work, Facts& facts) {
  Pass& pass = work.passes.front();
  pass.right_is_k_major = is_k_major(work.product().right, facts);
  return std::ranges::all_of(pass.products, [&](TermId id) {
    const term::Factor& weights = product_at(work.segment, id).right;
    return pass.right_is_k_major ? is_k_major(weights, facts)
                                 : has_vectors_of_columns(weights, work.geometry.columns, facts);
  });
}

// All weights must be decoded, in runs of one length, and nothing else may be.
bool find_decoders(Work& work, const std::vector<Segment>& producers, Facts& facts) {
  const auto stored = [](const Segment& producer) { return producer.stores.front().buffer; };
  const auto makes_weights = [&](const Segment& producer) {
    return std::ranges::any_of(work.passes.front().products, [&](TermId id) {
      return product_at(work.segment, id).right.buffer == stored(producer);
    });
  };
  if (!std::ranges::all_of(producers, makes_weights) ||
      std::ranges::count(producers, work.product().left.buffer, stored) > 0)
    return false;
  for (const TermId id : work.passes.front().products) {
    const term::Matmul& product = product_at(work.segment, id);
    const auto producer = std::ranges::find(producers, product.right.buffer, stored);
    std::optional<Decoder> decoder =
        producer == producers.end() ? std::nullopt : find_decoder(*producer, product, work.geometry, facts);
    if (!decoder) return false;
    work.decoders.push_back(*std::move(decoder));
  }
  const Decoder &first = work.decoders.front(), &last = work.decoders.back();
  return first.run() == last.run() && first.stream.has_value() == last.stream.has_value();
}

}  // namespace

int Work::words() const {
  std::size_t most = 0;
  for (const Decoder& decoder : decoders) most = std::max(most, decoder.words.size());
  return static_cast<int>(most);
}

std::optional<Work> find_work(const Gemm& gemm, const Segment* producer, Facts& facts) {
  if (gemm.segment.reduces_or_scans() || gemm.segment.find<term::Matmul>().size() > 2) return {};
  std::optional<matmul::Work> oriented = with_fewer_on_left(gemm.segment, facts);
  if (!oriented) return {};
  Work work{*std::move(oriented)};
  const auto& [batch, rows, columns, split_axis] = work.geometry;
  const term::Matmul &first = work.product(),
                     &last = product_at(work.segment, work.passes.front().products.back());
  if (!is_plain(first) || !is_plain(last) || first.left != last.left || first.depth != last.depth ||
      facts.is_large(rows.extent(), row_limit + 1) || !is_k_major(first.left, facts) ||
      !facts.at_least(largest_extent, max(first.depth, batch.extent() * columns.extent())))
    return {};
  work.most_rows =
      static_cast<int>(rows.extent().as_constant() ? rows.extent().constant_part()
                                                   : facts.bound(rows.extent(), band_rows, row_limit));
  if (!(gemm.decoders.empty() ? find_plain_weights(work, facts) : find_decoders(work, gemm.decoders, facts)))
    return {};
  if (producer != nullptr && !(work.prologue = as_prologue(*producer, first, work.geometry, facts)))
    return {};
  return work;
}

}  // namespace warpweld::matmul::skinny
