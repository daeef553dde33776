#include "schedule/matmul/skinny/cost.h"

#include <algorithm>
#include <cmath>

#include "schedule/access.h"
#include "schedule/matmul/cost.h"
#include "schedule/matmul/rates.h"

namespace warpweld::matmul::skinny {
namespace {

using namespace rates;

// These are derived from a hand-written kernel of this design and from cuBLASLt beside it, and are not
// fitted. Both stream at the same rate, so this model takes the library's share of memory and its benefit of
// doubt.
constexpr double first_stage_cycles = 3500;
constexpr double memory_latency_cycles =
    1600;                                   // Under load. With the ring, it bounds what one block can pull.
constexpr double most_bytes_of_block = 24;  // In a cycle.
constexpr double short_reads_cost = 0.02;   // For each halving of what a round reads of a row.
constexpr double mma_sync_peak_share = 0.6;
constexpr double step_instructions = 80, tile_cycles = 400, point_instructions = 24;
constexpr double strided_store_instructions = 256;  // Each element is a partial write of a sector of L2.
constexpr double barrier_cycles = 150, prologue_cycles = 1200;

// For all that is unlike what those two were timed on: a layer of a language model, on an H100.
constexpr double doubt = 1.25;
constexpr double least_timed_depth = 512;

// A deep ring lets loads and other work hide each other better than `overlapped` says.
double behind_ring(double load_cycles, double other_cycles) {
  return std::cbrt(std::pow(load_cycles, 3) + std::pow(other_cycles, 3));
}

double instructions_of(const Segment& segment) {
  double count = 0;
  for (const Term& term : segment.terms) {
    const auto* elementwise = term.as<term::Elementwise>();
    if (!term.axes.empty()) count += elementwise != nullptr ? traits(elementwise->op).cost : 1;
  }
  return count;
}

// Neighbouring threads have neighbouring columns.
bool has_strided_store(const Work& work, const Facts& facts) {
  const std::optional<int> axis = contiguous_axis(largest_store(work.segment, facts), facts);
  return axis && work.geometry.rows.set().contains(*axis);
}

// For each point.
double epilogue_instructions(const Work& work, const Facts& facts) {
  return point_instructions + instructions_of(work.segment) +
         (has_strided_store(work, facts) ? strided_store_instructions : 0);
}

bool is_like_timed(const Work& work, const Target& target) {
  const Sizes sizes = sizes_of(work.geometry, work.product(), target.facts);
  return target.device.has_wgmma && sizes.batches == 1 && sizes.depth >= least_timed_depth &&
         !has_strided_store(work, target.facts);
}

// Of a block. Its units work beside each other, so the busiest counts.
double round_cycles(const Work& work, const Tiling& tiling, const Facts& facts) {
  const double bands = std::ceil(tiling.rows / 8.0), left_bytes = 2.0 * tiling.rows * tiling.step_depth();
  const double streamed_left_bytes = tiling.held_steps > 0 ? 0 : tiling.along() * left_bytes;
  const double decoding = work.decoders.empty() ? 0 : 2 * tiling.run * work.decoders.front().instructions();
  const double instructions = step_instructions + decoding + bands * 3 * tiling.run / 8;
  // L1 serves one line in a cycle, however little of it a load wants.
  const double lines = work.decoders.empty() ? 0 : 2.0 * work.decoders.front().cache_lines(facts);
  const bool has_barrier = tiling.held_steps == 0 && tiling.across > 1;
  return (has_barrier ? barrier_cycles : 0) +
         std::max({
             tiling.threads() * instructions / instructions_alone,
             tiling.warps * bands * 8 * 16 * tiling.step_depth() / multiplications / mma_sync_peak_share,
             (tiling.warps * (2 * tiling.slot_bytes() + left_bytes) + streamed_left_bytes) / shared_bytes,
             2 * streamed_left_bytes / l2_bytes,
             tiling.warps * lines,
         });
}

// Before a block's first product, while its ring waits.
double holding_cycles(const Work& work, const Tiling& tiling) {
  const double elements = 1.0 * tiling.rows * tiling.held_steps * tiling.step_depth();
  if (!work.prologue) return 2 * elements / l2_bytes;
  return prologue_cycles +
         elements * (2 / l2_bytes + instructions_of(*work.prologue) / 2 / instructions_alone);
}

}  // namespace

double microseconds(std::span<const Work> works, const Tiling& tiling, const Target& target) {
  Facts& facts = target.facts;
  const Work& first = works.front();
  double bytes = 0, points = 0;
  for (const Work& work : works) {
    const Sizes sizes = sizes_of(work.geometry, work.product(), facts);
    const double runs = sizes.batches * sizes.columns * work.parts() * sizes.depth / tiling.run;
    bytes += runs * (tiling.has_stream ? Decoder::stream_bytes : Decoder::word_bytes * tiling.words) +
             2 * sizes.batches * sizes.rows * sizes.depth + access_bytes(work.segment, facts);
    points += sizes.batches * sizes.rows * sizes.columns * work.parts();
  }
  const double waves = modelled(count_waves(works, tiling, target.device), facts);
  const double rounds =
      std::ceil(std::ceil(modelled(first.product().depth, facts) / (tiling.along() * tiling.step_depth())) /
                tiling.splits);

  const double halvings =
      std::log2(first.passes.front().right_is_k_major ? tiling.across : std::max(4 / tiling.across, 1));
  const double streaming =
      memory_cycles(bytes, target.device) / library_memory_share * (1 + short_reads_cost * halvings);
  const double round_bytes = 1.0 * tiling.warps * tiling.slot_bytes();
  const double pulling =
      std::max(round_bytes / most_bytes_of_block, memory_latency_cycles / (tiling.stages - 1)) * waves *
      rounds;
  const double epilogue = tile_cycles + 1.0 * tiling.rows * tiling.tile_columns(first) *
                                            (epilogue_instructions(first, facts) + 2 * tiling.along()) /
                                            instructions_alone;
  const double cycles = first_stage_cycles + holding_cycles(first, tiling) +
                        behind_ring(std::max(streaming, pulling),
                                    waves * (rounds * round_cycles(first, tiling, facts) + epilogue));
  const double follow_up =
      tiling.splits > 1 ? pass_microseconds(8 * points * tiling.splits, target.device) : 0;
  return (is_like_timed(first, target) ? 1 : doubt) *
         (benefit_of_doubt * (launch_microseconds + cycles / cycles_per_microsecond) + follow_up);
}

}  // namespace warpweld::matmul::skinny
