#include "schedule/emit/team_kernel.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/integers.h"
#include "kernel/device_names.h"
#include "schedule/emit/accumulator.h"
#include "schedule/emit/row_tiles.h"

namespace warpweld {
namespace {

constexpr DeviceName open_cluster{"cluster_post.cuh", "open_cluster"};
constexpr DeviceName await_cluster{"cluster_post.cuh", "await_cluster"};
constexpr DeviceName cluster_post{"cluster_post.cuh", "ClusterPost"};
constexpr DeviceName grid_post{"grid_post.cuh", "GridPost"};
constexpr DeviceName await_first_arrival{"grid_post.cuh", "await_first_arrival"};

class TeamKernel {
 public:
  TeamKernel(const Segment& segment, const Sweeps& sweeps, const TeamPlan& plan, const Target& target,
             std::vector<Buffer>& buffers)
      : sweeps_(sweeps),
        plan_(plan),
        emitter_(segment, target, buffers, plan.team.threads(), plan.team.width),
        b_(emitter_.b),
        layout_(emitter_, sweeps.geometry, plan.team),
        sharers_(sweeps.geometry.groups_rows() ? 1 : plan.team.blocks),
        members_(layout_.members() * sharers_),
        evaluator_(emitter_) {}

  KernelSource emit(std::string_view scheduler) && {
    if (plan_.stream == 0 &&
        !emitter_.facts.at_least((plan_.held + plan_.kept) * members_, layout_.along().slots()))
      throw InternalError("a plan leaves out some of its data");
    emitter_.spares_l2 = plan_.stream > 0 && sweeps_.revisits_data();
    const bool is_cooperative = plan_.exchange == Exchange::Grid;
    const Expr blocks =
                   (is_cooperative ? plan_.teams : ceil_div(layout_.tiles(), std::max(plan_.staged, 1))) *
                   sharers_,
               block = b_.block_index(blocks);
    rank_ = b_.define("rank", block % sharers_);
    member_ = b_.define("member", rank_ * layout_.members() + layout_.member());
    const Expr team = b_.define("team", block / sharers_);
    if (plan_.exchange == Exchange::Cluster) {
      barriers_ = b_.shared("barriers", "u64", std::ssize(sweeps_.list) * 8);
      b_.evaluate(b_.function(open_cluster)({*barriers_, literal(std::ssize(sweeps_.list), DType::Int32)}));
    }
    if (is_cooperative) {
      // Every other team starts a sweep late, and then uses memory while its neighbour exchanges.
      if (plan_.is_staggered)
        b_.when(at_most(1, team % 2),
                [&] { b_.evaluate(b_.function(await_first_arrival)({arrivals(team - 1)})); });
      b_.loop("tile", team, layout_.tiles(), plan_.teams, [&](const Expr& tile) { work_on(tile); });
    } else if (plan_.staged > 0) {
      const int rows = plan_.staged * plan_.team.down;
      RowTiles tiles(emitter_, evaluator_, sweeps_.geometry.walked, team * rows, rows);
      b_.loop("round", 0, plan_.staged, 1, [&](const Expr& round) { work_on(team * plan_.staged + round); });
      tiles.write_out();
    } else {
      work_on(team);
    }
    const Grid grid{.blocks = {blocks, 1, 1},
                    .cluster_blocks = barriers_ ? plan_.team.blocks : 1,
                    .cooperative = is_cooperative};
    return std::move(emitter_).finish(scheduler, grid, plan_.resident_blocks);
  }

 private:
  const Segment& segment() const { return emitter_.segment; }

  void work_on(const Expr& tile) {
    home_ = layout_.home(tile);

    for (index_ = 0; index_ < sweeps_.list.size(); ++index_) {
      const Sweep& sweep = sweeps_.list[index_];
      b_.comment(concat("Sweep ", index_ + 1, " of ", sweeps_.list.size(), "."));
      evaluator_.hoist(sweep.roots(segment()), home_, sweeps_.geometry.walked);
      Accumulator accumulator(emitter_, layout_, sweep);
      if (sweep.is_local) {
        Place once = home_;
        once.exists *= at_most(layout_.member(), 0);
        accumulator.run(evaluator_, once, 0);
      } else {
        held_ ? revisit(accumulator) : visit_first(accumulator);
      }

      const bool spans_blocks = !sweep.reductions.empty() && sweep.is_local == sweeps_.geometry.groups_rows();
      accumulator.combine(evaluator_, home_, spans_blocks ? post(accumulator, tile) : std::nullopt);
    }

    if (!sweeps_.summaries.empty()) {
      b_.comment("One member stores the results.");
      Place leader = home_;
      leader.exists *= at_most(plan_.exchange == Exchange::LastBlock ? layout_.member() : member_, 0);
      evaluator_.run(leader, {sweeps_.summaries});
    }
  }

  // A thread's vectors are numbered: the kept ones first, then the held, then those that stream.
  Place vector_at(const Expr& number, bool is_unrolled = false) {
    const int burst = plan_.burst;
    const Expr first = number / burst * burst * members_;
    const Expr is_whole =
        is_unrolled ? layout_.along().surely_whole(first, burst * members_, emitter_.facts) : 0;
    return layout_.place(home_, first + member_ * burst + number % burst, is_whole);
  }

  void run(Accumulator& accumulator, const Evaluator& evaluator, const Place& place, const Expr& step) {
    accumulator.run(evaluator, place, step);
    const std::vector<Store>& turned = sweeps_.list[index_].turned;
    if (turned.empty()) return;
    Place down{place.coordinates, step};
    down.exists = down.at_lane(place.exists, 0);
    b_.unroll(place.lane, [&] { evaluator.run(down, {turned}); });
  }
  Expr kept_position(const Expr& number) const { return number * b_.threads() + b_.thread_index(); }

  // Asynchronous copies go first and registers fill last, so that the stream has the registers to itself.
  void visit_first(Accumulator& accumulator) {
    const Expr step = b_.counter("step", std::max(plan_.held, 1));
    loads_ = evaluator_.fetchable(sweeps_.roots(segment()), vector_at(step));
    if (plan_.kept > 0 && plan_.held > 0)  // Further along the row, a load may cease to be whole vectors.
      loads_ = evaluator_.fetchable(loads_, vector_at(plan_.kept + step, true));
    start_kept_copies();
    stream(accumulator);

    held_.emplace(Held{step, vector_at(plan_.kept + step, true), evaluator_});
    if (plan_.held > 0) held_->packs = held_->holder.fetch(loads_, held_->place, step);
    if (plan_.kept > 0) {
      b_.evaluate(b_.function(cuh::vector_commit)({}));
      b_.evaluate(b_.function(cuh::vector_wait)({}));
    }
    visit_kept(accumulator);
    visit_held(accumulator);
  }

  void revisit(Accumulator& accumulator) {
    b_.unroll(held_->step, [&] {
      for (std::size_t k = 0; k < held_->packs.size(); ++k) {
        if (size_of(segment()[loads_[k]].dtype) >= 4 || emitter_.width == 1) continue;
        b_.evaluate(b_.function(cuh::keep_packed)({held_->packs[k][b_.integer(held_->step)]}));
      }
    });
    visit_held(accumulator);
    stream(accumulator);
    visit_kept(accumulator);
  }

  void visit_held(Accumulator& accumulator) {
    if (plan_.held == 0) return;
    Evaluator holder = evaluator_;
    for (const TermId load : loads_) holder.bind_like(held_->holder, load);
    run(accumulator, holder, held_->place, held_->step);
  }

  void start_kept_copies() {
    if (plan_.kept == 0) return;
    const Expr step = b_.counter("step", plan_.kept);
    const Place place = vector_at(step, true);
    if (!std::ranges::all_of(loads_, [&](TermId load) { return evaluator_.can_stash(load, place); })) {
      plan_.kept = 0;
      plan_.stream = std::max(plan_.stream, plan_.kept_turn());
      return;
    }
    for (const TermId load : loads_) {
      const DType dtype = segment()[load].dtype;
      stashes_.push_back(b_.shared(
          "kept", type_of(dtype), std::int64_t{plan_.kept} * b_.threads() * emitter_.width * size_of(dtype)));
    }
    b_.unroll(step, [&] {
      for (std::size_t k = 0; k < loads_.size(); ++k)
        evaluator_.stash(loads_[k], place, stashes_[k], kept_position(step));
    });
  }

  void visit_kept(Accumulator& accumulator) {
    b_.loop("turn", 0, plan_.kept / plan_.kept_turn(), 1, [&](const Expr& turn) {
      const Expr step = b_.counter("step", plan_.kept_turn()), number = turn * plan_.kept_turn() + step;
      const Place place = vector_at(number);
      Evaluator inner = evaluator_;
      for (std::size_t k = 0; k < loads_.size(); ++k)
        inner.unstash(loads_[k], place, step, stashes_[k], kept_position(number));
      run(accumulator, inner, place, step);
    });
  }

  // Every other sweep runs backwards, and so starts with what the last one left in L2.
  void stream(Accumulator& accumulator) {
    if (plan_.stream == 0) return;
    const int on_chip = plan_.kept + plan_.held;
    const Expr turns = ceil_div(layout_.along().slots() - on_chip * members_, plan_.stream * members_);
    b_.loop("turn", 0, turns, 1, [&](const Expr& turn) {
      const Expr step = b_.counter("step", plan_.stream);
      const Expr first = index_ % 2 == 0 ? turn : b_.define("turn_back", turns - 1 - turn);
      const Place place = vector_at(on_chip + first * plan_.stream + step);
      Evaluator inner = evaluator_;
      const std::vector<TermId> roots = sweeps_.list[index_].roots(segment());
      if (plan_.stream > 1) inner.check_indices(roots, place, step);
      inner.fetch(inner.fetchable(roots, place), place, step, index_ + 1 < sweeps_.list.size());
      run(accumulator, inner, place, step);
    });
  }

  std::optional<Value> post(const Accumulator& accumulator, const Expr& tile) {
    if (plan_.exchange == Exchange::None) return {};
    const int results = accumulator.results_per_block(), blocks = plan_.team.blocks;
    const std::int64_t bytes = std::int64_t{results} * blocks * accumulator.bytes();
    if (plan_.exchange == Exchange::Cluster) {
      if (!std::exchange(cluster_is_open_, true)) b_.evaluate(b_.function(await_cluster)({}));
      const Value barrier = infix(*barriers_, "+", word(concat(index_)));
      return b_.constant("post", b_.use(cluster_post, accumulator.type(), results, blocks),
                         braces({b_.shared("inbox", accumulator.type(), bytes), barrier}));
    }
    const Type type = b_.use(grid_post, accumulator.type(), results, blocks,
                             plan_.exchange == Exchange::Grid ? "Continues::All" : "Continues::Last");
    const BufferId mailboxes =
        emitter_.workspace(Buffer::Kind::Allocated, DType::Int64, layout_.tiles() * divide_up(bytes, 8));
    const Value mailbox = infix(emitter_.workspace_pointer("mailboxes", mailboxes, true), "+",
                                b_.integer(tile * divide_up(bytes, 8)));
    return b_.constant("post", type, braces({mailbox, arrivals(tile)}));
  }

  // The counter of the current sweep's exchange.
  Value arrivals(const Expr& tile) {
    if (!arrivals_) {
      const BufferId counters =
          emitter_.workspace(Buffer::Kind::Zeroed, DType::Int32, layout_.tiles() * std::ssize(sweeps_.list));
      arrivals_ = emitter_.workspace_pointer("arrivals", counters, true);
    }
    return infix(*arrivals_, "+", b_.integer(tile * std::ssize(sweeps_.list) + static_cast<int>(index_)));
  }

  struct Held {
    Expr step;
    Place place;
    Evaluator holder;
    std::vector<Value> packs = {};  // By load.
  };

  const Sweeps& sweeps_;
  TeamPlan plan_;
  Emitter emitter_;
  KernelBuilder& b_;
  TeamLayout layout_;
  int sharers_;  // The blocks that share a tile. In a group of rows, each has a tile of its own.
  int members_;
  Evaluator evaluator_;  // Knows what is the same for a whole row or column.
  Expr rank_, member_;
  Place home_;
  std::size_t index_ = 0;  // Of the current sweep.
  std::vector<TermId> loads_;
  std::vector<Value> stashes_;
  std::optional<Held> held_;
  std::optional<Value> barriers_, arrivals_;
  bool cluster_is_open_ = false;
};

}  // namespace

KernelSource lower_team_plan(std::string_view scheduler, const Segment& segment, const Sweeps& sweeps,
                             const TeamPlan& plan, const Target& target, std::vector<Buffer>& buffers) {
  return TeamKernel(segment, sweeps, plan, target, buffers).emit(scheduler);
}

}  // namespace warpweld
