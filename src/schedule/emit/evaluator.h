// Emits a segment's arithmetic, loads and stores for one vector. Schedulers say only where and when.
//
// An Evaluator remembers the terms that it has emitted. Copy it on entering a scope.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "schedule/emit/emitter.h"

namespace warpweld {

// How the lanes of an access lie in memory.
enum class Pattern : std::uint8_t {
  Aligned,    // Neighbours that vector accesses reach.
  Shifted,    // Neighbours that straddle a boundary.
  Scattered,  // Anything else: each lane is accessed alone.
};

class Evaluator {
 public:
  explicit Evaluator(Emitter& emitter) : emitter_(&emitter) {}

  void bind(TermId id, Value value) {
    values_.insert_or_assign(id, std::move(value));
    packs_.erase(id);
  }
  void bind_pack(TermId id, const Value& pack, const Expr& lane);
  void bind_like(const Evaluator& other, TermId id);
  bool knows(TermId id) const { return values_.contains(id); }
  const Value& operator[](TermId id) const { return values_.at(id); }
  Expr at(const Place& place, const Expr& e);

  // Sends accesses of `buffer` at `offset` to shared memory instead. Both offsets are expressions of axes.
  void redirect(BufferId buffer, const Expr& offset, Value tile, Expr tile_offset);

  // Computes now what the roots need that does not depend on the `varying` axes.
  void hoist(const std::vector<TermId>& roots, const Place& place, Axes varying);

  // Loads and checks, for all values of the counter `step`, the indices that all lanes share. No load passes
  // a check, so the steps' lookups would otherwise wait for each other.
  void check_indices(const std::vector<TermId>& roots, const Place& place, const Expr& step);

  // The loads behind the roots that can be issued ahead as vectors, and are large enough to be worth it.
  std::vector<TermId> fetchable(const std::vector<TermId>& roots, const Place& place);

  // Issues loads for all values of the counter `step`, and returns the arrays of packs that receive them.
  std::vector<Value> fetch(const std::vector<TermId>& loads, const Place& place, const Expr& step,
                           bool read_again = false);

  // The same by way of shared memory: `stash` starts a copy to vector `position` of `store`, and `unstash`
  // fetches it.
  bool can_stash(TermId load, const Place& place);
  void stash(TermId load, const Place& place, const Value& store, const Expr& position);
  Value unstash(TermId load, const Place& place, const Expr& step, const Value& store, const Expr& position);

  // Where the vector exists: makes the stores, and calls `visit` in each lane once the roots are known.
  // `after` follows the loop over lanes.
  struct Work {
    std::vector<Store> stores;
    std::vector<TermId> roots = {};
    std::function<void(Evaluator&, const Place&)> visit = {}, after = {};
    bool uses_pairs = false;  // For where instructions cost more than memory. See pairs.cpp.

    std::vector<TermId> all_roots() const;
  };
  void run(const Place& place, const Work& work) const;

  TermId before_rounding(TermId id, DType dtype) const;  // A store or a pack rounds by itself.

  Value mask_of(const Place& place, const Expr& condition = 1);
  Value lane_is_live(const Place& place, const Expr& condition);
  Value lane_is_live(const Place& place, const Expr& condition, int lane);

 private:
  struct Location {
    Value base;
    Expr offset;  // Of each lane.
    Expr first;   // Of the lane that comes first in memory.
    Expr order;   // A lane's position among them in memory.
    Pattern pattern;
    bool is_read_only;
  };
  struct Redirection {
    Value tile;
    Expr offset;
  };

  KernelBuilder& b() const { return emitter_->b; }
  const Segment& segment() const { return emitter_->segment; }
  std::vector<TermId> missing(const std::vector<TermId>& roots) const;

  Location locate(BufferId buffer, DType dtype, const Expr& offset, const Place& place);
  bool is_settled_load(TermId id, const Place& place) const;
  std::optional<Location> locate_vector(TermId load, const Place& place);
  Value memory_mask(const Location& location, const Place& place, const Expr& condition);
  Value load_vector(TermId load, const Location& location, const Place& place, bool read_again);
  Value load_element(const Value& base, const Expr& offset, DType dtype, const Value& is_live);
  void load_from_shared_vectors(const std::vector<TermId>& loads,
                                const Place& place);  // Those that gain by it.

  static bool is_true(const Value& value) { return value.expression().text == "true"; }

  Place enter(const Place& place);
  void prepare(const std::vector<TermId>& roots, const Place& place);
  void emit(TermId id, const Place& place);
  Value compute(const Term& term, const Place& place);
  std::optional<Expr> bits_of_index(const Term& term, ScalarOp op, const Place& place);
  std::optional<Value> compare_with_lane(const Term& term, ScalarOp op, const Place& place);
  void compute_pairs(const std::vector<TermId>& roots, const Place& place);
  Value pack_of(TermId id, DType dtype, const Place& place);
  std::optional<Value> pack_of_choice(const Term& term, DType dtype, const Place& place);
  Value index_value(const Term& term, const Expr& value);
  void store_element(const Store& store, const Location& location, const Value& value);
  void scatter(const Store& store, const Place& place);
  bool scatters_vector(const Store& store, const Place& place) const;
  void run_inside(const Place& place, const Work& work);

  Emitter* emitter_;
  std::map<TermId, Value> values_;
  std::map<TermId, Value> packs_;  // Of the terms whose lanes also lie in a Pack, in their order.
  std::map<std::pair<BufferId, Expr>, Redirection> redirections_;
};

}  // namespace warpweld
