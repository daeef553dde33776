#include "schedule/attention/rules.h"

#include <map>

#include "base/overloaded.h"
#include "kernel/device_names.h"
#include "schedule/attention/positions.h"
#include "schedule/emit/arithmetic.h"

namespace warpweld::attention {
namespace {

constexpr DeviceName index_or_zero{"attention/scores.cuh", "attention::index_or_zero"};
constexpr DeviceName approximate_tanh{"attention/scores.cuh", "attention::approximate_tanh"};

class RuleWriter {
 public:
  RuleWriter(KernelBuilder& b, const ScoreRules& scores, const Target& target,
             const std::vector<Buffer>& buffers)
      : b_(b), scores_(scores), target_(target), buffers_(buffers) {}

  EmittedRules run() && {
    if (scores_.checks_indices()) faulted_ = b_.variable("faulted", "bool", word("false"));

    const Parameter position = {"attention::Position", "at"};
    Value change = word("nullptr"), visible = word("nullptr");
    if (scores_.change) {
      change = b_.lambda("change", {{"float", "product"}, position}, [&] {
        begin_function();
        const Value score = value(*scores_.change);
        return word("attention::changed")(
            {score, scores_.slope ? value(*scores_.slope) : literal(0.0, DType::Float32)});
      });
    }
    if (scores_.visible) {
      visible = b_.lambda("visible", {position}, [&] {
        begin_function();
        return value(*scores_.visible);
      });
    }
    return {b_.constant("rules", "attention::Rules", braces({change, visible})), faulted_};
  }

 private:
  void begin_function() {
    values_ = {{scores_.products, word("product")}};
    coordinates_.clear();
    for (const std::string_view axis : {"batch", "head", "query", "key"})
      coordinates_.push_back(
          b_.as_index(word("at").member(axis), 0, scores_.segment.extents[coordinates_.size()] - 1));
  }

  Value value(TermId root) {
    for (const TermId id :
         needed_for(scores_.segment, {root}, [&](TermId each) { return values_.contains(each); })) {
      const Term& term = scores_.segment[id];
      const Value computed = compute(term);
      values_.emplace(id, term.as<term::Constant>() != nullptr
                              ? computed
                              : b_.constant("t", type_of(computed_as(term.dtype)), computed));
    }
    return values_.at(root);
  }

  Expr here(const Expr& e) {
    return substitute(e, [&](const Variable& v) -> std::optional<Expr> {
      if (v.role == Role::Datum)
        return b_.as_index(values_.at(static_cast<TermId>(v.id)), v.lowest, v.highest);
      return v.role == Role::Axis ? std::optional(coordinates_[v.id]) : std::nullopt;
    });
  }

  Value integer(const Expr& e) {
    const bool is_narrow = !target_.force_wide_offsets && is_small(e, target_.facts);
    return b_.integer(here(e), is_narrow ? DType::Int32 : DType::Int64);
  }

  Value condition(const Expr& e) {
    return is_small(e, target_.facts) ? b_.condition(here(e)) : infix(integer(e), "!=", word("0"));
  }

  Value load(const term::Load& op, DType dtype) {
    if (!pointers_.contains(op.buffer)) {
      pointers_.emplace(
          op.buffer, b_.parameter("in", concat("const ", type_of(dtype), "* __restrict__"),
                                  argument::Pointer{op.buffer, false, buffers_[index_of(op.buffer)].phase}));
    }
    const Value element = pointers_.at(op.buffer)[integer(op.offset)];
    const Value wide = is_narrow_float(dtype) ? b_.function(cuh::widen)({element}) : element;
    return op.condition == 1 ? wide : select(condition(op.condition), wide, literal(std::int64_t{0}, dtype));
  }

  Value compute(const Term& term) {
    std::vector<Value> operands;
    for (const TermId operand : term.operands) operands.push_back(values_.at(operand));
    const auto arithmetic = [&] { return emit_arithmetic(b_, scores_.segment, term, operands); };
    return std::visit(Overloaded{
                          [&](const term::Index& op) {
                            return term.dtype == DType::Bool ? condition(op.value) : integer(op.value);
                          },
                          [&](const term::Load& op) { return load(op, term.dtype); },
                          [&](const term::Checked& op) {
                            return b_.function(index_or_zero, op.wraps_negative ? "true" : "false")(
                                {operands.front(), integer(op.extent), condition(op.condition), *faulted_});
                          },
                          [&](const term::Elementwise& op) {
                            const bool is_soft_cap = op.op == ScalarOp::Tanh && term.dtype == DType::Float32;
                            return is_soft_cap ? b_.function(approximate_tanh)(operands) : arithmetic();
                          },
                          [&](const auto&) { return arithmetic(); },
                      },
                      term.op);
  }

  KernelBuilder& b_;
  const ScoreRules& scores_;
  const Target& target_;
  const std::vector<Buffer>& buffers_;
  std::optional<Value> faulted_;
  std::map<BufferId, Value> pointers_;

  // Of the function that is being written.
  std::map<TermId, Value> values_;
  std::vector<Expr> coordinates_;
};

}  // namespace

EmittedRules emit_rules(KernelBuilder& b, const ScoreRules& scores, const Target& target,
                        const std::vector<Buffer>& buffers) {
  return RuleWriter(b, scores, target, buffers).run();
}

}  // namespace warpweld::attention
