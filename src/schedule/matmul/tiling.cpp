#include "schedule/matmul/tiling.h"

#include <algorithm>
#include <numeric>

#include "base/integers.h"
#include "base/text.h"
#include "schedule/matmul/cost.h"

namespace warpweld::matmul {
namespace {

using enum Skeleton;

constexpr int most_stages = 8;
constexpr int most_sum_registers = 192;    // Of the 240 that a consumer has.
constexpr int most_deferred_operands = 2;  // The rest of the registers hold no more.
constexpr int most_gathered_rows = 128;    // Their numbers must fit the producers' registers.
constexpr int fewest_steps_in_split = 8;
constexpr int dealer_bytes = 256;
constexpr int panel_columns = 64;  // Of an operand that is not K-major.

// clang-format off
constexpr Tiling shapes[] = {
    {PingPong, 128, 192},    {PingPong, 128, 160},    {PingPong, 128, 128},    {PingPong, 128, 96},
    {PingPong, 128, 64},     {PingPong, 64, 256},     {PingPong, 64, 128},     {PingPong, 64, 64},
    {Deferred, 128, 256},    {Deferred, 128, 224},
    {Cooperative, 128, 256}, {Cooperative, 256, 128}, {Cooperative, 128, 192}, {Cooperative, 128, 128},
    {Cooperative, 128, 64},
    {Multistage, 128, 128},  {Multistage, 128, 64},   {Multistage, 64, 128},   {Multistage, 64, 64},
};
// clang-format on

// At any size of this class.
std::int64_t fewest_steps(const Work& work, Facts& facts) {
  if (work.groups()) return 1;
  const Pass& pass = work.passes.front();
  return divide_up(facts.range(work.leader(pass).depth).lowest, work.step_depth(pass));
}

bool keeps_float32(const Work& work, const Tiling& tiling, const Pass& pass) {
  return tiling.splits > 1 || !work.is_rounded(pass);
}

// Those that change with the row as well as the column, and so are fetched ahead.
std::ptrdiff_t whole_operands(const Work& work) {
  return std::ranges::count_if(work.segment.find<term::Load>(), [&](TermId id) {
    return work.segment[id].axes.meets(work.geometry.rows.set()) &&
           work.segment[id].axes.meets(work.geometry.columns.set());
  });
}

// Sums that stay float32 leave the epilogue no registers of their own, where rounded ones free half.
bool fits_registers(const Work& work, const Tiling& tiling) {
  const int sums = tiling.slabs() * tiling.columns / 2;
  const auto held = [&](const Pass& pass) { return keeps_float32(work, tiling, pass) ? sums : sums / 2; };
  const Pass &first = work.passes.front(), &last = work.passes.back();
  const int earlier = work.passes.size() > 1 || tiling.skeleton == Deferred ? held(first) : 0;
  if (tiling.skeleton == Deferred && whole_operands(work) > most_deferred_operands) return false;
  const int in_epilogue = held(last) + (work.passes.size() > 1 ? held(first) : 0);
  const auto is_promoted = [&](const Pass& pass) { return work.leader(pass).is_promoted; };
  const int portion = !tiling.uses_wgmma() ? sums : tiling.columns / (tiling.columns > 192 ? 4 : 2);
  const int of_step = std::ranges::any_of(work.passes, is_promoted) ? portion : 0;
  const int beside = tiling.skeleton == Deferred ? std::max(earlier, of_step) : earlier + of_step;
  return sums + beside <= (tiling.uses_wgmma() ? most_sum_registers : 128) && in_epilogue <= 128;
}

// wgmma transposes only 16-bit floats. For TF32 it has not been timed, so it must be asked for.
bool can_use_wgmma(const Work& work, const Pass& pass, const Target& target) {
  const DType dtype = work.leader(pass).factor_dtype;
  if (!target.device.has_wgmma || work.checks_indices) return false;
  if (dtype == DType::Float32 && target.matmul != MatmulMode::Generated) return false;
  return is_narrow_float(dtype) || (pass.left_is_k_major && pass.right_is_k_major);
}

bool suits_dtype(const Work& work, const Pass& pass, const Tiling& tiling, const Target& target) {
  const term::Matmul& product = work.leader(pass);
  if (tiling.uses_wgmma() ? !can_use_wgmma(work, pass, target)
                          : is_float8(product.factor_dtype) && !target.device.has_float8_mma)
    return false;
  const bool cuts_lines = product.groups && product.groups->cuts_depth && pass.left_is_k_major;
  if (cuts_lines && !tiling.uses_wgmma()) return false;
  // Scales that change along K slow multicast down, and need the registers that a deferred epilogue takes.
  const bool scales_steps = product.scales && product.scales->vary_along_k();
  if (scales_steps && (tiling.cluster > 1 || tiling.skeleton == Deferred)) return false;
  if (const term::Gather* gather = work.gather()) {
    if (!gather->is_of_left && tiling.cluster > 1) return false;  // Multicast cannot gather.
    if (work.has_groups_of_rows() && tiling.rows > most_gathered_rows) return false;
  }
  const auto [narrower, wider] = std::minmax({Work::scaled_block, tiling.columns / work.parts()});
  if (pass.scales_blocks && wider % narrower != 0) return false;
  // While one warpgroup promotes its sums, another must be multiplying.
  return !product.is_promoted || tiling.skeleton != PingPong;
}

// With a second column of tiles, each element would be computed twice.
bool suits_producer(const Work& work, const Tiling& tiling, Facts& facts) {
  return tiling.skeleton == Cooperative && tiling.rows == 128 &&
         facts.at_least(tiling.columns, work.geometry.columns.extent());
}

bool suits(const Work& work, const Tiling& tiling, const Target& target) {
  if (work.producer && !suits_producer(work, tiling, target.facts)) return false;
  const int part_columns = tiling.columns / work.parts();
  const auto suits_pass = [&](const Pass& pass) { return suits_dtype(work, pass, tiling, target); };
  const bool splits_panels = std::ranges::any_of(work.passes, [&](const Pass& pass) {
    return !pass.right_is_k_major &&
           (tiling.uses_wgmma() ? part_columns : tiling.columns) % panel_columns != 0;
  });
  if (!std::ranges::all_of(work.passes, suits_pass) || part_columns % 32 != 0 || splits_panels) return false;
  if (tiling.cluster > (tiling.uses_wgmma() ? target.device.max_cluster_blocks : 1)) return false;
  if (tiling.skeleton == Deferred) {
    // Each piece of the last tile needs a step of this one. With groups, the kernel sees to that.
    const int pieces = tiling.slabs() * part_columns / 32;
    const bool needs_steps = !work.groups() && !work.is_promoted();
    if (work.passes.size() > 1 || (needs_steps && fewest_steps(work, target.facts) <= pieces)) return false;
  }
  return fits_registers(work, tiling);
}

// Returns whether the device has room for enough stages.
bool lay_out_shared_memory(const Work& work, Tiling& tiling, const Device& device) {
  int bytes_of_column = 0;  // In a piece of each product.
  for (const Pass& pass : work.passes)
    bytes_of_column += 16 * work.parts() * (keeps_float32(work, tiling, pass) ? 4 : 2);
  const auto lay_out = [&](int piece_columns) {
    tiling.piece_columns = piece_columns;
    tiling.staging_bytes = piece_columns * bytes_of_column;
    // A producer's loads wait in L1, which has what shared memory leaves.
    tiling.stages = tiling.uses_wgmma() && !work.producer ? most_stages : 3;
    while (tiling.stages > 0 && tiling.shared_bytes() > device.shared_bytes_per_block) --tiling.stages;
    return tiling.stages;
  };
  // Wide pieces store whole cache lines, but are not worth a stage.
  const bool may_be_wide = work.width == 8 && !work.stores_singly && tiling.splits == 1 &&
                           (tiling.skeleton != Deferred || work.is_promoted()) &&
                           tiling.columns / work.parts() % 64 == 0 && bytes_of_column <= 64;
  const int stages = lay_out(32);
  if (may_be_wide && lay_out(64) < std::min(stages, 5)) lay_out(32);
  return tiling.uses_wgmma() ? tiling.stages >= 3
                             : tiling.stages >= 2 && 4 * tiling.staging_bytes <= tiling.shared_bytes();
}

// So many that one wave is about full, if tiles are few and K is long.
int useful_splits(const Work& work, const Tiling& tiling, const Target& target) {
  if (work.passes.size() > 1 || work.groups() || tiling.skeleton == Deferred) return 1;
  const std::int64_t places = target.device.multiprocessors / tiling.cluster;
  const auto units = static_cast<std::int64_t>(modelled_units(work, tiling, target.facts));
  return clamped(fewest_steps(work, target.facts) / fewest_steps_in_split, 1,
                 places / std::max<std::int64_t>(units, 1));
}

}  // namespace

int Tiling::shared_bytes() const {
  return stages * stage_bytes() + (uses_wgmma() ? 8 * staging_bytes + 24 * stages + 16 : 0) +
         (deals ? dealer_bytes : 0);
}

Expr count_units(const Work& work, const Tiling& tiling) {
  const Geometry& geometry = work.geometry;
  const Expr rows = geometry.rows.extent();
  const Expr ragged = work.has_groups_of_rows() ? min(work.groups()->count, rows) : 0;
  return geometry.batch.extent() * tiling.splits * (ceil_div(rows, tiling.rows * tiling.cluster) + ragged) *
         ceil_div(geometry.columns.extent(), tiling.columns / work.parts());
}

int box_columns(const Work& work, const Pass& pass, const Tiling& tiling) {
  if (!pass.right_is_k_major) return panel_columns;
  return std::gcd(tiling.columns / std::max(work.parts(), tiling.cluster), work.short_run);
}

std::vector<Tiling> list_tilings(const Work& work, const Target& target) {
  std::vector<Tiling> tilings;
  const auto consider = [&](Tiling tiling) {
    const bool is_possible =
        suits(work, tiling, target) && lay_out_shared_memory(work, tiling, target.device);
    if (is_possible) tilings.push_back(tiling);
    return is_possible;
  };
  for (Tiling tiling : shapes) {
    // Short tiles wait for memory, and those that are left get all of its speed.
    tiling.deals = tiling.uses_wgmma() && work.groups() && tiling.rows > 64;
    for (const int cluster : {1, 2}) {
      tiling.cluster = cluster, tiling.splits = 1;
      if (consider(tiling) && (tiling.splits = useful_splits(work, tiling, target)) > 1) consider(tiling);
    }
  }
  return tilings;
}

std::string describe(const Tiling& tiling) {
  constexpr const char* names[] = {"cooperative", "deferred", "ping-pong", "mma.sync"};
  return concat(names[static_cast<int>(tiling.skeleton)], " ", tiling.rows, " x ", tiling.columns, ", ",
                tiling.stages, " stages", tiling.cluster > 1 ? ", multicast" : "",
                tiling.splits > 1 ? concat(", K split in ", tiling.splits) : "");
}

}  // namespace warpweld::matmul
