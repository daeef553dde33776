#include "schedule/emit/states.h"

namespace warpweld {
namespace {

constexpr DeviceName custom{"custom_reducer.cuh", "Custom"};
constexpr DeviceName tuple{"custom_reducer.cuh", "Tuple"};
constexpr DeviceName element{"custom_reducer.cuh", "element"};

Value emit_step(KernelBuilder& b, const op::Combiner& combiner, const op::Combiner::Step& step,
                const std::vector<Value>& values) {
  if (const auto* constant = std::get_if<op::Constant>(&step.op))
    return literal(value_of(*constant, step.dtype), step.dtype);
  std::vector<Value> operands;
  for (const int operand : step.operands) operands.push_back(values[operand]);
  const auto* elementwise = std::get_if<op::Elementwise>(&step.op);
  return b.constant("t", type_of(step.dtype),
                    elementwise != nullptr
                        ? b.apply(elementwise->op, combiner.dtype_of(step.operands.back()), operands)
                        : b.cast(operands.front(), step.dtype));
}

// Declares the combiner, too.
Type custom_state(KernelBuilder& b, const op::Combiner& combiner) {
  const Type tuple_type = b.use(tuple, join(combiner.dtypes, ", ", type_of));
  const Value function = b.pure_lambda("combine", {{tuple_type, "earlier"}, {tuple_type, "later"}}, [&] {
    std::vector<Value> values, results;
    for (const char* side : {"earlier", "later"}) {
      for (std::size_t k = 0; k < combiner.dtypes.size(); ++k)
        values.push_back(b.function(element, k)({word(side)}));
    }
    for (const op::Combiner::Step& step : combiner.steps)
      values.push_back(emit_step(b, combiner, step, values));
    for (const int result : combiner.results) results.push_back(values[result]);
    return b.constant("both", tuple_type, braces(results));
  });
  return b.use(custom, tuple_type, concat("decltype(", function.expression().text, ")"));
}

Type state_of(Emitter& emitter, TermId id) {
  KernelBuilder& b = emitter.b;
  const term::Combine& combine = emitter.segment.combine(id);
  if (combine.reducer == Reducer::Custom) return custom_state(b, combine.combiner);
  const DeviceName reducer{"reducers.cuh", traits(combine.reducer).cuda_name};
  const Type value = type_of(emitter.segment[id].dtype);
  return traits(combine.reducer).has_position
             ? b.use(reducer, value, b.index_type(), combine.is_scan ? "true" : "false")
             : b.use(reducer, value);
}

}  // namespace

Type state_type(Emitter& emitter, const std::vector<TermId>& combines) {
  KernelBuilder& b = emitter.b;
  Type type = state_of(emitter, combines.front());
  if (combines.size() == 1) return type;
  return b.use({"reducers.cuh", "Both"}, type, state_type(emitter, {combines.begin() + 1, combines.end()}));
}

Value state_part(Value state, std::size_t k, std::size_t count) {
  for (std::size_t skipped = 0; skipped < k; ++skipped) state = state.member("second");
  return k + 1 < count ? state.member("first") : state;
}

}  // namespace warpweld
