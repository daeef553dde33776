#include "schedule/matmul/skinny/kernel.h"

#include <algorithm>
#include <list>

#include "kernel/dependent.h"
#include "schedule/matmul/skinny/decoding.h"
#include "schedule/matmul/skinny/epilogue.h"

namespace warpweld::matmul::skinny {
namespace {

constexpr DeviceName skeleton_type{"matmul/skinny_gemm.cuh", "gemm::skinny::Gemm"};
constexpr DeviceName make_problem{"matmul/skinny_problem.cuh", "gemm::skinny::problem"};
constexpr DeviceName arrange_left{"matmul/skinny_wgmma.cuh", "gemm::skinny::arrange_left"};

constexpr int arranging_threads = 128, arranged_elements = 32;  // The latter of each thread.

std::string_view spelling(bool truth) { return truth ? "true" : "false"; }

std::string config_of(const Tiling& tiling, bool loads_early) {
  return concat("{.rows = ", tiling.rows, ", .warps = ", tiling.warps, ", .across = ", tiling.across,
                ", .stages = ", tiling.stages, ", .uses_wgmma = ", spelling(tiling.uses_wgmma),
                ", .run = ", tiling.run, ", .has_stream = ", spelling(tiling.has_stream),
                ", .words = ", tiling.words, ", .held_steps = ", tiling.held_steps,
                ", .has_prologue = ", spelling(tiling.teams.has_value()),
                ", .loads_early = ", spelling(loads_early), "}");
}

// What comes through the ring.
std::vector<BufferId> weight_buffers(const Work& work) {
  std::vector<BufferId> buffers;
  for (const Decoder& decoder : work.decoders) {
    if (decoder.stream) buffers.push_back(decoder.stream->buffer);
    for (const Decoder::Source& source : decoder.words) buffers.push_back(source.buffer);
  }
  for (const TermId id : work.decoders.empty() ? work.passes.front().products : std::vector<TermId>())
    buffers.push_back(product_at(work.segment, id).right.buffer);
  return buffers;
}

bool needs_wide_offsets(const Work& work, const Target& target, const std::vector<Buffer>& buffers) {
  const auto needs_them = [&](const Segment& segment) {
    return choose_index_dtype(segment, target, buffers) == DType::Int64;
  };
  return needs_them(work.segment) || (work.prologue && needs_them(*work.prologue)) ||
         std::ranges::any_of(work.decoders, needs_them, &Decoder::segment);
}

class ProblemWriter {
 public:
  ProblemWriter(Emitter& host, const Work& work, const Tiling& tiling)
      : emitter_(work.segment, host, 1), b_(host.b), work_(work), tiling_(tiling) {
    for (const Decoder& decoder : work.decoders) of_decoders_.emplace_back(decoder.segment, host, 1);
  }

  // For wgmma, in a kernel before the product's.
  void arrange(const Value& config, BufferId arranged) && {
    b_.evaluate(b_.function(arrange_left, config.expression().text)(
        {extents(0, 0), left(), emitter_.workspace_pointer("arranged", arranged, true)}));
  }

  Value run(const Value& config, const Expr& first_block, const Expr& blocks,
            std::optional<BufferId> arranged) && {
    std::vector<Value> arguments = {
        extents(first_block, blocks),
        arranged ? emitter_.workspace_pointer("arranged", *arranged, false) : left(), stream()};
    const EmittedEpilogue epilogue = emit_epilogue(emitter_, work_);
    arguments.insert(arguments.end(), {epilogue.fetch, epilogue.apply});
    if (!work_.decoders.empty()) {
      const std::string run = concat("const gemm::skinny::Run<", config.expression().text, ">&");
      arguments.push_back(b_.procedure("copy_words", {element, {"gemm::skinny::WordCopier", "copy"}}, [&] {
        for_each_decoder(
            [](Emitter& emitter, const Decoder& decoder) { copy_words(emitter, decoder, word("copy")); });
      }));
      arguments.push_back(
          b_.procedure("decode", {element, {run, "run"}, {"u32*", "pairs"}, {"bool", "takes_shortcut"}}, [&] {
            for_each_decoder([](Emitter& emitter, const Decoder& decoder) {
              decode(emitter, decoder, word("run"), word("pairs"), word("takes_shortcut"));
            });
          }));
      if (std::ranges::any_of(work_.decoders, has_shortcut)) arguments.push_back(allows_shortcut(run));
    }
    return b_.constant("problem", "auto",
                       b_.function(make_problem, type_of(work_.product().factor_dtype), work_.parts(),
                                   spelling(work_.passes.front().right_is_k_major))(arguments));
  }

 private:
  static inline const Parameter element = {"const gemm::Element&", "at"};

  static Value is_first_part() { return infix(word("at").member("part"), "==", word("0")); }

  Value extents(const Expr& first_block, const Expr& blocks) {
    const auto& [batch, rows, columns, split_axis] = work_.geometry;
    std::vector<Value> counts;
    for (const Expr& count : {batch.extent(), rows.extent(), columns.extent(), work_.product().depth,
                              Expr(tiling_.splits), first_block, blocks})
      counts.push_back(b_.integer(count, DType::Int32));
    return b_.constant("extents", "gemm::skinny::Extents", braces(counts));
  }

  void for_each_decoder(const std::function<void(Emitter&, const Decoder&)>& write) {
    const auto first = [&] { write(of_decoders_.front(), work_.decoders.front()); };
    if (work_.parts() == 1) return first();
    b_.when(is_first_part(), first, [&] { write(of_decoders_.back(), work_.decoders.back()); });
  }

  Value allows_shortcut(const Type& run) {
    return b_.lambda("allows_shortcut", {element, {run, "run"}}, [&] {
      Value is_allowed = b_.variable("is_allowed", "bool", word("true"));
      for_each_decoder([&](Emitter& emitter, const Decoder& decoder) {
        check_shortcut(emitter, decoder, word("run"), is_allowed);
      });
      return is_allowed;
    });
  }

  // The Element may lie outside the factor, and is then not read.
  Value address_of(const term::Factor& factor, const Side& side) {
    const auto member = [&](std::string_view name, std::optional<Expr> last) {
      return b_.as_index(word(b_.index_type())({word("at").member(name)}), 0, std::move(last));
    };
    std::vector<Expr> point(work_.segment.extents.size());
    work_.geometry.batch.set_point(member("batch", work_.geometry.batch.extent() - 1), point);
    side.set_point(member("index", side.extent() - 1), point);
    const Expr offset =
        substitute(factor.offset, Role::Axis, point) + member("k", std::nullopt) * factor.stride;
    return infix(emitter_.pointer(factor.buffer), "+", b_.integer(offset, DType::Int64));
  }

  Value left() {
    if (work_.prologue) return word("gemm::Nothing{}");
    return b_.lambda("left", {element},
                     [&] { return address_of(work_.product().left, work_.geometry.rows); });
  }

  Value stream() {
    if (!tiling_.has_stream) return word("gemm::Nothing{}");
    return b_.lambda("stream", {element}, [&] {
      std::vector<Value> addresses;
      auto emitter = of_decoders_.begin();
      for (int part = 0; part < work_.parts(); ++part) {
        const term::Matmul& product = product_at(work_.segment, work_.passes.front().products[part]);
        addresses.push_back(word("static_cast<const void*>")(
            {work_.decoders.empty() ? address_of(product.right, work_.geometry.columns)
                                    : stream_address(*emitter++, work_.decoders[part])}));
      }
      return addresses.size() == 1 ? addresses.front()
                                   : select(is_first_part(), addresses.front(), addresses.back());
    });
  }

  Emitter emitter_;
  KernelBuilder& b_;
  const Work& work_;
  const Tiling& tiling_;
  std::list<Emitter> of_decoders_;
};

std::string name_of(std::span<const Work> works, const Tiling& tiling) {
  const Work& work = works.front();
  const char* prologue = !work.prologue ? "" : work.prologue->reduces_or_scans() ? "norm_" : "prologue_";
  return concat(prologue, work.decoders.empty() ? "" : "dequantise_",
                works.size() > 1 ? "skinny_matmuls" : "skinny_matmul", work.parts() > 1 ? "_pair" : "",
                tiling.splits > 1 ? "_split_k" : "", work.has_bias(work.passes.front()) ? "_bias" : "");
}

Value define_config(KernelBuilder& b, const Tiling& tiling, bool loads_early) {
  return b.variable("config", "static constexpr gemm::skinny::Config", word(config_of(tiling, loads_early)));
}

// Appends a workspace for each work to `arranged`.
KernelSource emit_arrangement(std::span<const Work> works, const Tiling& tiling, const Target& target,
                              std::vector<Buffer>& buffers, std::vector<BufferId>& arranged) {
  Emitter emitter(works.front().segment, target, buffers, arranging_threads, 1);
  const Value config = define_config(emitter.b, tiling, false);
  Expr most_bytes;
  for (const Work& work : works) {
    const Expr bytes = work.geometry.batch.extent() * ceil_div(work.product().depth, tiling.step_depth()) *
                       tiling.left_step_bytes();
    arranged.push_back(emitter.workspace(Buffer::Kind::Allocated, DType::UInt8, bytes));
    ProblemWriter(emitter, work, tiling).arrange(config, arranged.back());
    most_bytes = max(most_bytes, bytes);
  }
  const Expr blocks =
      min(ceil_div(most_bytes, 2 * arranged_elements * arranging_threads), 8 * target.device.multiprocessors);
  return std::move(emitter.b).finish("arrange_rows", {.blocks = {blocks, 1, 1}}, 0);
}

KernelSource emit_product(std::span<const Work> works, const Tiling& tiling, const Target& target,
                          std::vector<Buffer>& buffers, std::span<const BufferId> arranged) {
  bool loads_early = true;
  for (const Work& work : works) {
    for (const BufferId id : weight_buffers(work)) loads_early &= buffers[index_of(id)].is_constant;
  }
  Emitter emitter(works.front().segment, target, buffers, tiling.threads(), 1);
  KernelBuilder& b = emitter.b;
  const Value config = define_config(b, tiling, loads_early);
  const Value skeleton = b.variable("skeleton", b.use(skeleton_type, config.expression().text));
  b.evaluate(word("static_assert")(
      {infix(skeleton.member("shared_bytes"), "==", word(concat(tiling.shared_bytes())))}));

  const Expr waves = count_waves(works, tiling, target.device);
  std::vector<Value> problems;
  Expr blocks;
  for (const Work& work : works) {
    const Expr own = ceil_div(count_units(work, tiling), waves);
    const auto left = arranged.empty() ? std::nullopt : std::optional(arranged[problems.size()]);
    problems.push_back(ProblemWriter(emitter, work, tiling).run(config, blocks, own, left));
    blocks += own;
  }
  b.evaluate(skeleton.member("start")(problems));
  std::optional<Emitter> of_prologue;
  if (tiling.teams)
    prefetch_shared_operands(of_prologue.emplace(works.front().prologue.value(), emitter, prologue_width));
  if (loads_early) b.evaluate(b.function({"dependent_launch.cuh", end_of_early_loads})({}));
  if (of_prologue) emit_prologue(*of_prologue, tiling.teams.value(), skeleton);
  b.evaluate(skeleton.member("finish")(problems));

  KernelSource source = std::move(emitter).finish(name_of(works, tiling), {.blocks = {blocks, 1, 1}}, 1);
  // Given room, the blocks of a successor would pile up on the first multiprocessors to have any, and leave
  // others idle.
  const int excluding_bytes =
      target.device.has_dependent_launch ? target.device.shared_bytes_per_multiprocessor / 2 : 0;
  source.grid.shared_bytes = std::max(tiling.shared_bytes(), excluding_bytes);
  return source;
}

}  // namespace

std::vector<KernelSource> emit_kernels(std::span<const Work> works, const Tiling& tiling,
                                       const Target& target, std::vector<Buffer>& buffers) {
  Target for_all = target;
  for (const Work& work : works) for_all.force_wide_offsets |= needs_wide_offsets(work, target, buffers);
  std::vector<KernelSource> kernels;
  std::vector<BufferId> arranged;
  if (tiling.uses_wgmma) kernels.push_back(emit_arrangement(works, tiling, for_all, buffers, arranged));
  kernels.push_back(emit_product(works, tiling, for_all, buffers, arranged));
  return kernels;
}

}  // namespace warpweld::matmul::skinny
