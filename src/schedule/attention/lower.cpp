// The glue between a pass and the templates of device/attention.
#include <limits>

#include "kernel/builder.h"
#include "schedule/attention/rules.h"
#include "schedule/attention/tiling.h"

namespace warpweld::attention {
namespace {

using op::Attention;

constexpr DeviceName wgmma_forward{"attention/forward_wgmma.cuh", "attention::WgmmaForward"};
constexpr DeviceName mma_forward{"attention/forward_mma.cuh", "attention::MmaForward"};
constexpr DeviceName wgmma_backward{"attention/backward.cuh", "attention::WgmmaBackward"};
constexpr DeviceName merge_splits{"attention/merge.cuh", "attention::merge_splits"};
constexpr DeviceName sum_splits{"attention/merge.cuh", "attention::sum_splits"};
constexpr DeviceName prepare_gradients{"attention/statistics.cuh", "attention::prepare_gradients"};
constexpr DeviceName checked{"index.cuh", "checked"};

constexpr int panel_columns = 64, swizzle_bytes = 128;
constexpr int warp_rows = 16, prepared_queries = 64;

// The members of an aggregate, by name.
class Fields {
 public:
  Fields& set(std::string_view name, Value value) {
    items_.push_back(infix(word(concat(".", name)), "=", std::move(value)));
    return *this;
  }
  Fields& set(std::string_view name, int number) { return set(name, word(concat(number))); }
  Fields& flag(std::string_view name, bool is_set) { return is_set ? set(name, word("true")) : *this; }
  Value value() const { return braces(items_); }

 private:
  std::vector<Value> items_;
};

using Results = std::map<Result, Placement>;

class Glue {
 public:
  Glue(const Work& work, const Tiling& tiling, int threads)
      : work_(work), tiling_(tiling), b_(DType::Int32, threads) {}

  KernelSource pass(const Target& target, const std::vector<Buffer>& buffers, const Results& results,
                    const std::function<BufferId()>& fault_flag) && {
    const bool is_forward = work_.pass == Pass::Forward;
    const Value config = b_.variable("config", "constexpr attention::Config", this->config());
    const Value problem = this->problem();
    const EmittedRules emitted = emit_rules(b_, work_.scores, target, buffers);
    const DeviceName skeleton = !is_forward          ? wgmma_backward
                                : tiling_.uses_wgmma ? wgmma_forward
                                                     : mma_forward;
    const Type kernel = b_.use(skeleton, config.expression().text);
    const int shared_bytes = tiling_.shared_bytes(demands_of(work_));

    b_.evaluate(
        word("static_assert")({infix(word(kernel + "::shared_bytes"), "==", word(concat(shared_bytes)))}));
    const Value sources =
        b_.constant("sources", kernel + "::Sources", tiling_.uses_wgmma ? mapped_sources() : plain_sources());
    b_.evaluate(word(kernel + "::run")(
        {sources, problem, emitted.rules, is_forward ? forward_results(results, true) : gradients(results)}));
    if (emitted.faulted) {
      const Value flag = b_.parameter("fault", "int*", argument::Pointer{fault_flag(), true});
      b_.when(*emitted.faulted, [&] { b_.evaluate(word("atomicMax")({flag, word("1")})); });
    }

    constexpr const char* names[] = {"attention_forward", "attention_query_gradient",
                                     "attention_key_gradient"};
    KernelSource source = std::move(b_).finish(
        work_.sums_queries() ? "attention_gradients" : names[static_cast<int>(work_.pass)],
        {.blocks = {blocks(target.device), 1, 1}}, tiling_.uses_wgmma ? 1 : 2);
    source.grid.shared_bytes = shared_bytes;
    return source;
  }

  KernelSource merge(const Results& parts, const Results& whole) && {
    const Value problem = b_.constant("problem", "attention::Problem", sizes().value());
    b_.evaluate(
        b_.function(merge_splits)({problem, forward_results(parts, false), forward_results(whole, true)}));
    const Expr queries = work_.extent(batch_axis) * work_.extent(head_axis) * work_.extent(query_axis);
    return std::move(b_).finish("attention_merge", {.blocks = {queries, 1, 1}}, 1);
  }

  KernelSource sum(const Results& parts, const Results& whole) && {
    std::vector<Value> arguments = {b_.constant("problem", "attention::Problem", sizes().value())};
    for (const Results* results : {&parts, &whole}) {
      for (const Result which : {Result::OfKeys, Result::OfValues})
        arguments.push_back(rows("gradient", results->at(which), results == &whole));
    }
    b_.evaluate(b_.function(sum_splits, work_.head_size(), type_of(work_.dtype()))(std::move(arguments)));
    const Shape& shape = whole.at(Result::OfKeys).shape;
    const Expr keys = shape[batch_axis] * shape[head_axis] * work_.extent(key_axis);
    return std::move(b_).finish("attention_merge", {.blocks = {keys, 1, 1}}, 1);
  }

  KernelSource prepare() && {
    const Value config = b_.variable("config", "constexpr attention::Config", this->config());
    const Value problem = b_.constant("problem", "attention::Problem", sizes().value());
    b_.evaluate(b_.function(prepare_gradients, config.expression().text)(
        {problem, statistics(), if_given("query_sums", work_.results, Result::QuerySums)}));
    const Expr blocks = work_.extent(batch_axis) * work_.extent(head_axis) *
                        ceil_div(work_.extent(query_axis), prepared_queries);
    return std::move(b_).finish("attention_statistics", {.blocks = {blocks, 1, 1}}, 1);
  }

 private:
  const Placement& operand(Attention::Operand which) const { return work_.operands.at(which); }
  bool has_lists() const { return work_.op.block_queries != 0; }
  bool has_dropout() const { return work_.op.dropped_of_65536 != 0; }

  Expr blocks(const Device& device) const {
    Expr tiles = count_tiles(work_, tiling_);
    if (!tiling_.uses_wgmma) return tiles;
    return min(tiling_.order == Order::Paired ? ceil_div(tiles, 2) : tiles, device.multiprocessors);
  }

  // Bounds on column - row.
  std::pair<std::optional<Expr>, std::optional<Expr>> band() const {
    const auto limited = [&](const std::optional<Expr>& bound) -> std::optional<Expr> {
      if (!bound) return {};
      return max(-work_.rows(), min(work_.rows_are_keys() ? -*bound : *bound, work_.columns()));
    };
    const auto earliest = limited(work_.scores.earliest), latest = limited(work_.scores.latest);
    return work_.rows_are_keys() ? std::pair(latest, earliest) : std::pair(earliest, latest);
  }

  Value config() const {
    return Fields()
        .flag("is_bfloat16", work_.dtype() == DType::BFloat16)
        .set("head_size", work_.head_size())
        .set("value_size", work_.value_size())
        .set("tile_rows", tiling_.rows)
        .set("tile_columns", tiling_.columns)
        .set("stages", tiling_.stages)
        .set("row_stages", tiling_.row_stages)
        .flag("rows_in_registers", tiling_.rows_in_registers)
        .set("order", word(concat("attention::Order::", order_names[static_cast<int>(tiling_.order)])))
        .flag("rows_are_keys", work_.rows_are_keys())
        .flag("sums_queries", work_.sums_queries())
        .flag("limits_left", band().first.has_value())
        .flag("limits_right", band().second.has_value())
        .flag("changes_scores", work_.scores.change.has_value())
        .flag("has_mask", work_.scores.visible.has_value())
        .flag("has_summary", work_.summary.has_value())
        .flag("has_bias", work_.bias.has_value())
        .flag("bias_is_one_row", demands_of(work_).bias == Demands::Bias::OneRow)
        .flag("has_block_lists", has_lists())
        .set("dropped_of_65536", work_.op.dropped_of_65536)
        .flag("splits_columns", tiling_.splits > 1)
        .flag("stores_score_gradient", work_.results.contains(Result::OfScores))
        .value();
  }

  Fields sizes() {
    Fields fields;
    int axis = 0;
    for (const std::string_view name : {"batch", "heads", "queries", "keys"})
      fields.set(name, b_.integer(work_.extent(axis++)));
    fields.set("group", b_.integer(work_.group)).set("scale", literal(work_.scores.scale, DType::Float32));
    if (tiling_.splits > 1) fields.set("splits", tiling_.splits);
    if (work_.op.blind_is_nan)
      fields.set("blind_result", literal(std::numeric_limits<double>::quiet_NaN(), DType::Float32));
    return fields;
  }

  Value problem() {
    Fields fields = sizes();
    if (const auto [left, right] = band(); left || right)
      fields.set("band", braces({b_.integer(left.value_or(0)), b_.integer(right.value_or(0))}));
    if (has_lists()) {
      const Value queries = b_.integer(work_.op.block_queries), keys = b_.integer(work_.op.block_keys);
      fields.set("blocks",
                 work_.rows_are_keys()
                     ? braces({keys, queries,
                               list(Attention::TransposedMaskedCount, Attention::TransposedMaskedIndices),
                               list(Attention::TransposedWholeCount, Attention::TransposedWholeIndices)})
                     : braces({queries, keys, list(Attention::MaskedCount, Attention::MaskedIndices),
                               list(Attention::WholeCount, Attention::WholeIndices)}));
    }
    if (has_dropout()) fields.set("seed", pointer("seed", operand(Attention::Seed), false));
    if (work_.summary) fields.set("summary", rows("summary", *work_.summary, false));
    return b_.constant("problem", "attention::Problem", fields.value());
  }

  Value list(Attention::Operand count, Attention::Operand indices) {
    if (!work_.operands.contains(count)) return braces();
    return braces({rows("count", operand(count), false), rows("indices", operand(indices), false),
                   b_.integer(operand(indices).shape.back())});
  }

  Value pointer(std::string_view hint, const Placement& tensor, bool written) {
    const Value start =
        b_.parameter(hint, type_of(tensor.dtype) + "*", argument::Pointer{tensor.buffer, written});
    return tensor.offset == 0 ? start : infix(start, "+", b_.integer(tensor.offset, DType::Int64));
  }

  Value rows(std::string_view hint, const Placement& tensor, bool written) {
    std::vector<Value> members = {pointer(hint, tensor, written)};
    for (int axis = 0; axis < 3; ++axis)
      members.push_back(b_.integer(tensor.shape[axis] == 1 ? 0 : tensor.strides[axis], DType::Int64));
    return braces(std::move(members));
  }

  Value if_given(std::string_view hint, const Results& results, Result which, bool written = true) {
    return results.contains(which) ? rows(hint, results.at(which), written) : braces();
  }

  Value map(std::string_view hint, const Placement& tensor, int box_rows, int box_columns, bool written) {
    argument::TensorMap map = {
        .buffer = tensor.buffer,
        .written = written,
        .dtype = tensor.dtype,
        .offset = tensor.offset,
        .sizes = {tensor.shape.rbegin(), tensor.shape.rend()},
        .box = {static_cast<std::uint32_t>(box_columns), static_cast<std::uint32_t>(box_rows), 1, 1},
        .swizzle_bytes = written || is_narrow_float(tensor.dtype) ? swizzle_bytes : 0};
    for (int axis = 2; axis >= 0; --axis)
      map.byte_strides.push_back(tensor.shape[axis] == 1 ? vector_bytes
                                                         : tensor.strides[axis] * size_of(tensor.dtype));
    return prefix("&", b_.parameter(hint, "const __grid_constant__ TensorMap", std::move(map)));
  }

  Value source(std::string_view hint, const Placement& tensor, int box_rows,
               int box_columns = panel_columns) {
    const auto sharing = [&](int axis) { return b_.integer(work_.extent(axis) / tensor.shape[axis]); };
    return braces({map(hint, tensor, box_rows, box_columns, false), sharing(batch_axis), sharing(head_axis)});
  }

  Value mapped_sources() {
    const int queries = work_.rows_are_keys() ? tiling_.columns : tiling_.rows;
    const int keys = work_.rows_are_keys() ? tiling_.rows : tiling_.columns;
    const bool sums_by_product =
        work_.pass == Pass::Forward && work_.value_size() < panel_columns && !has_dropout();
    Fields fields;
    fields.set("q", source("q", operand(Attention::Query), queries))
        .set("k", source("k", operand(Attention::Key), keys))
        .set("v", source("v", operand(Attention::Value), keys,
                         sums_by_product ? work_.value_size() : panel_columns));
    if (work_.bias)
      fields.set("bias",
                 source("bias", *work_.bias, demands_of(work_).bias == Demands::Bias::OneRow ? 1 : queries));
    if (work_.pass != Pass::Forward)
      fields.set("d_out", source("d_out", operand(Attention::OutGradient), queries));
    if (work_.rows_are_keys()) fields.set("statistics", source("statistics", *work_.statistics, 1, queries));
    return fields.value();
  }

  Value plain_sources() {
    Fields fields;
    fields.set("q", rows("q", operand(Attention::Query), false))
        .set("k", rows("k", operand(Attention::Key), false))
        .set("v", rows("v", operand(Attention::Value), false));
    if (work_.bias) fields.set("bias", rows("bias", *work_.bias, false));
    return fields.value();
  }

  Value forward_results(const Results& results, bool written) {
    const Placement& out = results.at(Result::Out);
    return b_.constant(
        "results", concat("attention::Results<", type_of(out.dtype), ">"),
        braces({rows("out", out, written), if_given("log_sum_exp", results, Result::LogSumExp, written)}));
  }

  Value gradients(const Results& results) {
    Fields fields;
    if (!work_.rows_are_keys()) {
      fields.set("first", if_given("d_q", results, Result::OfQueries))
          .set("second", if_given("d_scores", results, Result::OfScores));
      return fields.set("statistics", statistics()).value();
    }
    fields.set("first", if_given("d_k", results, Result::OfKeys))
        .set("second", if_given("d_v", results, Result::OfValues));
    if (work_.sums_queries())
      fields.set("query_sums",
                 map("query_sums", work_.results.at(Result::QuerySums), warp_rows, panel_columns / 2, true));
    return fields.value();
  }

  Value statistics() {
    Fields fields;
    fields.set("stored", rows("statistics", *work_.statistics, true))
        .set("out", rows("result", operand(Attention::Out), false))
        .set("d_out", rows("d_result", operand(Attention::OutGradient), false))
        .set("log_sum_exp", rows("log_sum_exp", operand(Attention::LogSumExp), false));
    if (work_.operands.contains(Attention::LogSumExpGradient))
      fields.set("d_log_sum_exp", rows("d_log_sum_exp", operand(Attention::LogSumExpGradient), false));
    return fields.value();
  }

  const Work& work_;
  const Tiling& tiling_;
  KernelBuilder b_;
};

Placement workspace(std::vector<Buffer>& buffers, Buffer::Kind kind, DType dtype, const Shape& shape) {
  buffers.push_back({kind, dtype, product(shape)});
  return {static_cast<BufferId>(buffers.size() - 1), dtype, shape, contiguous_strides(shape), 0};
}

// Where each split puts its part.
Results split_results(const Work& work, int splits, std::vector<Buffer>& buffers) {
  const Expr heads = work.extent(head_axis) / (work.rows_are_keys() ? work.group : 1);
  const auto part = [&](int size) {
    return workspace(buffers, Buffer::Kind::Allocated, DType::Float32,
                     {work.extent(batch_axis) * splits, heads, work.rows(), size});
  };
  if (work.rows_are_keys())
    return {{Result::OfKeys, part(work.head_size())}, {Result::OfValues, part(work.value_size())}};
  return {{Result::Out, part(work.value_size())}, {Result::LogSumExp, part(2)}};
}

KernelSource report_fault(BufferId flag) {
  KernelBuilder b(DType::Int32, 1);
  const Value faulted = b.parameter("fault", "const int*", argument::Pointer{flag, false})[word("0")];
  b.evaluate(b.function(checked, "int", "false")({faulted, word("1"), word("true")}));
  return std::move(b).finish("attention_check", {}, 1);
}

}  // namespace

std::vector<KernelSource> lower(const Work& work, const Tiling& tiling, const Target& target,
                                std::vector<Buffer>& buffers) {
  std::optional<BufferId> flag;
  const auto fault_flag = [&] {
    return *(flag = workspace(buffers, Buffer::Kind::Zeroed, DType::Int32, {1}).buffer);
  };
  const auto glue = [&](int threads) { return Glue(work, tiling, threads); };

  std::vector<KernelSource> kernels;
  if (work.rows_are_keys() && work.finds_statistics())
    kernels.push_back(glue(4 * prepared_queries).prepare());
  const Results parts = tiling.splits == 1 ? work.results : split_results(work, tiling.splits, buffers);
  kernels.push_back(glue(tiling.threads()).pass(target, buffers, parts, fault_flag));
  if (tiling.splits > 1) {
    kernels.push_back(work.rows_are_keys()
                          ? glue((work.head_size() + work.value_size()) / 2).sum(parts, work.results)
                          : glue(work.value_size() / 2).merge(parts, work.results));
  }
  if (flag) kernels.push_back(report_fault(*flag));
  return kernels;
}

}  // namespace warpweld::attention
