#include "schedule/matmul/follow_up.h"

#include <limits>
#include <map>

#include "schedule/access.h"

namespace warpweld::matmul {
namespace {

constexpr int warp_rows = 16;

DType sum_dtype(const term::Matmul& product) {
  return product.factor_dtype == DType::Int8 ? DType::Int32 : DType::Float32;
}

// The sum of exp(x - peak) over all tiles, from each one's own peak and sum. An infinite peak counts as the
// largest number, as it does in device/reducers.cuh.
TermId rescaled_sum(SegmentBuilder& builder, const term::Combine& joining, TermId peaks, TermId sums,
                    TermId peak) {
  const DType dtype = builder.segment()[peaks].dtype;
  const auto apply = [&](ScalarOp op, std::vector<TermId> operands) {
    return builder.add(term::Elementwise{op}, dtype, std::move(operands));
  };
  const auto finite = [&](TermId x) {
    const double largest =
        dtype == DType::Float32 ? std::numeric_limits<float>::max() : std::numeric_limits<double>::max();
    const TermId above = apply(ScalarOp::Fmax, {x, builder.add(make_constant(-largest, dtype), dtype)});
    return apply(ScalarOp::Fmin, {above, builder.add(make_constant(largest, dtype), dtype)});
  };
  const TermId scales = apply(ScalarOp::Exp, {apply(ScalarOp::Sub, {finite(peaks), finite(peak)})});
  term::Combine summing = joining;
  summing.reducer = Reducer::Sum;
  return builder.add(term::Result{0}, dtype,
                     {builder.add(summing, dtype, {apply(ScalarOp::Mul, {sums, scales})})});
}

// A reduction's result at `position`, from the tiles' results at each position.
TermId joined(SegmentBuilder& builder, term::Combine joining, const std::vector<TermId>& partials,
              int position) {
  if (builder.segment().points(joining.along) == 1) return partials[position];
  const DType dtype = builder.segment()[partials.front()].dtype;
  if (joining.reducer == Reducer::MaxAndSumExp) joining.reducer = Reducer::Max;
  const TermId first = builder.add(term::Result{0}, dtype, {builder.add(joining, dtype, {partials.front()})});
  return position == 0 ? first : rescaled_sum(builder, joining, partials.front(), partials.back(), first);
}

}  // namespace

BufferId add_workspace(std::vector<Buffer>& buffers, DType dtype, const Expr& elements) {
  buffers.push_back({Buffer::Kind::Allocated, dtype, elements});
  return static_cast<BufferId>(buffers.size() - 1);
}

Expr offset_in_workspace(const Geometry& geometry, const std::vector<Expr>& point) {
  const Expr row = geometry.batch.index_of(point) * geometry.rows.extent() + geometry.rows.index_of(point);
  return row * padded(geometry.columns.extent()) + geometry.columns.index_of(point);
}

Expr workspace_elements(const Geometry& geometry) {
  return geometry.batch.extent() * geometry.rows.extent() * padded(geometry.columns.extent());
}

TermId add_sum(SegmentBuilder& builder, term::Matmul product) {
  product.bias.reset();
  if (product.scales && !product.scales->vary_along_k()) product.scales.reset();
  const DType dtype = sum_dtype(product);
  return builder.add(std::move(product), dtype);
}

Segment with_sums(const Segment& segment, const SumOf& sum) {
  const std::vector<Expr> point = coordinates(segment.extents);
  SegmentBuilder builder(segment.extents);
  builder.append(segment, point, [&](TermId id, const TermOp& op) -> std::optional<TermId> {
    const auto* product = std::get_if<term::Matmul>(&op);
    if (product == nullptr) return {};
    TermId value = sum(builder, id);
    if (product->scales && !product->scales->vary_along_k()) {
      for (const term::Factor& scale : {product->scales->right, product->scales->left}) {
        const TermId loaded = builder.add(term::Load{scale.buffer, scale.offset}, DType::Float32);
        value = builder.add(term::Elementwise{ScalarOp::Mul}, DType::Float32, {value, loaded});
      }
    }
    if (builder.segment()[value].dtype == segment[id].dtype) return value;
    if (product->bias) {
      const TermId bias = builder.add(*product->bias, segment[id].dtype);
      value = builder.add(term::Elementwise{ScalarOp::Add}, DType::Float32, {value, bias});
    }
    return builder.add(term::Cast{}, segment[id].dtype, {value});
  });
  return std::move(builder).finish();
}

Cut cut_at_splits(const Work& work, int splits, std::vector<Buffer>& buffers, const Facts& facts) {
  const Segment& segment = work.segment;
  Shape extents = segment.extents;
  extents.emplace_back(splits);
  const std::vector<Expr> point = coordinates(extents);
  const Expr elements = workspace_elements(work.geometry), offset = offset_in_workspace(work.geometry, point);

  const DType dtype = sum_dtype(work.leader(work.passes.front()));
  SegmentBuilder gemm(extents);
  std::map<TermId, BufferId> workspaces;
  Cut cut{work, {}};
  for (TermId& id : cut.gemm.passes.front().products) {
    const BufferId workspace = workspaces[id] = add_workspace(buffers, dtype, splits * elements);
    id = add_sum(gemm, product_at(segment, id));
    gemm.add({workspace, dtype, point.back() * elements + offset, id, gemm.segment().all()});
  }
  cut.gemm.segment = std::move(gemm).finish();
  cut.gemm.geometry.split_axis = cut.gemm.segment.all().last();
  cut.gemm.reduction = Reduction::None;
  cut.gemm.stores_singly = false;
  cut.gemm.width = work.geometry.columns.axes.empty() ? 1 : 4;

  const auto add_up = [&](SegmentBuilder& builder, TermId id) {
    const auto part = [&](int split) {
      return builder.add(term::Load{workspaces.at(id), split * elements + offset}, dtype);
    };
    TermId sum = part(0);
    for (int split = 1; split < splits; ++split)
      sum = builder.add(term::Elementwise{ScalarOp::Add}, dtype, {sum, part(split)});
    return sum;
  };
  cut.follow_up = normalize(with_sums(segment, add_up), facts);
  return cut;
}

Cut cut_at_reduction(const Work& work, const Tiling& tiling, std::vector<Buffer>& buffers,
                     const Facts& facts) {
  const Segment& segment = work.segment;
  const auto& [batch, rows, columns, split_axis] = work.geometry;
  const bool is_of_rows = work.reduction == Reduction::OfRows;
  const Side &folded = is_of_rows ? columns : rows, &kept = is_of_rows ? rows : columns;
  const int in_partial = is_of_rows ? tiling.columns / work.parts() : warp_rows;
  const Expr partials = ceil_div(folded.extent(), in_partial), pitch = padded(kept.extent());
  const auto offset_of_partial = [&](const Expr& partial, const std::vector<Expr>& point) {
    return (batch.index_of(point) * partials + partial) * pitch + kept.index_of(point);
  };

  Segment gemm = segment, summaries = segment;
  std::erase_if(gemm.stores, [&](const Store& store) { return store.domain != segment.all(); });
  std::erase_if(summaries.stores, [&](const Store& store) { return store.domain == segment.all(); });
  const std::vector<Expr> point = coordinates(segment.extents);
  std::map<TermId, std::vector<BufferId>> workspaces;
  for (const TermId id : segment.find<term::Combine>()) {
    const DType dtype = segment[id].dtype;
    for (int position = 0; position < traits(segment.combine(id).reducer).results; ++position) {
      const BufferId workspace = add_workspace(buffers, dtype, batch.extent() * partials * pitch);
      workspaces[id].push_back(workspace);
      gemm.terms.push_back({term::Result{position}, dtype, {id}, {id}, segment[id].axes});
      gemm.stores.push_back({workspace, dtype, offset_of_partial(folded.index_of(point) / in_partial, point),
                             static_cast<TermId>(gemm.terms.size() - 1), segment.all()});
    }
  }

  // The folded axes give way to one that counts partial results.
  Shape extents = segment.extents;
  for (const int axis : folded.axes) extents[axis] = 1;
  extents.push_back(partials);
  const std::vector<Expr> joining_point = coordinates(extents);
  SegmentBuilder builder(extents);
  builder.append(summaries, joining_point, [&](TermId id, const TermOp& op) -> std::optional<TermId> {
    const auto* result = std::get_if<term::Result>(&op);
    if (result == nullptr) return {};
    const TermId combine = segment[id].operands.front();
    term::Combine joining = segment.combine(combine);
    joining.domain = builder.segment().all();
    joining.along |= Axes::only(joining.domain.last());
    std::vector<TermId> loaded;
    for (const BufferId workspace : workspaces.at(combine)) {
      loaded.push_back(
          builder.add(term::Load{workspace, offset_of_partial(joining_point.back(), joining_point)},
                      segment[combine].dtype));
    }
    return joined(builder, joining, loaded, result->position);
  });
  Cut cut{work, normalize(remap(builder.segment(), extents, joining_point), facts)};
  cut.gemm.segment = std::move(gemm);
  return cut;
}

}  // namespace warpweld::matmul
