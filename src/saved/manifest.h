// What a saved model holds besides its graph: how it is called, and what it calls.
//
// A call has *arguments*: the caller's `inputs`, and then the `weights`. The Python package writes the
// manifest, and docs/saving.md describes it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/expr.h"
#include "program/assumptions.h"
#include "saved/json.h"
#include "schedule/matmul/mode.h"

namespace warpweld::saved {

struct Input {
  std::string name;
  bool is_tensor = true;  // Or else an integer.
};

struct Weight {
  std::vector<std::string> names;  // The first is that of its entry. Tied weights have several.
  std::vector<std::size_t> order;  // Of its axes in the entry, which is that of its memory.
};

struct Symbol {
  enum class Source : std::uint8_t { Number, Size, Stride };
  Source source = Source::Number;
  std::size_t argument = 0;
  std::size_t axis = 0;
};

// On the symbols.
struct Condition {
  Expr holds;
  std::string text;
};

// In the expressions of a TileUse, symbol i is the i-th of the sizes that the external call is given.
struct TileUse {
  struct Window {
    std::vector<Expr> shape, strides;
    Expr offset;
  };
  struct Tensor {
    std::size_t operand = 0;
    std::optional<Window> window;  // Without one, the whole operand.
  };
  struct Number {
    std::optional<Expr> integer;
    std::int64_t real_bits = 0;  // Of a float64, if it is no integer.
  };
  struct Written {
    std::size_t operand = 0;
    bool is_copied = true;  // The kernel gets a copy, since the graph needs the old contents.
    int result = 0;         // Under which the call returns it.
  };

  std::size_t kernel = 0;
  std::vector<std::size_t> outputs;  // The kernel's tensors that the call allocates. Workspaces come last.
  std::vector<Tensor> tensors;       // The others.
  std::vector<Number> scalars;
  std::vector<Written> written;  // With any, the call returns these in place of its outputs.
};

struct Manifest {
  std::vector<Input> inputs;
  std::vector<Weight> weights;
  std::vector<std::size_t> tensors;  // Which argument each of the graph's inputs is.
  std::vector<std::size_t> written;  // The arguments that a call changes.
  std::vector<Symbol> symbols;
  std::vector<Condition> conditions;
  std::vector<Expr> integers;                 // Each must fit 64 bits.
  std::vector<std::optional<TileUse>> calls;  // By op::External::call. The others are PyTorch's.

  // Why only Python can run it, if so. Then there may be more arguments.
  std::vector<std::string> needs_pytorch;

  MatmulMode matmul = MatmulMode::Auto;
  std::optional<bool> cooperative;
  std::string architecture;
  std::vector<std::vector<std::int64_t>> examples;  // The symbols of the calls whose kernels the file has.
};

Manifest decode_manifest(const Json& json);
TileUse decode_tile_use(const Json& json);

Assumptions assumptions_of(const Manifest& manifest);

// Those of the graph's inputs that a call changes, by position.
std::vector<std::size_t> written_inputs(const Manifest& manifest);

}  // namespace warpweld::saved
