#include "schedule/matmul/cost.h"

#include <algorithm>
#include <cmath>

#include "schedule/access.h"
#include "schedule/emit/pairs.h"
#include "schedule/matmul/rates.h"

namespace warpweld::matmul {
namespace {

using namespace rates;

// These are fitted as the rates are.
constexpr double fill_cycles = 5300;     // Until a block's first stage has arrived.
constexpr double cluster_cycles = 1700;  // For its blocks to meet, at the start and at the end.
constexpr double rounding_cycles = 120;  // From a tile's last product to the next one's first.

// A step with a prologue: its wait for memory, its instructions in a cycle, and the share of the products'
// time that shows.
constexpr double prologue_wait_cycles = 600, prologue_instruction_rate = 58, prologue_product_share = 0.5;

constexpr double straddling_loads = 2.4;     // The cost of lines of an operand that start inside cache lines.
constexpr double narrow_stores = 1.5;        // That of pieces that fill half of one.
constexpr double multicast_loads = 0.65;     // That of an operand that two blocks share.
constexpr double lone_slab_products = 1.12;  // That of products while only one accumulator is in flight.

constexpr double fewest_gathered = 16;  // To skip the rest of a tile's rows costs as much as to load these.

constexpr double many_waves = 6;  // Of tiles. From here on, the start and the end of a kernel matter little.

constexpr std::int64_t largest_class = 1 << 16;  // Larger dynamic sizes need no variants of their own.

// Shares of the tensor cores' speed. We have not timed mma.sync beside cuBLAS on other GPUs, and on some it
// is far behind, so it is rated low enough to fuse only where memory traffic dominates.
constexpr double mma_sync_share = 0.25, unaligned_library_share = 0.12, library_share = 0.79;
constexpr double library_epilogue_depth = 100;  // Its stores stall it for as long as this much of K takes.

constexpr double library_fill_cycles = 7500, pass_memory_share = 0.72;

double factor_bytes(const Sizes& sizes, int parts) {
  return sizes.batches * (sizes.rows + parts * sizes.columns) * sizes.depth * sizes.element_bytes;
}

// An access whose neighbouring lanes lie in different sectors takes a cycle of the load unit for each.
double access_instructions(const Work& work, const Access& access, Facts& facts) {
  const std::vector<int>& columns = work.geometry.columns.axes;
  if (columns.empty() || !access.axes.contains(columns.back())) return 2.0 / work.width;
  if (stride_of(access.offset, Role::Axis, columns.back()) != 1)
    return access.axes == work.segment.all() ? 64 : 4;
  if (is_aligned(at_start_of(Axes::only(columns.back()), access.offset), work.width, facts))
    return 0.75 + 4.0 / work.width;
  return !access.is_store() ? 3 : work.stores_singly ? 6 : 24;
}

// Widening is free. Arithmetic on pairs rounds by itself, and so saves half of its own instruction.
double cast_instructions(const Segment& segment, TermId id) {
  if (before_widening(segment, id) != id) return 0;
  return is_computed_by_pairs(segment, id) ? -0.5 : 1;
}

// For each point.
double epilogue_instructions(const Work& work, Facts& facts) {
  const Segment& segment = work.segment;
  double count = 0;
  for (const TermId id : segment.find<term::Cast>())
    count += segment[id].axes == segment.all() ? cast_instructions(segment, id) : 0;
  for (const Term& term : segment.terms) {
    if (const auto* combine = term.as<term::Combine>()) {
      count += (combine->reducer == Reducer::MaxAndSumExp ? 6 : 1) +
               (work.reduction == Reduction::OfColumns ? 2 : 0);
    } else if (term.axes != segment.all()) {
      continue;
    } else if (const auto* elementwise = term.as<term::Elementwise>()) {
      count += traits(elementwise->op).cost;
    } else if (const auto* product = term.as<term::Matmul>()) {
      count += 4 + 2.0 / work.width + (product->bias ? 1 : 0);
    } else if (term.as<term::Load>() == nullptr && term.as<term::Cast>() == nullptr) {
      count += 1;
    }
  }
  for (const Access& access : accesses_of(segment, facts)) count += access_instructions(work, access, facts);
  return count;
}

// For each element of the left factor.
double prologue_instructions(const Producer& producer, Facts& facts) {
  const Segment& segment = producer.segment;
  double count = producer.is_stored ? 3 : 0;
  for (const Term& term : segment.terms) {
    if (!term.axes.contains(Producer::position_axis)) continue;
    const auto* elementwise = term.as<term::Elementwise>();
    const auto* load = term.as<term::Load>();
    const bool is_shifted =
        load != nullptr &&
        !is_aligned(at_start_of(Axes::only(Producer::position_axis), load->offset), 8, facts);
    count += elementwise != nullptr ? traits(elementwise->op).cost : is_shifted ? 9 : 1;
  }
  return count;
}

double load_cost(const term::Matmul& product, const term::Factor& factor, const Side& side, Facts& facts) {
  const Expr pitch = storage_of(factor, side, product.depth, facts).value().pitch;
  return pitch.as_constant().value_or(0) * size_of(product.factor_dtype) % cache_line_bytes == 0
             ? 1
             : straddling_loads;
}

// The tensor cores, or the shared memory that feeds them, work beside L2.
double step_cycles(const Work& work, const Pass& pass, const Tiling& tiling, Facts& facts) {
  const double products = 64.0 * tiling.rows * tiling.columns / multiplications;
  if (!tiling.uses_wgmma()) return std::max(products / mma_sync_share, 6 * tiling.stage_bytes() / l2_bytes);
  const double read = tiling.rows / 64.0 * (64 + tiling.columns) * Work::step_bytes;
  const term::Matmul& product = work.leader(pass);
  const bool skips_absent = tiling.rows == 64 && work.has_groups_of_rows() && work.gather() != nullptr;
  const double rows = skips_absent
                          ? std::clamp(sizes_of(work.geometry, product, facts).rows, fewest_gathered, 64.0)
                          : tiling.rows;
  const double loaded = rows * load_cost(product, product.left, work.geometry.rows, facts) +
                        tiling.columns * load_cost(product, product.right, work.geometry.columns, facts) *
                            (tiling.cluster > 1 ? multicast_loads : 1);
  const double stall = tiling.stages < 4 ? 1.1 : 1;
  return stall *
         overlapped(std::max(products, read / shared_bytes) * (tiling.rows == 64 ? lone_slab_products : 1),
                    loaded * Work::step_bytes / l2_bytes);
}

// What one problem asks of the GPU. Cycles and instructions are those of a tile.
struct Demand {
  double units, main_cycles, hiding_cycles, instructions, bytes, follow_up_bytes;

  // That the tensor cores wait for the epilogue, between two tiles.
  double exposed_cycles(const Tiling& tiling) const {
    return std::max(instructions - instructions_beside_wgmma * hiding_cycles, 0.0) / instructions_alone +
           (tiling.skeleton == Skeleton::PingPong ? 0 : rounding_cycles);
  }
};

// Each warpgroup that computes waits for its loads first, and then has too few warps to issue at full rate.
void add_producer(const Work& work, const Tiling& tiling, Facts& facts, Demand& demand) {
  const Producer& producer = work.producer.value();
  const Pass& pass = work.passes.front();
  const Sizes sizes = sizes_of(work.geometry, work.leader(pass), facts);
  const double steps = std::ceil(sizes.depth / work.step_depth(pass) / tiling.splits);
  const double instructions = tiling.rows * work.step_depth(pass) * prologue_instructions(producer, facts);
  demand.main_cycles = demand.main_cycles * prologue_product_share +
                       steps * (prologue_wait_cycles + instructions / prologue_instruction_rate);
  const double left_bytes = sizes.rows * sizes.depth * sizes.element_bytes;
  demand.bytes += access_bytes(producer.segment, facts) - left_bytes * (producer.is_stored ? 1 : 2);
}

Demand demand_of(const Work& work, const Tiling& tiling, const Target& target) {
  Facts& facts = target.facts;
  Demand demand{.units = modelled_units(work, tiling, facts)};
  for (const Pass& pass : work.passes) {
    const Sizes own = sizes_of(work.geometry, work.leader(pass), facts);
    demand.main_cycles +=
        step_cycles(work, pass, tiling, facts) * std::ceil(own.depth / work.step_depth(pass) / tiling.splits);
    demand.bytes += factor_bytes(own, work.parts());
  }
  if (work.producer) add_producer(work, tiling, facts, demand);
  if (tiling.skeleton == Skeleton::PingPong) demand.hiding_cycles = demand.main_cycles;
  const double part_columns = static_cast<double>(tiling.columns) / work.parts();
  if (tiling.skeleton == Skeleton::Deferred) {
    const double steps = work.is_promoted() ? 1 : tiling.slabs() * part_columns / tiling.piece_columns;
    const double cycles = steps * step_cycles(work, work.passes.front(), tiling, facts);
    demand.hiding_cycles = cycles < demand.main_cycles ? cycles : 0;
  }

  const Sizes sizes = sizes_of(work.geometry, work.leader(work.passes.front()), facts);
  const bool is_split = tiling.splits > 1;
  demand.instructions = tiling.rows * part_columns * (is_split ? 4 : epilogue_instructions(work, facts));

  const double points = sizes.batches * sizes.rows * sizes.columns,
               own_bytes = access_bytes(work.segment, facts);
  const double partial_bytes = is_split ? 4 * points * work.parts() * tiling.splits
                               : work.reduction == Reduction::OfColumns ? points / 4
                               : work.reduction == Reduction::OfRows    ? 8 * points / part_columns
                                                                        : 0;
  const bool is_narrow = tiling.piece_columns * vector_bytes / work.width < cache_line_bytes;
  demand.bytes +=
      partial_bytes + (is_split ? 0 : own_bytes * (is_narrow && work.width > 1 ? narrow_stores : 1));
  demand.follow_up_bytes = partial_bytes + (is_split ? own_bytes : 0);
  return demand;
}

}  // namespace

double modelled(const Expr& size, Facts& facts) {
  return static_cast<double>(size.as_constant() ? size.constant_part() : facts.bound(size, 1, largest_class));
}

double access_bytes(const Segment& segment, Facts& facts) {
  double total = 0;
  for (const Access& access : accesses_of(segment, facts)) {
    double bytes = size_of(access.dtype);
    for (const int axis : access.axes.list()) bytes *= modelled(segment.extents[axis], facts);
    total += bytes;
  }
  return total;
}

// Groups count as a batch of equal products.
Sizes sizes_of(const Geometry& geometry, const term::Matmul& product, Facts& facts) {
  const auto size = [&](const Side& side) {
    double count = 1;
    for (const Expr& extent : side.extents) count *= modelled(extent, facts);
    return count;
  };
  Sizes sizes{size(geometry.batch), size(geometry.rows), size(geometry.columns),
              modelled(product.depth, facts), size_of(product.factor_dtype)};
  if (product.groups && product.groups->cuts_depth) {
    sizes.depth /= sizes.batches;
  } else if (product.groups) {
    sizes.batches = std::min(modelled(product.groups->count, facts), sizes.rows);
    sizes.rows /= sizes.batches;
  }
  return sizes;
}

double modelled_units(const Work& work, const Tiling& tiling, Facts& facts) {
  const Sizes sizes = sizes_of(work.geometry, work.leader(work.passes.front()), facts);
  const double down = sizes.rows / (tiling.rows * tiling.cluster);
  // A group's last tile is half empty, on average.
  return sizes.batches * tiling.splits *
         (work.has_groups_of_rows() ? std::max(down + 0.5 / tiling.cluster, 1.0) : std::ceil(down)) *
         std::ceil(sizes.columns * work.parts() / tiling.columns);
}

double gemm_microseconds(const std::vector<Problem>& problems, const Target& target) {
  const Tiling& tiling = problems.front().tiling;
  double units = 0, main = 0, exposed = 0, last_epilogue = 0, bytes = 0, follow_up = 0;
  for (const Problem& problem : problems) {
    const Demand demand = demand_of(*problem.work, problem.tiling, target);
    units += demand.units;
    main += demand.units * demand.main_cycles;
    exposed += demand.units * demand.exposed_cycles(tiling);
    last_epilogue = demand.instructions / instructions_alone * (tiling.shares_tile() ? 1 : 1.25);
    bytes += demand.bytes;
    follow_up += launch_microseconds * static_cast<double>(problem.work->checks.size());
    follow_up += demand.follow_up_bytes == 0 ? 0 : pass_microseconds(demand.follow_up_bytes, target.device);
  }
  const double turns = units / std::floor(target.device.multiprocessors / (1.0 * tiling.cluster));
  // How many tiles groups of rows have depends on data. On average, the last wave is half empty.
  const double waves =
      problems.front().work->has_groups_of_rows() ? std::max(turns + 0.5, 1.0) : std::ceil(turns);
  const double compute = (waves * main + (waves - 1) * exposed) / units + last_epilogue;
  const double memory = memory_cycles(bytes, target.device);
  // A prologue's steps have the wait for memory in them.
  const double both = problems.front().work->producer ? std::max(compute, memory / pass_memory_share)
                                                      : overlapped(compute, memory);
  const double cycles = both + (tiling.cluster > 1 ? cluster_cycles : 0);
  return launch_microseconds + (fill_cycles + cycles) / cycles_per_microsecond + follow_up;
}

// Unrolled, an epilogue runs its pieces into each other and gains 3 to 6%. The time to compile it doubles if
// it is long.
bool is_worth_unrolling(const Problem& problem, const Target& target) {
  constexpr double most_instructions = 20, most_depth = 1024;
  const auto& [work, tiling] = problem;
  return tiling.skeleton == Skeleton::PingPong && !work->groups() &&
         modelled(work->leader(work->passes.front()).depth, target.facts) <= most_depth &&
         modelled_units(*work, tiling, target.facts) * tiling.cluster >=
             many_waves * target.device.multiprocessors &&
         epilogue_instructions(*work, target.facts) <= most_instructions;
}

double library_microseconds(const Sizes& sizes, int result_bytes, bool is_aligned, const Device& device) {
  // The slow kernels have large tiles, and do not split K.
  constexpr double tile = 128;
  const double waves = std::ceil(sizes.batches * std::ceil(sizes.rows / tile) *
                                 std::ceil(sizes.columns / tile) / device.multiprocessors);
  const double work = is_aligned ? sizes.multiplications() / device.multiprocessors / library_share *
                                       (1 + library_epilogue_depth / sizes.depth)
                                 : waves * tile * tile * sizes.depth / unaligned_library_share;
  const double compute = work * sizes.element_bytes / 2 / multiplications;
  const double bytes = factor_bytes(sizes, 1) + sizes.batches * sizes.rows * sizes.columns * result_bytes;
  const double cycles =
      library_fill_cycles + overlapped(compute, memory_cycles(bytes, device) / library_memory_share);
  return (waves < many_waves ? benefit_of_doubt : 1) *
         (launch_microseconds + cycles / cycles_per_microsecond);
}

double pass_microseconds(double bytes, const Device& device) {
  return launch_microseconds + memory_cycles(bytes, device) / pass_memory_share / cycles_per_microsecond;
}

}  // namespace warpweld::matmul
