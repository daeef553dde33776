// Finds the values of symbols in the sizes and strides of a call's tensors.
#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "base/expr.h"
#include "runtime/tensor_view.h"

namespace warpweld {

struct DeclaredLayout {
  std::span<const Expr> sizes, strides;
};

// A symbol's value is (the size or stride that a call has - `expression` at 0) / `factor`.
struct SymbolSource {
  int symbol;
  std::size_t input;
  std::size_t axis;
  bool is_stride;
  Expr expression;  // Its other symbols are known, or have earlier sources.
  std::int64_t factor;
};

// For as many of the symbols that are not `known` as the layouts determine.
std::vector<SymbolSource> find_symbol_sources(std::span<const DeclaredLayout> inputs, std::set<int> known);

// Sets the symbols that have sources, which must be zero. The inputs have the declared number of axes.
void read_symbols(std::span<const SymbolSource> sources, std::span<const TensorView> inputs,
                  std::span<std::int64_t> symbols);

}  // namespace warpweld
