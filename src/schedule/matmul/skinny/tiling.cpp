#include "schedule/matmul/skinny/tiling.h"

#include <algorithm>

#include "base/integers.h"
#include "schedule/matmul/cost.h"

namespace warpweld::matmul::skinny {
namespace {

constexpr int bytes_in_flight = 64 << 10;  // For each block. More gains nothing.
constexpr int most_stages = 8;
constexpr int fewest_rounds_in_split = 2;

bool are_alike(const Work& a, const Work& b) {
  return a.run() == b.run() && a.has_stream() == b.has_stream() && a.most_rows == b.most_rows &&
         a.product().depth == b.product().depth && a.product().factor_dtype == b.product().factor_dtype;
}

// Returns whether the device has room for two.
bool choose_stages(Tiling& tiling, const Device& device) {
  tiling.stages = clamped(1 + divide_up(bytes_in_flight, std::max(tiling.warps * tiling.slot_bytes(), 1)), 2,
                          most_stages);
  while (tiling.stages > 2 && tiling.shared_bytes() > device.shared_bytes_per_block) --tiling.stages;
  return tiling.shared_bytes() <= device.shared_bytes_per_block;
}

// So many that each multiprocessor has a tile.
int useful_splits(const Work& work, const Tiling& tiling, const Target& target) {
  const std::int64_t rounds =
      target.facts.range(work.product().depth).lowest / (std::int64_t{tiling.along()} * tiling.step_depth());
  const auto units = static_cast<std::int64_t>(modelled(count_units(work, tiling), target.facts));
  return clamped(rounds / fewest_rounds_in_split, 1,
                 target.device.multiprocessors / std::max<std::int64_t>(units, 1));
}

}  // namespace

int Tiling::shared_bytes() const {
  const int planes = run / 8, share = 8 / planes;
  const int left_step_bytes =
      planes * vector_bytes * (planes == 1 ? 4 * rows : ((4 * rows / share) | 1) * share);
  return warps * (stages * slot_bytes() + (rows + 1) / 2 * 128) +
         (held_steps > 0 ? held_steps : along() * stages) * left_step_bytes;
}

std::vector<Tiling> list_tilings(std::span<const Work> works, const Target& target) {
  const Work& first = works.front();
  Tiling tiling{first.most_rows, first.run(), 0, first.has_stream()};
  bool can_hold = true;
  for (const Work& work : works) {
    if (!are_alike(work, first)) return {};
    tiling.words = std::max(tiling.words, work.words());
    can_hold &= work.geometry.batch.axes.empty();
  }
  const std::int64_t steps = divide_up(target.facts.bound(first.product().depth), tiling.step_depth());
  can_hold &= steps * tiling.step_depth() * tiling.rows <= target.device.shared_bytes_per_block;

  // Decoding needs more warps to hide its latencies, which then have registers for only one band of rows.
  tiling.warps = !first.decoders.empty() && tiling.rows <= 8 && tiling.slot_bytes() <= 3072 ? 16 : 8;
  if (first.prologue &&
      !(tiling.teams = teams_for(*first.prologue, tiling.rows, tiling.threads(), target.facts)))
    return {};
  std::vector<Tiling> tilings;
  for (const bool is_held : {true, false}) {
    if (is_held ? !can_hold : first.prologue.has_value()) continue;
    tiling.held_steps = is_held ? static_cast<int>(steps) : 0;
    for (tiling.across = 1; tiling.across <= 8; tiling.across *= 2) {
      tiling.splits = 1;
      if (!choose_stages(tiling, target.device)) continue;
      tilings.push_back(tiling);
      if (works.size() == 1 && (tiling.splits = useful_splits(first, tiling, target)) > 1)
        tilings.push_back(tiling);
    }
  }
  return tilings;
}

Expr count_units(const Work& work, const Tiling& tiling) {
  const Geometry& geometry = work.geometry;
  return geometry.batch.extent() * tiling.splits *
         ceil_div(geometry.columns.extent(), tiling.tile_columns(work));
}

Expr count_waves(std::span<const Work> works, const Tiling& tiling, const Device& device) {
  Expr units;
  for (const Work& work : works) units += count_units(work, tiling);
  // Each work but one may leave a block short of its turns.
  return ceil_div(units, std::max<std::int64_t>(device.multiprocessors + 1 - std::ssize(works), 1));
}

std::string describe(const Tiling& tiling) {
  return concat("skinny, ", tiling.across, " x ", tiling.along(), " warps, ", tiling.stages, " stages",
                tiling.teams            ? ", prologue"
                : tiling.held_steps > 0 ? ", rows held"
                                        : "",
                tiling.splits > 1 ? concat(", K split in ", tiling.splits) : "");
}

}  // namespace warpweld::matmul::skinny
