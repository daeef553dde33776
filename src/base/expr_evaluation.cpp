// Evaluates in 64 bits, and again in 128 if that overflows.
#include "base/expr_evaluation.h"

#include <algorithm>

#include "base/error.h"
#include "base/expr_internal.h"

namespace warpweld {
namespace {

__extension__ using Int128 = __int128;

template <class Int>
struct Evaluation {
  std::span<const std::int64_t> symbols;
  bool has_wrapped = false;

  Int of(const Expr& e) {
    Int total = e.constant_part();
    for (const Monomial& monomial : e.monomials()) {
      Int term = monomial.coefficient;
      for (const AtomPtr& atom : monomial.factors) {
        const Int factor = of(*atom);
        has_wrapped |= __builtin_mul_overflow(term, factor, &term);
      }
      has_wrapped |= __builtin_add_overflow(total, term, &total);
    }
    return total;
  }

  Int of(const Atom& atom) {
    if (atom.kind == AtomKind::Variable) {
      const auto id = static_cast<std::size_t>(atom.variable.id);
      if (!atom.on_host || id >= symbols.size())
        throw InternalError("an expression has a variable without a value");
      return symbols[id];
    }
    const Int left = of(atom.left), right = of(atom.right);
    switch (atom.kind) {
      case AtomKind::FloorDiv: return right == -1 ? negated(left) : floor_div(left, right);
      case AtomKind::Mod: return floor_mod(left, right);
      case AtomKind::Min: return std::min(left, right);
      case AtomKind::Max: return std::max(left, right);
      default: return left >= 0 ? 1 : 0;
    }
  }

  Int negated(Int value) {
    has_wrapped |= __builtin_sub_overflow(Int{0}, value, &value);
    return value;
  }
};

struct Outcome {
  std::int64_t low_bits;
  bool is_exact;
};

Outcome outcome_of(const Expr& e, std::span<const std::int64_t> symbols) {
  Evaluation<std::int64_t> narrow{symbols};
  if (const std::int64_t value = narrow.of(e); !narrow.has_wrapped) return {value, true};
  Evaluation<Int128> wide{symbols};
  const Int128 value = wide.of(e);
  const auto low_bits = static_cast<std::int64_t>(value);
  return {low_bits, !wide.has_wrapped && low_bits == value};
}

}  // namespace

std::int64_t evaluate(const Expr& e, std::span<const std::int64_t> symbols) {
  return outcome_of(e, symbols).low_bits;
}

std::optional<std::int64_t> exact_value(const Expr& e, std::span<const std::int64_t> symbols) {
  const Outcome outcome = outcome_of(e, symbols);
  return outcome.is_exact ? std::optional(outcome.low_bits) : std::nullopt;
}

}  // namespace warpweld
