// Shared by the files that implement and print Expr.
#pragma once

#include <stdexcept>
#include <utility>

#include "base/expr_parts.h"

namespace warpweld {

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
