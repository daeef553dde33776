#include "tile/runs.h"

#include <algorithm>

namespace warpweld::tile {
namespace {

using namespace statement;

// How much it matters that an access is contiguous across threads.
constexpr int shared_traffic = 1, load_traffic = 4, store_traffic = 5;

class RunFinder {
 public:
  RunFinder(const Draft& draft, Indices& indices, const Block& body, VariableId counter, int lanes)
      : draft_(draft), indices_(indices), body_(body), counter_(counter), lanes_(lanes) {
    visit(body, {});
  }

  std::vector<Run> take() && {
    const auto is_near = [&](const std::vector<BufferId>& others, BufferId buffer) {
      return std::ranges::any_of(others, [&](BufferId other) { return draft_.may_overlap(buffer, other); });
    };
    std::erase_if(runs_, [&](const Run& run) {
      return is_near(reread_, run.buffer) || (run.store != nullptr && is_near(stored_in_place_, run.buffer));
    });
    return std::move(runs_);
  }

 private:
  struct Context {
    bool is_conditional = false, repeats = false;
  };

  void visit(const Block& block, Context context) {
    for (const Statement& statement : block) {
      for (const Term& term : terms_of(statement)) visit(term, context);
      if (const auto* store = as<Store>(statement)) visit(*store, context);
      if (const auto* atomic = as<Atomic>(statement)) reread_.push_back(atomic->buffer);
      if (is<Call>(statement)) keep_in_order_with(statement);
      for (const Block* inner : blocks_of(statement))
        visit(*inner, {.is_conditional = true, .repeats = context.repeats || !is<If>(statement)});
    }
  }

  void keep_in_order_with(const Statement& call) {
    for (const Access& access : accesses(body_)) {
      const bool is_passed = touches(alone(call), access.buffer) && !draft_.is_read_only(access.buffer);
      if (is_passed || draft_.may_change(access.buffer, alone(call))) reread_.push_back(access.buffer);
    }
  }

  void visit(const Term& term, Context context) {
    for (std::size_t i = 0; i < term->operands.size(); ++i)
      visit(term->operands[i], {context.is_conditional || (is_lazy(term) && i > 0), context.repeats});
    if (term->kind != TermKind::Load || !draft_.in_memory(buffer_of(term))) return;

    const BufferId buffer = buffer_of(term);
    const bool follows_store =
        std::ranges::any_of(stored_, [&](BufferId other) { return draft_.may_overlap(buffer, other); });
    const bool stays =
        std::ranges::none_of(term->operands, [&](const Term& index) { return reads(index, counter_); });
    if (follows_store || ((context.repeats || stays) && draft_.may_change(buffer, body_)))
      reread_.push_back(buffer);
    // What the program might not load is loaded only if that cannot go wrong.
    const bool is_harmless =
        draft_.is_read_only(buffer) && std::ranges::all_of(term->operands, [&](const Term& index) {
          return indices_.exactly(index).has_value() || !has_part(index, TermKind::Load);
        });
    if (context.is_conditional && !is_harmless) return;
    const std::optional<Run> run = run_of(buffer, term->operands, nullptr);
    const auto is_same = [&](const Run& other) {
      return other.store == nullptr && other.buffer == buffer && other.indices == run->indices;
    };
    if (run && (run->width > 1 || draft_[buffer].scope == Scope::Global) &&
        std::ranges::none_of(runs_, is_same))
      runs_.push_back(*run);
  }

  void visit(const Store& store, Context context) {
    if (!draft_.in_memory(store.buffer)) return;
    stored_.push_back(store.buffer);
    const std::optional<Run> run =
        context.repeats ? std::nullopt : run_of(store.buffer, store.indices, &store);
    if (run && run->width > 1) {
      runs_.push_back(*run);
    } else {
      stored_in_place_.push_back(store.buffer);
    }
  }

  // None unless the indices can be computed outside the body.
  std::optional<Run> run_of(BufferId buffer, const std::vector<Term>& terms, const Store* store) {
    const auto is_inner = [&](const Term& part) {
      return part->kind == TermKind::Shuffle ||
             (part->kind == TermKind::Load && draft_.may_change(buffer_of(part), body_)) ||
             (part->kind == TermKind::Variable && binds(body_, variable_of(part)));
    };
    if (std::ranges::any_of(terms, [&](const Term& term) { return any_part(term, is_inner); })) return {};
    Run run{buffer, indices_.of(terms), store};
    for (int width = lanes_; width > 1 && run.width == 1 && !gathers(run.indices); width /= 2)
      widen(run, width);
    return run;
  }

  bool gathers(const std::vector<Expr>& indices) const {
    bool found = false;
    for (const Expr& index : indices) {
      for_each_variable(index, [&](const warpweld::Variable& v) {
        found |= v.role == Role::Datum && reads(indices_.datum(v.id), counter_);
      });
    }
    return found;
  }

  void widen(Run& run, int width) const {
    const Expr group = variable({Role::Local, 0, 0, {}}) * width,
               lane = variable({Role::Local, 1, 0, width - 1});
    std::vector<Expr> first;
    std::vector<int> moving;
    for (const Expr& index : run.indices) {
      const Expr here = with_counter(index, counter_, group + lane);
      const bool moves = mentions(here, Role::Local, 1);
      if (moves && stride_of(here, Role::Local, 1) != Expr(1)) return;
      if (moves) moving.push_back(static_cast<int>(first.size()));
      first.push_back(moves ? here - lane : here);
    }
    if (moving.size() != 1) return;
    run.axis = moving.front();
    run.width = draft_.aligned_lanes(run.buffer, first, run.axis, width);
  }

  const Draft& draft_;
  Indices& indices_;
  const Block& body_;
  VariableId counter_;
  int lanes_;

  std::vector<BufferId> stored_;           // So far.
  std::vector<BufferId> stored_in_place_;  // By a store that is no run, which later ones must not overtake.
  std::vector<BufferId> reread_;           // Read after the body may have changed them, so they have no runs.
  std::vector<Run> runs_;
};

int contiguous_axis(const Draft& draft, const Buffer& buffer) {
  int best = static_cast<int>(buffer.shape.size()) - 1;
  for (int axis = best; buffer.scope == Scope::Global && axis >= 0; --axis) {
    if (draft.facts.hint(buffer.strides[axis]) == 1 && draft.facts.hint(buffer.shape[axis]) > 1) return axis;
  }
  return best;
}

}  // namespace

std::vector<Run> find_runs(const Draft& draft, Indices& indices, const Block& body, VariableId counter,
                           int lanes) {
  return RunFinder(draft, indices, body, counter, lanes).take();
}

Grain grain_of(const Draft& draft, Indices& indices, const Parallel& loop) {
  if (loop.counters.empty()) return {};
  std::vector<int> traffic(loop.counters.size());
  bool reaches_global = false;
  for (const Access& access : accesses(loop.body)) {
    const Buffer& buffer = draft[access.buffer];
    if (!draft.in_memory(access.buffer) || buffer.shape.empty() || access.indices == nullptr) continue;
    const Expr index = indices.of((*access.indices)[contiguous_axis(draft, buffer)]);
    for (std::size_t i = 0; i < traffic.size(); ++i) {
      const std::optional<Expr> stride = stride_of(index, Role::Axis, counter_axis(loop.counters[i]));
      if (stride && stride != Expr(1) && stride != Expr(-1)) continue;
      traffic[i] += buffer.scope == Scope::Shared ? shared_traffic
                    : access.writes()             ? store_traffic
                                                  : load_traffic;
      reaches_global |= buffer.scope == Scope::Global;
    }
  }
  const auto best = std::max_element(traffic.rbegin(), traffic.rend());
  Grain grain{static_cast<int>(traffic.rend() - best) - 1, 1, *best};

  int widest_element = 1;
  for (const Run& run : find_runs(draft, indices, loop.body, loop.counters[grain.axis], most_lanes)) {
    if (run.width == 1 || (reaches_global && draft[run.buffer].scope != Scope::Global)) continue;
    grain.lanes = std::max(grain.lanes, run.width);
    widest_element = std::max(widest_element, size_of(draft[run.buffer].dtype));
  }
  grain.lanes = std::min(grain.lanes, 2 * vector_bytes / widest_element);
  while (!draft.is_multiple(indices.of(loop.extents[grain.axis]), grain.lanes)) grain.lanes /= 2;
  return grain;
}

}  // namespace warpweld::tile
