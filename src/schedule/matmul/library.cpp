#include "schedule/matmul/library.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "schedule/access.h"
#include "schedule/matmul/cost.h"
#include "schedule/matmul/follow_up.h"

namespace warpweld::matmul {
namespace {

// cuBLASLt needs room only for the parts of a split K, and never asks for more than 32 MiB.
std::int64_t workspace_bytes_for(const Sizes& sizes) {
  constexpr double most = 32 << 20, least = 1 << 20, least_depth_of_part = 512;
  const double parts = std::floor(sizes.depth / least_depth_of_part);
  const double part_bytes = 4 * sizes.batches * sizes.rows * sizes.columns;
  return static_cast<std::int64_t>(std::min(least + (parts > 1 ? parts * part_bytes : 0), most));
}

struct Matrices {
  BufferId buffer;
  Expr first, batch_stride;
  Storage storage;
};

std::optional<Matrices> as_matrices(const term::Factor& factor, const Side& batch, const Side& side,
                                    const Expr& depth, Facts& facts) {
  const std::vector<Run> batches = runs_of(batch, factor.offset);
  if (!batches.empty() && batches.front().side.axes != batch.axes) return {};
  const std::optional<Storage> storage = storage_of(factor, side, depth, facts);
  if (!storage) return {};
  return Matrices{factor.buffer, at_start_of(axes_in(factor.offset), factor.offset),
                  batches.empty() ? 0 : batches.front().stride, *storage};
}

// The store as a matrix whose lines are rows, if it is one.
std::optional<Matrices> as_result(const Store& store, const Geometry& geometry, Facts& facts) {
  if (!is_strided(store.offset, facts)) return {};
  const std::vector<Run> rows = runs_of(geometry.rows, store.offset),
                         columns = runs_of(geometry.columns, store.offset);
  if (rows.size() > 1 || columns.size() > 1 || (!columns.empty() && columns.front().stride != 1)) return {};
  std::optional<Matrices> result = as_matrices({store.buffer, store.offset, 1}, geometry.batch, geometry.rows,
                                               geometry.columns.extent(), facts);
  if (result && !result->storage.is_k_major) result->storage = {true, 1};  // One column of neighbours.
  return result;
}

bool starts_lines_aligned(const Matrices& matrices, DType dtype, Facts& facts) {
  const int unit = vector_bytes / size_of(dtype);
  return facts.is_multiple(matrices.first, unit) && facts.is_multiple(matrices.storage.pitch, unit) &&
         facts.is_multiple(matrices.batch_stride, unit);
}

// One product as a call.
struct Call {
  Geometry geometry;
  term::Matmul product;
  Matrices left, right;
  bool adds_bias;
  DType result_dtype;  // float32 if the bias is left to the follow-up, which then rounds.

  // Padding between lines is not enough: their lengths must be whole vectors too.
  bool is_fast(const Matrices& matrices, const Side& side, Facts& facts) const {
    const Expr length = matrices.storage.is_k_major ? product.depth : side.extent();
    return starts_lines_aligned(matrices, product.factor_dtype, facts) &&
           facts.is_multiple(length, vector_bytes / size_of(product.factor_dtype));
  }

  double microseconds(bool result_is_aligned, const Target& target) const {
    Facts& facts = target.facts;
    const bool is_aligned =
        result_is_aligned && is_fast(left, geometry.rows, facts) && is_fast(right, geometry.columns, facts) &&
        facts.is_multiple(geometry.columns.extent(), vector_bytes / size_of(result_dtype));
    return library_microseconds(sizes_of(geometry, product, facts), size_of(result_dtype), is_aligned,
                                target.device);
  }
};

std::optional<Call> as_call(const Segment& segment, TermId id, Facts& facts) {
  const std::variant<Geometry, Refusal> found = find_geometry(segment, {id}, facts);
  const auto* geometry = std::get_if<Geometry>(&found);
  if (geometry == nullptr) return {};
  const term::Matmul& product = product_at(segment, id);
  if (size_of(product.factor_dtype) == 1 || product.groups) return {};
  const auto left = as_matrices(product.left, geometry->batch, geometry->rows, product.depth, facts),
             right = as_matrices(product.right, geometry->batch, geometry->columns, product.depth, facts);
  if (!left || !right) return {};
  const Expr column = geometry->columns.index_of(coordinates(segment.extents));
  const bool adds_bias = product.bias && on_host(product.bias->offset - column);
  return Call{*geometry, product,   *left,
              *right,    adds_bias, adds_bias || !product.bias ? segment[id].dtype : DType::Float32};
}

KernelSource lower(const Call& call, const Matrices& result, std::vector<Buffer>& buffers, Facts& facts) {
  const Geometry& geometry = call.geometry;
  const Expr results = geometry.batch.extent() * geometry.rows.extent() * geometry.columns.extent();
  const std::int64_t workspace_bytes = workspace_bytes_for(sizes_of(geometry, call.product, facts));

  KernelSource source{.name = "cublaslt_matmul", .grid = {.blocks = {min(results, 1), 1, 1}}};
  source.library = LibraryGemm{call.product.factor_dtype,     call.result_dtype,
                               call.product.allows_tf32,      call.left.storage.is_k_major,
                               call.right.storage.is_k_major, call.adds_bias};
  const auto add_pointer = [&](BufferId buffer, const Expr& first, bool written) {
    source.arguments.emplace_back(
        argument::Pointer{buffer, written, buffers[index_of(buffer)].phase - first});
  };
  const auto add_integers = [&](const std::vector<Expr>& values) {
    for (const Expr& value : values) source.arguments.emplace_back(argument::Integer{value, DType::Int64});
  };

  // In the order of LibraryGemm::Arguments.
  for (const Matrices* matrices : {&call.left, &call.right, &result}) {
    add_pointer(matrices->buffer, matrices->first, matrices == &result);
    add_integers({matrices->storage.pitch, matrices->batch_stride});
  }
  if (const std::optional<term::Load>& bias = call.product.bias; bias && call.adds_bias) {
    add_pointer(bias->buffer, at_start_of(axes_in(bias->offset), bias->offset), false);
  } else {
    add_integers({0});
  }
  add_integers(
      {geometry.batch.extent(), geometry.rows.extent(), geometry.columns.extent(), call.product.depth});
  add_pointer(add_workspace(buffers, DType::UInt8, workspace_bytes), 0, true);
  add_integers({workspace_bytes});
  return source;
}

Plan direct_plan(const Call& call, const Matrices& result, const Target& target) {
  return {
      "library", "cuBLASLt",
      [=](std::vector<Buffer>& buffers) { return std::vector{lower(call, result, buffers, target.facts)}; },
      false, call.microseconds(starts_lines_aligned(result, call.result_dtype, target.facts), target)};
}

using Calls = std::map<TermId, Call>;

// The k-th call's result is in buffer `first` + k.
Segment follow_up(const Segment& segment, const Calls& calls, std::size_t first, const Facts& facts) {
  const auto load = [&](SegmentBuilder& builder, TermId id) {
    const auto call = calls.find(id);
    const auto buffer =
        static_cast<BufferId>(first + static_cast<std::size_t>(std::distance(calls.begin(), call)));
    return builder.add(
        term::Load{buffer, offset_in_workspace(call->second.geometry, coordinates(segment.extents))},
        call->second.result_dtype);
  };
  return normalize(with_sums(segment, load), facts);
}

std::optional<Plan> plan_with_follow_up(const SharedSegment& segment, const Calls& calls,
                                        const Target& target) {
  constexpr std::size_t unused_buffer = 1 << 30;
  if (segment->reduces_or_scans() &&
      schedule(follow_up(*segment, calls, unused_buffer, target.facts), target).plans.empty())
    return {};
  double microseconds = 0, bytes = access_bytes(*segment, target.facts);
  for (const auto& [id, call] : calls) {
    const Sizes sizes = sizes_of(call.geometry, call.product, target.facts);
    microseconds += call.microseconds(true, target);
    bytes += sizes.batches * sizes.rows * sizes.columns * size_of(call.result_dtype);
  }
  microseconds += pass_microseconds(bytes, target.device);

  const auto lower_all = [=](std::vector<Buffer>& buffers) {
    const std::size_t first = buffers.size();
    for (const auto& [id, call] : calls)
      add_workspace(buffers, call.result_dtype, workspace_elements(call.geometry));
    std::vector<KernelSource> kernels;
    for (const auto& [id, call] : calls) {
      const Expr pitch = padded(call.geometry.columns.extent());
      const Matrices result{static_cast<BufferId>(first + kernels.size()),
                            0,
                            call.geometry.rows.extent() * pitch,
                            {true, pitch}};
      kernels.push_back(lower(call, result, buffers, target.facts));
    }
    std::ranges::move(lower_follow_up(follow_up(*segment, calls, first, target.facts), target, buffers),
                      std::back_inserter(kernels));
    return kernels;
  };
  return Plan{"library", "cuBLASLt, then a kernel", lower_all, false, microseconds};
}

}  // namespace

std::optional<Plan> library_plan(const SharedSegment& segment, const Target& target) {
  Calls calls;
  for (const TermId id : segment->find<term::Matmul>()) {
    std::optional<Call> call = as_call(*segment, id, target.facts);
    if (!call) return {};
    calls.emplace(id, *std::move(call));
  }
  std::optional<Plan> plan = plan_with_follow_up(segment, calls, target);

  const auto& [id, call] = *calls.begin();
  const Store& store = segment->stores.front();
  const bool is_bare = segment->stores.size() == 1 && store.value == id && store.dtype == call.result_dtype &&
                       store.condition == 1 && !store.scatters;
  if (const auto result = is_bare ? as_result(store, call.geometry, target.facts) : std::nullopt) {
    Plan direct = direct_plan(call, *result, target);
    if (!plan || direct.microseconds < plan->microseconds) plan = std::move(direct);
  }
  return plan;
}

}  // namespace warpweld::matmul
