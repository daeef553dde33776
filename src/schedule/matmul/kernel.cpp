#include "schedule/matmul/kernel.h"

#include <algorithm>

#include "kernel/device_names.h"
#include "schedule/matmul/cost.h"
#include "schedule/matmul/epilogue.h"
#include "schedule/matmul/prologue.h"

namespace warpweld::matmul {
namespace {

constexpr DeviceName wgmma_gemm{"matmul/wgmma_gemm.cuh", "gemm::WgmmaGemm"};
constexpr DeviceName mma_gemm{"matmul/mma_gemm.cuh", "gemm::MmaGemm"};
constexpr DeviceName make_problem{"matmul/problem.cuh", "gemm::problem"};
constexpr DeviceName make_pass{"matmul/problem.cuh", "gemm::pass"};
constexpr DeviceName make_scales{"matmul/problem.cuh", "gemm::scales"};
constexpr DeviceName make_groups{"matmul/problem.cuh", "gemm::groups"};

constexpr int panel_rows = 64;  // Of a left factor that is not K-major.

std::string_view spelling(bool truth) { return truth ? "true" : "false"; }

std::string config_of(const Tiling& tiling, bool unrolls) {
  constexpr const char* schedules[] = {"Cooperative", "Deferred", "PingPong", "Multistage"};
  return concat("{.schedule = gemm::Schedule::", schedules[static_cast<int>(tiling.skeleton)],
                ", .rows = ", tiling.rows, ", .columns = ", tiling.columns, ", .stages = ", tiling.stages,
                ", .cluster = ", tiling.cluster, ", .staging_bytes = ", tiling.staging_bytes,
                ", .unrolls = ", spelling(unrolls), ", .deals = ", spelling(tiling.deals), "}");
}

Expr start_of(const term::Factor& factor) { return at_start_of(axes_in(factor.offset), factor.offset); }

std::string_view summing_of(const Work& work, const Pass& pass) {
  const term::Matmul& leader = work.leader(pass);
  if (!leader.is_promoted) return "Plain";
  return leader.scales && leader.scales->vary_along_k() ? "Scaled" : "Promoted";
}

std::string_view scaling_of(const Work& work, const Pass& pass) {
  const term::Matmul& leader = work.leader(pass);
  if (!leader.scales) return "None";
  if (leader.scales->vary_along_k()) return pass.scales_blocks ? "ByBlock" : "ByColumn";
  const bool are_numbers = std::ranges::all_of(pass.products, [&](TermId id) {
    const term::Scales& scales = product_at(work.segment, id).scales.value();
    return on_host(scales.left.offset) && on_host(scales.right.offset);
  });
  return are_numbers && !leader.groups ? "ByTensor" : "ByColumn";
}

// One side of a pass: the factors there, and how a stage holds them.
struct Operand {
  std::vector<term::Factor> factors;  // One for each part.
  const Side& side;
  bool is_k_major;
  int box_extent;                        // Along the side.
  int sharers;                           // Blocks that each load a share.
  const term::Groups* groups = nullptr;  // If each has a matrix of its own here.
};

class ProblemWriter {
 public:
  ProblemWriter(Emitter& emitter, const Work& work, const Tiling& tiling, const std::vector<Buffer>& buffers)
      : emitter_(emitter), b_(emitter.b), work_(work), tiling_(tiling), buffers_(buffers) {}

  Value run(const Value& config) && {
    const auto& [batch, rows, columns, split_axis] = work_.geometry;
    const Value extents =
        b_.constant("extents", "gemm::Extents",
                    braces({count(batch.extent()), count(rows.extent()), count(columns.extent()),
                            count(tiling_.splits), count(tiling_.band())}));
    std::vector<Value> passes;
    for (const Pass& pass : work_.passes) passes.push_back(write(pass));
    const EmittedEpilogue epilogue = emit_epilogue(emitter_, work_, tiling_);
    std::vector<Value> arguments = {extents, groups(), epilogue.fetch, epilogue.apply};
    arguments.insert(arguments.end(), passes.begin(), passes.end());
    return b_.constant(
        "problem", "auto",
        b_.function(make_problem, config.expression().text, work_.parts(), tiling_.piece_columns)(arguments));
  }

 private:
  Value count(const Expr& e) { return b_.integer(e, DType::Int32); }

  Expr as_index(const Value& number, const std::optional<Expr>& last = {}) {
    return b_.as_index(word(b_.index_type())({number}), 0, last);
  }

  Value groups() {
    if (!work_.groups()) return word("gemm::Ungrouped{}");
    const term::Groups& groups = work_.groups().value();
    const auto reader = [&](std::string_view hint, const term::Factor& list) {
      return b_.lambda(hint, {{"int", "i"}}, [&] {
        return emitter_.pointer(list.buffer)[b_.integer(start_of(list) + as_index(word("i")) * list.stride)];
      });
    };
    const Value dealt = tiling_.deals
                            ? emitter_.workspace_pointer(
                                  "dealt", emitter_.workspace(Buffer::Kind::Zeroed, DType::Int32, 1), true)
                            : word("nullptr");
    std::vector<Value> arguments = {count(groups.count), dealt, reader("end_of", groups.ends)};
    if (groups.gather) arguments.push_back(reader("row_at", groups.gather->rows));
    return b_.function(make_groups, groups.cuts_depth ? "gemm::Cut::Depth" : "gemm::Cut::Rows")(arguments);
  }

  Value write(const Pass& pass) {
    const term::Matmul& leader = work_.leader(pass);
    Operand left{{leader.left},
                 work_.geometry.rows,
                 pass.left_is_k_major,
                 pass.left_is_k_major ? tiling_.rows : panel_rows,
                 1};
    Operand right{{},
                  work_.geometry.columns,
                  pass.right_is_k_major,
                  box_columns(work_, pass, tiling_),
                  tiling_.cluster,
                  work_.has_groups_of_rows() ? &leader.groups.value() : nullptr};
    for (const TermId id : pass.products) right.factors.push_back(product_at(work_.segment, id).right);

    const term::Gather* gather = work_.gather();
    const std::string_view gathered = gather == nullptr ? "Neither" : gather->is_of_left ? "Left" : "Right";
    std::vector<Value> arguments = {
        count(leader.depth),
        work_.producer       ? emit_prologue(emitter_, work_, tiling_)
        : gathered == "Left" ? rows_of("left", leader.left)
                             : source("left", left, leader),
        gathered == "Right" ? rows_of("right", leader.right) : source("right", right, leader)};
    const bool has_bias = work_.has_bias(pass);
    const bool is_of_rows = leader.bias && axes_in(leader.bias->offset).meets(work_.geometry.rows.set());
    if (has_bias) arguments.push_back(bias(pass, is_of_rows ? left.side : right.side));
    if (leader.scales && !has_bias) arguments.push_back(word("gemm::Nothing{}"));
    if (leader.scales) arguments.push_back(scales(pass));
    const std::string form = concat(
        "gemm::Form{.left_is_k_major = ", spelling(left.is_k_major),
        ", .right_is_k_major = ", spelling(right.is_k_major), ", .box_columns = ", right.box_extent,
        ", .is_rounded = ", spelling(work_.is_rounded(pass)), ", .bias = gemm::Bias::",
        !has_bias    ? "None"
        : is_of_rows ? "OfRows"
                     : "OfColumns",
        ", .summing = gemm::Summing::", summing_of(work_, pass),
        ", .scaling = gemm::Scaling::", scaling_of(work_, pass), ", .gathered = gemm::Gathered::", gathered,
        work_.producer ? ", .computes_left = true" : "", "}");
    return b_.constant("pass", "auto",
                       b_.function(make_pass, type_of(leader.factor_dtype), type_of(leader.right_dtype),
                                   type_of(work_.segment[pass.products.front()].dtype), form)(arguments));
  }

  // The point of a function's Element. Its index may lie past the end, by less than a cluster's tiles.
  std::vector<Expr> element_point(const Side& side) {
    std::vector<Expr> point(work_.segment.extents.size());
    const Side& batch = work_.geometry.batch;
    batch.set_point(as_index(word("at").member("batch"), batch.extent() - 1), point);
    side.set_point(
        as_index(word("at").member("index"), side.extent() + 2 * std::max(tiling_.rows, tiling_.columns)),
        point);
    return point;
  }

  static Value of_part(const std::vector<Value>& choices) {
    return choices.size() == 1
               ? choices.front()
               : select(infix(word("at").member("part"), "==", word("0")), choices[0], choices[1]);
  }

  Value source(std::string_view hint, const Operand& operand, const term::Matmul& product) {
    if (tiling_.uses_wgmma()) {
      return b_.procedure(hint, {{concat("const gemm::Box<", operand.sharers, ">&"), "at"}}, [&] {
        const auto load = [&](const term::Factor& factor) {
          return [&] { load_box(hint, factor, operand, product); };
        };
        if (operand.factors.size() == 1) return load(operand.factors.front())();
        b_.when(infix(word("at").member("part"), "==", word("0")), load(operand.factors[0]),
                load(operand.factors[1]));
      });
    }
    return b_.lambda(hint, {{"const gemm::Element&", "at"}}, [&] {
      return address(operand.factors, operand.side,
                     operand.groups != nullptr ? operand.groups->right_stride : 0);
    });
  }

  // The matrix that rows are gathered from. It may have any number of them.
  Value rows_of(std::string_view hint, const term::Factor& factor) {
    return b_.lambda(hint, {{"const gemm::Element&", "at"}}, [&] {
      const bool cuts_rows = work_.has_groups_of_rows();
      const Value row = word("i64")({word("at").member(cuts_rows ? "index" : "k")});
      const Value first = infix(emitter_.pointer(factor.buffer), "+", b_.integer(start_of(factor)));
      return infix(infix(first, "+", word("at").member(cuts_rows ? "k" : "index")), "+",
                   infix(row, "*", b_.integer(work_.gather()->pitch)));
    });
  }

  // Of a function's Element.
  Value address(const std::vector<term::Factor>& factors, const Side& side, const Expr& group_stride) {
    const std::vector<Expr> point = element_point(side);
    const Expr k = as_index(word("at").member("k"));
    const Expr of_group = group_stride != 0 ? as_index(word("at").member("batch")) * group_stride : 0;
    std::vector<Value> addresses;
    for (const term::Factor& factor : factors) {
      const Expr offset = substitute(factor.offset, Role::Axis, point) + k * factor.stride + of_group;
      addresses.push_back(infix(emitter_.pointer(factor.buffer), "+", b_.integer(offset, DType::Int64)));
    }
    return of_part(addresses);
  }

  Value scales(const Pass& pass) {
    const auto loader = [&](std::string_view hint, const std::vector<term::Factor>& factors, const Side& side,
                            const Expr& group_stride) {
      return b_.lambda(hint, {{"const gemm::Element&", "at"}},
                       [&] { return address(factors, side, group_stride)[word("0")]; });
    };
    std::vector<term::Factor> of_parts;
    for (const TermId id : pass.products)
      of_parts.push_back(product_at(work_.segment, id).scales.value().right);
    return b_.function(make_scales)(
        {loader("left_scale", {work_.leader(pass).scales.value().left}, work_.geometry.rows, 0),
         loader("right_scale", of_parts, work_.geometry.columns,
                work_.groups() ? work_.groups()->scale_stride : 0)});
  }

  // The map has an axis for K and for each run of the factor.
  void load_box(std::string_view hint, const term::Factor& factor, const Operand& operand,
                const term::Matmul& product) {
    const std::vector<Expr> point = element_point(operand.side);
    const Expr pitch = storage_of(factor, operand.side, product.depth, emitter_.facts).value().pitch;
    struct Axis {
      Expr size, stride;
      int box;
      Value coordinate;
    };
    const auto axis_of = [&](const Run& run, int box) {
      return Axis{run.side.extent(), run.stride, box, b_.integer(run.side.index_of(point))};
    };
    std::vector<Run> outer = runs_of(work_.geometry.batch, factor.offset);
    const std::vector<Run> own = runs_of(operand.side, factor.offset);
    outer.insert(outer.end(), own.begin(), own.end() - (own.empty() ? 0 : 1));

    const int step_depth = Work::step_bytes / size_of(product.factor_dtype);
    Axis across = own.empty() ? Axis{1, pitch, operand.box_extent, word("at").member("index")}
                              : axis_of(own.back(), operand.box_extent);
    Axis along{product.depth, pitch, operand.is_k_major ? step_depth : step_depth / operand.sharers,
               word("at").member("k")};
    across.stride = pitch;
    std::vector<Axis> axes = {operand.is_k_major ? along : across, operand.is_k_major ? across : along};
    for (auto run = outer.rbegin(); run != outer.rend(); ++run) axes.push_back(axis_of(*run, 1));
    if (const term::Groups* groups = operand.groups)
      axes.push_back({groups->count, groups->right_stride, 1, word("at").member("batch")});

    argument::TensorMap map{.buffer = factor.buffer,
                            .written = false,
                            .dtype = product.factor_dtype,
                            .offset = start_of(factor) - buffers_[index_of(factor.buffer)].phase,
                            .swizzle_bytes = Work::step_bytes,
                            .rounds_to_tf32 = product.factor_dtype == DType::Float32};
    std::vector<Value> arguments;
    for (const Axis& axis : axes) {
      if (!map.sizes.empty()) map.byte_strides.push_back(axis.stride * size_of(map.dtype));
      map.sizes.push_back(axis.size);
      map.box.push_back(static_cast<std::uint32_t>(axis.box));
      arguments.push_back(axis.coordinate);
    }
    arguments.insert(arguments.begin(),
                     b_.parameter(concat(hint, "_map"), "const __grid_constant__ TensorMap", std::move(map)));
    b_.evaluate(word("at").member("load")(arguments));
  }

  Value bias(const Pass& pass, const Side& side) {
    return b_.lambda("bias", {{"const gemm::Element&", "at"}}, [&] {
      const std::vector<Expr> point = element_point(side);
      std::vector<Value> values;
      for (const TermId id : pass.products) {
        const std::optional<term::Load>& load = product_at(work_.segment, id).bias;
        values.push_back(load ? b_.function(cuh::widen)({emitter_.pointer(
                                    load->buffer)[b_.integer(substitute(load->offset, Role::Axis, point))]})
                              : literal(0.0, DType::Float32));
      }
      return of_part(values);
    });
  }

  Emitter& emitter_;
  KernelBuilder& b_;
  const Work& work_;
  const Tiling& tiling_;
  const std::vector<Buffer>& buffers_;
};

std::string name_of(const std::vector<Problem>& problems) {
  const Work& work = *problems.front().work;
  const bool has_bias = work.has_bias(work.passes.front()) || work.has_bias(work.passes.back());
  return concat(work.producer ? "prologue_" : "", work.gather() != nullptr ? "gather_" : "",
                work.groups() ? "grouped_" : "", problems.size() > 1 ? "matmuls" : "matmul",
                work.parts() > 1 ? "_pair" : "", work.passes.size() > 1 ? "_and_matmul" : "",
                problems.front().tiling.splits > 1 ? "_split_k" : "", has_bias ? "_bias" : "");
}

}  // namespace

KernelSource emit_kernel(const std::vector<Problem>& problems, const Target& target,
                         std::vector<Buffer>& buffers) {
  const auto& [first, tiling] = problems.front();
  Target for_all = target;
  for_all.force_wide_offsets = std::ranges::any_of(problems, [&](const Problem& each) {
    const auto is_wide = [&](const Segment& own) {
      return choose_index_dtype(own, target, buffers) == DType::Int64;
    };
    return is_wide(each.work->segment) || (each.work->producer && is_wide(each.work->producer->segment));
  });
  Emitter emitter(first->segment, for_all, buffers, tiling.threads() + (first->producer ? 128 : 0),
                  first->width);
  KernelBuilder& b = emitter.b;
  const bool unrolls = problems.size() == 1 && is_worth_unrolling(problems.front(), target);
  const Value config =
      b.variable("config", "static constexpr gemm::Config", word(config_of(tiling, unrolls)));
  const Type skeleton = b.use(tiling.uses_wgmma() ? wgmma_gemm : mma_gemm, config.expression().text);
  b.evaluate(word("static_assert")(
      {infix(word(skeleton + "::shared_bytes"), "==", word(concat(tiling.shared_bytes())))}));
  std::vector<Value> written;
  Expr units;
  for (const Problem& problem : problems) {
    Emitter own(problem.work->segment, emitter, problem.work->width);
    written.push_back(ProblemWriter(own, *problem.work, problem.tiling, buffers).run(config));
    units += count_units(*problem.work, problem.tiling);
  }
  b.evaluate(word(skeleton + "::run")(written));

  // With wgmma, a block stays and takes one tile after another.
  const Expr clusters =
      tiling.uses_wgmma() ? min(units, target.device.multiprocessors / tiling.cluster) : units;
  KernelSource source = std::move(emitter).finish(
      name_of(problems), {.blocks = {clusters * tiling.cluster, 1, 1}, .cluster_blocks = tiling.cluster},
      tiling.uses_wgmma() ? 1 : 2);
  source.grid.shared_bytes = tiling.shared_bytes();
  return source;
}

}  // namespace warpweld::matmul
