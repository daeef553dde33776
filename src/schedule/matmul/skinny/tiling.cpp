#include "schedule/matmul/skinny/tiling.h"

#include <algorithm>
#include <set>

#include "base/integers.h"
#include "schedule/matmul/cost.h"

namespace warpweld::matmul::skinny {
namespace {

constexpr int bytes_in_flight = 64 << 10;  // For each block. More gains nothing.
constexpr int most_stages = 8, most_across = 16;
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

// With wgmma, whole warpgroups lie side by side. Plain weights with so many rows are better off in tiles.
bool suits_wgmma(const Tiling& tiling, const Device& device) {
  return device.has_wgmma && tiling.along() == 1 && tiling.warps % 4 == 0 && tiling.run >= 32 &&
         tiling.rows > 2 * 8;
}

// The narrowest tile that needs no more waves than the widest does.
int fitting_across(std::span<const Work> works, Tiling tiling, const Target& target) {
  const auto waves = [&](int across) {
    tiling.across = across;
    return target.facts.hint(count_waves(works, tiling, target.device));
  };
  int across = most_across;
  while (across > 1 && waves(across - 1) == waves(most_across)) --across;
  return across;
}

// Of a block's warps: how many lie across the columns, and how many along K. Decoding needs more of them to
// hide its latencies, which then have registers for only one band of rows.
std::set<std::pair<int, int>> arrangements(std::span<const Work> works, const Tiling& tiling,
                                           const Target& target) {
  const bool is_decoded = !works.front().decoders.empty(), is_light = tiling.slot_bytes() <= 3072;
  const int most_warps = !is_light || tiling.rows > 64 ? 8 : is_decoded && tiling.rows <= 8 ? 28 : 16;
  const int fitting = fitting_across(works, tiling, target);
  std::set<std::pair<int, int>> found;
  for (const int across : {1, 2, 4, 8, 16, fitting, (fitting + 1) / 2, (fitting + 3) / 4 * 4}) {
    for (int along = 1; across * along <= most_warps; along *= 2) {
      if (across * along > 4) found.emplace(across, along);
    }
  }
  return found;
}

}  // namespace

int Tiling::shared_bytes() const {
  const int left_bytes = (held_steps > 0 ? held_steps : along() * stages) * left_step_bytes();
  return (left_bytes + 127) / 128 * 128 +
         warps * (stages * slot_bytes() + (along() > 1 ? (rows + 1) / 2 : 1) * 128);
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

  std::vector<Tiling> tilings;
  const auto add_if_it_fits = [&](Tiling each) {
    if (first.prologue && !(each.teams = teams_for(*first.prologue, each.rows, each.threads(), target.facts)))
      return;
    if (!choose_stages(each, target.device)) return;
    tilings.push_back(each);
    if (works.size() == 1 && (each.splits = useful_splits(first, each, target)) > 1) tilings.push_back(each);
  };
  for (const auto& [across, along] : arrangements(works, tiling, target)) {
    Tiling each = tiling;
    each.across = across;
    each.warps = across * along;
    if (!first.prologue) add_if_it_fits(each);
    each.uses_wgmma = !first.prologue && suits_wgmma(each, target.device);
    if (each.uses_wgmma) add_if_it_fits(each);
    each.uses_wgmma = false;
    each.held_steps = static_cast<int>(steps);
    if (can_hold) add_if_it_fits(each);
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
                tiling.uses_wgmma ? ", wgmma" : "",
                tiling.teams            ? ", prologue"
                : tiling.held_steps > 0 ? ", rows held"
                                        : "",
                tiling.splits > 1 ? concat(", K split in ", tiling.splits) : "");
}

}  // namespace warpweld::matmul::skinny
