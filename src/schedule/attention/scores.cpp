#include "schedule/attention/scores.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "schedule/access.h"
#include "schedule/attention/positions.h"

namespace warpweld::attention {
namespace {

constexpr double minus_infinity = -std::numeric_limits<double>::infinity();

class Analysis {
 public:
  Analysis(const ScoreTerms& terms, const op::Attention& op, std::optional<DType> tile_dtype, Facts& facts)
      : op_(op), tile_dtype_(tile_dtype), facts_(facts), builder_(terms.segment.extents) {
    const std::vector<TermId> copies = fold_positions(terms.segment, builder_, facts);
    rules_.products = copies[index_of(terms.products)];
    if (terms.slope) rules_.slope = copies[index_of(*terms.slope)];
    const TermId visible = copies[index_of(terms.visible)];
    rules_.replaces = number(visible) != 1.0;
    require(visible);
    core_ = peel(copies[index_of(terms.score)]);
  }

  ScoreRules run() && {
    find_bounding();
    if (tile_dtype_) gather_tile();
    for (const TermId bias : biases_) core_ = apply(ScalarOp::Add, DType::Float32, {core_, bias});
    if (const double scale = factor_of_products(core_).value_or(0);
        std::isnormal(static_cast<float>(scale)) && scale > 0) {
      rules_.scale = scale;
      rules_.slope.reset();
    } else {
      rules_.change = core_;
    }
    rules_.visible = all_of(conditions_);
    rules_.segment = std::move(builder_).finish();
    return std::move(rules_);
  }

 private:
  const Segment& segment() const { return builder_.segment(); }

  TermId apply(ScalarOp op, DType dtype, std::vector<TermId> operands) {
    return builder_.add(term::Elementwise{op}, dtype, std::move(operands));
  }
  TermId constant(double value) { return builder_.add(make_constant(value, DType::Float32), DType::Float32); }

  std::optional<std::vector<TermId>> operands_of(TermId id, ScalarOp op) const {
    const auto* elementwise = segment()[id].as<term::Elementwise>();
    return elementwise != nullptr && elementwise->op == op ? std::optional(segment()[id].operands)
                                                           : std::nullopt;
  }

  std::optional<double> number(TermId id) const {
    const auto* constant = segment()[id].as<term::Constant>();
    if (constant == nullptr) return {};
    return std::visit([](auto x) { return static_cast<double>(x); },
                      value_of(*constant, segment()[id].dtype));
  }

  bool needs_products(TermId id) const {
    return std::ranges::count(needed_for(segment(), {id}, {}), rules_.products) > 0;
  }

  std::optional<TermId> all_of(const std::vector<TermId>& conditions) {
    std::optional<TermId> all;
    for (const TermId each : conditions) all = all ? apply(ScalarOp::And, DType::Bool, {*all, each}) : each;
    return all;
  }

  // Masks and additions come off the outside of the score.
  TermId peel(TermId score) {
    if (const std::optional<TermId> unmasked = peel_mask(score)) {
      rules_.replaces = true;
      return peel(*unmasked);
    }
    const auto terms = operands_of(score, ScalarOp::Add);
    if (!terms || needs_products(terms->front()) == needs_products(terms->back())) return score;
    const bool bias_is_first = needs_products(terms->back());
    TermId bias = bias_is_first ? terms->front() : terms->back();
    while (const std::optional<TermId> unmasked = peel_mask(bias)) {
      bias = *unmasked;
      if (!number(bias)) masked_biases_.push_back(bias);
    }
    if (number(bias) != 0.0) biases_.push_back(bias);
    return peel(bias_is_first ? terms->back() : terms->front());
  }

  // A list of blocks must not hide a mask that applies in all of them.
  std::optional<TermId> peel_mask(TermId id) {
    const auto choice = operands_of(id, ScalarOp::Where);
    if (!choice || has_block_lists(op_) || needs_products(choice->front())) return {};
    if (number((*choice)[2]) == minus_infinity) {
      require(choice->front());
      return (*choice)[1];
    }
    if (number((*choice)[1]) != minus_infinity) return {};
    forbid(choice->front());
    return (*choice)[2];
  }

  void require(TermId condition) {
    if (const auto both = operands_of(condition, ScalarOp::And)) {
      for (const TermId each : *both) require(each);
    } else if (const auto opposite = operands_of(condition, ScalarOp::Not)) {
      forbid(opposite->front());
    } else if (const auto* index = segment()[condition].as<term::Index>()) {
      for (const Expr& part : conjuncts(index->value)) require(part);
    } else if (number(condition) != 1.0) {
      conditions_.push_back(condition);
    }
  }

  void forbid(TermId condition) {
    if (const auto either = operands_of(condition, ScalarOp::Or)) {
      for (const TermId each : *either) forbid(each);
    } else if (const auto opposite = operands_of(condition, ScalarOp::Not)) {
      require(opposite->front());
    } else if (const auto* index = segment()[condition].as<term::Index>()) {
      for (const Expr& part : conjuncts(negation(index->value))) require(part);
    } else {
      conditions_.push_back(apply(ScalarOp::Not, DType::Bool, {condition}));
    }
  }

  void require(const Expr& condition) {
    const Atom* test = condition.as_atom();
    if (test != nullptr && test->kind == AtomKind::NonNegative && !has_block_lists(op_)) {
      const std::vector<Expr> at = coordinates(segment().extents);
      const Expr distance = at[key_axis] - at[query_axis];
      if (const Expr bound = distance - test->left; on_host(bound)) {
        rules_.earliest = max(rules_.earliest.value_or(bound), bound);
        return;
      }
      if (const Expr bound = distance + test->left; on_host(bound)) {
        rules_.latest = min(rules_.latest.value_or(bound), bound);
        return;
      }
    }
    if (condition != 1) conditions_.push_back(builder_.add(term::Index{condition}, DType::Bool));
  }

  // Whether each score would need a load of its own, or all queries share one row of values.
  bool is_tabular(TermId id) const {
    const bool is_one_row = !segment()[id].axes.contains(query_axis);
    if (op_.is_formula) {
      const auto* load = segment()[id].as<term::Load>();
      return load != nullptr && segment()[id].inputs.empty() &&
             step_along(load->offset, key_axis, facts_) == 1 &&
             (is_one_row ||
              step_along(load->offset, query_axis, facts_) >= facts_.hint(segment().extents[key_axis]));
    }
    return std::ranges::any_of(needed_for(segment(), {id}, {}), [&](TermId each) {
      const Term& term = segment()[each];
      return term.as<term::Load>() != nullptr && term.axes.contains(key_axis) &&
             (is_one_row || term.axes.contains(query_axis));
    });
  }

  bool fits_tile(TermId id) const {
    if (const auto choice = operands_of(id, ScalarOp::Where))
      return fits_tile((*choice)[1]) && fits_tile((*choice)[2]);
    if (const std::optional<double> x = number(id))
      return value_of(make_constant(*x, *tile_dtype_), *tile_dtype_) == Scalar(*x);
    if (segment()[id].as<term::AfterChecks>() != nullptr) return fits_tile(segment()[id].operands.front());
    return segment()[id].dtype == tile_dtype_;
  }

  void find_bounding() {
    const auto is_datum = [&](TermId id) {
      return segment()[id].as<term::Load>() != nullptr || segment()[id].as<term::HostScalar>() != nullptr;
    };
    const auto tells_keys_apart = [&](TermId id) {
      return segment()[id].axes.contains(key_axis) &&
             std::ranges::any_of(needed_for(segment(), {id}, {}), is_datum);
    };
    std::ranges::copy_if(conditions_, std::back_inserter(rules_.bounding), [&](TermId id) {
      return !segment()[id].axes.contains(head_axis) && !needs_products(id);
    });
    if (std::ranges::none_of(rules_.bounding, tells_keys_apart)) rules_.bounding.clear();
  }

  // One bias and any number of masks become the tile.
  void gather_tile() {
    const auto bias =
        std::ranges::find_if(biases_, [&](TermId id) { return is_tabular(id) && fits_tile(id); });
    if (bias != biases_.end()) {
      rules_.bias = *bias;
      biases_.erase(bias);
    }
    const auto tabular = std::ranges::stable_partition(
        conditions_, [&](TermId id) { return op_.is_formula || !is_tabular(id); });
    if (const std::optional<TermId> mask = all_of({tabular.begin(), tabular.end()})) {
      rules_.bias = apply(ScalarOp::Where, DType::Float32,
                          {*mask, rules_.bias.value_or(constant(0)), constant(minus_infinity)});
      // The tile holds nothing of its own bias where that is hidden, but any other may be NaN there.
      rules_.bias_replaces =
          rules_.replaces || std::ranges::find_first_of(biases_, masked_biases_) != biases_.end();
    }
    conditions_.erase(tabular.begin(), tabular.end());
  }

  std::optional<double> factor_of_products(TermId id) const {
    if (id == rules_.products) return 1;
    const auto factors = operands_of(id, ScalarOp::Mul);
    for (std::size_t i = 0; factors && i < 2; ++i) {
      const std::optional<double> known = number((*factors)[i]);
      if (const auto rest = known ? factor_of_products((*factors)[1 - i]) : std::nullopt)
        return *known * *rest;
    }
    return {};
  }

  const op::Attention& op_;
  std::optional<DType> tile_dtype_;
  Facts& facts_;
  SegmentBuilder builder_;
  ScoreRules rules_{};
  TermId core_{};
  std::vector<TermId> biases_, masked_biases_, conditions_;
};

}  // namespace

std::vector<TermId> ScoreRules::inlined() const {
  std::vector<TermId> roots;
  for (const std::optional<TermId>& root : {change, slope, visible}) {
    if (root) roots.push_back(*root);
  }
  return needed_for(segment, roots, [&](TermId id) { return id == products; });
}

bool ScoreRules::checks_indices() const {
  return std::ranges::any_of(inlined(),
                             [&](TermId id) { return segment[id].as<term::Checked>() != nullptr; });
}

ScoreRules analyse_scores(const ScoreTerms& terms, const op::Attention& op, std::optional<DType> tile_dtype,
                          Facts& facts) {
  return Analysis(terms, op, tile_dtype, facts).run();
}

}  // namespace warpweld::attention
