// Reductions along rows and down columns of the same data, as in the backward pass of a normalisation.
//
// A few blocks to a multiprocessor take the rows in a fixed rotation, several rows ahead by asynchronous
// copies. A thread has the same columns in every row and folds them in registers. A second kernel folds the
// threads' results. Where each sample of a batch has its own columns, it has its own blocks.
#include <algorithm>
#include <numeric>

#include "base/integers.h"
#include "kernel/device_names.h"
#include "schedule/access.h"
#include "schedule/emit/accumulator.h"
#include "schedule/emit/states.h"
#include "schedule/occupancy.h"
#include "schedule/schedulers.h"
#include "schedule/team_planner.h"

namespace warpweld {
namespace {

constexpr std::string_view name = "inner_outer_persistent";
constexpr int fewest_rows_in_a_sample = 32;  // With fewer, partial results are much of the traffic.
constexpr int fewest_lines = 2;  // Of partial results: the second kernel must have an axis to reduce.

// The segment's work, divided between the two kernels.
struct Division {
  Sweeps rows;
  std::vector<TermId> outer;
  std::vector<Store> column_stores;
  Axes column, batch;  // The axes that `outer` reduces, and those outside them that nothing does.
};

struct InnerOuterPlan {
  Team team;
  int held;    // Vectors of a row in one thread.
  int stages;  // Rows in flight; 0 for plain loads.
  int resident_blocks;
};

std::variant<Division, Refusal> divide(const Segment& segment, Facts& facts) {
  std::vector<TermId> inner, outer;
  for (const TermId id : segment.find<term::Combine>()) {
    const term::Combine& combine = segment.combine(id);
    if (combine.is_scan || combine.domain != segment.all())
      return Refusal{"it has a scan, or reductions of different data"};
    (combine.along.contains(segment.all().last()) ? inner : outer).push_back(id);
  }
  if (inner.empty() || outer.empty())
    return Refusal{"it does not reduce along both its innermost axis and others"};
  const Axes row = segment.combine(inner.front()).along, column = segment.combine(outer.front()).along;
  const Axes batch = segment.all() - row - column;
  const auto all_along = [&](const std::vector<TermId>& ids, Axes axes) {
    return std::ranges::all_of(ids, [&](TermId id) { return segment.combine(id).along == axes; });
  };
  if (!all_along(inner, row) || !all_along(outer, column) || row.meets(column) ||
      batch != Axes::first(batch.size()))
    return Refusal{"its reductions are not along rows and columns of one matrix, or of a batch of them"};
  if (!batch.empty() && !facts.is_large(segment.points(column), fewest_rows_in_a_sample))
    return Refusal{"its matrices have few rows"};
  if (std::ranges::any_of(outer,
                          [&](TermId id) { return traits(segment.combine(id).reducer).state_values > 1; })) {
    return Refusal{"a reduction down the columns has more than one partial result"};
  }

  if (state_bytes(segment, outer) > most_state_bytes) return Refusal{"it has too many reductions at once"};
  if (overwrites_data(segment)) return Refusal{"it overwrites the data whose columns it reduces"};

  const auto waits_for_columns = [&](TermId root) {
    const std::vector<TermId> needed = needed_for(segment, {root}, {});
    return std::ranges::find_first_of(needed, outer) != needed.end();
  };
  std::vector<Store> row_stores, column_stores;
  for (const Store& store : segment.stores) {
    if (store.domain != (batch | row) && store.domain != (batch | column) && store.domain != segment.all())
      return Refusal{"a result is neither a row, a column nor the whole"};
    if (runs_across(segment, store, facts)) return Refusal{"a result runs along another axis than the data"};
    (store.domain == (batch | row) ? column_stores : row_stores).push_back(store);
  }
  if (std::ranges::any_of(row_stores, waits_for_columns, &Store::value) ||
      std::ranges::any_of(segment.find<term::Combine>(),
                          [&](TermId id) { return waits_for_columns(segment[id].operands.front()); })) {
    return Refusal{"the result of a reduction down the columns is used again in the rows"};
  }
  return Division{
      order_sweeps(segment, geometry_of(segment, Direction::Rows, row, {}, facts), inner, row_stores), outer,
      column_stores, column, batch};
}

// A thread must have the same columns in all its rows. Rows that start off a boundary can still be cut into
// aligned vectors if they are evenly spaced: those of one line of threads then all start equally far off.
Team vectors_for_rows(const Segment& segment, const Geometry& geometry, Facts& facts) {
  const int width = vector_width(segment, facts);
  const Axes rows = segment.all() - geometry.walked;
  const std::optional<Expr> pitch = stride_of(geometry.anchor, Role::Axis, rows.last());
  const bool is_evenly_spaced = rows.size() == 1 && pitch && on_host(*pitch) &&
                                contiguous_run(segment, geometry.anchor, geometry.walked) == geometry.walked;
  return {.width = width, .boundary = is_evenly_spaced ? width : 1};
}

class InnerOuterKernel {
 public:
  InnerOuterKernel(const Segment& segment, const Division& division, const InnerOuterPlan& plan,
                   const Target& target, std::vector<Buffer>& buffers)
      : division_(division),
        plan_(plan),
        buffers_(buffers),
        emitter_(segment, target, buffers, plan.team.threads(), plan.team.width),
        b_(emitter_.b),
        layout_(emitter_, division.rows.geometry, plan.team),
        step_(b_.counter("step", plan.held)),
        samples_(segment.points(division.batch)),
        tiles_(division.batch.empty() ? layout_.tiles() : segment.points(division.column) / plan.team.down),
        blocks_(count_blocks()) {}

  std::vector<KernelSource> emit() && {
    const Expr block = b_.block_index(samples_ * blocks_);
    const Expr rank = division_.batch.empty() ? block : b_.define("rank", block % blocks_);
    const Expr first_tile = division_.batch.empty() ? 0 : b_.define("sample", block / blocks_) * tiles_;
    declare_columns();
    roots_ = division_.rows.roots(segment());
    std::ranges::copy(folding_.roots, std::back_inserter(roots_));

    open_ring(first_tile + rank);
    b_.loop("round", 0, ceil_div(tiles_, blocks_), 1, [&](const Expr& round) {
      const Expr tile = b_.define("tile", round * blocks_ + rank);
      b_.when(less(tile, tiles_), [&] { work_on(first_tile + tile, round); });
    });
    const Segment rest = store_columns(block);

    std::vector<KernelSource> kernels = lower_follow_up(rest, emitter_.target, buffers_);
    kernels.insert(kernels.begin(), std::move(emitter_).finish(name, {.blocks = {samples_ * blocks_, 1, 1}},
                                                               plan_.resident_blocks));
    return kernels;
  }

 private:
  const Segment& segment() const { return emitter_.segment; }
  Axes row_axes() const { return division_.rows.geometry.walked; }

  Expr count_blocks() const {
    const Team& team = plan_.team;
    // With a multiple of the width in lines, all rows of one line start equally far off a boundary.
    const int period = layout_.along().has_heads() ? team.width / std::gcd(team.width, team.down) : 1;
    const Expr useful =
        min(ceil_div(tiles_, 4),
            Expr(plan_.resident_blocks * emitter_.target.device.multiprocessors) / max(samples_, 1));
    return max(useful / period * period, round_up(divide_up(fewest_lines, team.down), period));
  }

  Place vectors_at(const Place& home) {
    const Expr first = step_ * layout_.members();
    return layout_.place(home, first + layout_.member(),
                         layout_.along().surely_whole(first, layout_.members(), emitter_.facts));
  }
  Expr ring_position(const Expr& round) const {
    return (round % plan_.stages * plan_.held + step_) * b_.threads() + b_.thread_index();
  }
  Value column_of(const Value& folds) { return folds[b_.integer(step_)][b_.integer(emitter_.lane)]; }

  void declare_columns() {
    for (const TermId id : division_.outer) {
      folds_.push_back(b_.array("folds", state_type(emitter_, {id}), {plan_.held, emitter_.width}));
      folding_.roots.push_back(segment()[id].operands.front());
    }
    folding_.visit = [this](Evaluator& lane, const Place&) {
      for (std::size_t k = 0; k < folds_.size(); ++k)
        b_.evaluate(column_of(folds_[k]).member("merge")({braces({lane[folding_.roots[k]]})}));
    };
  }

  void open_ring(const Expr& tile) {
    Evaluator evaluator(emitter_);
    // What holds for the rows that blocks take first need not hold for the later ones.
    const Expr any_tile = b_.as_index(b_.integer(tile), 0, layout_.tiles() - 1);
    const Place place = vectors_at(layout_.home(any_tile));
    ringed_ = evaluator.fetchable(roots_, place);
    std::erase_if(ringed_,
                  [&](TermId load) { return plan_.stages == 0 || !evaluator.can_stash(load, place); });
    for (const TermId load : ringed_) {
      const DType dtype = segment()[load].dtype;
      rings_.push_back(b_.shared(
          "ring", type_of(dtype),
          std::int64_t{plan_.stages} * plan_.held * b_.threads() * emitter_.width * size_of(dtype)));
    }
    for (int round = 0; round + 1 < plan_.stages; ++round) request(tile + round * blocks_, round);
  }

  void request(const Expr& tile, const Expr& round) {
    if (ringed_.empty()) return;
    Evaluator evaluator(emitter_);
    const Place place = vectors_at(layout_.home(tile));
    b_.unroll(step_, [&] {
      for (std::size_t k = 0; k < ringed_.size(); ++k)
        evaluator.stash(ringed_[k], place, rings_[k], ring_position(round));
    });
    b_.evaluate(b_.function(cuh::vector_commit)({}));
  }

  void work_on(const Expr& tile, const Expr& round) {
    const Place home = layout_.home(tile), place = vectors_at(home);
    Evaluator evaluator(emitter_);
    request(tile + (plan_.stages - 1) * blocks_, round + plan_.stages - 1);
    const std::vector<Sweep>& sweeps = division_.rows.list;
    evaluator.hoist(sweeps.front().roots(segment()), home, row_axes());

    if (!ringed_.empty()) b_.evaluate(b_.function(cuh::vector_wait, plan_.stages - 1)({}));
    std::vector<Value> packs;
    for (std::size_t k = 0; k < ringed_.size(); ++k)
      packs.push_back(evaluator.unstash(ringed_[k], place, step_, rings_[k], ring_position(round)));
    std::ranges::copy(evaluator.fetch(evaluator.fetchable(roots_, place), place, step_),
                      std::back_inserter(packs));

    // The columns are folded in the first sweep that has what they need.
    const std::vector<TermId> needed = needed_for(segment(), folding_.roots, {});
    const auto is_awaited = [&](TermId id) {
      return segment()[id].as<term::Combine>() != nullptr && !evaluator.knows(id);
    };
    bool is_folded = false;
    for (const Sweep& sweep : sweeps) {
      const bool folds = !is_folded && std::ranges::none_of(needed, is_awaited);
      is_folded |= folds;
      evaluator.hoist(sweep.roots(segment()), home, row_axes());
      Accumulator accumulator(emitter_, layout_, sweep);
      accumulator.run(evaluator, place, step_, folds ? folding_ : Evaluator::Work());
      accumulator.combine(evaluator, home, {}, round);
      b_.unroll(step_, [&] {
        for (const Value& held : packs) b_.evaluate(b_.function(cuh::keep_packed)({held[b_.integer(step_)]}));
      });
    }
    if (!is_folded) b_.unroll(step_, [&] { evaluator.run(place, folding_); });

    Place leader = home;
    leader.exists *= at_most(layout_.member(), 0);
    if (!division_.rows.summaries.empty()) evaluator.run(leader, {division_.rows.summaries});
  }

  // Stores each line's folds as a row of a matrix, and returns the segment that reduces its columns.
  Segment store_columns(const Expr& block) {
    const Expr lines = blocks_ * plan_.team.down, pitch = layout_.along().slots() * emitter_.width;
    Shape extents = segment().extents;
    for (const int axis : division_.column.list()) extents[axis] = 1;
    const int line_axis = division_.column.last();
    extents[line_axis] = lines;
    const std::vector<Expr> point = coordinates(extents);
    // A line's vectors were cut as for the row of its own number.
    const Expr offset = (flatten(segment(), division_.batch, point) * lines + point[line_axis]) * pitch +
                        layout_.along().position_of(point);

    std::map<TermId, BufferId> matrices;
    const Expr line = block * plan_.team.down + b_.thread_index() / plan_.team.across,
               slot = step_ * layout_.members() + layout_.member();
    for (std::size_t k = 0; k < folds_.size(); ++k) {
      const DType dtype = segment()[division_.outer[k]].dtype;
      const BufferId matrix = matrices[division_.outer[k]] =
          emitter_.workspace(Buffer::Kind::Allocated, dtype, samples_ * lines * pitch);
      const Value target = emitter_.workspace_pointer("partials", matrix, true);
      b_.unroll(step_, [&] {
        b_.when(less(slot, layout_.along().slots()), [&] {
          const Value values = b_.array("values", type_of(dtype), {emitter_.width});
          b_.unroll(emitter_.lane, [&] {
            b_.assign(values[b_.integer(emitter_.lane)], column_of(folds_[k]).member("value"));
          });
          const Value packed = b_.function(cuh::pack, type_of(dtype))({values});
          b_.evaluate(
              b_.function(cuh::store)({target, b_.integer(line * pitch + slot * emitter_.width), packed}));
        });
      });
    }

    Segment source = segment();
    source.stores = division_.column_stores;
    SegmentBuilder builder(extents);
    builder.append(source, point, [&](TermId id, const TermOp& op) -> std::optional<TermId> {
      if (!matrices.contains(id)) return {};
      return builder.add(op, source[id].dtype,
                         {builder.add(term::Load{matrices.at(id), offset}, source[id].dtype)});
    });
    return normalize(std::move(builder).finish(), emitter_.facts);
  }

  const Division& division_;
  const InnerOuterPlan& plan_;
  std::vector<Buffer>& buffers_;
  Emitter emitter_;
  KernelBuilder& b_;
  TeamLayout layout_;
  Expr step_, samples_;
  Expr tiles_, blocks_;  // Of one sample.
  std::vector<TermId> roots_, ringed_;
  std::vector<Value> folds_, rings_;
  Evaluator::Work folding_;
};

}  // namespace

Verdict schedule_inner_outer_persistent(const SharedSegment& segment, const Target& target) {
  const std::variant<Division, Refusal> divided = divide(*segment, target.facts);
  if (const auto* refusal = std::get_if<Refusal>(&divided)) return *refusal;
  const auto division = std::make_shared<const Division>(std::get<Division>(divided));
  const Device& device = target.device;

  const Team base = vectors_for_rows(*segment, division->rows.geometry, target.facts);
  const std::int64_t slots =
      target.facts.bound(walk_along(*segment, division->rows.geometry, base, target.facts).slots());
  const int vector_bytes = major_load_bytes(*segment) * base.width;
  const int vector_registers = (vector_bytes + state_bytes(*segment, division->outer) * base.width) / 4 + 4;

  std::vector<Plan> plans;
  // Teams are powers of two, so three vectors each may leave fewer threads idle than two.
  const auto padded_slots = [&](int each) {
    return round_up(slots, team_for_row(slots, each, 512, base).across);
  };
  const int tightest = padded_slots(3) < padded_slots(2) ? 3 : 2;
  for (const auto& [each, threads_per_multiprocessor, stages] : {std::tuple(tightest, 512, 2),
                                                                 {2, 512, 2},
                                                                 {1, 1024, 2},
                                                                 {2, 512, 3},
                                                                 {4, 256, 2},
                                                                 {2, 512, 0},
                                                                 {4, 256, 0}}) {
    InnerOuterPlan plan{team_for_row(slots, each, threads_per_multiprocessor, base)};
    if (!division->batch.empty() &&
        !target.facts.is_multiple(segment->points(division->column), plan.team.down))
      continue;
    const int threads = plan.team.threads();
    plan.held = static_cast<int>(divide_up(std::max<std::int64_t>(slots, 1), plan.team.across));
    plan.stages = stages;
    const std::int64_t shared_bytes = std::int64_t{stages} * plan.held * threads * vector_bytes + 2048;
    const int registers = std::min(device.registers_per_multiprocessor / threads_per_multiprocessor, 248);
    if (plan.held * vector_registers + 32 > registers || shared_bytes > device.shared_bytes_per_block)
      continue;
    plan.resident_blocks = resident_blocks(device, threads, registers, shared_bytes);
    plans.push_back({name,
                     concat(describe(plan.team, Direction::Rows), ", ", plan.held, " held, ", stages,
                            " stages, ", plan.resident_blocks, " resident"),
                     [=](std::vector<Buffer>& buffers) {
                       return InnerOuterKernel(*segment, *division, plan, target, buffers).emit();
                     }});
  }
  if (plans.empty())
    return Refusal{
        "no block has room for a row and its columns' partial results, and takes rows of one sample"};
  return plans;
}

}  // namespace warpweld
