// Plans for reductions along outer axes.
#include <algorithm>
#include <numeric>
#include <utility>

#include "base/integers.h"
#include "schedule/access.h"
#include "schedule/occupancy.h"
#include "schedule/team_planner.h"

namespace warpweld {
namespace {

constexpr int line_vectors = 8;  // A strip narrower than a cache line wastes DRAM bursts.

class ColumnPlanner : TeamPlanner {
 public:
  ColumnPlanner(const Segment& segment, const Sweeps& sweeps, const Target& target, int width)
      : TeamPlanner(segment, sweeps, target, width), width_(width) {
    const Geometry& geometry = sweeps.geometry;
    const Walk across = walk_across(segment, geometry, {width_}, facts_);
    const int group = static_cast<int>(segment.points(geometry.grouped).constant_part());
    unit_ = group / std::gcd(group, width_);
    const auto merges_group = [&](TermId id) { return segment.combine(id).along.covers(geometry.grouped); };
    finest_group_ = std::ranges::all_of(segment.find<term::Combine>(), merges_group) ? group : 1;
    rows_ = facts_.bound(segment.points(geometry.walked), 1, endless);
    slots_ = facts_.bound(across.slots(), 1, 4 * resident_threads_);
    burst_ = sweeps.list.back().turned.empty() ? 1 : turned_rows(segment, facts_);
    is_shifted_ = across.is_ragged();
    line_ = line_vectors * vector_width(segment, facts_) / width_;
    if (!geometry.walked.empty()) {
      const std::int64_t pitch = std::abs(step_along(geometry.anchor, geometry.walked.last(), facts_));
      splits_lines_ = pitch % (line_ * width_) != 0;
      row_slots_ = divide_up(pitch, width_);
    }
    for (const Sweep& sweep : sweeps.list)
      state_bytes_ = std::max(state_bytes_, state_bytes(segment, sweep.reductions));
    for (const TermId id : segment.find<term::Load>())
      column_values_ += !is_major(segment, id) && !segment[id].axes.meets(geometry.walked) ? 1 : 0;
  }

  std::vector<TeamPlan> plans() && {
    sweeps_.revisits_data() ? add_persistent() : add_streaming();
    std::erase_if(plans_,
                  [&](const TeamPlan& plan) { return shared_bytes(plan) > device_.shared_bytes_per_block; });
    TeamPlan plain{.team = team(line_, rows_, block_threads), .stream = burst_, .burst = burst_};
    while (plain.team.down > 1 && shared_bytes(plain) > device_.shared_bytes_per_block) plain.team.down /= 2;
    plain.team.interleave = std::min(plain.team.interleave, plain.team.down);
    plans_.push_back(plain);
    return std::move(plans_);
  }

 private:
  bool loads_part_of_a_word() const { return line_ > warp_size; }
  std::int64_t strips(const Team& team) const { return divide_up(slots_, team.across); }

  // At most `most_down` lines, in a strip of whole groups that is at least `least_across` vectors wide if
  // there are so many.
  Team team(int least_across, std::int64_t most_down, int threads) const {
    const int down = clamped(power_of_two_above(most_down), 1, threads);
    const std::int64_t wanted = std::min<std::int64_t>(std::max(least_across, threads / down), slots_);
    // Whole groups and, unless the strip is a whole row, whole sectors.
    const bool cuts_rows = wanted > 1 && wanted < slots_ && wanted != row_slots_;
    const int step = unit_ % 2 == 1 && cuts_rows ? 2 * unit_ : unit_;
    const int across = static_cast<int>(round_up(wanted, step));
    Team team{width_, across, clamped(power_of_two_below(threads / across), 1, down)};
    if (burst_ > 1) team.interleave = std::min(team.down, 16);  // Their turned stores fill whole sectors.
    return team;
  }

  std::int64_t shared_bytes(const TeamPlan& plan) const {
    const Team& team = plan.team;
    const std::int64_t kept = std::int64_t{plan.kept} * team.threads() * slot_bytes_;
    if (team.down == 1 && unit_ == 1 && team.blocks == 1 && sweeps_.geometry.grouped.empty()) return kept;
    const auto exchanges =
        std::ranges::count_if(sweeps_.list, [](const Sweep& sweep) { return !sweep.reductions.empty(); });
    const std::int64_t results = std::int64_t{team.across} * width_ / finest_group_ *
                                 (1 + (plan.exchange == Exchange::Cluster ? team.blocks : 0));
    return kept + ((team.threads() + 1) * std::int64_t{width_} + results * exchanges) * state_bytes_ + 1024;
  }

  int registers(int vectors) const {
    return vectors * slot_bytes_ / (is_shifted_ ? 2 : 4) +
           width_ * std::max(state_bytes_ / 4 + 3, 2 + column_values_) + 16;
  }

  void add_streaming() {
    const int turn = clamped(rows_, 1, vectors_in(width_ * state_bytes_ > 32 || is_shifted_ ? 64 : 128));
    // Lines beyond those that fill the GPU only add to the work of combining.
    const std::int64_t lines = std::min(divide_up(rows_, turn), divide_up(4 * resident_threads_, slots_));

    // Few columns are cut into narrow strips, which is cheaper than an exchange between blocks.
    const bool is_small = slots_ * rows_ < 8 * resident_threads_;
    const auto add = [&](int across, int threads, int each, int most_registers) {
      TeamPlan plan{.team = team(is_small ? across / 2 : across, lines, threads), .stream = each};
      plan.resident_blocks =
          resident_blocks(device_, plan.team.threads(), most_registers, shared_bytes(plan));
      plan.team.blocks = split_for_balance(strips(plan.team), rows_ / (std::int64_t{plan.team.down} * each),
                                           std::int64_t{plan.resident_blocks} * device_.multiprocessors);
      // One block merges what all have left, a few results to a thread.
      plan.team.blocks = std::min(
          plan.team.blocks, clamped(96 * plan.team.threads() * unit_ / (plan.team.across * width_), 1, 1024));
      if (plan.team.blocks > 1)
        plan.exchange = Exchange::LastBlock;
      else
        plan.resident_blocks = 0;
      plans_.push_back(plan);
    };
    // Threads that also compute and store leave memory idle meanwhile, unless several blocks take turns.
    if (!sweeps_.list.front().stores.empty() && !is_small)
      add(2 * line_, block_threads, std::min(turn, 2), 80);
    const int usual_registers = std::max(registers(turn), 64);
    add(line_, 2 * block_threads, turn, usual_registers);
    add(16 * line_, 2 * block_threads, turn, usual_registers);
    add(4 * line_, block_threads, turn, usual_registers);
  }

  // The most that a block and each of its threads may have.
  struct Budget {
    int cache_lines = 1;  // In a strip's width.
    int threads = block_threads;
    int held_bytes, kept_bytes;
    int registers;
  };

  // A strip in the smallest cluster that holds it.
  void add_on_chip(const Budget& budget) {
    int most_held = vectors_in(budget.held_bytes), most_kept = vectors_in(budget.kept_bytes);
    if (burst_ > 1) most_kept += std::exchange(most_held, burst_) - burst_;
    // With few columns, a thread takes fewer vectors so that more threads work.
    const int each =
        clamped(rows_ * slots_ * 8 / resident_threads_, std::max(burst_, 2), most_held + most_kept);
    TeamPlan plan{.team = team(budget.cache_lines * line_, divide_up(rows_, each), budget.threads),
                  .burst = burst_};
    most_kept = static_cast<int>(round_up(std::max(most_kept, 0), plan.kept_turn()));
    const std::int64_t needed = divide_up(rows_, std::int64_t{plan.team.down} * (most_held + most_kept));
    const std::int64_t useful = std::min(divide_up(rows_, std::int64_t{plan.team.down} * each),
                                         device_.multiprocessors / strips(plan.team));
    const int most_blocks = device_.max_cluster_blocks;
    if (needed > most_blocks) return;
    plan.team.blocks = clamped(power_of_two_below(useful), power_of_two_above(needed), most_blocks);
    plan.exchange = plan.team.blocks > 1 ? Exchange::Cluster : Exchange::None;
    // Single 16-bit elements take so many instructions that a large cluster's waits are not hidden.
    plan.loses_to_two_passes = splits_lines_ && loads_part_of_a_word() && plan.team.blocks > 4;
    plan.held = most_held;
    plan = with_tiers(plan, rows_, std::int64_t{plan.team.down} * plan.team.blocks, most_kept);
    plan.resident_blocks =
        resident_blocks(device_, plan.team.threads(), budget.registers, shared_bytes(plan));
    plans_.push_back(plan);
  }

  // Teams that span the GPU. What they cannot keep they read again, from L2.
  void add_cooperative(int least_across, std::int64_t cached_bytes) {
    TeamPlan plan{
        .team = team(least_across, rows_, 2 * block_threads), .exchange = Exchange::Grid, .burst = burst_};
    // Strips that share cache lines take turns here, and so move those lines twice.
    plan.loses_to_two_passes = splits_lines_ && plan.team.across < row_slots_;
    // Each further input brings values of its own for every column, which take registers too.
    plan.held = burst_ > 1 ? burst_ : vectors_in(slot_bytes_ == vector_bytes ? 192 : 128);
    const std::int64_t step_bytes = std::int64_t{plan.team.threads()} * slot_bytes_;
    const std::int64_t room = (device_.shared_bytes_per_block - shared_bytes(plan)) / step_bytes;
    const int most_kept = clamped(room - room % plan.kept_turn(), 0, room);
    const std::int64_t cached = cached_bytes / device_.multiprocessors / step_bytes;
    plan = with_teams(plan, strips(plan.team),
                      divide_up(rows_, plan.team.down * (plan.held + most_kept + cached)));
    const std::int64_t members = std::int64_t{plan.team.down} * plan.team.blocks;
    plan = with_tiers(plan, rows_, members, most_kept);
    // A lone team stalls the whole GPU at each strip's exchange.
    const bool stalls = plan.teams == 1 && strips(plan.team) >= 4 && plan.stream > 0;
    plan.loses_to_two_passes |= gains_little(plan, divide_up(rows_, members), stalls);
    plans_.push_back(plan);
  }

  // As a few clusters do. Those of the largest size do not even find room on every multiprocessor.
  bool leaves_much_idle(const Team& cluster) const {
    const std::int64_t blocks = strips(cluster) * cluster.blocks;
    const bool is_one_short_wave =
        rows_ <= 8192 && 2 * blocks >= device_.multiprocessors && blocks <= device_.multiprocessors;
    if (cluster.blocks > 8 && burst_ == 1 && unit_ == 1 && !is_one_short_wave)
      return blocks <= 4 * std::int64_t{device_.multiprocessors};
    return 2 * blocks < device_.multiprocessors && rows_ > 8192;
  }

  // Most of a strip goes to shared memory: ptxas issues loads into many registers late, and they then wait in
  // turn.
  void add_persistent() {
    if (burst_ > 1) add_on_chip({.held_bytes = 128, .kept_bytes = 128, .registers = 96});
    if (unit_ > 1) add_on_chip({.held_bytes = 128, .kept_bytes = 384, .registers = 128});
    // A strip that splits cache lines wastes part of one at each edge, so a wide one wastes less.
    const bool has_long_rows = row_slots_ > 4 * line_;
    if (splits_lines_ && has_long_rows && !loads_part_of_a_word() && plans_.empty()) {
      add_on_chip({.cache_lines = 2, .held_bytes = 192, .kept_bytes = 320, .registers = 128});
      if (!plans_.empty() && plans_.back().team.blocks > 8) plans_.pop_back();
    }
    const std::size_t first = plans_.size();
    add_on_chip({.threads = 128, .held_bytes = 192, .kept_bytes = 320, .registers = 128});
    add_on_chip({.held_bytes = 64, .kept_bytes = 192, .registers = 80});
    // At the price of no larger a cluster, more warps hide its waits better.
    if (plans_.size() == first + 2) {
      TeamPlan &small = plans_[first], &large = plans_[first + 1];
      if (large.team.blocks > 1 && large.team.blocks <= small.team.blocks && large.resident_blocks >= 3)
        std::swap(small, large);
    }
    add_on_chip({.held_bytes = 192, .kept_bytes = 320, .registers = 128});
    if (rows_ <= std::int64_t{block_threads} / line_ * vectors_in(256)) return;

    const bool is_idle = !plans_.empty() && leaves_much_idle(plans_.front().team);
    const std::vector<TeamPlan> clusters = is_idle ? std::exchange(plans_, {}) : std::vector<TeamPlan>();
    if (splits_lines_ && !has_long_rows) add_cooperative(static_cast<int>(row_slots_), device_.l2_bytes / 2);
    // A team's exchange stalls its share of the GPU. Only with few teams is it worth reading again to have
    // fewer.
    add_cooperative(line_, 0);
    if (plans_.back().teams < 3) plans_.pop_back();
    add_cooperative(line_, device_.l2_bytes / 2);
    add_cooperative(2 * line_, device_.l2_bytes / 2);
    plans_.insert(plans_.end(), clusters.begin(), clusters.end());
  }

  int width_;
  int line_;  // The vectors of a cache line.
  int burst_;
  bool is_shifted_;            // Whether vectors straddle boundaries.
  bool splits_lines_ = false;  // Whether rows start in the middle of cache lines. Plans are right either way.
  std::int64_t row_slots_ = 0;  // From one row to the next.
  int unit_;                    // The fewest vectors that are whole groups.
  std::int64_t rows_, slots_;
  int finest_group_;  // The fewest columns that any reduction merges.
  int state_bytes_ = 4;
  int column_values_ = 0;  // Loads that are the same all down a column.
};

}  // namespace

int column_width(const Segment& segment, const Geometry& geometry, Facts& facts) {
  const Axes columns = contiguous_run(segment, geometry.anchor, segment.all() - geometry.walked);
  if (columns.empty() || std::abs(step_along(geometry.anchor, columns.last(), facts)) != 1) return 1;
  const bool is_stored = segment.whole_stores() > 0;
  int width = std::min(vector_width(segment, facts), 8);
  // A strip of large odd groups has few lines, so much of its work is merging lanes. Fewer are faster.
  const std::int64_t group = segment.points(geometry.grouped).constant_part();
  if (group / std::gcd(group, width) > 2 * line_vectors) width = std::min(width, 4);
  // Loads may straddle, so long rows that are only read keep their vectors.
  if (!is_stored && geometry.grouped.empty() && facts.is_large(segment.points(columns), 8 * width))
    return width;
  const Expr row_start = at_start_of(columns, geometry.anchor);
  while (width > 1 && !(facts.is_multiple(segment.points(columns), width) &&
                        (!is_stored || is_aligned(row_start, width, facts))))
    width /= 2;
  return width;
}

std::vector<TeamPlan> plan_columns(const Segment& segment, const Sweeps& sweeps, const Target& target) {
  return ColumnPlanner(segment, sweeps, target, column_width(segment, sweeps.geometry, target.facts)).plans();
}

}  // namespace warpweld
