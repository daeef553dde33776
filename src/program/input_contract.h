// What a graph assumes of its arguments, and the checks that a call keeps to it.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "graph/graph.h"
#include "program/assumptions.h"
#include "program/layout.h"
#include "program/symbol_sources.h"
#include "runtime/tensor_view.h"

namespace warpweld {

// Each check throws a UserError that says what was expected.
class InputContract {
 public:
  // The graph must outlive it. The inputs in `also_written` count as written, even if it only reads them.
  InputContract(const Graph& graph, std::span<const std::size_t> also_written, Assumptions assumptions);

  std::span<const Node* const> inputs() const { return inputs_; }
  std::size_t scalar_count() const { return scalar_count_; }
  bool is_written(std::size_t input) const { return written_[input]; }

  // These make sense of any call, and must come first.
  void check_counts(std::span<const TensorView> inputs, std::size_t scalars) const;
  void read_symbols(std::span<const TensorView> inputs, std::span<std::int64_t> zeroed_symbols) const;

  // These depend on the symbols alone, so a call with values that have passed need not repeat them.
  void check_assumptions(Symbols symbols) const;
  std::vector<OwnedLayout> expected_layouts(Symbols symbols) const;

  // Throws an OverlapError if an input that is written may share memory with another.
  void check_overlap(std::span<const TensorView> inputs) const;

 private:
  struct Update {
    const Node* target;
    int input;
  };

  int symbol_count_;
  Assumptions assumptions_;
  std::size_t scalar_count_ = 0;
  std::vector<const Node*> inputs_;  // By position.
  std::vector<bool> written_;
  bool writes_any_ = false;
  std::vector<Update> updates_;
  std::map<int, std::int64_t> lowest_values_;  // By symbol.
  std::vector<SymbolSource> sources_;
};

// Inputs have the right dtypes and sizes, but other strides. Nothing has run.
class StrideError : public UserError {
 public:
  using Strides = std::map<std::size_t, std::vector<std::int64_t>>;  // By the input's position.
  StrideError(const std::string& message, Strides wanted) : UserError(message), wanted(std::move(wanted)) {}
  Strides wanted;
};

// Strides count only where they select an element.
void check_layouts(std::span<const TensorView> inputs, std::span<const OwnedLayout> expected);

}  // namespace warpweld
