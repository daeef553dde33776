#include "schedule/matmul/skinny/cost.h"

#include <algorithm>
#include <cmath>

#include "schedule/access.h"
#include "schedule/matmul/cost.h"
#include "schedule/matmul/rates.h"

namespace warpweld::matmul::skinny {
namespace {

using namespace rates;

// These are fitted to the products of benchmarks/few_rows.py under many tilings, on an H200, whose
// multiprocessors are an H100's.
constexpr double memory_share = 0.92;
constexpr double first_stage_cycles = 3500;
constexpr double memory_latency_cycles = 1600;  // Under load. With the ring, it bounds what a block can pull.
constexpr double unhidden_latency = 0.06;       // Even a deep ring runs dry now and then.
constexpr double most_bytes_of_block = 24;      // In a cycle.
constexpr double short_reads_cost = 0.01;       // For each halving of what a round reads of a row.
constexpr double streamed_rows_cost = 0.3;      // The share of their time in L2 that weights wait for.

// Of one of a multiprocessor's schedulers. A product by mma.sync includes the load of its rows.
constexpr int schedulers = 4;
constexpr double step_cycles = 80, mma_cycles = 10, wgmma_band_cycles = 4, least_wgmma_cycles = 24;
constexpr double many_bands = 5, mma_cycles_of_many = 16;
constexpr double lone_warp_cost = 0.25;  // Others hide its latencies.

constexpr double tile_cycles = 900, point_instructions = 24;
constexpr double strided_store_instructions = 256;  // Each element is a partial write of a sector of L2.
constexpr double barrier_cycles = 300, shallow_ring_cycles = 500, prologue_cycles = 1200;
constexpr double arranging_cycles = 2500;  // Of the kernel before one that uses wgmma.

// For all that is unlike what was timed: a layer of a language model, on sm_90.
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

double streamed_left_bytes(const Tiling& tiling) {
  return tiling.held_steps > 0 ? 0 : 2.0 * tiling.rows * tiling.along() * tiling.step_depth();
}

// Of a block. Decoding and products hardly hide each other.
double round_cycles(const Work& work, const Tiling& tiling, const Facts& facts) {
  const double bands = std::ceil(tiling.rows / 8.0),
               warps_in_turn = std::ceil(1.0 * tiling.warps / schedulers);
  const double decoding = work.decoders.empty() ? 0 : 2 * tiling.run * work.decoders.front().instructions();
  const double product = tiling.uses_wgmma ? std::max(bands * wgmma_band_cycles, least_wgmma_cycles)
                                           : bands * (bands < many_bands ? mma_cycles : mma_cycles_of_many);
  // L1 serves one line in a cycle, however little of it a load wants.
  const double lines = work.decoders.empty() ? 0 : 2.0 * work.decoders.front().cache_lines(facts);
  const bool has_barrier = tiling.held_steps == 0 && tiling.across > 1 && !tiling.uses_wgmma;
  return (has_barrier ? barrier_cycles : 0) + (tiling.stages == 2 ? shallow_ring_cycles : 0) +
         std::max({(warps_in_turn + lone_warp_cost) *
                       (step_cycles + decoding + product * tiling.step_depth() / 16),
                   streamed_left_bytes(tiling) / l2_bytes, tiling.warps * lines});
}

// Before a block's first product, while its ring waits.
double holding_cycles(const Work& work, const Tiling& tiling) {
  if (tiling.uses_wgmma) return arranging_cycles;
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
      std::log2(std::max(first.passes.front().right_is_k_major ? 16 / tiling.along() : 4 / tiling.across, 1));
  const double streaming =
      memory_cycles(bytes, target.device) / memory_share * (1 + short_reads_cost * halvings) +
      streamed_rows_cost * waves * rounds * streamed_left_bytes(tiling) / l2_bytes;
  const double round_bytes = 1.0 * tiling.warps * tiling.slot_bytes();
  const double waiting = waves * rounds * memory_latency_cycles / (tiling.stages - 1);
  const double pulling = std::max(waves * rounds * round_bytes / most_bytes_of_block, waiting);
  const double epilogue = (tiling.along() > 1 ? tile_cycles : 0) +
                          1.0 * tiling.rows * tiling.tile_columns(first) *
                              (epilogue_instructions(first, facts) + 2 * tiling.along()) / instructions_alone;
  const double cycles = first_stage_cycles + holding_cycles(first, tiling) +
                        behind_ring(std::max(streaming, pulling) + unhidden_latency * waiting,
                                    waves * (rounds * round_cycles(first, tiling, facts) + epilogue));
  const double follow_up =
      tiling.splits > 1 ? pass_microseconds(8 * points * tiling.splits, target.device) : 0;
  return (is_like_timed(first, target) ? 1 : doubt) *
         (benefit_of_doubt * (launch_microseconds + cycles / cycles_per_microsecond) + follow_up);
}

}  // namespace warpweld::matmul::skinny
