#include "schedule/attention/decoding.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/integers.h"
#include "kernel/device_names.h"
#include "schedule/attention/arguments.h"
#include "schedule/attention/rules.h"

namespace warpweld::attention {
namespace {

using Use = Arguments::Use;

constexpr DeviceName skeleton{"attention/decoding.cuh", "attention::Decoding"};
constexpr DeviceName merge_pieces{"attention/shares.cuh", "attention::merge_pieces"};

// As in device/attention/decoding.cuh.
constexpr int partial_result_bytes = 24, barrier_bytes = 16;
constexpr int tile_rows = 16, step_keys = 16, most_columns_in_registers = 384;

constexpr int block_warps = 4, usual_resident_blocks = 2;
constexpr int ring_bytes = 16 << 10;  // Of a warp. Eight then have 64 KB in flight, twice what memory needs.
constexpr int most_stages = 4;
constexpr int least_share_steps = 4;  // A shorter share would cost more to merge than it saves.
constexpr int most_merging_threads = 256, most_merging_ways = 8, pieces_in_flight = 4;

// Of a warp. With more, a team that has the one long sequence would take longer than shares and their merge.
constexpr int most_team_steps = 8;
constexpr double full_wave = 0.9;
constexpr int most_columns_of_wide_blocks = 128;  // With more, two blocks of eight warps lack registers.

struct Layout {
  int stages;
  int team_blocks = 0;  // Or none, if the keys are dealt into shares.
  int warps = block_warps, resident_blocks = usual_resident_blocks;
};

int stage_bytes(const Work& work) {
  std::int64_t bytes = 0;
  for (const Cache& cache : *work.caches)
    bytes += step_keys * round_up(cache.size() * size_of(cache.dtype()), panel_row_bytes);
  return static_cast<int>(bytes);
}

// For the queries of a warp, where registers cannot hold them.
int query_bytes(int head_size, int value_size, DType key_dtype) {
  const std::int64_t columns = round_up(head_size, 2 * vector_bytes / size_of(key_dtype));
  return head_size + value_size <= most_columns_in_registers ? 0 : static_cast<int>(2 * tile_rows * columns);
}

int shared_bytes(const Work& work, const Layout& layout) {
  const int own = layout.stages * stage_bytes(work) +
                  query_bytes(work.head_size(), work.value_size(), work.caches->front().dtype());
  if (layout.team_blocks == 0) return layout.warps * own;
  const auto piece = static_cast<int>(round_up(tile_rows * (work.value_size() + 2) * 4, 1024));
  const int inbox = barrier_bytes + tile_rows * work.value_size() / 4 * partial_result_bytes;
  return layout.warps * std::max(own, piece) + (layout.team_blocks > 1 ? inbox : 0);
}

int fitting_blocks(const Work& work, const Layout& layout, const Device& device) {
  const int reserved = device.shared_bytes_per_multiprocessor - device.shared_bytes_per_block;
  return device.shared_bytes_per_multiprocessor / (shared_bytes(work, layout) + reserved);
}

// Of one sequence: its heads of keys, times their tiles of queries.
Expr sheets_of_sequence(const Work& work) {
  return work.extent(head_axis) * ceil_div(work.rows(), tile_rows);
}

class Lowering {
 public:
  Lowering(const Work& work, const Layout& layout, const Target& target, std::vector<Buffer>& buffers)
      : work_(work),
        layout_(layout),
        target_(target),
        buffers_(buffers),
        tiling_{.uses_wgmma = false, .rows = tile_rows, .columns = step_keys, .stages = layout.stages},
        sheets_(sheets_of_sequence(work)) {}

  std::vector<KernelSource> run() && {
    if (layout_.team_blocks > 0) return {kernel_of_teams()};
    shares_ = count_shares();
    const Expr places = (shares_ + work_.extent(batch_axis)) * work_.extent(head_axis) * work_.rows();
    pieces_ = {workspace(DType::Float32, places * work_.value_size()), workspace(DType::Float32, places * 2),
               workspace(DType::Int32, work_.extent(batch_axis) * 2)};
    return {kernel_of_shares(), merge_kernel()};
  }

 private:
  // So many that the GPU holds all their warps at once, unless there cannot be enough keys.
  Expr count_shares() const {
    const Device& device = target_.device;
    const int blocks = std::min(layout_.resident_blocks, fitting_blocks(work_, layout_, device));
    const Expr most_steps = work_.extent(batch_axis) * ceil_div(work_.columns(), step_keys);
    return max(1, min(device.multiprocessors * blocks * layout_.warps / sheets_,
                      ceil_div(most_steps, least_share_steps)));
  }

  BufferId workspace(DType dtype, const Expr& elements) {
    buffers_.push_back({Buffer::Kind::Allocated, dtype, elements});
    return static_cast<BufferId>(buffers_.size() - 1);
  }

  Value pieces(KernelBuilder& b, Use use) const {
    std::vector<Value> members;
    for (const BufferId id : pieces_)
      members.push_back(b.parameter("pieces", type_of(buffers_[index_of(id)].dtype) + "*",
                                    argument::Pointer{id, use == Use::Written}));
    return braces(std::move(members));
  }

  // Calls a function of the skeleton. `more` gives the arguments that follow the common ones.
  template <class More>
  KernelSource main_kernel(std::string_view function, const Expr& blocks, More more) const {
    KernelBuilder b(DType::Int32, layout_.warps * warp_size);
    Arguments arguments(b, work_, tiling_);
    const auto& [keys, values] = *work_.caches;
    const Type kernel = b.use(skeleton, arguments.config(), type_of(keys.dtype()), type_of(values.dtype()),
                              layout_.warps, layout_.team_blocks);
    const Value problem = arguments.problem();
    const EmittedRules emitted = emit_rules(b, work_, target_, buffers_);
    const int bytes = shared_bytes(work_, layout_);

    b.evaluate(
        word("static_assert")({infix(word(kernel + "::shared_bytes")({}), "==", word(concat(bytes)))}));
    std::vector<Value> given = {arguments.rows("q", work_.operands.at(op::Attention::Query)),
                                emitted.caches.at(0), emitted.caches.at(1), problem, emitted.rules};
    std::ranges::move(more(b, arguments), std::back_inserter(given));
    b.evaluate(word(concat(kernel, "::", function))(given));
    if (emitted.faulted)
      b.evaluate(b.function(cuh::checked, "int", "false")({*emitted.faulted, word("1"), word("true")}));

    const Grid grid = {.blocks = {blocks, 1, 1}, .cluster_blocks = std::max(layout_.team_blocks, 1)};
    KernelSource source = std::move(b).finish("attention_decoding", grid, layout_.resident_blocks);
    source.grid.shared_bytes = bytes;
    return source;
  }

  KernelSource kernel_of_teams() const {
    const Placement& out = work_.results.at(Result::Out);
    return main_kernel("run_team", work_.extent(batch_axis) * sheets_ * layout_.team_blocks,
                       [&](KernelBuilder& b, Arguments& arguments) {
                         return std::vector{arguments.rows("out", out, Use::Written),
                                            b.integer(out.shape[query_axis])};
                       });
  }

  KernelSource kernel_of_shares() const {
    return main_kernel(
        "run_shares", ceil_div(shares_ * sheets_, layout_.warps), [&](KernelBuilder& b, Arguments&) {
          return std::vector{pieces(b, Use::Written), b.integer(shares_), b.integer(least_share_steps)};
        });
  }

  KernelSource merge_kernel() const {
    const int quads = work_.value_size() / 4;
    const std::int64_t pieces_each = target_.facts.hint(shares_ / work_.extent(batch_axis)) + 1;
    const auto wanted = std::bit_ceil(static_cast<unsigned>(divide_up(pieces_each, pieces_in_flight)));
    const int ways = std::min({static_cast<int>(wanted), most_merging_ways, most_merging_threads / quads});

    KernelBuilder b(DType::Int32, ways * quads);
    Arguments arguments(b, work_, tiling_);
    const Placement& out = work_.results.at(Result::Out);
    const double blind = work_.op.blind_is_nan ? std::numeric_limits<double>::quiet_NaN() : 0;
    b.evaluate(b.function(merge_pieces, work_.value_size(), ways, type_of(out.dtype))(
        {pieces(b, Use::Read), arguments.rows("out", out, Use::Written), b.integer(out.shape[head_axis]),
         b.integer(out.shape[query_axis]), literal(blind, DType::Float32)}));
    return std::move(b).finish("attention_merge", {.blocks = {count_sheets(work_) * work_.rows(), 1, 1}}, 1);
  }

  const Work& work_;
  const Layout layout_;
  const Target& target_;
  std::vector<Buffer>& buffers_;
  Tiling tiling_;
  Expr sheets_;
  Expr shares_;
  std::array<BufferId, 3> pieces_{};
};

int usual_stages(const Work& work, int warps) {
  return std::clamp(ring_bytes * block_warps / warps / stage_bytes(work), 2, most_stages);
}

Expr count_teams(const Work& work) { return work.extent(batch_axis) * sheets_of_sequence(work); }

// The largest that the GPU holds all at once.
Layout layout_of_teams(const Work& work, const Target& target) {
  const Device& device = target.device;
  const auto exceed = [&](int blocks, int resident) {
    return target.facts.is_large(count_teams(work), resident * device.multiprocessors / blocks + 1);
  };
  int blocks = 1;
  while (blocks < std::min(portable_cluster_blocks, device.max_cluster_blocks) &&
         !exceed(2 * blocks, usual_resident_blocks))
    blocks *= 2;
  const Layout wide = {usual_stages(work, 2 * block_warps), blocks, 2 * block_warps,
                       exceed(blocks, 1) ? usual_resident_blocks : 1};
  const bool fits =
      fitting_blocks(work, wide, device) >= wide.resident_blocks &&
      (wide.resident_blocks == 1 || work.head_size() + work.value_size() <= most_columns_of_wide_blocks);
  return fits ? wide : Layout{usual_stages(work, block_warps), blocks};
}

// If no sequence can be long, or if all are equally long and their teams are one full wave. Clusters that
// must share multiprocessors are slower than shares.
bool prefers_teams(const Work& work, const Layout& layout, const Target& target) {
  const auto are_at_least = [&](int blocks) {
    return target.facts.is_large(count_teams(work) * layout.team_blocks, blocks);
  };
  const int multiprocessors = target.device.multiprocessors, wave = layout.resident_blocks * multiprocessors;
  if (layout.team_blocks > 1 ? are_at_least(multiprocessors + 1) : !are_at_least(multiprocessors))
    return false;
  if (!target.facts.is_large(work.columns(),
                             layout.team_blocks * layout.warps * most_team_steps * step_keys + 1))
    return true;
  const bool is_even = !work.ranges || work.ranges->shape[batch_axis] == 1;
  return is_even && layout.team_blocks == 1 && are_at_least(static_cast<int>(full_wave * wave)) &&
         !are_at_least(wave + 1);
}

std::string describe(const Work& work, const Layout& layout) {
  std::vector<std::string> parts = {"decoding by mma", concat(layout.stages, " stages")};
  if (layout.team_blocks > 0)
    parts.push_back(concat("teams of ", layout.team_blocks * layout.warps, " warps"));
  if (std::ranges::any_of(*work.caches, &Cache::is_gathered)) parts.emplace_back("gathered cache");
  if (std::ranges::any_of(*work.caches, is_float8, &Cache::dtype)) parts.emplace_back("8-bit cache");
  std::ranges::move(describe_scores(work), std::back_inserter(parts));
  return join(parts, ", ");
}

}  // namespace

std::vector<Plan> plan_decoding(const std::shared_ptr<const Work>& work, const Target& target) {
  const int usual = usual_stages(*work, block_warps);
  const Layout teams = layout_of_teams(*work, target);
  std::vector<Layout> layouts = {{usual}, teams, {usual + usual / 2}, {1}};
  if (prefers_teams(*work, teams, target)) std::swap(layouts[0], layouts[1]);

  std::vector<Plan> plans;
  for (const Layout& layout : layouts) {
    if (shared_bytes(*work, layout) > target.device.shared_bytes_per_block) continue;
    plans.push_back(
        {"attention", describe(*work, layout), [work, layout, target](std::vector<Buffer>& buffers) {
           return Lowering(*work, layout, target, buffers).run();
         }});
  }
  return plans;
}

bool can_decode(int head_size, int value_size, const Device& device) {
  const std::int64_t row_bytes =
      round_up(2 * head_size, panel_row_bytes) + round_up(2 * value_size, panel_row_bytes);
  const std::int64_t warp_bytes =
      step_keys * row_bytes + query_bytes(head_size, value_size, DType::Float8E4M3);
  return head_size <= op::Attention::widest_values &&
         block_warps * warp_bytes <= device.shared_bytes_per_block;
}

}  // namespace warpweld::attention
