// Decides how each matrix product is computed: by warpgroups, by warps, or by ordinary arithmetic.
#include <algorithm>
#include <utility>

#include "tile/element_loops.h"
#include "tile/indices.h"
#include "tile/matrix_layouts.h"
#include "tile/passes/passes.h"

namespace warpweld::tile {
namespace {

using namespace statement;

constexpr std::int64_t most_warpgroup_columns = 256;

bool is_fp8_factor(DType dtype) { return dtype == DType::Float8E4M3 || dtype == DType::Float8E5M2; }

DType sum_dtype(DType result) { return is_float8(result) ? DType::Float32 : computed_as(result); }

// Takes a zero fill of the accumulator out of the statements before a product.
bool take_clearing(const Draft& draft, Block& before, BufferId accumulator) {
  const auto last = std::find_if(before.rbegin(), before.rend(), [&](const Statement& statement) {
    return touches(alone(statement), accumulator) || jumps_out(alone(statement));
  });
  const Fill* fill = last == before.rend() ? nullptr : as<Fill>(*last);
  if (fill == nullptr || fill->destination.buffer != accumulator ||
      !is_whole(draft.function, fill->destination) || fill->value->kind != TermKind::Constant ||
      !std::visit([](auto x) { return x == 0; }, fill->value->value)) {
    return false;
  }
  before.erase(std::next(last).base());
  return true;
}

Term multiply_add(const Term& a, const Term& b, const Term& sum) {
  if (is_float(sum->dtype)) return tile::apply(ScalarOp::Fma, {a, b, sum});
  const Term product = tile::apply(ScalarOp::Mul, {cast(a, promoted(a->dtype, sum->dtype)), b});
  return tile::apply(ScalarOp::Add, {product, sum});
}

void find_lone_accesses(const Block& block, std::vector<BufferId>& found) {
  for (const Statement& statement : block) {
    if (is<Parallel>(statement)) continue;
    for (const Access& access : own_accesses(statement)) {
      if (access.indices != nullptr) found.push_back(access.buffer);
    }
    for (const Block* inner : blocks_of(statement)) find_lone_accesses(*inner, found);
  }
}

class Products {
 public:
  explicit Products(Draft& draft) : draft_(draft), indices_(draft) {
    find_lone_accesses(draft.function.body, accessed_alone_);
    keeps_rows_whole_ = any_statement(draft.function.body, [&](const Statement& statement) {
      return is<Gemm>(statement) && draft[as<Gemm>(statement)->a.buffer].scope == Scope::Fragment;
    });
  }

  void replace(Gemm gemm, int threads, const Location& location, Block& out) {
    threads_ = threads;
    location_ = location;
    const Shape c = matrix_of(gemm.c).fixed_extents();
    const ProductSizes sizes{c[0], c[1], matrix_of(gemm.a).fixed_extents()[gemm.transpose_a ? 0 : 1]};
    if (fixed_value(gemm.clear) == 0) gemm.clear = {};
    if (has_instruction(gemm) && draft_.has_whole_warps() && sizes.m % warp_rows == 0 &&
        sizes.n % least_columns == 0 && sizes.k * size_of(draft_[gemm.a.buffer].dtype) % step_bytes == 0) {
      use_matrix_units(std::move(gemm), sizes, out);
    } else {
      use_arithmetic(std::move(gemm), sizes, out);
    }
  }

 private:
  bool has_instruction(const Gemm& gemm) const {
    const DType element = draft_[gemm.a.buffer].dtype, sum = computed_as(draft_[gemm.c.buffer].dtype);
    const DType other = draft_[gemm.b.buffer].dtype;
    if (is_fp8_factor(element) && is_fp8_factor(other))
      return sum == DType::Float32 && draft_.device.has_float8_mma;
    if (other != element) return false;
    if (element == DType::Int8) return sum == DType::Int32;
    const bool allows_tf32 = gemm.allows_tf32 || draft_.function.fast_math;
    return sum == DType::Float32 && (is_narrow_float(element) || (element == DType::Float32 && allows_tf32));
  }

  // Gives a region a new buffer that has the same values.
  void move_to(Scope scope, DType dtype, Region& region, Block& out) {
    const Box box = matrix_of(region);
    const BufferId moved =
        draft_.add_buffer(draft_[box.buffer].name, scope, dtype, box.fixed_extents(), location_);
    out.push_back({Copy{region, draft_.whole(moved)}, location_});
    region = draft_.whole(moved);
  }

  bool starts_on(const Region& region, std::int64_t rows, std::int64_t columns) {
    const std::size_t last = region.slices.size() - 1;
    return draft_.is_multiple(indices_.of(region.slices[last - 1].begin), rows) &&
           draft_.is_multiple(indices_.of(region.slices[last].begin), columns);
  }

  void transpose(Region& region, Block& out) {
    const Box box = matrix_of(region);
    const Shape shape = box.fixed_extents();
    const BufferId moved = draft_.add_buffer(draft_[box.buffer].name, Scope::Shared, draft_[box.buffer].dtype,
                                             {shape[1], shape[0]}, location_);
    ElementLoops(draft_, location_, out).for_each(box.extents, [&](const std::vector<Term>& at) {
      return Store{moved, {at[1], at[0]}, draft_.load(box.buffer, box.at(at))};
    });
    region = draft_.whole(moved);
  }

  // The tensor cores read rows of 16 bytes.
  void share(Region& region, Block& out) {
    const Buffer buffer = draft_[region.buffer];
    const int lanes = vector_bytes / size_of(buffer.dtype);
    const bool is_readable = buffer.scope == Scope::Shared &&
                             matrix_of(region).axes.front() + 2 == std::ssize(buffer.shape) &&
                             draft_.is_multiple(buffer.shape.back(), lanes) && starts_on(region, 1, lanes);
    if (!is_readable) move_to(Scope::Shared, buffer.dtype, region, out);
  }

  // Whether wgmma can read the region. `width` is that of a warpgroup's part of the operand, if that is not
  // summed along its rows.
  bool has_descriptor(const Region& region, bool is_summed_along_rows, std::int64_t width) {
    const DType dtype = draft_[region.buffer].dtype;
    const std::int64_t panel = widest_swizzle(draft_.shape(region.buffer), dtype) / size_of(dtype);
    if (panel == 0 || is_addressed(draft_.function, region.buffer)) return false;
    if (is_summed_along_rows) return starts_on(region, swizzle_rows, step_bytes / size_of(dtype));
    const bool is_split = width != matrix_of(region).fixed_extents().back();
    return starts_on(region, swizzle_rows, panel) && (!is_split || width % panel == 0 || panel % width == 0);
  }

  std::optional<Layout> layout_for_warpgroups(const Gemm& gemm, const ProductSizes& sizes) {
    constexpr std::int64_t group_rows = std::int64_t{warpgroup_warps} * warp_rows;
    if (!draft_.device.has_wgmma || threads_ % (warpgroup_warps * warp_size) != 0 ||
        sizes.m % group_rows != 0)
      return {};
    Layout layout = accumulator_layout(threads_, sizes, [&](std::int64_t rows, std::int64_t columns) {
      return rows < group_rows || columns <= most_warpgroup_columns;
    });
    const std::int64_t columns = columns_per_warp(layout);
    const bool fits =
        columns <= most_warpgroup_columns && has_descriptor(gemm.b, gemm.transpose_b, columns) &&
        (!draft_.in_memory(gemm.a.buffer) || has_descriptor(gemm.a, !gemm.transpose_a, group_rows));
    return fits ? std::optional(std::move(layout)) : std::nullopt;
  }

  Layout layout_for_warps(WarpPolicy policy, const ProductSizes& sizes) const {
    return accumulator_layout(threads_, sizes, [&](std::int64_t rows, std::int64_t columns) {
      if (policy == WarpPolicy::Square && !keeps_rows_whole_) return sizes.m * warp_rows / rows >= columns;
      return policy != WarpPolicy::FullColumn;
    });
  }

  // Whether the region is a fragment that has this layout, or now gets it.
  bool claim(const Region& region, const Layout& layout) {
    const Buffer& buffer = draft_[region.buffer];
    return buffer.scope == Scope::Fragment && buffer.shape.size() == 2 && is_whole(draft_.function, region) &&
           std::ranges::count(accessed_alone_, region.buffer) == 0 &&
           draft_.layouts.emplace(region.buffer, layout).first->second == layout;
  }

  void use_matrix_units(Gemm gemm, const ProductSizes& sizes, Block& out) {
    // Only 16-bit elements can be transposed as they are loaded, or come from an accumulator's layout.
    const bool is_narrow = is_narrow_float(draft_[gemm.a.buffer].dtype);
    if (!is_narrow && std::exchange(gemm.transpose_a, false)) transpose(gemm.a, out);
    if (!is_narrow && !std::exchange(gemm.transpose_b, true)) transpose(gemm.b, out);
    const bool a_in_registers =
        is_narrow && draft_[gemm.a.buffer].scope == Scope::Fragment && !gemm.transpose_a;
    if (!a_in_registers) share(gemm.a, out);
    share(gemm.b, out);
    const std::optional<Layout> by_warpgroups = is_narrow ? layout_for_warpgroups(gemm, sizes) : std::nullopt;
    const Layout layout = by_warpgroups ? *by_warpgroups : layout_for_warps(gemm.policy, sizes);
    if (const Layout left = left_operand_layout(layout, sizes.k); a_in_registers && !claim(gemm.a, left)) {
      move_to(Scope::Fragment, draft_[gemm.a.buffer].dtype, gemm.a, out);
      claim(gemm.a, left);
    }
    const Region result = gemm.c;
    if (!claim(gemm.c, layout)) {
      move_to(Scope::Fragment, computed_as(draft_[result.buffer].dtype), gemm.c, out);
      claim(gemm.c, layout);
    } else if (!gemm.clear && take_clearing(draft_, out, gemm.c.buffer)) {
      gemm.clear = boolean(true);
    }
    out.push_back({Product{gemm, by_warpgroups.has_value()}, location_});
    if (gemm.c.buffer != result.buffer) out.push_back({Copy{gemm.c, result}, location_});
  }

  // A sum of outer products, so that each loaded value serves a row or a column of a thread's results.
  void use_arithmetic(Gemm gemm, const ProductSizes& sizes, Block& out) {
    for (Region* operand : {&gemm.a, &gemm.b}) {
      if (draft_[operand->buffer].scope != Scope::Shared)
        move_to(Scope::Shared, draft_[operand->buffer].dtype, *operand, out);
    }
    const Region result = gemm.c;
    const DType dtype = draft_[result.buffer].dtype;
    if (draft_[result.buffer].scope != Scope::Fragment || sum_dtype(dtype) != dtype)
      move_to(Scope::Fragment, sum_dtype(dtype), gemm.c, out);
    if (gemm.clear) out.push_back({If{gemm.clear, {{Fill{gemm.c, integer(0)}, location_}}}, location_});

    const VariableId step = draft_.add_variable("k");
    const auto element = [&](const Region& region, bool is_transposed, std::vector<Term> offsets) {
      if (is_transposed) std::swap(offsets[0], offsets[1]);
      return draft_.load(region.buffer, matrix_of(region).at(offsets));
    };
    Block update;
    ElementLoops(draft_, location_, update)
        .for_each({integer(sizes.m), integer(sizes.n)}, [&](const std::vector<Term>& at) {
          const Term a = element(gemm.a, gemm.transpose_a, {at[0], draft_.read(step)});
          const Term b = element(gemm.b, gemm.transpose_b, {draft_.read(step), at[1]});
          const Term c = draft_.load(gemm.c.buffer, matrix_of(gemm.c).at(at));
          return Store{gemm.c.buffer, c->operands, multiply_add(a, b, c)};
        });
    out.push_back(counted_loop(step, integer(sizes.k), LoopKind::Serial, std::move(update), location_));
    if (gemm.c.buffer != result.buffer) out.push_back({Copy{gemm.c, result}, location_});
  }

  Draft& draft_;
  Indices indices_;
  std::vector<BufferId> accessed_alone_;  // By single elements, outside any Parallel.
  bool keeps_rows_whole_ = false;         // Then a result can be the next product's operand where it lies.
  int threads_ = 0;                       // These two are the current statement's.
  Location location_;
};

}  // namespace

void choose_products(Draft& draft) {
  Products products(draft);
  rewrite(draft.function.body, draft.function.whole_block(), [&](Statement statement, Crew crew, Block& out) {
    if (const auto* gemm = as<Gemm>(statement))
      return products.replace(*gemm, crew.count, statement.location, out);
    out.push_back(std::move(statement));
  });
}

}  // namespace warpweld::tile
