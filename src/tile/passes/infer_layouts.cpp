// Layouts spread from the products: a loop takes that of a fragment which it walks, and gives it to the
// others that it touches. When that stalls, the largest loop left takes the layout that suits its memory
// accesses.
//
// A fragment that some access does not fit moves to shared memory. If a Product or a Fold needs it in
// registers, it does so for the one loop alone.
#include <algorithm>
#include <numeric>
#include <set>

#include "base/error.h"
#include "tile/divergence.h"
#include "tile/element_loops.h"
#include "tile/fitting.h"
#include "tile/passes/passes.h"
#include "tile/runs.h"

namespace warpweld::tile {
namespace {

using namespace statement;

constexpr int most_copied_elements = 32;  // Of a fragment that every thread holds whole.
constexpr int usual_lanes = 4;            // Of a loop that goes along no memory.

struct Loop {
  Parallel* parallel;
  int threads;
  std::vector<Touch> touches = {};
  std::optional<Shape> extents = {};  // At most; none if the loop is dealt without regard to fragments.
  std::optional<Layout> layout = {};
  std::vector<BufferId> misfits = {};

  std::int64_t size() const {
    return extents ? std::reduce(extents->begin(), extents->end(), std::int64_t{1}, std::multiplies()) : 0;
  }
};

bool has_copies(const Layout& layout) {
  return std::ranges::count(layout.thread, no_axis, &Digit::axis) != 0;
}

// One attempt to give everything a layout.
class Inference {
 public:
  explicit Inference(Draft& draft) : draft_(draft), indices_(draft), layouts_(draft.layouts) {
    edit_statements(draft.function.body, draft.function.whole_block(), [&](Statement& statement, Crew crew) {
      if (auto* parallel = as<Parallel>(statement)) add_loop(*parallel, crew.count);
      if (const auto* fold = as<Fold>(statement)) folds_.push_back(fold);
    });
    std::ranges::stable_sort(loops_, std::greater(), &Loop::size);
    while (propagate() || seed()) {
    }
  }

  // The first loop that has misfits, if one has.
  const Loop* settle() {
    for (Loop& loop : loops_) {
      loop.misfits = misfits(loop, loop.layout);
      for (const Touch& touch : loop.touches) {
        if (loop.misfits.empty() || !loop.extents || !layouts_.contains(touch.fragment)) continue;
        Layout other = layout_from(loop, touch);
        if (std::vector<BufferId> fewer = misfits(loop, other); cost(fewer) < cost(loop.misfits)) {
          loop.layout = std::move(other);
          loop.misfits = std::move(fewer);
        }
      }
      if (!loop.misfits.empty()) return &loop;
    }
    return nullptr;
  }

  void commit() {
    for (const Loop& loop : loops_) {
      if (loop.layout) loop.parallel->layout = std::make_shared<const Layout>(*loop.layout);
    }
    draft_.layouts = layouts_;
  }

 private:
  void add_loop(Parallel& parallel, int threads) {
    Loop loop{&parallel, threads};
    bool needs_layout = false;
    for (const Access& access : accesses(parallel.body)) {
      if (draft_[access.buffer].scope != Scope::Fragment) continue;
      const Touch touch{access.buffer, indices_.of(*access.indices), access.writes()};
      if (std::ranges::count(loop.touches, touch) == 0) loop.touches.push_back(touch);
      needs_layout |= touch.writes || std::ranges::any_of(parallel.counters, [&](VariableId counter) {
                        return std::ranges::any_of(
                            touch.indices, [&](const Expr& index) { return mentions(index, counter); });
                      });
    }
    if (needs_layout) loop.extents = greatest_extents(loop);
    if (!loop.touches.empty()) loops_.push_back(std::move(loop));
  }

  std::optional<Shape> greatest_extents(const Loop& loop) {
    Shape extents;
    for (const Term& extent : loop.parallel->extents) {
      const std::optional<std::int64_t> most = fixed_highest(indices_.of(extent));
      if (!most) return {};
      extents.push_back(std::max<std::int64_t>(*most, 1));
    }
    return extents;
  }

  Layout dealt(const Loop& loop, Layout start) {
    const Grain grain = grain_of(draft_, indices_, *loop.parallel);
    int lanes = grain.traffic > 0 || loop.extents->empty() ? grain.lanes : usual_lanes;
    while (lanes > 1 &&
           (loop.size() < std::int64_t{lanes} * loop.threads || (*loop.extents)[grain.axis] % lanes != 0))
      lanes /= 2;
    return spread(std::move(start), *loop.extents, grain.axis, lanes);
  }

  Layout pulled(const Loop& loop, const Touch& touch) const {
    return pull_back(layouts_.at(touch.fragment), touch, loop.parallel->counters, *loop.extents);
  }

  static bool deals_all_axes(const Layout& layout, const Shape& extents) {
    for (int axis = 0; axis < std::ssize(extents); ++axis) {
      const auto count = [&](const std::vector<Digit>& digits) {
        return std::ranges::count(digits, axis, &Digit::axis);
      };
      if (extents[axis] > 1 && count(layout.thread) + count(layout.slot) == 0) return false;
    }
    return true;
  }

  Layout layout_from(const Loop& loop, const Touch& touch) {
    Layout layout = pulled(loop, touch);
    if (!deals_all_axes(layout, *loop.extents)) return dealt(loop, std::move(layout));
    complete(layout, *loop.extents);
    return layout;
  }

  // A Fold's result gets its layout from nothing else.
  bool is_open(BufferId fragment) const {
    return !layouts_.contains(fragment) && std::ranges::count(folds_, fragment, &Fold::result) == 0;
  }

  void adopt(Loop& loop, Layout layout) {
    for (const Touch& touch : loop.touches) {
      if (!is_open(touch.fragment)) continue;
      auto pushed = push_forward(layout, loop.parallel->counters, touch, draft_.shape(touch.fragment));
      const std::int64_t share = 2 * draft_.elements(touch.fragment) / loop.threads;
      if (pushed && count_of(pushed->slot) <=
                        std::max<std::int64_t>({count_of(layout.slot), most_copied_elements, share}))
        layouts_.emplace(touch.fragment, *std::move(pushed));
    }
    loop.layout = std::move(layout);
  }

  bool propagate() {
    for (const Fold* fold : folds_) {
      if (layouts_.contains(fold->source))
        layouts_.emplace(fold->result, without_axis(layouts_.at(fold->source), fold->axis));
    }
    for (Loop& loop : loops_) {
      for (const Touch& touch : loop.touches) {
        if (loop.layout || !loop.extents || !layouts_.contains(touch.fragment)) continue;
        if (!deals_all_axes(pulled(loop, touch), *loop.extents)) continue;
        adopt(loop, layout_from(loop, touch));
        return true;
      }
    }
    return false;
  }

  bool seed() {
    Loop* chosen = nullptr;
    int most_traffic = -1;
    for (Loop& loop : loops_) {
      if (loop.layout || !loop.extents || (chosen != nullptr && loop.size() < chosen->size())) continue;
      const int traffic = grain_of(draft_, indices_, *loop.parallel).traffic;
      if (traffic > most_traffic) chosen = &loop;
      most_traffic = std::max(most_traffic, traffic);
    }
    if (chosen == nullptr) return false;
    const auto known = std::ranges::find_if(chosen->touches, [&](const Touch& touch) {
      return layouts_.contains(touch.fragment) && draft_.elements(touch.fragment) > 1;
    });
    adopt(*chosen, known != chosen->touches.end() ? layout_from(*chosen, *known)
                                                  : dealt(*chosen, copies_in(chosen->threads)));
    return true;
  }

  // Only one of the threads that run an iteration changes memory, and the others must not see that. Nor may
  // they all keep something of it in their own variables.
  bool can_be_repeated(const Parallel& loop) const {
    const auto count_in = [](const Block& block, BufferId buffer) {
      return std::ranges::count(accesses(block), buffer, &Access::buffer);
    };
    const auto sees_change = [&](const Access& access) {
      if (draft_[access.buffer].scope == Scope::Local)
        return access.writes() &&
               count_in(draft_.function.body, access.buffer) != count_in(loop.body, access.buffer);
      return !access.writes() && draft_.in_memory(access.buffer) &&
             draft_.may_change(access.buffer, loop.body);
    };
    const auto happens_once = [](const Statement& s) {
      return is<Atomic>(s) ? variable_bound_by(s).has_value()
                           : is<Call>(s) && as<Call>(s)->kind != Callee::Pure;
    };
    return std::ranges::none_of(accesses(loop.body), sees_change) && !any_statement(loop.body, happens_once);
  }

  std::vector<BufferId> misfits(const Loop& loop, const std::optional<Layout>& layout) const {
    std::vector<BufferId> found;
    for (const Touch& touch : loop.touches) {
      const auto held = layouts_.find(touch.fragment);
      bool is_fit = held != layouts_.end();
      if (is_fit && layout) {
        is_fit = fits(*layout, loop.parallel->counters, touch, held->second) &&
                 !(touch.writes && has_copies(*layout) && !can_be_repeated(*loop.parallel));
      } else if (is_fit) {
        is_fit = !touch.writes && held->second.thread == copies_in(loop.threads).thread;
      }
      if (!is_fit && std::ranges::count(found, touch.fragment) == 0) found.push_back(touch.fragment);
    }
    return found;
  }

  std::int64_t cost(const std::vector<BufferId>& fragments) const {
    std::int64_t elements = 0;
    for (const BufferId fragment : fragments) elements += draft_.elements(fragment);
    return elements;
  }

  Draft& draft_;
  Indices indices_;
  std::map<BufferId, Layout> layouts_;
  std::vector<Loop> loops_;
  std::vector<const Fold*> folds_;
};

void move_to_shared(Draft& draft, BufferId fragment) {
  draft.function.buffers[index_of(fragment)].scope = Scope::Shared;
  draft.layouts.erase(fragment);
}

// Outside a Parallel, all threads run an access. So they must all hold the element, and agree on it.
void place_lone_accesses(Draft& draft, const Divergence& divergence, const Block& block, Crew crew,
                         bool is_split) {
  for (const Statement& statement : block) {
    for (const Access& access : own_accesses(statement)) {
      if (draft[access.buffer].scope != Scope::Fragment || access.indices == nullptr) continue;
      if (draft.elements(access.buffer) > most_copied_elements ||
          (access.writes() && (is_split || divergence.varies(statement)))) {
        move_to_shared(draft, access.buffer);
      } else {
        complete(draft.layouts[access.buffer] = copies_in(crew.count), draft.shape(access.buffer));
      }
    }
    if (is<Parallel>(statement)) continue;
    for (const Block* inner : blocks_of(statement))
      place_lone_accesses(draft, divergence, *inner, crew_inside(statement, crew),
                          is_split || divergence.splits(statement));
  }
}

void redirect(Block& body, BufferId from, BufferId to) {
  const TermChange change = [&](const Term& part) -> Term {
    if (part->kind != TermKind::Load || buffer_of(part) != from) return part;
    TermNode node = *part;
    node.id = static_cast<int>(to);
    return std::make_shared<const TermNode>(std::move(node));
  };
  edit_statements(body, [&](Statement& statement) {
    for (Term* term : terms_of(statement)) *term = transform(*term, change);
    if (auto* store = as<Store>(statement); store != nullptr && store->buffer == from) store->buffer = to;
  });
}

// For the length of one loop, fragments have stand-ins in shared memory.
void stage_around(Draft& draft, Block& block, const Parallel* loop,
                  const std::map<BufferId, BufferId>& stand_ins) {
  for (auto statement = block.begin(); statement != block.end(); ++statement) {
    for (Block* inner : blocks_of(*statement)) stage_around(draft, *inner, loop, stand_ins);
    if (as<Parallel>(*statement) != loop) continue;
    const Location location = statement->location;
    Block before, after;
    for (const auto& [fragment, stand_in] : stand_ins) {
      ElementLoops(draft, location, before).copy(fragment, stand_in);
      if (writes(loop->body, fragment)) ElementLoops(draft, location, after).copy(stand_in, fragment);
      redirect(as<Parallel>(*statement)->body, fragment, stand_in);
    }
    block.insert(block.insert(statement + 1, after.begin(), after.end()) - 1, before.begin(), before.end());
    return;
  }
}

// Takes the fragments that a loop does not fit out of its way.
class Repairs {
 public:
  explicit Repairs(Draft& draft) : draft_(draft) {
    for (const auto& [fragment, layout] : draft.layouts) in_registers_.insert(fragment);
    for_each_statement(draft.function.body, [&](const Statement& statement) {
      if (const auto* fold = as<Fold>(statement)) in_registers_.insert({fold->source, fold->result});
    });
  }

  void repair(const Loop& loop) {
    std::map<BufferId, BufferId> staged;
    for (const BufferId fragment : loop.misfits) {
      if (in_registers_.contains(fragment)) {
        staged.emplace(fragment, stand_in(fragment));
      } else {
        move_to_shared(draft_, fragment);
      }
    }
    stage_around(draft_, draft_.function.body, loop.parallel, staged);
  }

 private:
  BufferId stand_in(BufferId fragment) {
    if (const auto known = stand_ins_.find(fragment); known != stand_ins_.end()) return known->second;
    const Buffer held = draft_[fragment];
    return stand_ins_[fragment] =
               draft_.add_buffer(held.name, Scope::Shared, held.dtype, draft_.shape(fragment), held.location);
  }

  Draft& draft_;
  std::set<BufferId> in_registers_;  // For a Product or a Fold.
  std::map<BufferId, BufferId> stand_ins_;
};

bool needs_exchange(const Draft& draft, const Fold& fold) {
  const std::vector<Digit>& digits = draft.layouts.at(fold.source).thread;
  return std::any_of(digits.begin() + (draft.has_whole_warps() ? lane_digits : 0), digits.end(),
                     [&](const Digit& digit) { return digit.axis == fold.axis; });
}

void add_exchanges(Draft& draft) {
  edit_statements(draft.function.body, draft.function.whole_block(), [&](Statement& statement, Crew crew) {
    auto* fold = as<Fold>(statement);
    if (fold == nullptr || !needs_exchange(draft, *fold)) return;
    const Shape shape = {std::int64_t{count_of(draft.layouts.at(fold->result).slot)} * crew.count};
    fold->exchange =
        draft.add_buffer("partials", Scope::Shared, draft[fold->result].dtype, shape, statement.location);
  });
}

}  // namespace

void infer_layouts(Draft& draft) {
  Repairs repairs(draft);
  place_lone_accesses(draft, Divergence(draft.function), draft.function.body, draft.function.whole_block(),
                      false);

  // Each repair takes an access off a fragment for good, so there are no more of them than accesses.
  for (std::size_t attempts = accesses(draft.function.body).size() + 1; attempts > 0; --attempts) {
    Inference inference(draft);
    if (const Loop* loop = inference.settle()) {
      repairs.repair(*loop);
      continue;
    }
    inference.commit();
    return add_exchanges(draft);
  }
  throw InternalError("the layouts of a tile kernel do not settle");
}

}  // namespace warpweld::tile
