// Shared by the files that implement and print Expr.
#pragma once

#include <stdexcept>
#include <utility>

#include "base/expr_parts.h"

namespace warpweld {

// Every atom is one of these. Its bounds are worked out once, from those of the atoms inside it. Working them
// out for each proof would take time exponential in the depth of an expression.
struct BoundedAtom : Atom {
  std::optional<Expr> lowest, highest;  // Of one that the host does not know, in terms of symbols.
  std::optional<std::int64_t> least;    // Of one that it knows.
};
AtomPtr with_bounds(Atom atom);

// Adds many terms at once, which takes less time than adding one after the other.
class Summation {
 public:
  void add(const Expr& term);
  Expr total() && { return {constant_, std::move(monomials_)}; }

 private:
  std::int64_t constant_ = 0;
  std::vector<Monomial> monomials_;
};

// With no attempt to simplify.
Expr make_atom(AtomKind kind, const Expr& left, const Expr& right = 0);

// The monomial as a product of two: its coefficient and the factors that the host knows, and the others.
std::pair<Expr, Expr> host_and_device_parts(const Monomial& monomial);

// A constant that wrapped would prove falsehoods, so an expression that needs one is not built.
inline constexpr const char* overflow_message = "an integer expression needs a constant of more than 64 bits";

inline std::int64_t checked_sum(std::int64_t a, std::int64_t b) {
  if (__builtin_add_overflow(a, b, &a)) throw std::overflow_error(overflow_message);
  return a;
}

inline std::int64_t checked_product(std::int64_t a, std::int64_t b) {
  if (__builtin_mul_overflow(a, b, &a)) throw std::overflow_error(overflow_message);
  return a;
}

// For what is only an attempt, such as a bound or a simpler form. If it overflows, the result is none.
template <class Attempt>
auto unless_it_overflows(const Attempt& attempt) -> decltype(attempt()) {
  try {
    return attempt();
  } catch (const std::overflow_error&) {
    return {};
  }
}

// The quotient must fit, as that of the least integer and -1 does not.
template <class Int>
constexpr Int floor_div(Int a, Int b) {
  if (b == 0) return 0;
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

template <class Int>
constexpr Int floor_mod(Int a, Int b) {
  if (b == 0 || b == -1) return 0;
  const Int rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

}  // namespace warpweld
