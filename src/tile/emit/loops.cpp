// Loops whose iterations are independent. A thread takes its share in steps of a few neighbouring lanes:
//
//   for each step:  load from arguments
//   for each step:  load from shared memory;  for each lane: the body;  store
#include <algorithm>

#include "base/integers.h"
#include "kernel/device_names.h"
#include "tile/emit/emitter.h"
#include "tile/runs.h"

namespace warpweld::tile {
namespace {

using namespace statement;

constexpr int most_early_words = 64;  // Of the loads that are issued before the first step.
constexpr int least_batch_steps = 4;  // Of a loop without fragments, whose batches are unrolled.
constexpr int least_batch_lanes = 16;
constexpr int most_slots_at_once = 512;  // Far more than there are registers.

// One thread's share, or one batch of it.
struct Sweep {
  const Block& body;
  std::span<const VariableId> counters;
  int fast_axis, lanes;
  Expr step;                                  // A KernelBuilder::counter.
  std::vector<Expr> point;                    // Of the step's first lane.
  std::vector<Expr> first_thread_point = {};  // The same, if the loop has a layout.
  Expr exists = 1;
};

class SweepEmitter {
 public:
  SweepEmitter(Emitter& e, const Sweep& sweep) : e_(e), b_(e.b), sweep_(sweep) {
    if (!sweep.counters.empty())
      runs_ = find_runs(e.draft, e.indices, sweep.body, sweep.counters[sweep.fast_axis], sweep.lanes);
  }

  void emit() {
    int words = 0;
    for (const Run& run : runs_) {
      if (is_global_load(run))
        words += static_cast<int>(divide_up(run.width * size_of(dtype_of(run)), 4)) * pieces(run);
    }
    const int steps = warpweld::count_of(sweep_.step);
    if (steps > 1 && words * steps <= most_early_words) load_early(steps);
    b_.unroll(sweep_.step, [&] { b_.when(sweep_.exists, [&] { emit_step(); }); });
    for (const VariableId counter : sweep_.counters) e_.first_thread_axes.erase(counter_axis(counter));
  }

 private:
  DType dtype_of(const Run& run) const { return e_.draft[run.buffer].dtype; }
  int pieces(const Run& run) const { return sweep_.lanes / run.width; }
  bool is_global_load(const Run& run) const {
    return run.store == nullptr && e_.draft[run.buffer].scope == Scope::Global;
  }

  // Whether the buffer may end inside an access.
  bool is_ragged(const Run& run) const {
    const Buffer& buffer = e_.draft[run.buffer];
    return run.width > 1 && buffer.scope == Scope::Global &&
           less(run.indices[run.axis], buffer.shape[run.axis]) != 1 &&
           !e_.draft.is_multiple(buffer.shape[run.axis], run.width);
  }

  void go_to(const Expr& lane) {
    for (int axis = 0; axis < std::ssize(sweep_.counters); ++axis) {
      const int id = counter_axis(sweep_.counters[axis]);
      e_.axes[id] = sweep_.point[axis] + (axis == sweep_.fast_axis ? lane : 0);
      if (!sweep_.first_thread_point.empty())
        e_.first_thread_axes[id] = sweep_.first_thread_point[axis] + (axis == sweep_.fast_axis ? lane : 0);
    }
  }

  void for_each_piece(const Run& run, const std::function<void(const Value&)>& action) {
    const Expr piece = b_.counter("piece", pieces(run));
    go_to(piece * run.width);
    b_.unroll(piece, [&] { action(b_.integer(piece)); });
  }

  Value declare_packs(const Run& run, std::vector<int> extents) {
    extents.push_back(pieces(run));
    return b_.array(identifier(e_.draft[run.buffer].name) + "lanes",
                    b_.use(cuh::pack_type, type_of(dtype_of(run)), run.width), std::move(extents), braces());
  }

  // Those of an access that starts at `point`, inside the buffer.
  Value existing_lanes(const Run& run, std::span<const Expr> point) {
    const Value left = b_.integer(e_.draft[run.buffer].shape[run.axis] - point[run.axis]);
    return b_.function(cuh::lanes_between, run.width, b_.index_type())({word("0"), left});
  }

  void load(const Run& run, const Value& packs) {
    for_each_piece(run, [&](const Value& piece) {
      b_.when(e_.is_inside(run.buffer, run.indices), [&] {
        const std::vector<Expr> point = e_.in_kernel(run.indices);
        const Value base = e_.buffers.at(run.buffer), offset = e_.offset(run.buffer, point);
        b_.assign(packs[piece],
                  is_ragged(run)
                      ? b_.function(cuh::load_exactly, run.width)({base, offset, existing_lanes(run, point)})
                      : b_.function(cuh::load, run.width, "From::Plain")({base, offset}));
      });
    });
  }

  void load_early(int steps) {
    for (const Run& run : runs_) {
      if (is_global_load(run)) packs_.emplace(&run, declare_packs(run, {steps})[b_.integer(sweep_.step)]);
    }
    b_.unroll(sweep_.step, [&] {
      b_.when(sweep_.exists, [&] {
        for (const auto& [run, packs] : packs_) load(*run, packs);
      });
    });
  }

  // `masks` has the lanes that the body stored, unless it stores all.
  void store(const Run& run, const std::function<Value(const Value&)>& packed,
             const std::optional<Value>& masks = {}) {
    for_each_piece(run, [&](const Value& piece) {
      b_.when(e_.changes_memory * e_.is_inside(run.buffer, run.indices), [&] {
        const std::vector<Expr> point = e_.in_kernel(run.indices);
        std::vector<Value> arguments = {e_.buffers.at(run.buffer), e_.offset(run.buffer, point),
                                        packed(piece)};
        if (is_ragged(run)) {
          arguments.push_back(masks ? infix((*masks)[piece], "&", existing_lanes(run, point))
                                    : existing_lanes(run, point));
        } else if (masks) {
          arguments.push_back((*masks)[piece]);
        }
        b_.evaluate(b_.function(cuh::store)(std::move(arguments)));
      });
    });
  }

  // A plain copy need not take its vectors apart.
  bool forward() {
    if (sweep_.body.size() != 1 || runs_.size() != 2) return false;
    const Run &from = runs_[0], &to = runs_[1];
    if (to.store == nullptr || to.store != as<Store>(sweep_.body.front()) ||
        to.store->value->kind != TermKind::Load || buffer_of(to.store->value) != from.buffer ||
        e_.indices.of(to.store->value->operands) != from.indices || dtype_of(from) != dtype_of(to) ||
        from.width != to.width) {
      return false;
    }
    store(to, [&](const Value& piece) { return packs_.at(&from)[piece]; });
    return true;
  }

  // Where the body leaves what a run stores.
  struct Outbox {
    const Run* run;
    Value values;
    std::optional<Value> masks = {};
  };

  Outbox defer(const Run& run, const Value& piece, const Value& place) {
    Outbox outbox{
        &run, b_.array("stored", type_of(computed_as(dtype_of(run))), {pieces(run), run.width}, braces())};
    if (std::ranges::none_of(sweep_.body, [&](const Statement& s) { return as<Store>(s) == run.store; }))
      outbox.masks = b_.array("written", "u32", {pieces(run)}, braces());
    e_.deferred[run.store] = [this, outbox, piece, place](const Value& value) {
      b_.assign(outbox.values[piece][place], value);
      if (outbox.masks)
        b_.assign((*outbox.masks)[piece], infix((*outbox.masks)[piece], "|", infix(word("1u"), "<<", place)));
    };
    return outbox;
  }

  void emit_step() {
    for (const Run& run : runs_) {
      if (run.store == nullptr && !packs_.contains(&run))
        load(run, packs_.emplace(&run, declare_packs(run, {})).first->second);
    }
    if (forward()) return;

    const Expr lane = b_.counter("lane", sweep_.lanes);
    go_to(lane);
    const auto outer_loaded = e_.loaded;
    std::vector<Outbox> outboxes;
    for (const Run& run : runs_) {
      const Value piece = b_.integer(lane / run.width), place = b_.integer(lane % run.width);
      if (run.store != nullptr) {
        outboxes.push_back(defer(run, piece, place));
      } else {
        e_.loaded.insert_or_assign({run.buffer, run.indices}, packs_.at(&run)[piece][place]);
      }
    }
    b_.unroll(lane, [&] { emit_block(e_, sweep_.body); });
    e_.loaded = outer_loaded;

    for (const Outbox& outbox : outboxes) {
      const Value packer = b_.function(cuh::pack, type_of(dtype_of(*outbox.run)));
      store(*outbox.run, [&](const Value& piece) { return packer({outbox.values[piece]}); }, outbox.masks);
      e_.deferred.erase(outbox.run->store);
    }
  }

  Emitter& e_;
  KernelBuilder& b_;
  const Sweep& sweep_;
  std::vector<Run> runs_;
  std::map<const Run*, Value> packs_;
};

std::vector<Expr> extents_of(Emitter& e, const Parallel& loop) {
  std::vector<Expr> extents;
  for (const Term& extent : loop.extents) extents.push_back(e.b.define("extent", max(e.index(extent), 0)));
  return extents;
}

// Consecutive threads take consecutive groups of lanes.
void emit_in_rotation(Emitter& e, const Parallel& loop) {
  const int threads = e.crew.count;
  const std::vector<Expr> extents = extents_of(e, loop);
  const Grain grain = grain_of(e.draft, e.indices, loop);
  const Expr points = product(extents);
  if (points == 0) return;
  int lanes = grain.lanes;
  while (lanes > 1 &&
         fixed_highest(points).value_or(std::int64_t{lanes} * threads) < std::int64_t{lanes} * threads)
    lanes /= 2;

  const Expr groups = points / lanes;
  const int batch_steps = std::max(least_batch_steps, least_batch_lanes / lanes);
  const std::int64_t steps = fixed_highest(ceil_div(groups, threads)).value_or(0);
  const int at_once = contains<For, While>(loop.body)         ? 1
                      : steps > 0 && steps / 2 <= batch_steps ? static_cast<int>(steps)
                                                              : batch_steps;
  e.b.loop("batch", 0, ceil_div(groups, std::int64_t{at_once} * threads), 1, [&](const Expr& batch) {
    const Expr step = e.b.counter("step", at_once), group = (batch * at_once + step) * threads + e.thread;
    const Sweep sweep{.body = loop.body,
                      .counters = loop.counters,
                      .fast_axis = grain.axis,
                      .lanes = lanes,
                      .step = step,
                      .point = point_of_group(group, extents, grain.axis, lanes),
                      .exists = less(group, groups)};
    SweepEmitter(e, sweep).emit();
  });
}

// How many of a thread's first slots are neighbours that all exist if one does.
int count_lanes(Emitter& e, const Layout& layout, int axis, const Term& extent) {
  int lanes = 1;
  for (const Digit& digit : layout.slot) {
    if (digit != Digit{2, axis, lanes} || lanes == most_lanes ||
        !e.draft.is_multiple(e.indices.of(extent), std::int64_t{2} * lanes))
      break;
    lanes *= 2;
  }
  return lanes;
}

void emit_in_layout(Emitter& e, const Parallel& loop, const Layout& layout) {
  const std::vector<Expr> extents = extents_of(e, loop);
  const bool has_neighbours = !layout.slot.empty() && layout.slot.front().weight == 1;
  const int fast_axis = has_neighbours ? layout.slot.front().axis : 0;
  const int lanes = has_neighbours ? count_lanes(e, layout, fast_axis, loop.extents[fast_axis]) : 1;
  const int steps = count_of(layout.slot) / lanes;
  const int at_once = count_of(layout.slot) <= most_slots_at_once ? steps : 1;
  const Expr is_first = holds_first_copy(layout, e.thread);
  const bool all_copies_run = std::ranges::any_of(accesses(loop.body), [&](const Access& access) {
    return access.writes() && e.draft[access.buffer].scope == Scope::Fragment;
  });
  e.changes_memory = all_copies_run ? is_first : 1;
  e.b.when(all_copies_run ? 1 : is_first, [&] {
    e.b.loop("batch", 0, steps / at_once, 1, [&](const Expr& batch) {
      const Expr step = e.b.counter("step", at_once), slot = (batch * at_once + step) * lanes;
      Sweep sweep{.body = loop.body,
                  .counters = loop.counters,
                  .fast_axis = fast_axis,
                  .lanes = lanes,
                  .step = step,
                  .point = coordinates(layout, extents.size(), e.thread, slot),
                  .first_thread_point = coordinates(layout, extents.size(), 0, slot)};
      for (std::size_t axis = 0; axis < extents.size(); ++axis)
        sweep.exists *= less(sweep.point[axis], extents[axis]);
      SweepEmitter(e, sweep).emit();
    });
  });
  e.changes_memory = 1;
}

}  // namespace

void emit(Emitter& e, const Parallel& loop) {
  if (loop.layout) return emit_in_layout(e, loop, *loop.layout);
  emit_in_rotation(e, loop);
}

bool emit_as_vectors(Emitter& e, const For& loop) {
  const std::int64_t count = e.indices.of(loop.end).as_constant().value_or(0);
  const bool is_scalar =
      !any_statement(loop.body, [](const Statement& s) { return !is<Let, Store, If, Atomic>(s); });
  if (count < 2 || count > most_slots_at_once || !is_scalar) return false;
  const int lanes = static_cast<int>(std::min<std::int64_t>(count & -count, most_lanes));
  const Expr step = e.b.counter("step", static_cast<int>(count / lanes));
  const Sweep sweep{.body = loop.body,
                    .counters = {&loop.counter, 1},
                    .fast_axis = 0,
                    .lanes = lanes,
                    .step = step,
                    .point = {step * lanes}};
  SweepEmitter(e, sweep).emit();
  return true;
}

}  // namespace warpweld::tile
