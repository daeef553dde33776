#include "program/symbol_sources.h"

namespace warpweld {

// Sizes are preferred, since the stride of an axis of one element can be anything.
std::vector<SymbolSource> find_symbol_sources(std::span<const DeclaredLayout> inputs, std::set<int> known) {
  std::vector<SymbolSource> sources;
  const auto solve = [&](std::size_t input, bool is_stride) {
    const std::span<const Expr> expressions = is_stride ? inputs[input].strides : inputs[input].sizes;
    for (std::size_t axis = 0; axis < expressions.size(); ++axis) {
      std::set<int> unknown;
      for_each_variable(expressions[axis], [&](const Variable& symbol) {
        if (!known.contains(symbol.id)) unknown.insert(symbol.id);
      });
      if (unknown.size() != 1) continue;
      const int symbol = *unknown.begin();
      const auto factor =
          stride_of(expressions[axis], Role::Symbol, symbol).value_or(0).as_constant().value_or(0);
      if (factor == 0) continue;
      known.insert(symbol);
      sources.push_back({symbol, input, axis, is_stride, expressions[axis], factor});
    }
  };
  for (const bool is_stride : {false, true}) {
    std::size_t known_before = 0;
    do {
      known_before = known.size();
      for (std::size_t input = 0; input < inputs.size(); ++input) solve(input, is_stride);
    } while (known.size() > known_before);
  }
  return sources;
}

void read_symbols(std::span<const SymbolSource> sources, std::span<const TensorView> inputs,
                  std::span<std::int64_t> symbols) {
  for (const SymbolSource& source : sources) {
    const TensorLayout& layout = inputs[source.input].layout;
    const std::int64_t given = (source.is_stride ? layout.strides : layout.sizes)[source.axis];
    symbols[static_cast<std::size_t>(source.symbol)] =
        (given - evaluate(source.expression, symbols)) / source.factor;
  }
}

}  // namespace warpweld
